"""Rotates a dense factor toward symmetry. A rotation on the left leaves QᵀQ as it is."""

import jax
import jax.numpy as jnp

from jax_opt._matrix.products import in_float32
from jax_opt._psgd._norms import NORM_FLOOR, spectral_lower_bound

_MAX_ANGLE = 1 / 8  # up to here, two terms of exp(aR) are close to a rotation


def rotate_toward_symmetry(q: jax.Array, probes: jax.Array) -> jax.Array:
    """One line search for the rotation exp(aR) that most increases the trace of Q."""

    skew = q.T - q
    norm = spectral_lower_bound(lambda rows: in_float32(rows, skew), jnp.max(jnp.abs(skew)), probes)
    skew = skew / jnp.maximum(norm, NORM_FLOOR)  # exactly zero for a symmetric Q
    first = in_float32(skew, q)
    second = in_float32(skew, first)
    slope, curvature = jnp.trace(first), jnp.trace(second)
    angle = jnp.where(curvature < 0, jnp.clip(-slope / curvature, 0, _MAX_ANGLE), _MAX_ANGLE)
    return q + angle * (first + angle / 2 * second)
