"""The int8 format, as docs/memory.md lays it out, in float64."""

import numpy as np

GROUP = 64


def _spread(scales):
    return np.repeat(np.asarray(scales).astype(np.float64), GROUP, axis=-1)


def root(codes, scales):
    """The value that lies `codes` places above the scale, among floats of 4 mantissa bits."""
    fraction, exponent = np.frexp(smallest := _spread(scales))
    places = np.where(smallest > 0, 16 * (exponent + 126) + 32 * fraction - 16, 0) + codes
    octave, within = np.divmod(places, 16)
    return np.where(octave > 0, (1 + within / 16) * 2.0 ** (octave - 127), 0.0)


def ratio(codes, scales, its_root):
    return codes / 127 * _spread(scales) * its_root


def squares(codes, scales):
    return np.sign(codes) * (codes / 127) ** 2 * _spread(scales)


def decode(moments, shift=0):
    """From one (codes, scales) pair, or Adam's two. `shift` is added to each code."""
    (mean, mean_scales), *others = ((np.asarray(x, np.float64), y) for x, y in moments)
    if not others:
        return [squares(mean + shift, mean_scales)]
    ((codes, scales),) = others
    return [ratio(mean + shift, mean_scales, root(codes, scales)), root(codes + shift, scales)]


def assert_coded_from(moments, exact):
    """Each code is one of the two around its exact value, and is chosen by nearness."""
    got, below, above = (decode(moments, shift) for shift in (0, -1, 1))
    for value, low, high, wanted in zip(got, below, above, exact, strict=True):
        slack = 1e-5 * np.abs(wanted) + 1e-7
        assert np.all((low - slack <= wanted) & (wanted <= high + slack))
        # A value at a share x of the way between two codes misses by x(1 - x) * 2 on average.
        miss = (wanted - value) / np.where(wanted > value, high - value, value - low)
        assert abs(miss.mean()) < 5 * 0.41 / np.sqrt(miss.size), "the rounding is biased"
        assert 0.3 < np.abs(miss).mean() < 0.37, "the rounding is not stochastic"
