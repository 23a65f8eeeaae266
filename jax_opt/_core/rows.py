"""Sees a convolution's kernel as a matrix, since its groups of codes run across several axes.

The elements keep their row-major order, and so their noise. The kernel may be sharded in any way.
Where its shards would split a group, each device gathers whole rows for the length of the step.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_opt._backends.sharding import automatic_mesh, placed_like
from kernels_pallas.elementwise.body import Operands, Results
from kernels_pallas.formats import coded


def is_kernel(shape: tuple[int, ...]) -> bool:
    """Whether the rows of a coded leaf are more than its last axis."""
    return coded.rows_shape(shape) != shape


def shard_count(mesh: Any, axes: Any) -> int:
    """Into how many parts one entry of a spec cuts its axis."""
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))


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
    return leaf._replace(
        source=as_rows(leaf.source),
        weight=as_rows(leaf.weight),
        moments=tuple(map(as_rows, leaf.moments)),
        factors=tuple(x.reshape(len(x), -1) for x in leaf.factors),
    )


def results_from_rows(results: Results, leaf: Operands) -> Results:
    if automatic_mesh(leaf.weight) is not None:  # explicit shardings are those of the old scales
        results = results._replace(
            scales=tuple(placed_as_scales(x, leaf.weight) for x in results.scales)
        )
    return jax.tree.map(from_rows, results, leaf.kept)


def scales_sharding(sharding: Any, shape: tuple[int, ...]) -> Any:
    """That of the scales of a leaf with this sharding. A kernel's are cut by its outputs alone."""
    if isinstance(sharding, jax.NamedSharding) and is_kernel(shape):
        return sharding.update(spec=jax.P(*sharding.spec[:1]))
    return sharding


def placed_as_scales(scales: jax.Array, leaf: jax.Array) -> jax.Array:
    """`scales`, sharded as `scales_sharding` says. `leaf` may be traced."""
    if not is_kernel(leaf.shape):
        return scales
    if (mesh := automatic_mesh(leaf)) is not None:
        by_outputs = jax.NamedSharding(mesh, jax.P(jax.P.UNCONSTRAINED, None))
        return lax.with_sharding_constraint(scales, by_outputs)
    sharding = jax.typeof(leaf).sharding
    return (
        jax.reshard(scales, scales_sharding(sharding, leaf.shape)) if any(sharding.spec) else scales
    )
