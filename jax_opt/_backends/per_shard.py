"""Runs a custom kernel on each device's shard: left alone, XLA would gather the whole array.

A shard's elements keep the noise of their place in the whole, so the bits do not depend on
the sharding.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule

from jax_opt._backends.backend import Backend
from jax_opt._backends.sharding import mesh_of, partitioned
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.indexing import Index, strides
from kernels_pallas.elementwise.noise import Key, starting_at
from kernels_pallas.elementwise.operands import Operands, Results


def _origin(shard: Sequence[int], whole: Sequence[int], spec: Any) -> Index:
    """The index in the whole array of this device's first element."""
    origin = Index(jnp.uint32(0), jnp.uint32(0))
    for axes, size, stride in zip(spec, shard, strides(whole), strict=False):
        if axes:
            place = lax.axis_index(axes).astype(jnp.uint32)
            origin = origin.plus_multiple(place, Index.of(size * stride))
    return origin


def _even_spec(mesh: Any, leaf: Operands) -> Any:
    """The leaf's spec without the axes that would need padding, or that split groups of codes."""
    shape, spec = (leaf.scales or [leaf.model])[0].shape, leaf.model.sharding.spec

    def divides(size: int, axes: Any) -> bool:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return size % math.prod(mesh.shape[name] for name in names) == 0

    return jax.P(
        *(axes if divides(n, axes) else None for n, axes in zip(shape, spec, strict=False))
    )


def per_shard(
    backend: Backend,
    bodies: Sequence[Step],
    wholes: Sequence[tuple[int, ...]],
    scalars: jax.Array,
    keys: jax.Array,
    leaves: Sequence[Operands],
) -> list[Results]:
    """Runs `backend` on each device's shards of `leaves`, however those are sharded."""
    run = functools.partial(backend.run, bodies, wholes)
    # `leaves` holds tracers, which the functions below outlive.
    forms = [leaf.map(lambda _: 0) for leaf in leaves]

    def for_operands(values: Sequence[Any]) -> list[Operands]:
        return [form.map(lambda _, x=x: x) for form, x in zip(forms, values, strict=True)]

    def for_results(values: Sequence[Any]) -> list[Results]:
        return [each.kept for each in for_operands(values)]

    def on_shards(specs: Any, scalars: jax.Array, keys: jax.Array, shards: Any) -> list[Results]:
        origins = map(_origin, (shard.source.shape for shard in shards), wholes, specs)
        origin = Index(*map(jnp.stack, zip(*origins, strict=True)))
        return run(
            scalars, starting_at(keys, origin.plus(Key.from_array(keys).origin(huge=True))), shards
        )

    mesh = mesh_of(leaves)
    if not (mesh.empty or mesh.are_all_axes_auto):
        # Automatic axes among others cannot be seen from here, and are gathered.
        specs = [jax.typeof(leaf.model).sharding.spec for leaf in leaves]
        return jax.shard_map(
            functools.partial(on_shards, specs),
            mesh=mesh,
            in_specs=(jax.P(), jax.P(), specs),
            out_specs=specs,
            axis_names={*mesh.explicit_axes, *mesh.auto_axes},
            check_vma=False,
        )(scalars, keys, list(leaves))

    def plan(mesh: Any, operands: Any) -> Any:
        specs = [_even_spec(mesh, leaf) for leaf in operands[2]]
        splits = [jax.NamedSharding(mesh, spec) for spec in specs]
        everywhere = jax.NamedSharding(mesh, jax.P())
        shardings = everywhere, everywhere, for_operands(splits)
        return functools.partial(on_shards, specs), for_results(splits), shardings

    axes = []
    for row, leaf in enumerate(leaves):
        names = [f"leaf{row}axis{i}" for i in range(leaf.source.ndim)]
        # Were the scales' last axis tied to the elements', shards that cut a group would give it a
        # part of a mesh's axis, which JAX cannot read back.
        of_elements, of_scales = ArrayMapping(*names), ArrayMapping(*names[:-1], f"groups{row}")
        axes.append(leaf.like(of_elements if span == 1 else of_scales for span in leaf.spans))
    shared = ArrayMapping("scalar"), ArrayMapping("leaf", "word")
    rule = SdyShardingRule(
        (*shared, *(x for each in axes for x in each.flat)),
        tuple(x for each in axes for x in each.kept.flat),
    )
    call = partitioned(lambda scalars, keys, leaves: run(scalars, keys, leaves), plan, rule)
    return call(scalars, keys, list(leaves))
