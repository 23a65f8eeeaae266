"""Muon on one matrix, in float64. The iteration acts on each singular value by itself."""

import numpy as np

COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def orthogonalise(matrix, steps=5):
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values, (a, b, c) = values / (np.linalg.norm(values) or 1), COEFFICIENTS
    for _ in range(steps):
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def new_momentum(g, m, beta):
    return beta * m + (1 - beta) * g


def new_weight(t, g, p, m, *, lr, beta, weight_decay, nesterov, corrects_bias):
    """`m` is the new momentum, and the matrix is inputs by outputs. optax corrects the bias."""
    now, following = (1 - beta ** (t + n) if corrects_bias else 1 for n in (1, 2))
    blend = beta * m / following + (1 - beta) * g / now if nesterov else m
    scale = np.sqrt(max(1, p.shape[1] / p.shape[0]))
    return p * (1 - lr * weight_decay) - lr * scale * orthogonalise(blend)
