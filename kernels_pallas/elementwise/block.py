"""What one program of an elementwise Pallas kernel does, under either compiler.

A launch takes several leaves of one size. A program branches to its leaf only to load and to
store, so the body is compiled once however many leaves there are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.indexing import Gaps, Index, in_words, shard_indices
from kernels_pallas.elementwise.noise import Key, element_hash
from kernels_pallas.elementwise.operands import Operands, Results
from kernels_pallas.formats.coded import GROUP


class Kernel(NamedTuple):
    """What an elementwise kernel is compiled for, besides sizes and dtypes."""

    body: Step
    gaps: Gaps = ()
    huge: bool = False  # whether indices need their high word

    def indices(self, key: Key, positions: jax.Array) -> Index:
        return shard_indices(key.origin(self.huge), positions, in_words(self.gaps))


class Refs(NamedTuple):
    scalars: Any
    keys: Any  # flattened
    rows: Any  # each leaf's row of the keys
    operands: Sequence[Operands]  # of each leaf
    results: Sequence[Results]


def run_block(
    kernel: Kernel,
    refs: Refs,
    program: jax.Array,
    size: int,
    load: Callable[[Any, Any], jax.Array],
    store: Callable[[Any, Any, jax.Array], None],
    cast: Callable[[jax.Array], jax.Array] = lambda x: x,
) -> None:
    """`load(ref, window)` reads a block of `size` elements, and `cast` gives an array its layout.

    If anything is coded, the arrays have a row for each group. A scale is then spread over its
    row, since Mosaic has no axes of length 1.
    """
    shape = (size // GROUP, GROUP) if refs.operands[0].scales else (size,)
    lanes = cast(lax.broadcasted_iota(jnp.int32, shape, 0))
    if len(shape) > 1:
        lanes = lanes * GROUP + cast(lax.broadcasted_iota(jnp.int32, shape, 1))
    blocks = jnp.int32(refs.operands[0].source.shape[0] // len(lanes))
    leaf, block = lax.div(program, blocks), lax.rem(program, blocks)
    start, window = block * lanes.size, pl.ds(block * len(lanes), len(lanes))

    def over_rows(x: jax.Array) -> jax.Array:
        return cast(lax.broadcast_in_dim(x, lanes.shape, (0,)))

    def load_all(operands: Operands) -> Operands:
        return operands.map(lambda ref: load(ref, window))

    stored = lax.switch(leaf, [functools.partial(load_all, x) for x in refs.operands])
    row, words = refs.rows[leaf], len(Key._fields)
    key = Key(*(refs.keys[words * row + word] for word in range(words)))
    positions = (lanes + start).astype(jnp.uint32)
    if kernel.huge:  # Mosaic does not broadcast the branches of a selection
        key = key._replace(origin_high=jnp.full_like(positions, key.origin_high))
    index = kernel.indices(key, positions)
    hashed = element_hash(key, index)
    scalars = [refs.scalars[i] for i in range(refs.scalars.shape[0])]
    if stored.scales:
        pairs = zip(stored.flat, stored.spans, strict=True)
        stored = stored.like(over_rows(x) if span > 1 else x for x, span in pairs)
        results = kernel.body(
            scalars, hashed, index.low, stored, largest_of_group=lambda x: over_rows(x.max(axis=1))
        )
        scales = (x.astype(jnp.float32).max(axis=1).astype(x.dtype) for x in results.scales)
        results = results.like([*results.flat[: 1 + len(results.moments)], *scales])
    else:
        results = kernel.body(scalars, hashed, index.low, stored)

    def store_all(targets: Results) -> None:
        pairs = list(zip(targets.flat, results.flat, strict=True))
        for ref, result in pairs if kernel.body.writes_value else pairs[1:]:
            store(ref, window, result)

    lax.switch(leaf, [functools.partial(store_all, x) for x in refs.results])
