"""AdamW with Adafactor's second moment (Shazeer and Stern, 2018), in float64.

A matrix keeps running averages of the mean of g**2 along each row and along each column. Both have
the parameter's rank, with length 1 in the axes that were averaged over.
"""

import numpy as np

from tests.reference import elementwise

LARGEST_STEP = 3  # times the rate


def axes_of(shape):
    """The axes along a row and those along a column, or None if the leaf keeps full moments."""
    rank = len(shape)
    if rank < 2 or np.prod(shape) < 4096:
        return None
    if shape[-2] >= 16 and shape[-1] > 16:  # a matrix, or a stack of them
        return (rank - 1,), (rank - 2,)
    if shape[0] >= 16 and np.prod(shape[1:]) >= 16:  # a convolution's kernel
        return tuple(range(1, rank)), (0,)
    return None


def means(squares):
    """The mean of each row, and that of each column."""
    return tuple(squares.mean(axis=axes, keepdims=True) for axes in axes_of(squares.shape))


def estimate(rows, columns):
    """Each element's mean square."""
    _, along_a_column = axes_of(np.broadcast_shapes(rows.shape, columns.shape))
    overall = rows.mean(axis=along_a_column, keepdims=True)
    return rows * columns / np.where(overall > 0, overall, 1)


def init(shape):
    """The moments that `adamw` takes at the first step."""
    zeros = np.zeros(shape)
    return (zeros, *means(zeros)) if axes_of(shape) else (zeros, zeros)


def adamw(t, g, p, m, *second, lr, weight_decay, b1=0.9, b2=0.999, eps=1e-8, **variants):
    """Returns (weight, m, *second) after one step. `second` is the rows' and the columns' mean
    squares, or for a leaf with full moments the root that `elementwise.adamw` takes."""
    if not axes_of(p.shape):
        options = {"lr": lr, "weight_decay": weight_decay, "b1": b1, "b2": b2, "eps": eps}
        return elementwise.adamw(t, g, p, m, *second, **options, **variants)
    m = b1 * m + (1 - b1) * g
    second = [b2 * old + (1 - b2) * new for old, new in zip(second, means(g**2), strict=True)]
    m_hat, v_hat = m / (1 - b1 ** (t + 1)), estimate(*second) / (1 - b2 ** (t + 1))
    if variants.get("nesterov"):
        m_hat = b1 * m / (1 - b1 ** (t + 2)) + (1 - b1) * g / (1 - b1 ** (t + 1))
    update = m_hat / (np.sqrt(v_hat + variants.get("eps_root", 0)) + eps)
    update = np.clip(update, -LARGEST_STEP, LARGEST_STEP)
    return p * (1 - lr * weight_decay) - lr * update, m, *second
