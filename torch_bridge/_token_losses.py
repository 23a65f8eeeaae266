"""Each token's cross-entropy in float32, from a chunk of classes at a time.

Inputs are flat: one row a token. Labels are in range. Rows that are not `counted` give 0,
whatever they hold.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jax_opt._for_torch import LARGEST_SLOPE, Softmax, classes_per_chunk
from torch_bridge import _logit_chunks
from torch_bridge._logit_chunks import Chunk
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


def spans(inputs: Tensor, weight: Tensor | None = None) -> list[slice]:
    """The chunks of classes. Without a `weight`, the inputs are the logits."""
    classes, width = (inputs.shape[1], 0) if weight is None else weight.shape
    size = classes_per_chunk(len(inputs), classes, width, inputs.is_cpu)
    return [slice(start, min(start + size, classes)) for start in range(0, classes, size)]


def _scales(softmax: Softmax, temperatures: Tensor | None, labels: Tensor, dtype: Any) -> Tensor:
    scales = torch.full_like(labels, 1 / softmax.temperature, dtype=dtype)
    return scales if temperatures is None else scales / temperatures.to(dtype)


def _chunk(
    settings: tuple[Softmax, Vocabulary],
    span: slice,
    logits: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scales: Tensor,
) -> Chunk:
    (smoothing, softcap, _, _, with_entropy), vocabulary = settings
    own_bias, target = (
        None if bias is None else bias[span],
        (1 - smoothing, smoothing / vocabulary.size),
    )
    return Chunk(logits, own_bias, labels, span.start, scales, softcap, *target, with_entropy)


def _summarise(
    softmax: Softmax,
    vocabulary: Vocabulary,
    chunks: Iterable[Chunk],
    scales: Tensor,
    counted: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss and entropy, and the summary of all its logits."""
    zeros = torch.zeros_like(scales)
    summary = torch.stack([zeros + torch.finfo(zeros.dtype).min, zeros, zeros, zeros])
    for chunk in chunks:
        summary = _logit_chunks.summarise(*chunk, summary)
        del chunk  # before the next one is made
    if vocabulary.groups:
        summary = _logit_chunks.rebased(summary, vocabulary.reduce_(summary[0].clone(), "MAX"))
        vocabulary.reduce_(summary[1:])
    peak, total, moment, target = summary
    losses = peak - target + total.log()
    if softmax.z_loss:
        losses = losses + softmax.z_loss * (peak + total.log()).square()
    return losses.where(counted, 0), (total.log() - moment / total).where(counted, 0), summary


def _terms(
    ctx: Any, summary: Tensor, scales: Tensor, counted: Tensor, *cotangents: Tensor
) -> tuple[Tensor, Tensor]:
    """The last three terms of each row's gradient, and a bound on that gradient."""
    (softmax, vocabulary), (peak, total, moment, _) = ctx.settings, summary
    of_loss, of_entropy = (torch.where(counted, x * scales, 0) for x in cotangents)
    # z_loss's gradient is a multiple of the softmax too.
    of_probs = (
        of_loss * (1 + 2 * softmax.z_loss * (peak + total.log())) if softmax.z_loss else of_loss
    )
    sizes = torch.maximum(of_loss.abs(), of_probs.abs())
    if softmax.with_entropy:
        of_probs = of_probs + of_entropy * moment / total
        sizes = sizes + of_entropy.abs() * math.log(vocabulary.size)
    return torch.stack([of_probs / total, -of_entropy / total, of_loss]), sizes + torch.zeros_like(
        total
    )


def _filled(whole: Tensor | None, like: Tensor, place: Any, part: Tensor) -> Tensor:
    """Writes one part of a gradient. Joining the parts at the end would hold it twice.

    The first part allocates it, so that under vmap it is batched if they are.
    """
    whole = part.new_empty(like.shape, dtype=like.dtype) if whole is None else whole
    whole[place].copy_(part)
    return whole


