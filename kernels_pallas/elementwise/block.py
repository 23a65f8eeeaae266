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

from kernels_pallas.elementwise.body import Body, Operands, Results
from kernels_pallas.elementwise.indexing import Gaps, Index, in_words, spread
from kernels_pallas.elementwise.noise import Key, element_hash


class Kernel(NamedTuple):
    """What an elementwise kernel is compiled for, besides sizes and dtypes."""

    body: Body
    gaps: Gaps = ()
    huge: bool = False  # whether indices need their high word

    def indices(self, key: Key, positions: jax.Array) -> Index:
        return spread(key.origin(self.huge), positions, in_words(self.gaps))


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
    lanes: jax.Array,
    load: Callable[[Any, Any], jax.Array],
) -> None:
    """`lanes` numbers the elements of a block, and `load(ref, window)` reads one."""
    blocks = jnp.int32(refs.operands[0].source.shape[0] // lanes.size)
    leaf, start = lax.div(program, blocks), lax.rem(program, blocks) * lanes.size
    window = pl.ds(start, lanes.size)

    def load_all(operands: Operands) -> Operands:
        return operands.map(lambda ref: load(ref, window))

    stored = lax.switch(leaf, [functools.partial(load_all, x) for x in refs.operands])
    row, words = refs.rows[leaf], len(Key._fields)
    key = Key(*(refs.keys[words * row + word] for word in range(words)))
    positions = (lanes + start).astype(jnp.uint32)
    if kernel.huge:  # Mosaic does not broadcast the branches of a selection
        key = key._replace(origin_high=jnp.full_like(positions, key.origin_high))
    hashed = element_hash(key, kernel.indices(key, positions))
    results = kernel.body([refs.scalars[i] for i in range(refs.scalars.shape[0])], hashed, stored)

    def store_all(targets: Results) -> None:
        for ref, result in zip(targets.flat, results.flat, strict=True):
            ref[window] = result

    lax.switch(leaf, [functools.partial(store_all, x) for x in refs.results])
