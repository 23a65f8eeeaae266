"""Runs a body as plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from kernels_pallas.elementwise.body import Body, Operands, Results, SharedScalars, Step
from kernels_pallas.elementwise.indexing import Index, box_indices, is_huge
from kernels_pallas.elementwise.noise import Key, element_hash

_COPIES_MATTER_FROM = 2**16  # elements

Shape = tuple[int, ...]


def run_at(body: Body, scalars: jax.Array, key: Key, index: Index, operands: Operands) -> Results:
    """Runs `body` on elements with the given indices, with which the key's words broadcast."""
    return body(list(scalars), element_hash(key, index), operands, differentiable=True)


def _run_box(
    body: Body, whole: Shape, scalars: jax.Array, words: jax.Array, operands: Operands
) -> Results:
    key = Key.from_array(words)
    index = box_indices(key.origin(is_huge(whole)), operands.source.shape, whole)
    return run_at(body, scalars, key, index, operands)


def _run_weight_first(
    body: Step, whole: Shape, scalars: jax.Array, key: jax.Array, operands: Operands
) -> Results:
    """Finishes the weight before it touches the moments.

    On a CPU, XLA makes a loop for each output and copies every donated input that two loops
    read: 6 bytes a parameter for Adam, at three times the time. It drops an optimization
    barrier too early to help, but cannot see through a conditional.
    """
    value, scalars = lax.cond(
        scalars[SharedScalars._fields.index("active")] != 0,
        lambda: (_run_box(body, whole, scalars, key, operands).value, scalars),
        lambda: (
            jnp.zeros_like(operands.weight) if body.emits_update else operands.weight,
            jnp.zeros_like(scalars),
        ),
    )
    return Results(value, _run_box(body, whole, scalars, key, operands).moments)


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(
    body: Body, whole: Shape, scalars: jax.Array, key: jax.Array, operands: Operands
) -> Results:
    """Runs `body` on arrays of shape `whole`, or on a shard of such arrays."""
    plain = functools.partial(_run_box, body, whole)
    if isinstance(body, Step) and operands.moments and operands.source.size >= _COPIES_MATTER_FROM:
        ordered = functools.partial(_run_weight_first, body, whole)
        return lax.platform_dependent(scalars, key, operands, cpu=ordered, default=plain)
    return plain(scalars, key, operands)
