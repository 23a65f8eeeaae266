"""The int8 format, as docs/formats.md lays it out, in float64."""

import numpy as np

GROUP = 64


def _spread(scales, codes):
    """A scale covers 64 codes that are neighbours in row-major order."""
    return np.repeat(np.asarray(scales).astype(np.float64), GROUP).reshape(np.shape(codes))


def root(codes, scales):
    """The value that lies `codes` places above the scale, among floats of 4 mantissa bits."""
    fraction, exponent = np.frexp(smallest := _spread(scales, codes))
    places = np.where(smallest > 0, 16 * (exponent + 126) + 32 * fraction - 16, 0) + codes
    octave, within = np.divmod(places, 16)
    return np.where(octave > 0, (1 + within / 16) * 2.0 ** (octave - 127), 0.0)


def ratio(codes, scales, its_root):
    return codes / 127 * _spread(scales, codes) * its_root


def squares(codes, scales):
    return np.sign(codes) * (codes / 127) ** 2 * _spread(scales, codes)


def fourth_powers(codes, scales):
    """The grid of a stored gradient."""
    codes = np.asarray(codes, np.float64)
    return np.sign(codes) * (codes / 127) ** 4 * _spread(scales, codes)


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
    for each in zip(got, below, above, exact, strict=True):
        _assert_rounded(*each)


def assert_gradient_coded_from(codes, scales, exact):
    """The same for a stored gradient."""
    codes = np.asarray(codes, np.float64)
    _assert_rounded(*(fourth_powers(codes + shift, scales) for shift in (0, -1, 1)), exact)


def _assert_rounded(value, low, high, wanted):
    slack = 1e-5 * np.abs(wanted) + 1e-7
    assert np.all((low - slack <= wanted) & (wanted <= high + slack))
    # A value at a share x of the way between two codes misses by x(1 - x) * 2 on average.
    miss = (wanted - value) / np.where(wanted > value, high - value, value - low)
    assert abs(miss.mean()) < 5 * 0.41 / np.sqrt(miss.size), "the rounding is biased"
    assert 0.3 < np.abs(miss).mean() < 0.37, "the rounding is not stochastic"
