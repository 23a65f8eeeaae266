"""Runs a body as plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from kernels_pallas.elementwise.body import SharedScalars, Step
from kernels_pallas.elementwise.indexing import Index, box_indices, is_huge
from kernels_pallas.elementwise.noise import Key, element_hash
from kernels_pallas.elementwise.operands import Operands, Results
from kernels_pallas.formats import coded

_COPIES_MATTER_FROM = 2**16  # elements
_ACTIVE = SharedScalars._fields.index("active")

Shape = tuple[int, ...]


def run_at(body: Step, scalars: jax.Array, key: Key, index: Index, operands: Operands) -> Results:
    """Runs `body` on elements with the given indices, with which the key's words broadcast."""
    hashed = element_hash(key, index)
    if body.rule.copies:  # Other rules mix the source in, which shards the noise as that is.
        hashed |= jnp.zeros_like(operands.model, jnp.uint32)
    if not operands.scales:
        return body(list(scalars), hashed, index.low, operands, differentiable=True)
    factors = (jnp.broadcast_to(x, operands.source.shape) for x in operands.factors)
    grouped = operands._replace(factors=tuple(factors)).in_groups(lambda x: x[..., None])
    hashed, low = coded.in_groups(hashed), coded.in_groups(index.low)
    results = body(list(scalars), hashed, low, grouped, differentiable=True)
    return results.map(coded.out_of_groups)


def _run_box(
    body: Step, whole: Shape, scalars: jax.Array, words: jax.Array, operands: Operands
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
        scalars[_ACTIVE] != 0,
        lambda: (_run_box(body, whole, scalars, key, operands).value, scalars),
        lambda: (
            jnp.zeros_like(operands.weight) if body.emits_update else operands.weight,
            jnp.zeros_like(scalars),
        ),
    )
    return _run_box(body, whole, scalars, key, operands)._replace(value=value)


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(
    body: Step, whole: Shape, scalars: jax.Array, key: jax.Array, operands: Operands
) -> Results:
    """Runs `body` on arrays of shape `whole`, or on a shard of such arrays."""
    plain = functools.partial(_run_box, body, whole)
    if operands.moments and operands.source.size >= _COPIES_MATTER_FROM:
        ordered = functools.partial(_run_weight_first, body, whole)
        return lax.platform_dependent(scalars, key, operands, cpu=ordered, default=plain)
    return plain(scalars, key, operands)
