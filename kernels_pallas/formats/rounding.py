"""Stochastic rounding, on the bits: add noise below the last kept place, then truncate.

Integer arithmetic gives the same result on every device, keeps the subnormals that a CPU
would flush, and cannot be optimised away as a pair of casts can.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

NARROW_DTYPES = tuple(
    jnp.dtype(name) for name in ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
)

HALFWAY = np.uint32(1 << 31)
"""The noise that rounds to nearest, ties away from zero."""

_SIGN = np.uint32(0x80000000)
_MAGNITUDE = np.uint32(0x7FFFFFFF)
_INFINITY = np.uint32(0x7F800000)
_QUIET = np.uint32(0x00400000)
_MANTISSA_BITS = 23
_FLOAT32 = np.finfo(np.float32)

Noise = jax.Array | np.uint32


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _code(value: float, dtype: np.dtype) -> np.uint32:
    """The bit pattern of a constant."""
    return np.uint32(np.array(value).astype(dtype).view(f"uint{8 * dtype.itemsize}"))


def lifted(magnitude: jax.Array, dtype: np.dtype) -> jax.Array:
    """Doubles a normal value of `dtype` and lifts a subnormal one into the binade below those, so
    that one subtraction turns the bits of either into its code, with the dropped bits below."""
    return magnitude + jnp.maximum(magnitude, np.float32(jnp.finfo(dtype).smallest_normal))


def dropped_bits(dtype: np.dtype) -> int:
    return _MANTISSA_BITS - jnp.finfo(dtype).nmant


def noise_for(x: jax.Array, noise: Noise, dtype: np.dtype) -> Noise:
    """What to add to `x`, of noise that fills the dropped bits."""
    if dtype != jnp.bfloat16:
        return noise
    # Without noise, truncation saturates finite values and keeps inf and quiet NaN.
    return jnp.where(is_in_range(x), noise, jnp.zeros_like(x, jnp.uint32))


def is_in_range(x: jax.Array) -> jax.Array:
    return jnp.abs(x) < np.float32(jnp.finfo(jnp.bfloat16).max)


def unrounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The code of `x` in `dtype`, above its dropped bits. Only bfloat16's has the sign."""
    if dtype == jnp.bfloat16:
        return _bits(x)
    clamped = jnp.minimum(jnp.abs(x), np.float32((info := jnp.finfo(dtype)).max))
    return _bits(lifted(clamped, dtype)) - np.float32(info.smallest_normal).view(np.uint32)


def truncated(x: jax.Array, noisy: jax.Array, dtype: np.dtype) -> jax.Array:
    """The rounded value, given its `unrounded` code with the noise added."""
    code = noisy >> dropped_bits(dtype)
    if dtype != jnp.bfloat16:
        code = jnp.where(jnp.abs(x) == np.inf, _code(np.inf, dtype), code)
        code = jnp.where(jnp.abs(x) <= np.inf, code, _code(np.nan, dtype))
        code = code | ((_bits(x) & _SIGN) >> (32 - 8 * dtype.itemsize))
    return lax.bitcast_convert_type(code.astype(f"uint{8 * dtype.itemsize}"), dtype)


def round_with_noise(x: jax.Array, noise: Noise, dtype: DTypeLike) -> jax.Array:
    """Rounds float32 `x` to one of `NARROW_DTYPES` with the high bits of uint32 `noise`.

    NaNs must be quiet, as every result of arithmetic is: see `quiet_nans`.
    """
    dtype = jnp.dtype(dtype)
    added = noise_for(x, noise >> (32 - dropped_bits(dtype)), dtype)
    return truncated(x, unrounded(x, dtype) + added, dtype)


def quiet_nans(x: jax.Array) -> jax.Array:
    """Sets the top payload bit of each float32 NaN, so that truncation cannot make it inf."""
    bits = _bits(x)
    quiet = jnp.where((bits & _MAGNITUDE) > _INFINITY, bits | _QUIET, bits)
    return lax.bitcast_convert_type(quiet, jnp.float32)


def to_float32(x: jax.Array) -> jax.Array:
    """Like a cast, but a finite float64 stays finite and is never flushed to zero."""
    if x.dtype != jnp.float64:
        return x.astype(jnp.float32)
    magnitude = jnp.abs(x)
    subnormal = magnitude < float(_FLOAT32.smallest_normal)
    lifted = jnp.where(subnormal, magnitude + float(_FLOAT32.smallest_normal), magnitude)
    lifted = jnp.where(lifted < np.inf, jnp.minimum(lifted, float(_FLOAT32.max)), lifted)
    bits = _bits(lifted.astype(jnp.float32))
    bits = jnp.where(subnormal, bits - np.uint32(1 << _MANTISSA_BITS), bits)
    return lax.bitcast_convert_type(jnp.where(jnp.signbit(x), bits | _SIGN, bits), jnp.float32)


def widen(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Like a cast to a wider type, but bfloat16 subnormals reach float64 unflushed."""
    if x.dtype != jnp.bfloat16 or jnp.dtype(dtype) != jnp.float64:
        return x.astype(dtype)
    code = lax.bitcast_convert_type(x, jnp.uint16)
    subnormal = (code & 0x7F).astype(dtype) * float(jnp.finfo(x.dtype).smallest_subnormal)
    subnormal = jnp.where(code >> 15 == 1, -subnormal, subnormal)
    return jnp.where(code & 0x7F80 == 0, subnormal, x.astype(dtype))
