"""The byte of `error_feedback="int8"`, which with a 16-bit weight makes a master weight of 24 bits.

The weight that the model sees must be rounded stochastically, or a short run at a low rate would
move none. With new noise at each step, its error could lie a whole ulp to either side, and a byte
would hold only 7 bits of that. So each element always gets the same noise, its *dither*, which
follows from its index alone. The error then spans one ulp, and the byte holds 8 bits of it.

A byte of zero means no error.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernels_pallas.formats import rounding
from kernels_pallas.formats.coded import bits_of, from_bits

DTYPE = np.dtype(np.uint8)

_GOLDEN_RATIO = np.uint32(0x9E3779B1)  # whose multiples spread evenly over any run of indices
_SIGN = np.int32(-(2**31))


def _dither(index: Any, dropped: int) -> jax.Array:
    """In the highest 8 of so many dropped bits. `index` is the low word of the element's."""
    return (index * _GOLDEN_RATIO >> np.uint32(32 - dropped)) & np.uint32(0xFF << dropped - 8)


def split(master: jax.Array, noise: Any, index: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """The weight and the byte of a float32 value, which `noise` rounds to 24 bits."""
    dropped = rounding.dropped_bits(dtype)
    added = rounding.noise_for(
        master, _dither(index, dropped) + (noise >> np.uint32(40 - dropped)), dtype
    )
    noisy = rounding.unrounded(master, dtype) + added
    byte = (noisy ^ added) >> np.uint32(dropped - 8) & np.uint32(0xFF)
    return rounding.truncated(master, noisy, dtype), byte.astype(DTYPE)


def joined(weight: jax.Array, byte: jax.Array, index: Any) -> jax.Array:
    """The float32 master weight. Any byte goes with any weight, as the user may have changed it."""
    dtype, wide = weight.dtype, weight.astype(jnp.float32)
    dropped = rounding.dropped_bits(dtype)
    dither = lax.bitcast_convert_type(_dither(index, dropped), jnp.int32)
    below = (byte.astype(jnp.int32) << np.int32(dropped - 8)) ^ dither
    if dtype == jnp.bfloat16:
        master = from_bits((bits_of(wide) | below) - dither)
        return jnp.where(master == master, master, wide)  # The bits just below zero's are NaN.
    lifted = from_bits(bits_of(rounding.lifted(jnp.abs(wide), dtype)) + below - dither)
    size = jnp.minimum(
        lifted - np.float32(jnp.finfo(dtype).smallest_normal), lifted * np.float32(0.5)
    )
    master = from_bits(bits_of(jnp.maximum(size, np.float32(0))) | (bits_of(wide) & _SIGN))
    return jnp.where(jnp.abs(wide) < np.inf, master, wide)
