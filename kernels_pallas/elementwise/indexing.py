"""Each element's row-major index in the whole array, which is what its noise depends on.

An index is made of 32-bit words, since JAX has no 64-bit integers by default and GPUs are slow at
them. Only arrays of more than 2³² elements pay for a second word.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

WORD = 2**32

Gaps = tuple[tuple[int, int], ...]
"""How a shard lies in its array: after every `run` of its elements, `gap` others follow.

The longest run comes first, and the others divide it.
"""


class Index(NamedTuple):
    low: Any
    high: Any = None  # None where the whole array's indices fit one word

    @staticmethod
    def of(number: int) -> "Index":
        return Index(np.uint32(number % WORD), np.uint32(number // WORD))

    def plus(self, other: "Index") -> "Index":
        """The sum, in as many words as this index has."""
        low = self.low + other.low
        if self.high is None:
            return Index(low)
        high = self.high if other.high is None else self.high + other.high
        return Index(low, jnp.where(low < other.low, high + np.uint32(1), high))

    def plus_multiple(self, count: Any, stride: "Index") -> "Index":
        """Returns self + count * stride, where `count` is a single word."""
        if self.high is None:
            return Index(self.low + count * stride.low)
        high = _high_word_of_product(count, stride.low) + count * stride.high
        return self.plus(Index(count * stride.low, high))


def _high_word_of_product(x: Any, y: Any) -> Any:
    half, mask = np.uint32(16), np.uint32(0xFFFF)
    x_low, x_high, y_low, y_high = x & mask, x >> half, y & mask, y >> half
    first = x_high * y_low + (x_low * y_low >> half)
    second = x_low * y_high + (first & mask)
    return x_high * y_high + (first >> half) + (second >> half)


def is_huge(shape: Sequence[int]) -> bool:
    """Whether an index in an array of this shape needs its high word."""
    return math.prod(shape) > WORD


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def box_indices(origin: Index, box: tuple[int, ...], whole: Sequence[int]) -> Index:
    """The index of every element of a box that starts at `origin` in an array of shape `whole`.

    It has no reshape, so it shards along any axis for free.
    """
    index = Index(*(word if word is None else jnp.broadcast_to(word, box) for word in origin))
    for axis, stride in enumerate(strides(whole)):
        position = lax.broadcasted_iota(jnp.uint32, box, axis)
        index = index.plus_multiple(position, Index.of(stride))
        if box[axis] > WORD:  # the position has wrapped, and a float counts roughly how often
            rough = lax.broadcasted_iota(jnp.float32, box, axis) - position.astype(jnp.float32)
            wraps = jnp.round(rough * (1 / WORD)).astype(jnp.uint32)
            index = index.plus_multiple(wraps, Index.of(stride * WORD))
    return index


def shard_gaps(shard: Sequence[int], whole: Sequence[int]) -> Gaps:
    """The (run, gap) pairs of a box of shape `shard` in an array of shape `whole`."""
    return tuple(
        (math.prod(shard[axis:]), (whole[axis] - shard[axis]) * math.prod(whole[axis + 1 :]))
        for axis in range(1, len(shard))
        if shard[axis] != whole[axis] and math.prod(shard[:axis]) > 1
    )


def in_words(gaps: Gaps) -> list[tuple[np.uint32, Index]]:
    return [(np.uint32(run), Index.of(gap)) for run, gap in gaps]


def shard_indices(origin: Index, position: Any, gaps: Sequence[tuple[Any, Index]]) -> Index:
    """The indices at uint32 positions in a flattened shard that starts at `origin`."""
    index = origin.plus(Index(position))
    for run, gap in gaps:
        index = index.plus_multiple(lax.div(position, run), gap)
    return index


def factor_places(index: Any, height: int, width: int) -> tuple[Any, Any]:
    """Where an element's two factors stand among those of all rows and of all columns, in a stack
    of matrices. `index` is whole numbers of any array library."""
    row = index // width
    return row, row // height * width + index % width
