"""Applies the preconditioner to one tensor."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_opt._matrix import products
from jax_opt._matrix.method import Block, Layer

_RMS_FLOOR = 1e-7


def for_block(factors: Sequence[jax.Array], layer: Layer, block: Block) -> list[jax.Array]:
    """The factors for one block: the long axis's diagonal factor is cut to the block's chunk."""
    factors = list(factors)
    if layer.axis is not None:
        q, length = factors[layer.axis], block.momentum.shape[layer.axis]
        padded = jnp.pad(q, (0, layer.blocks * length - len(q)))
        factors[layer.axis] = padded.reshape(layer.blocks, length)[block.number]
    return factors


def _multiply_along(
    times: products.Product, matrix: jax.Array, x: jax.Array, axis: int
) -> jax.Array:
    if axis == x.ndim - 1:
        return times(x, matrix.T)  # the general form would transpose the result
    rows = jnp.moveaxis(x, axis, 0)
    return jnp.moveaxis(times(matrix, rows.reshape(len(rows), -1)).reshape(rows.shape), 0, axis)


def precondition(factors: Sequence[jax.Array], x: jax.Array, times: products.Product) -> jax.Array:
    """QᵀQ along every axis. Diagonal factors come first, in the pass that makes the operand of the
    first product."""
    for axis, q in sorted(enumerate(factors), key=lambda pair: pair[1].ndim):
        n = q.shape[0]
        if q.ndim == 1:
            x = x * jnp.square(q).reshape(n, *(1,) * (x.ndim - axis - 1))
        elif n * n < x.size:  # QᵀQ then costs less than a second product with x
            x = _multiply_along(times, times(q.T, q), x, axis)
        else:
            x = _multiply_along(times, q.T, _multiply_along(times, q, x, axis), axis)
    return x


def clip_factor(update_rms: jax.Array, max_update_rms: jax.Array) -> jax.Array:
    """The factor that brings an update's RMS down to the limit. A limit of 0 is no limit."""
    factor = jnp.minimum(max_update_rms / jnp.maximum(update_rms, _RMS_FLOOR), 1)
    return jnp.where(max_update_rms > 0, factor, 1)
