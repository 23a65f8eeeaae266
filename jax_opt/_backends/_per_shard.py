"""Runs a custom kernel on each device's shard: left alone, XLA would gather the whole array.

A shard's elements keep the noise of their place in the whole, so the bits do not depend on
the sharding.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning

from jax_opt._backends._sharding import mesh_of
from kernels_pallas._bodies import Arrays, Body
from kernels_pallas._indexing import Gaps, shard_gaps, strides
from kernels_pallas._noise import advance_key

Engine = Callable[
    [Sequence[Body], Sequence[Gaps], jax.Array, jax.Array, Sequence[Arrays]], list[Arrays]
]
"""(bodies, gaps, scalars, keys, the inputs of each leaf) -> the outputs of each"""


def _offset(shard: Sequence[int], whole: Sequence[int], spec: Any) -> jax.Array:
    """The index in the whole array of this device's first element."""
    offset = jnp.uint32(0)
    for axes, size, stride in zip(spec, shard, strides(whole), strict=False):
        if axes:
            offset += lax.axis_index(axes).astype(jnp.uint32) * np.uint32(size) * stride
    return offset


def _weight(leaf: Sequence[Any]) -> Any:
    """The input whose sharding decides: the weight, where there is one."""
    return leaf[len(leaf) > 1]


def _even_spec(mesh: Any, shape: Sequence[int], spec: Any) -> Any:
    """`spec` without the axes that the compiler would have to pad."""

    def divides(size: int, axes: Any) -> bool:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return size % math.prod(mesh.shape[name] for name in names) == 0

    return jax.P(
        *(axes if divides(n, axes) else None for n, axes in zip(shape, spec, strict=False))
    )


def per_shard(
    engine: Engine,
    bodies: Sequence[Body],
    scalars: jax.Array,
    keys: jax.Array,
    leaves: Sequence[Arrays],
) -> list[Arrays]:
    """Runs `engine` on each device's shards of `leaves`, however those are sharded."""
    wholes = [leaf[0].shape for leaf in leaves]
    inputs = list(map(len, leaves))
    outputs = [len(body.outputs(leaf)) for body, leaf in zip(bodies, leaves, strict=True)]

    def for_each(counts: list[int], values: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [(value,) * count for value, count in zip(values, counts, strict=True)]

    def on_shards(specs: Any, scalars: jax.Array, keys: jax.Array, shards: Any) -> list[Arrays]:
        shapes = [shard[0].shape for shard in shards]
        keys = advance_key(keys, jnp.stack(list(map(_offset, shapes, wholes, specs))))
        return engine(bodies, list(map(shard_gaps, shapes, wholes)), scalars, keys, shards)

    mesh = mesh_of(leaves)
    if not (mesh.empty or mesh.are_all_axes_auto):
        # Automatic axes among others cannot be seen from here, and are gathered.
        specs = [jax.typeof(_weight(leaf)).sharding.spec for leaf in leaves]
        return jax.shard_map(
            functools.partial(on_shards, specs),
            mesh=mesh,
            in_specs=(jax.P(), jax.P(), specs),
            out_specs=specs,
            axis_names={*mesh.explicit_axes, *mesh.auto_axes},
            check_vma=False,
        )(scalars, keys, list(leaves))

    def partition(mesh: Any, operands: Any, _: Any) -> Any:
        specs = [_even_spec(mesh, w.shape, w.sharding.spec) for w in map(_weight, operands[2])]
        splits = [jax.NamedSharding(mesh, spec) for spec in specs]
        everywhere = jax.NamedSharding(mesh, jax.P())

        def local(*args: Any) -> list[Arrays]:
            # This is traced at compile time, under the caller's mesh, which must not reach it.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return on_shards(specs, *args)

        shardings = everywhere, everywhere, for_each(inputs, splits)
        return mesh, local, for_each(outputs, splits), shardings

    call = custom_partitioning(
        lambda scalars, keys, leaves: engine(bodies, [()] * len(leaves), scalars, keys, leaves)
    )
    axes = [
        ArrayMapping(*(f"leaf{row}axis{i}" for i in range(len(whole))))
        for row, whole in enumerate(wholes)
    ]
    shared = ArrayMapping("scalar"), ArrayMapping("leaf", "word")
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
        sharding_rule=SdyShardingRule(
            (*shared, *itertools.chain(*for_each(inputs, axes))),
            tuple(itertools.chain(*for_each(outputs, axes))),
        ),
    )
    return call(scalars, keys, list(leaves))
