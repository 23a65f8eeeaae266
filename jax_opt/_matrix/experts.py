"""Works on all the experts of a layer at once, so that none leaves the device that holds it.

The ordinary loop merges a leaf's layer axes and shards chunks of the result, which moves
experts between devices. Here the loop is shown a whole row of experts as one layer, and a method
that maps the real one over that row. The experts' axis keeps its sharding throughout.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_opt._matrix.layers import Layering, Stack
from jax_opt._matrix.loop import over_layers
from jax_opt._matrix.method import Block, Context, Layer, Method
from jax_opt._matrix.spreading import LayerSharder
from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.noise import Key, starting_at


class _RowPlan(NamedTuple):
    of_expert: Any
    layering: Layering
    dtype: np.dtype


def _in_rows(layering: Layering) -> Layering:
    *outer, last = layering.layer_axes
    others = [axis for axis in range(len(layering.shape)) if axis not in outer]
    inner = [number for number, axis in enumerate(others) if axis != last]
    order = others.index(last), *(inner[i] for i in layering.order or range(len(inner)))
    return Layering(layering.shape, (layering.experts, *layering.axes), tuple(outer), order)


@dataclasses.dataclass(frozen=True)
class _OverExperts(Method):
    inner: Method
    sharder: LayerSharder  # of one row's experts

    @property
    def reads_gradient(self) -> bool:
        return self.inner.reads_gradient

    def direction(
        self, context: Context, plan: _RowPlan, layer: Layer, own: Any, key: jax.Array
    ) -> tuple[Any, Callable[[Block], jax.Array]]:
        experts, size = plan.layering.axes[0], math.prod(plan.layering.axes[1:])
        numbers = jnp.arange(experts, dtype=jnp.uint32)
        origins = Key.from_array(key).origin(huge=True).plus_multiple(numbers, Index.of(size))
        keys = starting_at(jnp.broadcast_to(key, (experts, *key.shape)), origins)

        def on_device(context: Context, *stacked: Any) -> Any:
            each = functools.partial(self.inner.of_whole, context, plan.of_expert, layer.is_narrow)
            if self.sharder.mesh is not None and self.sharder.devices == 1:
                return jax.vmap(each)(*stacked)  # a loop over a sharded axis would gather it
            return over_layers(each, size, *stacked)

        block = layer.read(0)
        stacked = block.momentum, block.grad, own, keys
        new, directions = self.sharder.on_each_device(on_device, context, *stacked)
        return new, lambda _: directions


def together(
    method: Method, stack: Stack, sharder: LayerSharder
) -> tuple[Method, Stack, LayerSharder]:
    """The method, stack and sharder for which a row of experts is one layer."""
    mesh, plan = sharder.mesh, stack.plan
    # On a mesh of several axes, only the compiler knows which of them hold the experts.
    has_one_axis = mesh is not None and mesh.size == max(mesh.shape.values())
    devices = mesh.size if has_one_axis and plan.layering.experts % mesh.size == 0 else 1
    plans = {row: _RowPlan(plan, _in_rows(x), plan.dtype) for row, x in stack.layerings.items()}
    over_experts = _OverExperts(method, dataclasses.replace(sharder, devices=devices))
    return over_experts, Stack(plans, stack.rows), LayerSharder(mesh, devices=1, own_axis=1)
