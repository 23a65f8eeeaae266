"""Sees a convolution's kernel as a matrix, since its groups of codes run across several axes.

The elements keep their row-major order, and so their noise. The kernel may be sharded in any way.
Where its shards might split a group, each device gathers whole rows for the length of the step.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_opt._backends.sharding import automatic_mesh, keeping_shardings, placed_like
from kernels_pallas.elementwise.operands import Operands, Results, Stored, values_of
from kernels_pallas.formats import coded


def is_kernel(shape: tuple[int, ...]) -> bool:
    """Whether the rows of a coded leaf are more than its last axis."""
    return coded.rows_shape(shape) != shape


def shard_count(mesh: Any, axes: Any) -> int:
    """Into how many parts one entry of a spec cuts its axis."""
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))


def _with_whole_rows(x: jax.Array, leaf: jax.Array) -> jax.Array:
    """Tracing cannot see an automatic sharding, and so cannot tell whether it splits a group."""
    if (mesh := automatic_mesh(leaf)) is None:
        return x
    by_outputs = jax.NamedSharding(mesh, jax.P(jax.P.UNCONSTRAINED, None))
    return lax.with_sharding_constraint(x, by_outputs)


def _reshaped(x: jax.Array, shape: tuple[int, ...], *spec: Any) -> jax.Array:
    """`spec` is that of the leading axes, both before and after."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x.reshape(shape)
    wanted = jax.NamedSharding(sharding.mesh, jax.P(*spec))
    return jnp.reshape(jax.reshard(x, wanted), shape, out_sharding=wanted)


def as_rows(x: jax.Array) -> jax.Array:
    """An array of a coded leaf's shape, with whole groups in each shard of its last axis."""
    if not is_kernel(x.shape):
        return x
    shape, sharding = coded.rows_shape(x.shape), jax.typeof(x).sharding
    outputs, inputs = sharding.spec[:2]
    is_whole = shape[1] % (shard_count(sharding.mesh, inputs) * coded.GROUP) == 0
    return _reshaped(x, shape, outputs, inputs if is_whole else None)


def from_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    """The inverse of `as_rows`."""
    if x.shape == like.shape:
        return x
    return placed_like(_reshaped(x, like.shape, *jax.typeof(x).sharding.spec), like)


def operands_as_rows(leaf: Operands) -> Operands:
    def matrix(slot: Any) -> Any:
        values = _with_whole_rows(as_rows(values_of(slot)), leaf.model)
        return slot._replace(values=values) if type(slot) is Stored else values

    return leaf._replace(
        source=matrix(leaf.source),
        weight=matrix(leaf.weight),
        moments=tuple(map(matrix, leaf.moments)),
        factors=tuple(x.reshape(len(x), -1) for x in leaf.factors),
    )


def results_from_rows(
    results: Sequence[Results], kernels: dict[int, Operands], allows_custom_calls: bool
) -> dict[int, Results]:
    """Those of the results that belong to `kernels`, in their shapes and shardings again."""

    def restore(new: jax.Array, old: jax.Array) -> jax.Array:
        return from_rows(_with_whole_rows(new, old), old)

    old = {i: leaf.kept for i, leaf in kernels.items()}
    restored = jax.tree.map(restore, {i: results[i] for i in kernels}, old)
    if allows_custom_calls:  # a kernel whose rows were gathered might stay so
        restored = keeping_shardings(restored, old)
    # Code that decodes the result could pass back a sharding that JAX's partitioner cannot read.
    for i, each in restored.items():
        scales = (_with_whole_rows(x, kernels[i].model) for x in each.scales)
        restored[i] = each.like([*each.flat[: 1 + len(each.moments)], *scales])
    return restored


def scales_sharding(sharding: Any, shape: tuple[int, ...]) -> Any:
    """That of the scales of a leaf with this sharding. A kernel's are cut by its outputs alone."""
    if isinstance(sharding, jax.NamedSharding) and is_kernel(shape):
        return sharding.update(spec=jax.P(*sharding.spec[:1]))
    return sharding


def placed_as_scales(scales: jax.Array, leaf: jax.Array) -> jax.Array:
    """`scales`, sharded as `scales_sharding` says. `leaf` may be traced."""
    if not is_kernel(leaf.shape):
        return scales
    if automatic_mesh(leaf) is not None:
        return _with_whole_rows(scales, leaf)
    sharding = jax.typeof(leaf).sharding
    return (
        jax.reshard(scales, scales_sharding(sharding, leaf.shape)) if any(sharding.spec) else scales
    )
