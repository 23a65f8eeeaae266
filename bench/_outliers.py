"""Adam's steps on heavy-tailed gradients, beside those of float64 Adam."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SHAPE = (32, 128)
KINDS = ("dense", "outliers", "rare rows")
B1, B2, EPS = 0.9, 0.999, 1e-8

Direction = Callable[[np.ndarray], np.ndarray]
"""Takes a gradient, and returns the step that follows at a rate of 1."""


class Fidelity(NamedTuple):
    cosine: float
    size: float  # as a ratio to float64's
    worst: float  # the largest step of any element, likewise


def fidelity(direction: Direction, kind: str, steps: int) -> Fidelity:
    random, mean, square = np.random.default_rng(0), np.zeros(SHAPE), np.zeros(SHAPE)
    scale, drift = np.full(SHAPE, 1e-3), 0.3 * random.standard_normal(SHAPE)
    if kind == "outliers":
        scale[:, ::32] *= 1000
    products, worst = np.zeros((2, 2)), np.zeros(2)
    for t in range(1, steps + 1):
        grad = scale * (drift + random.standard_t(3, SHAPE))
        if kind == "rare rows":
            grad *= random.random((SHAPE[0], 1)) < 0.01
        mean, square = B1 * mean + (1 - B1) * grad, B2 * square + (1 - B2) * grad**2
        exact = -mean / (1 - B1**t) / (np.sqrt(square / (1 - B2**t)) + EPS)
        both = np.stack([np.asarray(direction(grad.astype(np.float32))).ravel(), exact.ravel()])
        products, worst = products + both @ both.T, np.maximum(worst, np.abs(both).max(axis=1))
    (ours, shared), (_, theirs) = products.tolist()
    return Fidelity(
        shared / (ours * theirs) ** 0.5, (ours / theirs) ** 0.5, float(worst[0] / worst[1])
    )
