"""What steps need on several devices.

A custom kernel is run on each device's shard: left alone, XLA would gather the whole array.
A shard's elements keep the noise of their place in the whole, so the bits do not depend on
the sharding.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning

from kernels_pallas._bodies import Arrays
from kernels_pallas._indexing import Gaps, shard_gaps, strides
from kernels_pallas._noise import advance_key

Kernel = Callable[[Gaps, jax.Array, jax.Array, Arrays], Arrays]
"""(gaps, scalars, keys of shape (1, 2), one leaf's inputs) -> its outputs"""


def may_be_sharded(example: jax.Array) -> bool:
    """Tracing cannot see automatic shardings, so several devices are reason enough."""
    mesh = _mesh_of(example)
    if mesh.empty:
        return jax.device_count() > 1
    return mesh.size > 1 and not mesh.are_all_axes_manual


def _mesh_of(example: jax.Array) -> Any:
    mesh = jax.typeof(example).sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def _on_shard(kernel: Kernel, whole: tuple[int, ...], spec: Any) -> Callable[..., Arrays]:
    def run(scalars: jax.Array, keys: jax.Array, *inputs: jax.Array) -> Arrays:
        shard, offset = inputs[0].shape, jnp.uint32(0)
        for axes, size, stride in zip(spec, shard, strides(whole), strict=False):
            if axes:
                offset += lax.axis_index(axes).astype(jnp.uint32) * np.uint32(size) * stride
        return kernel(shard_gaps(shard, whole), scalars, advance_key(keys, offset), inputs)

    return run


def _even_spec(mesh: Any, shape: Sequence[int], spec: Any) -> Any:
    """`spec` without the axes that the compiler would have to pad."""

    def divides(size: int, axes: Any) -> bool:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return size % math.prod(mesh.shape[name] for name in names) == 0

    return jax.P(
        *(axes if divides(n, axes) else None for n, axes in zip(shape, spec, strict=False))
    )


def _automatically(
    kernel: Kernel, outputs: int, scalars: jax.Array, keys: jax.Array, inputs: Arrays
) -> Arrays:
    whole = inputs[0].shape

    def partition(mesh: Any, operands: Any, _: Any) -> Any:
        # The weight's sharding decides, where there is a weight.
        spec = _even_spec(mesh, whole, operands[2 + (len(inputs) > 1)].sharding.spec)
        split, everywhere = jax.NamedSharding(mesh, spec), jax.NamedSharding(mesh, jax.P())
        shardings = everywhere, everywhere, *(split,) * len(inputs)

        def local(*args: jax.Array) -> Arrays:
            # This is traced at compile time, under the caller's mesh, which must not reach it.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return _on_shard(kernel, whole, spec)(*args)

        return mesh, local, (split,) * outputs, shardings

    call = custom_partitioning(lambda scalars, keys, *inputs: kernel((), scalars, keys, inputs))
    axes = ArrayMapping(*(f"axis{i}" for i in range(len(whole))))
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
        sharding_rule=SdyShardingRule(
            (ArrayMapping("scalar"), ArrayMapping("leaf", "word"), *(axes,) * len(inputs)),
            (axes,) * outputs,
        ),
    )
    return call(scalars, keys, *inputs)


def per_shard(
    kernel: Kernel, outputs: int, scalars: jax.Array, keys: jax.Array, inputs: Arrays
) -> Arrays:
    """Runs `kernel` on one leaf, however that is sharded."""
    weight = inputs[len(inputs) > 1]
    mesh = _mesh_of(weight)
    if mesh.empty or not mesh.are_all_axes_explicit:
        return _automatically(kernel, outputs, scalars, keys, inputs)
    spec = jax.typeof(weight).sharding.spec
    inputs = jax.reshard(inputs, jax.NamedSharding(mesh, spec))
    local = _on_shard(kernel, weight.shape, spec)
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(jax.P(), jax.P(), *(spec,) * len(inputs)),
        out_specs=spec,
        check_vma=False,
    )(scalars, keys, *inputs)


def letting_xla_shard(function: Callable[..., Any], like_result: Any) -> Callable[..., Any]:
    """Leaves explicit mesh axes to the compiler inside `function`, whose reshapes and products
    would otherwise each need a sharding. The result is sharded as `like_result` is."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(like_result)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function
    shardings = jax.tree.map(
        lambda x: jax.NamedSharding(mesh, jax.typeof(x).sharding.spec), like_result
    )
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)


def _automatic_mesh(example: Any) -> Any:
    """The mesh of a traced array, if the compiler shards it over several devices."""
    if not isinstance(example, jax.core.Tracer):
        return None
    mesh = _mesh_of(example)
    return mesh if mesh.size > 1 and mesh.are_all_axes_auto else None


def sharded_like(state: jax.Array, param: Any) -> jax.Array:
    """Under jit, new zeros depend on nothing, and would be replicated."""
    if _automatic_mesh(param) is None:
        return state
    never = lax.optimization_barrier(jnp.array(False))
    return jnp.where(never, param.astype(state.dtype), state)


def spread_rows(function: Callable[..., Any], *trees: Any) -> Any:
    """Calls `function`, which treats the rows of its arguments apart, on a share of them on each
    device. Every device gets the whole result."""
    example = jax.tree.leaves(trees)[0]
    meshes = map(_automatic_mesh, jax.tree.leaves(trees))
    mesh, rows = next((mesh for mesh in meshes if mesh is not None), None), len(example)
    if mesh is None or rows == 1:  # the compiler shares out the products of a lone row
        return function(*trees)
    padded = jax.tree.map(
        lambda x: jnp.pad(x, [(0, -rows % mesh.size), *[(0, 0)] * (x.ndim - 1)]), trees
    )
    split, everywhere = jax.P(mesh.axis_names), jax.NamedSharding(mesh, jax.P())
    results = jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)(
        *padded
    )
    return jax.tree.map(lambda x: lax.with_sharding_constraint(x, everywhere)[:rows], results)
