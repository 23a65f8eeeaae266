"""Each token's cross-entropy in float32, from a chunk of classes at a time.

Inputs are flat: one row a token. Labels are in range. Rows that are not `counted` give 0,
whatever they hold.
"""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jax_opt._for_torch import LARGEST_SLOPE, Softmax, classes_per_chunk
from torch_bridge._matmul import reduced_precision_reduction


class Vocabulary(NamedTuple):
    size: int
    # The process groups among which it is shared out. Labels count from this rank's first class.
    groups: tuple[Any, ...] = ()

    def reduce_(self, x: Tensor, operation: str = "SUM") -> Tensor:
        for group in self.groups:
            torch.distributed.all_reduce(x, getattr(torch.distributed.ReduceOp, operation), group)
        return x


def wide_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32


def _spans(inputs: Tensor, weight: Tensor | None = None) -> list[slice]:
    """The chunks of classes. Without a `weight`, the inputs are the logits."""
    classes, width = (inputs.shape[1], 0) if weight is None else weight.shape
    size = classes_per_chunk(len(inputs), classes, width, inputs.is_cpu)
    return [slice(start, min(start + size, classes)) for start in range(0, classes, size)]


def _capped(softmax: Softmax, logits: Tensor) -> Tensor:
    """The logits as the softmax sees them."""
    if softmax.softcap is not None:
        return (logits / softmax.softcap).tanh_().mul_(softmax.softcap / softmax.temperature)
    return logits if softmax.temperature == 1 else logits / softmax.temperature


