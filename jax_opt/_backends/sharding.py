"""Finds the mesh of a traced array, and guides the compiler in sharding plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning


def mesh_of(arrays: Any) -> Any:
    """The mesh of a tree of arrays, or the one in use. It is empty if neither is known."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def varying_axes(arrays: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any of the arrays may differ."""
    types = map(jax.typeof, jax.tree.leaves(arrays))
    return frozenset().union(*(each.manual_axis_type.varying for each in types))


def varying_like(arrays: Any, others: Any) -> Any:
    """The same arrays, each marked as differing along those axes wherever `others` may."""

    def cast(x: jax.Array) -> jax.Array:
        missing = varying_axes(others) - varying_axes(x)
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    return jax.tree.map(cast, arrays)


def is_local(arrays: Any) -> bool:
    """Whether a kernel may take the arrays as they are.

    Tracing cannot see automatic shardings, so without a mesh several devices are enough for no.
    """
    mesh = mesh_of(arrays)
    if mesh.empty:
        return jax.device_count() == 1
    return mesh.are_all_axes_manual or (mesh.size == 1 and mesh.are_all_axes_auto)


def _vmap_holds_an_axis(mesh: Any) -> bool:
    """A vmap over an explicitly sharded batch takes that axis away, and only shard_map tells."""
    if not mesh.explicit_axes:
        return False
    nothing = jax.shard_map(
        lambda: (), mesh=mesh, in_specs=(), out_specs=(), axis_names=set(mesh.explicit_axes)
    )
    try:
        jax.eval_shape(nothing)
    except ValueError:
        return True
    return False


def is_simple(arrays: Any) -> bool:
    """Whether the arrays have one mesh with one kind of axis, and agree along manual ones."""
    meshes = {jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)}
    return (
        sum(not mesh.empty for mesh in meshes) <= 1
        and len(set(mesh_of(arrays).axis_types)) <= 1
        and not varying_axes(arrays)
        and not _vmap_holds_an_axis(mesh_of(arrays))
    )


def placed_like(x: jax.Array, model: jax.Array) -> jax.Array:
    """`x`, sharded along the explicit axes as `model` is."""
    ours, wanted = jax.typeof(x).sharding, jax.typeof(model).sharding
    if ours.spec == wanted.spec:
        return x
    return jax.reshard(x, jax.NamedSharding(mesh_of((model, x)), wanted.spec))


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


def automatic_mesh(example: Any) -> Any:
    """The mesh of a traced array, if the compiler shards it over several devices."""
    if not isinstance(example, jax.core.Tracer):
        return None
    mesh = mesh_of(example)
    return mesh if mesh.size > 1 and mesh.are_all_axes_auto else None


def partitioned(whole: Callable[..., Any], plan: Callable[..., Any], rule: Any) -> Any:
    """`whole`, for shardings that are known only when the program is compiled. From the mesh and
    the operands, `plan` gives the function of each device's shards, the shardings of its results,
    and those of its operands."""

    def partition(mesh: Any, operands: Any, _: Any) -> Any:
        of_shards, *shardings = plan(mesh, operands)

        def local(*shards: Any) -> Any:
            # This is traced at compile time, under the caller's mesh, which must not reach it.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return of_shards(*shards)

        return mesh, local, *shardings

    call = custom_partitioning(whole)
    call.def_partition(
        partition, infer_sharding_from_operands=lambda *x: partition(*x)[2], sharding_rule=rule
    )
    return call


@jax.custom_batching.custom_vmap
def _taking_shardings(new: list[jax.Array], old: list[jax.Array]) -> list[jax.Array]:
    def plan(_: Any, operands: Any) -> Any:
        wanted = [x.sharding for x in operands[1]]
        return lambda new, _: new, wanted, (wanted, wanted)

    def axes(side: str) -> str:
        each = (" ".join(f"{side}{row}_{i}" for i in range(x.ndim)) for row, x in enumerate(new))
        return ", ".join(each)

    rule = f"{axes('new')}, {axes('old')} -> {axes('old')}"
    return partitioned(lambda new, _: new, plan, rule)(new, old)


# Neither a batch nor a derivative can pass through a partitioned call, so they go around it.
_taking_shardings.def_vmap(lambda _, is_batched, new, old: (new, is_batched[0]))
_differentiably = jax.custom_jvp(lambda new, old: _taking_shardings(new, old))
_differentiably.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


def keeping_shardings(new: Any, old: Any) -> Any:
    """`new`, sharded along automatic axes as `old` is. Left alone, the compiler may give a result
    the sharding of anything that it was computed with."""
    flat, treedef = jax.tree.flatten(new)
    models = jax.tree.leaves(old)
    rows = [i for i, x in enumerate(models) if x.size > 1 and automatic_mesh(x) is not None]
    if rows and is_simple(models):
        kept = _differentiably([flat[i] for i in rows], [models[i] for i in rows])
        for row, x in zip(rows, kept, strict=True):
            flat[row] = x
    return jax.tree.unflatten(treedef, flat)


def sharded_like(state: jax.Array, param: Any) -> jax.Array:
    """Makes new state depend on its parameter, so that the compiler shards it alike. Under jit,
    zeros that depend on nothing would be replicated."""
    if automatic_mesh(param) is None:
        return state
    never = lax.optimization_barrier(jnp.array(False))
    return jnp.where(never, param.astype(state.dtype), state)


def zeros_like(param: jax.Array, dtype: Any) -> jax.Array:
    return sharded_like(jnp.zeros_like(param, dtype), param)
