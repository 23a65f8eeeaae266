"""What stochastic rounding may return, found by looking values up in the format's own table."""

import functools

import ml_dtypes
import numpy as np


def every_value(dtype):
    """All bit patterns of an 8- or 16-bit format."""
    bits = 8 * np.dtype(dtype).itemsize
    return np.arange(2**bits, dtype=f"uint{bits}").view(dtype)


def wide(x):
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return np.asarray(x).astype(np.float64)


@functools.cache
def finite_values(dtype):
    values = wide(every_value(dtype))
    return np.unique(values[np.isfinite(values)])


def neighbours(x, dtype):
    """The values of `dtype` at or below and at or above finite `x`. Both saturate."""
    table = finite_values(np.dtype(dtype))
    x = np.clip(wide(x), table[0], table[-1])
    above = np.searchsorted(table, x)
    return table[above - (table[above] > x)], table[above]


def assert_rounded_from(stored, exact, slack):
    """`stored` is a rounding of a value within `slack` of `exact`, and shows no bias."""
    stored = np.asarray(stored)
    low, high, got = exact - slack, exact + slack, wide(stored)
    if ml_dtypes.finfo(stored.dtype).bits <= 16:
        low, high = neighbours(low, stored.dtype)[0], neighbours(high, stored.dtype)[1]
    wrong = ~((low <= got) & (got <= high))
    assert not wrong.any(), f"{wrong.sum()} wrong: {got[wrong][:3]} for {exact[wrong][:3]}"
    if ml_dtypes.finfo(stored.dtype).bits <= 16:
        _assert_follows_nearness(got, exact, stored.dtype)


def _assert_follows_nearness(got, exact, dtype):
    # Counting trips to the farther neighbour catches rounding to nearest, which makes none.
    low, high = neighbours(exact, dtype)
    between = low < high
    up_chance = (exact - low)[between] / (high - low)[between]
    went_up = (got >= high)[between]
    for side in (up_chance < 0.5, up_chance >= 0.5):
        expected, spread = up_chance[side].sum(), np.sqrt((up_chance * (1 - up_chance))[side].sum())
        assert abs(went_up[side].sum() - expected) <= 5 * spread + 2, "the rounding is biased"