def _summarise(
    softmax: Softmax,
    vocabulary: Vocabulary,
    chunks: Iterable[tuple[slice, Tensor]],
    labels: Tensor,
    counted: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, its largest logit, and its sum of exp(logit - largest)."""
    total = target = torch.zeros_like(labels, dtype=dtype)
    peak, smoothing = total + torch.finfo(dtype).min, softmax.smoothing
    for span, logits in chunks:
        old_peak, peak = peak, torch.maximum(peak, logits.amax(1))
        total = total * (old_peak - peak).exp() + (logits - peak[:, None]).exp_().sum(1)
        column = labels.clamp(span.start, span.stop - 1)
        picked = logits.gather(1, column[:, None] - span.start)[:, 0]
        target = target + (1 - smoothing) * torch.where(column == labels, picked, 0)
        if smoothing:  # 0 times a logit of -inf would be NaN
            target = target + smoothing / vocabulary.size * logits.sum(1)
        del logits  # before the next chunk is made
    if vocabulary.groups:
        own_peak, peak = peak, vocabulary.reduce_(peak.clone(), "MAX")
        total, target = vocabulary.reduce_(torch.stack([total * (own_peak - peak).exp(), target]))
    losses = peak - target + total.log()
    if softmax.z_loss:
        losses = losses + softmax.z_loss * (peak + total.log()).square()
    return torch.where(counted, losses, 0), peak, total


def _gain(softmax: Softmax, peak: Tensor, total: Tensor) -> Tensor:
    """The multiple of the softmax that the gradient holds. `z_loss` adds to it."""
    if not softmax.z_loss:
        return torch.ones_like(peak)
    return 1 + 2 * softmax.z_loss * (peak + total.log())


def _slopes(ctx: Any, span: slice, logits: Tensor, labels: Tensor, *summary: Tensor) -> Tensor:
    """Each row's gradient in these columns, times the temperature. `logits` are capped."""
    (peak, total), softmax = summary, ctx.softmax
    column = labels.clamp(span.start, span.stop - 1)
    at_label = (column == labels).to(logits.dtype) * (softmax.smoothing - 1)
    slopes = (logits - peak[:, None]).exp_().div_((total / _gain(softmax, peak, total))[:, None])
    if softmax.smoothing:
        slopes -= softmax.smoothing / ctx.vocabulary.size
    slopes = slopes.scatter_add(1, column[:, None] - span.start, at_label[:, None])
    if softmax.softcap is not None:
        slopes *= (logits * logits).mul_(-((softmax.temperature / softmax.softcap) ** 2)).add_(1)
    return slopes


def _filled(whole: Tensor | None, like: Tensor, place: Any, part: Tensor) -> Tensor:
    """Writes one part of a gradient. Joining the parts at the end would hold it twice.

    The first part allocates it, so that under vmap it is batched if they are.
    """
    whole = part.new_empty(like.shape, dtype=like.dtype) if whole is None else whole
    whole[place] = part.to(like.dtype)
    return whole


class _TokenLosses(torch.autograd.Function):
    """(softmax, vocabulary, *tensors) -> what `_summarise` returns. Saves its inputs as is."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.softmax, ctx.vocabulary = inputs[:2]
        ctx.save_for_backward(*inputs[2:], *output[1:])
        ctx.mark_non_differentiable(*output[1:])


class FromLogits(_TokenLosses):
    @staticmethod
    def forward(
        softmax: Softmax, vocabulary: Vocabulary, logits: Tensor, labels: Tensor, counted: Tensor
    ) -> Any:
        dtype, spans = wide_dtype(logits), _spans(logits)
        chunks = ((span, _capped(softmax, logits[:, span].to(dtype))) for span in spans)
        return _summarise(softmax, vocabulary, chunks, labels, counted, dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor, _peak: Any, _total: Any) -> Any:
        logits, labels, counted, peak, total = ctx.saved_tensors
        grad = None
        for span in _spans(logits):
            capped = _capped(ctx.softmax, logits[:, span].to(peak.dtype))
            slopes = _slopes(ctx, span, capped, labels, peak, total) * cotangent[:, None]
            grad = _filled(grad, logits, (..., span), torch.where(counted[:, None], slopes, 0))
        return None, None, grad, None, None


def _operands(hidden: Tensor, weight: Tensor, counted: Tensor) -> Tensor:
    """`hidden` without the rows that do not count, in the dtype for the products."""
    dtypes = [torch.bfloat16 if x.dtype.itemsize == 1 else x.dtype for x in (hidden, weight)]
    dtype = torch.promote_types(*dtypes)
    # Only a GPU has a product of 16-bit operands with a float32 result, and for bfloat16 only
    # from Ampere on.
    if not (hidden.is_cuda or hidden.is_meta) or (
        dtype == torch.bfloat16
        and hidden.is_cuda
        and torch.cuda.get_device_capability(hidden.device)[0] < 8
    ):
        dtype = wide_dtype(hidden, weight)
    return torch.where(counted[:, None], hidden.to(dtype), 0)


def _float16_product(a: Tensor, b: Tensor) -> Tensor:
    # With float16 sums allowed, torch refuses a float32 result.
    allowed = torch.backends.cuda.matmul.allow_fp16_accumulation
    with reduced_precision_reduction(False) if allowed else contextlib.nullcontext():
        return torch.mm(a, b, out_dtype=torch.float32)


# The compiler cannot trace that flag, which must in any case be read as the product runs.
_opaque_float16_product = torch.library.custom_op(
    "halfstep::float16_product", _float16_product, mutates_args=()
)
_opaque_float16_product.register_fake(
    lambda a, b: a.new_empty(a.shape[0], b.shape[1], dtype=torch.float32)
)


def _product(a: Tensor, b: Tensor) -> Tensor:
    with contextlib.nullcontext() if a.is_meta else torch.autocast(a.device.type, enabled=False):
        if a.dtype == torch.float16:
            is_compiled = torch.compiler.is_compiling()
            return _opaque_float16_product(a, b) if is_compiled else _float16_product(a, b)
        return torch.mm(a, b, out_dtype=torch.float32) if a.dtype == torch.bfloat16 else a @ b


def _logits(softmax: Softmax, x: Tensor, rows: Tensor, bias: Tensor | None, span: slice) -> Tensor:
    logits = _product(x, rows.to(x.dtype).T)
    return _capped(softmax, logits if bias is None else logits + bias[span].to(logits.dtype))


class FromHidden(_TokenLosses):
    @staticmethod
    def forward(
        softmax: Softmax,
        vocabulary: Vocabulary,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        counted: Tensor,
    ) -> Any:
        x, spans = _operands(hidden, weight, counted), _spans(hidden, weight)
        chunks = ((span, _logits(softmax, x, weight[span], bias, span)) for span in spans)
        return _summarise(softmax, vocabulary, chunks, labels, counted, wide_dtype(x))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor, _peak: Any, _total: Any) -> Any:
        hidden, weight, bias, labels, counted, peak, total = ctx.saved_tensors
        x = _operands(hidden, weight, counted)
        cotangent = torch.where(counted, cotangent, 0) / ctx.softmax.temperature
        sizes = cotangent.abs() * _gain(ctx.softmax, peak, total).abs().clamp(min=1)
        unit = ((sizes.amax() if len(hidden) else sizes.sum()) / LARGEST_SLOPE).clamp(min=1e-30)
        # The sum is made from the cotangent so that, under vmap, it is batched if its terms are.
        shares = (cotangent / unit)[:, None]
        hidden_grad, weight_grad, bias_grad = (
            (shares * peak[:, None]).new_zeros(x.shape),
            None,
            None,
        )
        if not len(weight):  # an empty shard still takes part in the collectives
            weight_grad, bias_grad = (
                y if y is None else torch.zeros_like(y) for y in (weight, bias)
            )
        for span in _spans(hidden, weight):
            rows = weight[span].to(x.dtype)
            logits = _logits(ctx.softmax, x, rows, bias, span)
            slopes = _slopes(ctx, span, logits, labels, peak, total) * shares
            del logits
            if ctx.needs_input_grad[4]:
                bias_grad = _filled(bias_grad, bias, span, slopes.sum(0) * unit)
            slopes = slopes.to(x.dtype)
            if ctx.needs_input_grad[2]:
                hidden_grad.add_(_product(slopes, rows))
            if ctx.needs_input_grad[3]:
                weight_grad = _filled(weight_grad, weight, span, _product(slopes.T, x).mul_(unit))
            del slopes
        hidden_grad = ctx.vocabulary.reduce_(hidden_grad * unit).to(hidden.dtype)
        return None, None, hidden_grad, weight_grad, bias_grad, None, None
