"""Norms that neither overflow nor divide by zero, and the random numbers that they use."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernels_pallas.elementwise.indexing import box_indices
from kernels_pallas.elementwise.noise import Key, buffer_noise, element_hash

NORM_FLOOR = 1e-8
PROBES = 32
_ITERATIONS = 5


def normal(key: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Standard normal noise that, unlike `jax.random`'s, depends on no global flag."""
    words = Key.from_array(key)
    index = box_indices(words.origin(huge=False), shape, shape)
    # A layer has far fewer than 2³² elements, so its first one's high word serves for all.
    bits = buffer_noise(element_hash(words, index._replace(high=words.origin_high)), 0) >> 9
    uniform = (bits.astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-22 - 1
    return math.sqrt(2) * lax.erf_inv(uniform.astype(dtype))


def spectral_lower_bound(
    multiply: Callable[[jax.Array], jax.Array], largest_entry: jax.Array, probes: jax.Array
) -> jax.Array:
    """Bounds ‖A‖₂ from below by power iteration on each row of `probes`.

    A is symmetric or skew, and `multiply(rows)` is `rows @ A`.
    """
    scale = jnp.maximum(largest_entry, NORM_FLOOR)

    def iterate(_: int, rows: jax.Array) -> jax.Array:
        lengths = jnp.linalg.norm(rows, axis=1, keepdims=True)
        return multiply(rows / jnp.maximum(lengths, NORM_FLOOR)) / scale

    rows = lax.fori_loop(0, _ITERATIONS, iterate, probes)
    return scale * jnp.max(jnp.linalg.norm(rows, axis=1))
