"""Runs a body as plain JAX."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from kernels_pallas.elementwise.body import Body, SharedScalars, Step
from kernels_pallas.elementwise.indexing import Index, box_indices, factor_places, is_huge
from kernels_pallas.elementwise.noise import Key, element_hash
from kernels_pallas.elementwise.operands import Operands, Results
from kernels_pallas.formats import coded

_COPIES_MATTER_FROM = 2**16  # elements
_CHUNK = 2**14
_ACTIVE = SharedScalars._fields.index("active")

Shape = tuple[int, ...]


def run_at(body: Body, scalars: jax.Array, key: Key, index: Index, operands: Operands) -> Results:
    """Runs `body` on elements with the given indices, with which the key's words broadcast."""
    hashed = element_hash(key, index)
    if not operands.scales:
        return body(list(scalars), hashed, operands, differentiable=True)
    factors = (jnp.broadcast_to(x, operands.source.shape) for x in operands.factors)
    grouped = operands._replace(factors=tuple(factors)).in_groups(lambda x: x[..., None])
    results = body(list(scalars), coded.in_groups(hashed), grouped, differentiable=True)
    return results.map(coded.out_of_groups)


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
        scalars[_ACTIVE] != 0,
        lambda: (_run_box(body, whole, scalars, key, operands).value, scalars),
        lambda: (
            jnp.zeros_like(operands.weight) if body.emits_update else operands.weight,
            jnp.zeros_like(scalars),
        ),
    )
    return _run_box(body, whole, scalars, key, operands)._replace(value=value)


def _as_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x


def _viewed_as(bits: Any, like: Any) -> Any:
    return jax.tree.map(
        lambda x, each: x if x.dtype == each.dtype else x.view(each.dtype), bits, like
    )


def _run_in_chunks(body: Step, scalars: jax.Array, words: jax.Array, operands: Operands) -> Results:
    """Runs `body` on whole arrays with coded moments, that lie on one CPU.

    XLA keeps the float32 moments in memory between a group's maximum and its codes. A loop bounds
    that, and keeps them in the cache.
    """
    key, size, active = Key.from_array(words), operands.source.size, scalars[_ACTIVE] != 0
    # XLA would widen a whole bfloat16 array to slice it, so the loop carries integers.
    flat = operands._replace(factors=()).map(lambda x: _as_bits(x).ravel())

    def factors_at(places: jax.Array) -> tuple[jax.Array, ...]:
        if not operands.factors:
            return ()
        rows, columns = operands.factors
        pairs = zip(
            (rows, columns),
            factor_places(places, size // columns.size, size // rows.size),
            strict=True,
        )
        return tuple(x.ravel().at[at].get(mode="promise_in_bounds") for x, at in pairs)

    def run_chunk(length: int, start: Any, held: Results) -> Results:
        weight = held.value if body.overwrites_weight else flat.weight
        now = zip(held._replace(value=weight).flat, flat.spans[1:], strict=True)
        old = held.like(lax.dynamic_slice_in_dim(x, start // n, length // n) for x, n in now)

        def work() -> Results:
            # Sliced in here, the source needs no copy as integers.
            source = lax.dynamic_slice_in_dim(operands.source.ravel(), start, length)
            places = lax.iota(jnp.uint32, length) + jnp.uint32(start)
            weight, moments = _viewed_as(old, operands.kept)
            chunk = Operands(source, weight, moments, factors=factors_at(places))
            index = key.origin(False).plus(Index(places))
            return run_at(body, scalars, key, index, chunk).map(_as_bits)

        unchanged = jnp.zeros_like(old.value) if body.emits_update else old.value
        # The conditional keeps XLA from reading the whole arrays in the loops that write them.
        results = lax.cond(active, work, lambda: old._replace(value=unchanged))
        return held.like(
            lax.dynamic_update_slice_in_dim(x, new, start // span, 0)
            for x, new, span in zip(held.flat, results.flat, flat.spans[1:], strict=True)
        )

    held = flat.kept._replace(value=jnp.zeros_like(flat.weight)) if body.emits_update else flat.kept
    held = lax.fori_loop(0, size // _CHUNK, lambda n, x: run_chunk(_CHUNK, n * _CHUNK, x), held)
    if size % _CHUNK:
        held = run_chunk(size % _CHUNK, size - size % _CHUNK, held)
    held = _viewed_as(held, operands.kept)
    return jax.tree.map(lambda x, like: x.reshape(like.shape), held, operands.kept)


@functools.partial(jax.jit, static_argnums=(0, 1, 5))
def run(
    body: Body,
    whole: Shape,
    scalars: jax.Array,
    key: jax.Array,
    operands: Operands,
    is_local: bool = False,
) -> Results:
    """Runs `body` on arrays of shape `whole`, or on a shard of such arrays. `is_local` says that
    the compiler will not shard them."""
    plain = functools.partial(_run_box, body, whole)
    if isinstance(body, Step) and operands.moments and operands.source.size >= _COPIES_MATTER_FROM:
        ordered = functools.partial(_run_weight_first, body, whole)
        can_chunk = operands.scales and is_local and not body.source_format
        if can_chunk and math.prod(whole) == operands.source.size < 2**31:
            ordered = functools.partial(_run_in_chunks, body)
        return lax.platform_dependent(scalars, key, operands, cpu=ordered, default=plain)
    return plain(scalars, key, operands)
