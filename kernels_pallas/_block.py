"""What one program of an elementwise kernel does, under either compiler.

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

from kernels_pallas._bodies import Arrays, Body
from kernels_pallas._indexing import Gaps, spread
from kernels_pallas._noise import element_hash


class Refs(NamedTuple):
    scalars: Any
    keys: Any  # flattened
    rows: Any  # each leaf's row of the keys
    inputs: Sequence[Sequence[Any]]  # of each leaf
    outputs: Sequence[Sequence[Any]]


def run_block(
    body: Body,
    gaps: Gaps,
    refs: Refs,
    program: jax.Array,
    lanes: jax.Array,
    load: Callable[[Any, Any], jax.Array],
) -> None:
    """`lanes` numbers the elements of a block, and `load(ref, window)` reads one."""
    blocks = jnp.int32(refs.inputs[0][0].shape[0] // lanes.size)
    leaf, start = lax.div(program, blocks), lax.rem(program, blocks) * lanes.size
    window = pl.ds(start, lanes.size)

    def load_all(inputs: Sequence[Any]) -> Arrays:
        return tuple(load(ref, window) for ref in inputs)

    values = lax.switch(leaf, [functools.partial(load_all, x) for x in refs.inputs])
    row = refs.rows[leaf]
    index = spread((lanes + start).astype(jnp.uint32), gaps)
    hashed = element_hash((refs.keys[2 * row], refs.keys[2 * row + 1]), index)
    results = body([refs.scalars[i] for i in range(refs.scalars.shape[0])], hashed, values)

    def store_all(outputs: Sequence[Any]) -> None:
        for ref, result in zip(outputs, results, strict=True):
            ref[window] = result

    lax.switch(leaf, [functools.partial(store_all, x) for x in refs.outputs])
