"""The plain format: one floating-point array of the parameter's shape."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.formats import rounding

DTYPES = tuple(jnp.dtype(name) for name in ("bfloat16", "float16", "float32", "float64"))
"""What weights, gradients and moments may be stored as."""


def compute_dtype(dtype: jax.typing.DTypeLike) -> np.dtype:
    """The dtype in which a parameter of `dtype` is stepped."""
    return jnp.dtype("float64" if jnp.dtype(dtype) == jnp.float64 else "float32")


def encode(value: jax.Array, noise: rounding.Noise, dtype: np.dtype, differentiable: bool) -> Any:
    """Rounds stochastically if `dtype` has fewer than 32 bits. JAX's own compiler can carry a
    derivative through that, and kernels have no need to."""
    if dtype not in rounding.NARROW_DTYPES:
        return value.astype(dtype)
    return (_round_as_a_cast if differentiable else _round)(value, noise, dtype)


def _round(value: jax.Array, noise: rounding.Noise, dtype: np.dtype) -> jax.Array:
    return rounding.round_with_noise(rounding.to_float32(value), noise, dtype)


_round_as_a_cast = jax.custom_jvp(_round, nondiff_argnums=(2,))


@_round_as_a_cast.defjvp
def _differentiate(
    dtype: np.dtype, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # The expected result is the value itself, while the bit operations have derivative zero.
    return _round_as_a_cast(*primals, dtype), tangents[0].astype(dtype)
