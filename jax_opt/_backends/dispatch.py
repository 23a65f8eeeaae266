"""Gives each leaf to the first back end that supports it, under any JAX transformation."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_opt._backends import sharding
from jax_opt._backends.backend import Backend
from jax_opt._backends.per_shard import per_shard
from jax_opt._backends.selection import Selection
from jax_opt._backends.twins import batched_as, differentiated_as
from jax_opt._backends.xla import Xla
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Results, values_of


def _with_plain_twin(
    selection: Selection, backend: Backend, call_on: Callable[..., Any]
) -> Callable[..., Any]:
    """`call_on(backend, ...)`, made batchable and differentiable with the help of XLA's."""
    kernel, plain = functools.partial(call_on, backend), functools.partial(call_on, Xla())
    if backend.platform is None:
        return plain
    if not selection.automatic:
        return differentiated_as(plain, batched_as(None, kernel))
    # A loop over a batch would gather it if it is sharded, so XLA takes a batch too.
    platforms = {backend.platform: batched_as(plain, kernel)}

    def call(*args: Any) -> Any:
        if not sharding.is_simple(args):
            return plain(*args)
        # Tracing cannot see that arrays are committed to another platform than the default.
        return lax.platform_dependent(*args, default=plain, **platforms)

    return differentiated_as(plain, call)


def _run_on(
    bodies: Sequence[Step],
    wholes: Sequence[tuple[int, ...]],
    backend: Backend,
    scalars: jax.Array,
    keys: jax.Array,
    leaves: Sequence[Operands],
) -> list[Results]:
    is_kernel = backend.platform is not None
    if (
        is_kernel
        and backend.runs_per_shard((scalars, keys, leaves))
        and not sharding.is_local(leaves)
    ):
        results = per_shard(backend, bodies, wholes, scalars, keys, leaves)
    else:
        results = backend.run(bodies, wholes, scalars, keys, leaves)
    if not is_kernel:
        return results
    # Inside `shard_map`, JAX cannot tell that a kernel's results differ where its inputs do.
    return [
        sharding.varying_like(each, (scalars, keys, leaf))
        for each, leaf in zip(results, leaves, strict=True)
    ]


def _placed_alike(leaf: Operands) -> Operands:
    """A leaf's operands, all with the explicit sharding of its weight, or else of its moments."""
    kept = leaf.model, *map(values_of, leaf.moments)
    model = next((x for x in kept if any(jax.typeof(x).sharding.spec)), leaf.model)
    placed = leaf._replace(factors=()).map(lambda x: sharding.placed_like(x, model))
    return placed._replace(factors=leaf.factors)  # which are whole on every device


@jax.named_scope("halfstep_elementwise")
def run(
    selection: Selection,
    bodies: Sequence[Step],
    scalars: jax.Array,
    keys: jax.Array,
    leaves: Sequence[Operands],
    wholes: Sequence[tuple[int, ...]] | None = None,
) -> list[Results]:
    """Runs `bodies[i]` on `leaves[i]` with the key `keys[i]`. With `wholes`, each leaf is a box in
    an array of that shape, which starts at its key's origin."""
    wholes = wholes or [leaf.source.shape for leaf in leaves]
    # Keeps XLA from folding constants into the elementwise code, which would make its bits
    # depend on what was traced, and from deriving the keys again for each element.
    scalars, keys = lax.optimization_barrier((scalars, keys))
    taken: dict[Backend, list[int]] = collections.defaultdict(list)
    for row, (body, leaf) in enumerate(zip(bodies, leaves, strict=True)):
        taken[selection.backend_for(body, leaf)].append(row)
    results: dict[int, Results] = {}
    for backend, rows in taken.items():
        run_on = functools.partial(_run_on, [bodies[i] for i in rows], [wholes[i] for i in rows])
        own_keys = keys if len(rows) == len(leaves) else keys[np.array(rows)]
        arrays = scalars, own_keys, [_placed_alike(leaves[row]) for row in rows]
        results.update(
            zip(rows, _with_plain_twin(selection, backend, run_on)(*arrays), strict=True)
        )
    return [
        jax.tree.map(sharding.placed_like, results[row], leaf.kept)
        for row, leaf in enumerate(leaves)
    ]


def sum_squares(selection: Selection, factor: jax.Array, grads: Sequence[jax.Array]) -> jax.Array:
    """The sum of (gradient * factor) ** 2 over all elements of all `grads`."""
    backend = next(each for each in selection.backends if each.supports_squares([factor, *grads]))
    sum_on = _with_plain_twin(selection, backend, lambda on, *arrays: on.sum_squares(*arrays))
    return sum_on(factor, grads)
