"""Applies the preconditioner to one tensor."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

_RMS_FLOOR = 1e-7


def _multiply_along(matrix: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    if axis == x.ndim - 1:
        return jnp.matmul(x, matrix.T)  # the general form would transpose the result
    return jnp.moveaxis(jnp.tensordot(matrix, x, (1, axis)), 0, axis)


def precondition(factors: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """QᵀQ along every axis."""
    for axis, q in enumerate(factors):
        n = q.shape[0]
        if q.ndim == 1:
            x = x * jnp.square(q).reshape(n, *(1,) * (x.ndim - axis - 1))
        elif n * n < x.size:  # QᵀQ then costs less than a second product with x
            x = _multiply_along(q.T @ q, x, axis)
        else:
            x = _multiply_along(q.T, _multiply_along(q, x, axis), axis)
    return x


def clip_factor(update_rms: jax.Array, max_update_rms: jax.Array) -> jax.Array:
    """What brings an update's RMS down to the limit. A limit of 0 is no limit."""
    factor = jnp.minimum(max_update_rms / jnp.maximum(update_rms, _RMS_FLOOR), 1)
    return jnp.where(max_update_rms > 0, factor, 1)
