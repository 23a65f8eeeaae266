"""Element indices in two words, against Python's own integers."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_opt._backends.selection import device_kind, select
from kernels_pallas.elementwise import xla
from kernels_pallas.elementwise.body import COPY, Step
from kernels_pallas.elementwise.indexing import (
    Index,
    box_indices,
    in_words,
    shard_gaps,
    shard_indices,
)
from kernels_pallas.elementwise.noise import Key
from kernels_pallas.elementwise.operands import Operands
from tests.helpers import assert_same_bits, normal
from tests.jax_opt.test_known_faults import assert_uncorrelated
from tests.kernels_pallas.test_launch import ADAMW, KEYS, operands, scalars_for

# (whole, the box's corner, its shape). The first two cross a multiple of 2³² inside a row.
BOXES = [
    ((80, 8192, 28672), (18, 2339, 15_900), (3, 2, 700)),
    ((2**34,), (2**33 - 1500,), (3000,)),
    ((7, 2**20, 2**20 + 1), (2, 2**20 - 3, 5), (4, 3, 200)),
]


def exact_indices(whole, corner, box):
    ranges = (range(start, start + n) for start, n in zip(corner, box, strict=True))
    return np.array([np.ravel_multi_index(at, whole) for at in itertools.product(*ranges)])


def joined(index):
    return np.asarray(index.low, np.int64).ravel() + (
        np.asarray(index.high, np.int64).ravel() << 32
    )


@pytest.mark.parametrize(("whole", "corner", "box"), BOXES)
def test_both_ways_of_indexing_a_box(whole, corner, box):
    expected = exact_indices(whole, corner, box)
    origin, gaps = Index.of(int(expected[0])), in_words(shard_gaps(box, whole))
    assert len(set(expected >> 32)) > 1
    np.testing.assert_array_equal(joined(box_indices(origin, box, whole)), expected)
    positions = jnp.arange(math.prod(box), dtype="uint32")
    np.testing.assert_array_equal(joined(shard_indices(origin, positions, gaps)), expected)


def test_one_axis_of_more_than_2_to_the_32():
    shape, windows = (2**33 + 9,), [np.s_[2**32 - 2 : 2**32 + 2], np.s_[-12:]]
    for window in windows:
        start, stop, _ = window.indices(shape[0])

        def some(start=start, stop=stop):
            index = box_indices(Index.of(0), shape, shape)
            return Index(*(jax.lax.slice(word, (start,), (stop,)) for word in index))

        np.testing.assert_array_equal(joined(jax.jit(some)()), range(start, stop))


@pytest.mark.parametrize(("whole", "corner", "box"), BOXES)
def test_every_back_end_gives_a_shard_of_a_huge_leaf_its_own_noise(backend, whole, corner, box):
    body, index = Step(ADAMW), exact_indices(whole, corner, box)
    leaf = operands(*(abs(normal(i, box, "bfloat16")) for i in range(4)))
    keys, scalars = np.array([[*KEYS[0, :2], *Index.of(int(index[0]))]]), scalars_for(body)
    runner = select(backend, device_kind()).backend_for(body, leaf)
    assert runner.name == backend
    (got,) = runner.run([body], [whole], scalars, keys, [leaf])
    words = Index(*(jnp.asarray(x.astype(np.uint32).reshape(box)) for x in (index, index >> 32)))
    expected = xla.run_at(body, jnp.asarray(scalars), Key(*jnp.asarray(keys[0])), words, leaf)
    assert_same_bits(got.moments[0], expected.moments[0])
    assert np.mean(got.value == expected.value) > 0.998  # a GPU's division is approximate


def test_noise_does_not_repeat_after_2_to_the_32_elements():
    halfway = Operands(jnp.full(2**16, 1 + 2**-8), jnp.zeros(2**16, "bfloat16"))
    keys = [np.array([*KEYS[0, :2], 0, high], np.uint32) for high in range(5)]
    assert_uncorrelated(xla.run(COPY, (2**35,), np.zeros(5), key, halfway).value for key in keys)
