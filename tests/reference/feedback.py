"""Error feedback: what a momentum must hold, and what a weight and its byte stand for."""

import numpy as np

from tests.reference.rounding import every_value, wide


def adam_momentum(t, m, root, error, *, lr, b1=0.9, b2=0.999, eps=1e-8):
    """The momentum after step `t`, once it also owes `error`: the exact weight less the stored.

    With the root and the rate as they are now, the later steps then add `error` to the weight."""
    later_steps = sum(b1**n for n in range(1, 2000))
    per_unit = lr / (1 - b1 ** (t + 1)) / (root / np.sqrt(1 - b2 ** (t + 1)) + eps)
    return m - error / (per_unit * later_steps)


def sgd_momentum(m, error, *, lr, momentum, nesterov=False):
    return m - error / (lr * sum(momentum**n for n in range(1 + nesterov, 2000)))


def master_weight(weight, byte):
    """The weight, moved by so many 256ths of the gap to its neighbour."""
    weight = np.asarray(weight)
    index = np.arange(weight.size, dtype=np.uint64).reshape(weight.shape)
    dither = (index * 0x9E3779B1 % 2**32 >> 24).astype(int)
    place = (weight.view(np.uint16) & 0x7FFF) + ((np.asarray(byte) ^ dither) - dither) / 256
    sizes = wide(every_value(weight.dtype))[:0x7C00]
    return np.copysign(np.interp(place, np.arange(len(sizes)), sizes), wide(weight))
