"""The plain format: one floating-point array of the parameter's shape."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.formats import rounding

DTYPES = tuple(jnp.dtype(name) for name in ("bfloat16", "float16", "float32", "float64"))
"""What weights, gradients and moments may be stored as."""


def compute_dtype(dtype: jax.typing.DTypeLike) -> np.dtype:
    """The dtype in which a parameter of `dtype` is stepped."""
    return jnp.dtype("float64" if jnp.dtype(dtype) == jnp.float64 else "float32")


@dataclasses.dataclass(frozen=True)
class Plain:
    """Values of one dtype, rounded stochastically if that has fewer than 32 bits."""

    dtype: np.dtype
    # JAX's own compiler can carry a derivative through a rounding. Kernels have no need to.
    differentiable: bool = False

    @property
    def is_narrow(self) -> bool:
        return self.dtype in rounding.NARROW_DTYPES

    def decode(self, stored: jax.Array, wide: np.dtype) -> jax.Array:
        return stored.astype(wide)

    def encode(self, value: jax.Array, noise: rounding.Noise) -> jax.Array:
        if not self.is_narrow:
            return value.astype(self.dtype)
        return (_round_as_a_cast if self.differentiable else _round)(value, noise, self.dtype)


def _round(value: jax.Array, noise: rounding.Noise, dtype: np.dtype) -> jax.Array:
    return rounding.round_with_noise(rounding.to_float32(value), noise, dtype)


_round_as_a_cast = jax.custom_jvp(_round, nondiff_argnums=(2,))


@_round_as_a_cast.defjvp
def _differentiate(
    dtype: np.dtype, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # The expected result is the value itself, while the bit operations have derivative zero.
    return _round_as_a_cast(*primals, dtype), tangents[0].astype(dtype)
