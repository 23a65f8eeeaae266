"""1 - βᵗ from the operations that every compiler rounds alike.

Libraries disagree about the last bit of `log1p` and `expm1`, and a step's bits must not depend on
which one derived its scalars.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernels_pallas.rules.rule import Product

_ROOT_TWO_BITS = np.float32(math.sqrt(2)).view(np.uint32)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_HALVINGS = 8
_NEGLIGIBLE_LOG = -24.0  # 1 - exp of this rounds to 1


def _series(x: jax.Array, coefficients: list[float], times: Product) -> jax.Array:
    """The sum of coefficients[i] * x ** (i + 1)."""
    total = times(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = times(x, total + coefficient)
    return total


def _log(x: jax.Array, times: Product) -> jax.Array:
    """The logarithm of x in [0, 1). x is doubled until it is near 1, where the series of atanh
    converges quickly."""
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.uint32)
    doublings = (_ROOT_TWO_BITS - bits) >> _MANTISSA_BITS
    scale = lax.bitcast_convert_type((doublings + _EXPONENT_BIAS) << _MANTISSA_BITS, jnp.float32)
    near_one = x * scale
    ratio = (near_one - 1) / (near_one + 1)
    tail = _series(ratio * ratio, [2 / 3, 2 / 5, 2 / 7, 2 / 9], times)
    return times(ratio, 2 + tail) - times(doublings.astype(jnp.float32), math.log(2))


def one_minus_power(beta: jax.Array, steps: jax.Array, times: Product) -> jax.Array:
    """1 - beta ** steps, for beta in [0, 1), without cancellation."""
    if beta.dtype == jnp.float64:  # no kernel steps these
        return -jnp.expm1(steps * jnp.log1p(beta - 1))
    small = jnp.maximum(steps * _log(beta, times), _NEGLIGIBLE_LOG) * 2.0**-_HALVINGS
    result = _series(small, [-1 / math.factorial(n) for n in range(1, 6)], times)
    for _ in range(_HALVINGS):  # from 1 - y to 1 - y²
        result = times(result, 2 - result)
    return result
