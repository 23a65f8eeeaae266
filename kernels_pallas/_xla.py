"""Runs a body as plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernels_pallas import _rounding
from kernels_pallas._bodies import Arrays, Body, Step
from kernels_pallas._indexing import whole_index
from kernels_pallas._noise import element_hash
from kernels_pallas._rules import Scalars

_COPIES_MATTER_FROM = 2**16  # elements


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _store(x: jax.Array, noise: _rounding.Noise, dtype: np.dtype) -> jax.Array:
    return _rounding.store(x, noise, dtype)


@_store.defjvp
def _differentiate_as_cast(
    dtype: np.dtype, primals: Arrays, tangents: Arrays
) -> tuple[jax.Array, jax.Array]:
    # The expected result is x itself, while the bit operations have derivative zero.
    return _store(primals[0], primals[1], dtype), tangents[0].astype(dtype)


def run_at(
    body: Body, scalars: jax.Array, key: jax.Array, index: jax.Array, inputs: Arrays
) -> Arrays:
    """Runs `body` on elements with the given indices; `key[..., 0]` broadcasts with them."""
    hashed = element_hash((key[..., 0], key[..., 1]), index)
    return body(list(scalars), hashed, inputs, _store)


def _run_whole(body: Body, scalars: jax.Array, key: jax.Array, inputs: Arrays) -> Arrays:
    return run_at(body, scalars, key, whole_index(inputs[0].shape), inputs)


def _run_weight_first(body: Step, scalars: jax.Array, key: jax.Array, inputs: Arrays) -> Arrays:
    """Finishes the weight before it touches the moments.

    On a CPU, XLA makes a loop for each output and copies every donated input that two loops
    read: 6 bytes a parameter for Adam, at three times the time. It drops an optimization
    barrier too early to help, but cannot see through a conditional.
    """
    weight, scalars = lax.cond(
        Scalars(*scalars).active != 0,
        lambda: (_run_whole(body, scalars, key, inputs)[0], scalars),
        lambda: (
            jnp.zeros_like(inputs[1]) if body.emits_update else inputs[1],
            jnp.zeros_like(scalars),
        ),
    )
    return weight, *_run_whole(body, scalars, key, inputs)[1:]


@functools.partial(jax.jit, static_argnums=0)
def run(body: Body, scalars: jax.Array, key: jax.Array, inputs: Arrays) -> Arrays:
    """Runs `body` on whole arrays."""
    plain = functools.partial(_run_whole, body)
    if not isinstance(body, Step) or len(inputs) == 2 or inputs[0].size < _COPIES_MATTER_FROM:
        return plain(scalars, key, inputs)
    ordered = functools.partial(_run_weight_first, body)
    return lax.platform_dependent(scalars, key, inputs, cpu=ordered, default=plain)
