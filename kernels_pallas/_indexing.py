"""Each element's row-major index in the whole array, which is what its noise depends on."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Gaps = tuple[tuple[int, int], ...]
"""How a shard lies in its array: after every `run` of its elements, `gap` others follow."""


def strides(shape: Sequence[int]) -> list[np.uint32]:
    return [np.uint32(math.prod(shape[axis + 1 :]) % 2**32) for axis in range(len(shape))]


def whole_index(shape: tuple[int, ...]) -> jax.Array:
    """The index of every element. It has no reshape, so it shards along any axis for free."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, stride in enumerate(strides(shape)):
        index += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return index


def shard_gaps(shard: Sequence[int], whole: Sequence[int]) -> Gaps:
    """The (run, gap) pairs of a box of shape `shard` in an array of shape `whole`."""
    return tuple(
        (math.prod(shard[axis:]), (whole[axis] - shard[axis]) * math.prod(whole[axis + 1 :]))
        for axis in range(1, len(shard))
        if shard[axis] != whole[axis] and math.prod(shard[:axis]) > 1
    )


def spread(position: jax.Array, gaps: Gaps) -> jax.Array:
    """From uint32 positions in a flattened shard to indices counted from its first element."""
    index = position
    for run, gap in gaps:
        index += lax.div(position, np.uint32(run)) * np.uint32(gap)
    return index
