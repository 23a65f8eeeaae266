"""Runs a body as plain JAX."""

import functools

import jax
import numpy as np

from kernels_pallas import _rounding
from kernels_pallas._bodies import Arrays, Body
from kernels_pallas._indexing import whole_index
from kernels_pallas._noise import element_hash


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _store(x: jax.Array, noise: _rounding.Noise, dtype: np.dtype) -> jax.Array:
    return _rounding.store(x, noise, dtype)


@_store.defjvp
def _differentiate_as_cast(dtype: np.dtype, primals: Arrays, tangents: Arrays) -> Arrays:
    # The expected result is x itself, while the bit operations have derivative zero.
    return _store(primals[0], primals[1], dtype), tangents[0].astype(dtype)


def run_at(
    body: Body, scalars: jax.Array, key: jax.Array, index: jax.Array, inputs: Arrays
) -> Arrays:
    """Runs `body` on elements with the given indices; `key[..., 0]` broadcasts with them."""
    hashed = element_hash((key[..., 0], key[..., 1]), index)
    return body(list(scalars), hashed, inputs, _store)


@functools.partial(jax.jit, static_argnums=0)
def run(body: Body, scalars: jax.Array, key: jax.Array, inputs: Arrays) -> Arrays:
    """Runs `body` on whole arrays."""
    return run_at(body, scalars, key, whole_index(inputs[0].shape), inputs)
