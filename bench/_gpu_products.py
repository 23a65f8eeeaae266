"""Gives the matrix products of Muon and PSGD in JAX the precisions that they have on a GPU."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax
from jax import lax

from jax_opt._matrix import products

_BFLOAT16_BITS, _TF32_BITS = 7, 10


def _rounded(x: jax.Array, mantissa_bits: int) -> jax.Array:
    """XLA may drop a pair of casts, and must keep this."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=mantissa_bits)


def _in_tf32(a: jax.Array, b: jax.Array) -> jax.Array:
    return products.in_float32(_rounded(a, _TF32_BITS), _rounded(b, _TF32_BITS))


def _in_bfloat16(a: jax.Array, b: jax.Array) -> jax.Array:
    sums = products.in_float32(_rounded(a, _BFLOAT16_BITS), _rounded(b, _BFLOAT16_BITS))
    return _rounded(sums, _BFLOAT16_BITS)


@contextlib.contextmanager
def gpu_products() -> Iterator[None]:
    """JAX's caches are cleared on the way in and out, since they hold traces of the products."""
    jax.clear_caches()
    try:
        with mock.patch.multiple(products, in_tf32=_in_tf32, in_bfloat16=_in_bfloat16):
            yield
    finally:
        jax.clear_caches()
