"""Each token's cross-entropy in float32, from a chunk of classes at a time.

Inputs are flat: one row a token. Labels are in range. Rows that are not `counted` give 0,
whatever they hold.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jax_opt._for_torch import LARGEST_SLOPE, classes_per_chunk


def wide_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32


def _spans(tokens: int, classes: int) -> list[slice]:
    size = classes_per_chunk(tokens)
    return [slice(start, min(start + size, classes)) for start in range(0, classes, size)]


def _summarise(
    chunks: Iterable[tuple[slice, Tensor]],
    labels: Tensor,
    counted: Tensor,
    smoothing: float,
    classes: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, its largest logit, and its sum of exp(logit - largest)."""
    peaks, totals, targets = [], [], []
    for span, logits in chunks:
        peaks.append(logits.amax(1).clamp(min=torch.finfo(logits.dtype).min))
        totals.append((logits - peaks[-1][:, None]).exp_().sum(1))
        column = labels.clamp(span.start, span.stop - 1)
        target = torch.where(
            column == labels, logits.gather(1, column[:, None] - span.start)[:, 0], 0
        )
        if smoothing:  # 0 times a logit of -inf would be NaN
            target = (1 - smoothing) * target + smoothing / classes * logits.sum(1)
        targets.append(target)
    peak = torch.stack(peaks).amax(0)
    total = (torch.stack(totals) * (torch.stack(peaks) - peak).exp()).sum(0)
    return torch.where(counted, peak - torch.stack(targets).sum(0) + total.log(), 0), peak, total


def _slopes(
    span: slice,
    logits: Tensor,
    labels: Tensor,
    peak: Tensor,
    total: Tensor,
    smoothing: float,
    classes: int,
) -> Tensor:
    """The softmax less the target distribution, in these columns."""
    column = labels.clamp(span.start, span.stop - 1)
    at_label = (column == labels).to(logits.dtype) * (smoothing - 1)
    slopes = (logits - peak[:, None]).exp_().div_(total[:, None])
    if smoothing:
        slopes -= smoothing / classes
    return slopes.scatter_add(1, column[:, None] - span.start, at_label[:, None])


class _TokenLosses(torch.autograd.Function):
    """(smoothing, *tensors) -> what `_summarise` returns. Saves the inputs as they came."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.smoothing = inputs[0]
        ctx.save_for_backward(*inputs[1:], *output[1:])
        ctx.mark_non_differentiable(*output[1:])


class FromLogits(_TokenLosses):
    @staticmethod
    def forward(smoothing: float, logits: Tensor, labels: Tensor, counted: Tensor) -> Any:
        chunks = ((span, logits[:, span].to(wide_dtype(logits))) for span in _spans(*logits.shape))
        return _summarise(chunks, labels, counted, smoothing, logits.shape[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor, _peak: Any, _total: Any) -> Any:
        logits, labels, counted, peak, total = ctx.saved_tensors
        grads = []
        for span in _spans(*logits.shape):
            slopes = _slopes(
                span,
                logits[:, span].to(peak.dtype),
                labels,
                peak,
                total,
                ctx.smoothing,
                logits.shape[1],
            )
            grads.append(
                torch.where(counted[:, None], slopes * cotangent[:, None], 0).to(logits.dtype)
            )
        return None, torch.cat(grads, 1), None, None


def _operands(hidden: Tensor, weight: Tensor, counted: Tensor) -> Tensor:
    """`hidden` without the rows that do not count, in the dtype for the products."""
    dtypes = [torch.bfloat16 if x.dtype.itemsize == 1 else x.dtype for x in (hidden, weight)]
    # Only CUDA has a product of 16-bit operands with a float32 result.
    dtype = torch.promote_types(*dtypes) if hidden.is_cuda else wide_dtype(hidden, weight)
    return torch.where(counted[:, None], hidden.to(dtype), 0)


def _product(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return torch.mm(a, b, out_dtype=torch.float32) if a.dtype.itemsize == 2 else a @ b


class FromHidden(_TokenLosses):
    @staticmethod
    def forward(
        smoothing: float, hidden: Tensor, weight: Tensor, labels: Tensor, counted: Tensor
    ) -> Any:
        x, spans = _operands(hidden, weight, counted), _spans(len(hidden), len(weight))
        chunks = ((span, _product(x, weight[span].to(x.dtype).T)) for span in spans)
        return _summarise(chunks, labels, counted, smoothing, len(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor, _peak: Any, _total: Any) -> Any:
        hidden, weight, labels, counted, peak, total = ctx.saved_tensors
        x, cotangent = _operands(hidden, weight, counted), torch.where(counted, cotangent, 0)
        largest = cotangent.abs().amax() if len(hidden) else cotangent.sum()
        unit = (largest / LARGEST_SLOPE).clamp(min=1e-30)
        hidden_grad, rows_grads = torch.zeros_like(x, dtype=peak.dtype), []
        for span in _spans(len(hidden), len(weight)):
            rows = weight[span].to(x.dtype)
            slopes = _slopes(
                span, _product(x, rows.T), labels, peak, total, ctx.smoothing, len(weight)
            )
            slopes = (slopes * (cotangent / unit)[:, None]).to(x.dtype)
            hidden_grad = hidden_grad + _product(slopes, rows)
            if ctx.needs_input_grad[2]:
                rows_grads.append((_product(slopes.T, x) * unit).to(weight.dtype))
        weight_grad = torch.cat(rows_grads) if rows_grads else None
        return None, (hidden_grad * unit).to(hidden.dtype), weight_grad, None, None
