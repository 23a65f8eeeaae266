"""Quantized weights: in each group of 64, whole multiples of a power of two."""

import numpy as np


def spacing(values):
    """For each element, the power of two of which its group's largest is 64 to 128 times."""
    groups = np.abs(values).reshape(-1, 64)
    largest = np.maximum(groups.max(axis=1, keepdims=True), 2.0**-120)
    return np.broadcast_to(2.0 ** np.floor(np.log2(largest)) / 64, groups.shape).reshape(
        values.shape
    )


def nearest(values):
    gap = spacing(values)
    return np.clip(np.round(values / gap), -127, 127) * gap + 0.0
