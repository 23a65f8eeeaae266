"""The kernels of `_logit_chunks`, which has their definitions. Each program takes one token."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from jax_opt import _for_torch

BLOCK = tl.constexpr(2048)
LOWEST = tl.constexpr(_for_torch.LOWEST)


@triton.jit
def _tanh(x):
    """The library's own may branch for each element. Near zero, where 1 - exp would lose digits,
    this takes Taylor's series."""
    size, square = tl.abs(x), x * x
    series = 62 / 2835 - square * (1382 / 155925)
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series))
    power = tl.exp(-2 * size)
    large = (1 - power) / (1 + power)
    return tl.where(size < 0.3, x + x * square * series, tl.where(x < 0, -large, large))


@triton.jit
def _load(logits, bias, columns, width, softcap):
    """The logits after their bias and their cap, and the slope of the cap."""
    x = tl.load(logits + columns, columns < width, 0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, columns < width, 0).to(tl.float32)
    slope = 1.0
    if softcap is not None:
        x = _tanh(x * (1 / softcap))
        x, slope = x * softcap, 1 - x * x
    return x, slope


@triton.jit
def halfstep_summarise(
    logits, stride, width, bias, labels, first, scales, softcap, on_label, on_each, old, new,
    tokens, ENTROPY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    label, scale = tl.load(labels + row) - first, tl.load(scales + row)
    old_peak = tl.load(old + row)
    peak = old_peak
    # Each lane keeps sums of its own, so that only the peak is reduced inside the loop.
    totals = tl.zeros((BLOCK,), tl.float32)
    moments = tl.zeros((BLOCK,), tl.float32)
    targets = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = _load(logits, bias, columns, width, softcap)[0] * scale
        if on_each is not None:
            targets += tl.where(columns < width, x, 0) * on_each
        x = tl.where(columns < width, x, -float("inf"))
        higher = tl.maximum(peak, tl.max(x))
        shift, peak = tl.maximum(peak - higher, LOWEST), higher
        powers = tl.exp(x - peak)
        if ENTROPY:
            moments = (moments + shift * totals) * tl.exp(shift)
            moments += powers * tl.maximum(x - peak, LOWEST)
        totals = totals * tl.exp(shift) + powers
    target = tl.load(old + 3 * tokens + row)
    if on_each is not None:
        target += tl.sum(targets)
    if (label >= 0) & (label < width):
        target += _load(logits, bias, label, width, softcap)[0] * scale * on_label
    shift, total = tl.maximum(old_peak - peak, LOWEST), tl.load(old + tokens + row)
    moment = (tl.load(old + 2 * tokens + row) + shift * total) * tl.exp(shift)
    if ENTROPY:
        moment += tl.sum(moments)
    tl.store(new + row, peak)
    tl.store(new + tokens + row, total * tl.exp(shift) + tl.sum(totals))
    tl.store(new + 2 * tokens + row, moment)
    tl.store(new + 3 * tokens + row, target)


@triton.jit
def halfstep_slopes(
    logits, stride, width, bias, labels, first, scales, softcap, on_label, on_each, terms, slopes,
    tokens, ENTROPY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    slopes += row * width
    label = tl.minimum(tl.maximum(tl.load(labels + row) - first, -1), width).to(tl.int32)
    scale, peak = tl.load(scales + row), tl.load(terms + row)
    of_power, of_moment = tl.load(terms + tokens + row), tl.load(terms + 2 * tokens + row)
    of_target = tl.load(terms + 3 * tokens + row)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, of_cap = _load(logits, bias, columns, width, softcap)
        x = x * scale - peak
        factor = of_power + of_moment * tl.maximum(x, LOWEST) if ENTROPY else of_power
        target = tl.where(columns == label, on_label, 0)
        if on_each is not None:
            target += on_each
        slope = (tl.exp(x) * factor - target * of_target) * of_cap
        tl.store(slopes + columns, slope.to(slopes.dtype.element_ty), columns < width)