class ChunkedLoss(torch.autograd.Function):
    """(two settings, *tensors) -> (*results, a summary). It saves its inputs as they are."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.settings = inputs[:2]
        ctx.save_for_backward(*inputs[2:], output[-1])
        ctx.mark_non_differentiable(output[-1])


class FromLogits(ChunkedLoss):
    @staticmethod
    def forward(
        softmax: Softmax, vocabulary: Vocabulary, logits: Tensor, labels: Tensor, counted: Tensor
    ) -> Any:
        scales, settings = _scales(softmax, None, labels, wide_dtype(logits)), (softmax, vocabulary)
        chunks = (_chunk(settings, x, logits[:, x], None, labels, scales) for x in spans(logits))
        return _summarise(softmax, vocabulary, chunks, scales, counted)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_loss: Tensor, of_entropy: Tensor, _: Any) -> Any:
        logits, labels, counted, summary = ctx.saved_tensors
        scales, grad = _scales(ctx.settings[0], None, labels, summary.dtype), None
        terms = torch.cat(
            [summary[:1], _terms(ctx, summary, scales, counted, of_loss, of_entropy)[0]]
        )
        dtype = logits.dtype if logits.itemsize > 1 else summary.dtype
        for span in spans(logits):
            chunk = _chunk(ctx.settings, span, logits[:, span], None, labels, scales)
            slopes = _logit_chunks.slopes(*chunk, terms, dtype)
            grad = _filled(grad, logits, (..., span), slopes.where(counted[:, None], 0))
        return None, None, grad, None, None


def operands(hidden: Tensor, weight: Tensor, counted: Tensor | None) -> Tensor:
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
    return hidden.to(dtype) if counted is None else hidden.to(dtype).where(counted[:, None], 0)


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


def logits_of(x: Tensor, rows: Tensor) -> Tensor:
    return _product(x, rows.to(x.dtype).T)


def head_gradients(
    slopes_of: Callable[[slice, Tensor, Any], Tensor],
    sizes: Tensor,
    x: Tensor,
    head: tuple[Tensor, Tensor, Tensor | None],
    vocabulary: Vocabulary,
    needs: Sequence[bool],
    has_infinite_weights: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the `head`: its hidden states, which are `x` as an operand, its weight and
    its bias. `slopes_of(span, logits, unit)` gives that of some logits in multiples of `unit`, and
    `sizes` bounds it in each row."""
    (hidden, weight, bias), unit = head, None
    if x.dtype == torch.float16 and len(x):  # Other dtypes have the range, and are spared a pass.
        unit = (sizes.amax() / LARGEST_SLOPE).clamp(min=1e-30)

    def unscaled(part: Tensor) -> Tensor:
        return part if unit is None else part.mul_(unit)

    # It is made from the sizes so that, under vmap, it is batched if its terms are.
    hidden_grad, weight_grad, bias_grad = sizes.new_zeros(x.shape), None, None
    if not len(weight):  # an empty shard still takes part in the collectives
        weight_grad, bias_grad = (y if y is None else torch.zeros_like(y) for y in (weight, bias))
    for span in spans(hidden, weight):
        rows = weight[span].to(x.dtype)
        slopes = slopes_of(span, logits_of(x, rows), 1.0 if unit is None else unit)
        if needs[0]:
            rows = rows.nan_to_num(math.nan, 0, 0) if has_infinite_weights else rows
            hidden_grad.add_(_product(slopes, rows))
        if needs[1]:
            weight_grad = _filled(weight_grad, weight, span, unscaled(_product(slopes.T, x)))
        if bias is not None and needs[2]:
            bias_grad = _filled(bias_grad, bias, span, unscaled(slopes.sum(0, dtype=sizes.dtype)))
        del slopes
    return vocabulary.reduce_(unscaled(hidden_grad)).to(hidden.dtype), weight_grad, bias_grad


class FromHidden(ChunkedLoss):
    @staticmethod
    def forward(
        softmax: Softmax,
        vocabulary: Vocabulary,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        counted: Tensor,
        temperatures: Tensor | None,  # one for each token, beside the softmax's own
    ) -> Any:
        x, settings = operands(hidden, weight, counted), (softmax, vocabulary)
        scales = _scales(softmax, temperatures, labels, wide_dtype(x))
        chunks = (
            _chunk(settings, span, logits_of(x, weight[span]), bias, labels, scales)
            for span in spans(hidden, weight)
        )
        return _summarise(softmax, vocabulary, chunks, scales, counted)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_loss: Tensor, of_entropy: Tensor, _: Any) -> Any:
        hidden, weight, bias, labels, counted, temperatures, summary = ctx.saved_tensors
        x, (softmax, vocabulary) = operands(hidden, weight, counted), ctx.settings
        scales = _scales(softmax, temperatures, labels, summary.dtype)
        terms, sizes = _terms(ctx, summary, scales, counted, of_loss, of_entropy)

        def slopes_of(span: slice, logits: Tensor, unit: Any) -> Tensor:
            chunk = _chunk(ctx.settings, span, logits, bias, labels, scales)
            return _logit_chunks.slopes(*chunk, torch.cat([summary[:1], terms / unit]), x.dtype)

        head, needs = (hidden, weight, bias), ctx.needs_input_grad[2:]
        grads = head_gradients(slopes_of, sizes, x, head, vocabulary, needs)
        return None, None, *grads, None, None, None
