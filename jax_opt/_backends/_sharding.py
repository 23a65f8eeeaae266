"""Finds the mesh of a traced array, and guides the compiler in sharding plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def may_be_sharded(example: jax.Array) -> bool:
    """Tracing cannot see automatic shardings, so several devices are reason enough."""
    mesh = mesh_of(example)
    if mesh.empty:
        return jax.device_count() > 1
    return mesh.size > 1 and not mesh.are_all_axes_manual


def mesh_of(example: jax.Array) -> Any:
    mesh = jax.typeof(example).sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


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
    mesh = mesh_of(example)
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
