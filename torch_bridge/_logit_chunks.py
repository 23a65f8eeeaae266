"""The work on one chunk of logits, forward and backward.

Each is one operation to torch: a Triton kernel where there is one, and otherwise the plain torch
that defines it here. With x for a logit after its bias, cap and scale, less the token's largest:

- A *summary* has four rows, with a value for each token: the largest logit, the sum of exp(x), the
  sum of x exp(x), and the mean logit under the target distribution.
- The *terms* of the gradient are four such rows too: the largest logit, and the factors of exp(x),
  of x exp(x) and of the target distribution.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jax_opt._for_torch import LOWEST
from torch_bridge._routes import trial
from torch_bridge._routes.triton import launching
from torch_bridge._routes.triton.route import Triton

KERNEL_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
_KERNEL_DTYPES = {torch.float32, torch.bfloat16, torch.float16}
_CHUNK = (
    "Tensor logits, Tensor? bias, Tensor labels, int first, Tensor scales, float? softcap, "
    "float on_label, float on_each, bool with_entropy"
)


class Chunk(NamedTuple):
    logits: Tensor  # (tokens, some classes)
    bias: Tensor | None  # of those classes
    labels: Tensor
    first: int  # the label of the first of them
    scales: Tensor  # one over each token's temperature, in the dtype of the arithmetic
    softcap: float | None
    on_label: float  # The target distribution is this on the label, plus `on_each` on every class.
    on_each: float
    with_entropy: bool  # without which the sum of x exp(x) means nothing


def rebased(summary: Tensor, peak: Tensor) -> Tensor:
    """The same summary, for a larger largest logit."""
    old_peak, total, moment, target = summary
    shift = (old_peak - peak).clamp(min=LOWEST)
    return torch.stack([peak, total * shift.exp(), (moment + shift * total) * shift.exp(), target])


def _shaped(chunk: Chunk) -> tuple[Tensor, Tensor | None]:
    """A copy of the logits as the softmax sees them, and the tanh in their cap."""
    x = chunk.logits.to(chunk.scales.dtype)
    x = x if chunk.bias is None else x + chunk.bias.to(x.dtype)
    if chunk.softcap is None:
        return x * chunk.scales[:, None], None
    return (x := (x / chunk.softcap).tanh_()) * (chunk.softcap * chunk.scales[:, None]), x


def _label_columns(chunk: Chunk) -> tuple[Tensor, Tensor]:
    """The nearest column to each label, and whether that is the label's own."""
    columns = (chunk.labels - chunk.first).clamp(0, chunk.logits.shape[1] - 1)
    return columns[:, None], columns == chunk.labels - chunk.first


def _plain_summary(chunk: Chunk, old: Tensor) -> Tensor:
    x, (columns, is_here) = _shaped(chunk)[0], _label_columns(chunk)
    peak, total, moment, target = rebased(old, torch.maximum(old[0], x.amax(1)))
    target = target + chunk.on_label * torch.where(is_here, x.gather(1, columns)[:, 0], 0)
    if chunk.on_each:  # 0 times a logit of -inf would be NaN
        target = target + chunk.on_each * x.sum(1)
    x -= peak[:, None]
    powers = x.exp() if chunk.with_entropy else x.exp_()
    if chunk.with_entropy:
        moment = moment + x.clamp_(min=LOWEST).mul_(powers).sum(1)
    return torch.stack([peak, total + powers.sum(1), moment, target])


def _plain_slopes(chunk: Chunk, terms: Tensor, dtype: torch.dtype) -> Tensor:
    (x, tanh), (columns, is_here) = _shaped(chunk), _label_columns(chunk)
    peak, of_power, of_moment, of_target = terms[..., None]
    x -= peak
    factors = x.clamp(min=LOWEST).mul_(of_moment).add_(of_power) if chunk.with_entropy else of_power
    x.exp_().mul_(factors)
    if chunk.on_each:
        x -= chunk.on_each * of_target
    x.scatter_add_(1, columns, torch.where(is_here[:, None], -chunk.on_label * of_target, 0))
    return (x if tanh is None else x.mul_(tanh.mul_(tanh).neg_().add_(1))).to(dtype)


def _launch(name: str, chunk: Chunk, given: Tensor, result: Tensor) -> Tensor:
    kernel = getattr(importlib.import_module("torch_bridge._routes.triton.loss_kernels"), name)
    logits, bias, labels, first, scales, softcap, on_label, on_each, with_entropy = chunk
    arguments = (
        *(logits, logits.stride(0), logits.shape[1], None if bias is None else bias.contiguous()),
        *(labels.contiguous(), first, scales.contiguous(), softcap, on_label, on_each or None),
        *(given.contiguous(), result, len(logits), with_entropy),
    )
    launching.start(kernel, len(logits), logits.device, arguments, KERNEL_OPTIONS)
    return result


def _empty_summary(chunk: Chunk, old: Tensor) -> Tensor:
    return old.new_empty(old.shape)


def _empty_slopes(chunk: Chunk, terms: Tensor, dtype: torch.dtype) -> Tensor:
    return terms.new_empty(chunk.logits.shape, dtype=dtype)


class _Work(NamedTuple):
    kernel: str
    plain: Callable[..., Tensor]
    empty: Callable[..., Tensor]

    def by_kernel(self, chunk: Chunk, given: Tensor, *dtype: torch.dtype) -> Tensor:
        return _launch(self.kernel, chunk, given, self.empty(chunk, given, *dtype))


def _check(_: Any, device: torch.device, work: _Work, form: tuple[Any, ...], *dtype: Any) -> None:
    """Compares the kernel with the plain form, on several blocks and a ragged one."""
    logits_dtype, bias_dtype, is_capped, is_smoothed, with_entropy = form
    generator = torch.Generator().manual_seed(0)
    random = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    tensors: list[Any] = [
        (3 * random(4, 4112)).to(logits_dtype),
        bias_dtype and random(4112).to(bias_dtype),
        torch.tensor([0, 16, 2100, 4127], device="cpu"),
        random(4).abs() + 0.5,
        random(4, 4).abs() + torch.tensor([[8], [1], [0], [0]], device="cpu"),
    ]

    def run(function: Any, device: Any) -> Tensor:
        moved: list[Any] = [x if x is None else x.to(device) for x in tensors]
        logits, bias, labels, scales, given = moved
        options = 5.0 if is_capped else None, 0.9, 1e-4 * is_smoothed, with_entropy
        return function(Chunk(logits, bias, labels, 16, scales, *options), given, *dtype).cpu()

    got, wanted = run(work.by_kernel, device), run(work.plain, "cpu")
    rtol = max(1e-4, 2 * torch.finfo(got.dtype).eps)
    torch.testing.assert_close(got, wanted, rtol=rtol, atol=1e-4)


def _has_kernel(work: _Work, chunk: Chunk, *dtype: torch.dtype) -> bool:
    logits, bias_dtype = chunk.logits, None if chunk.bias is None else chunk.bias.dtype
    dtypes = {logits.dtype, bias_dtype or logits.dtype, chunk.scales.dtype, *dtype}
    if not (dtypes <= _KERNEL_DTYPES and logits.numel() and logits.stride(1) == 1):
        return False
    form = logits.dtype, bias_dtype, bool(chunk.softcap), bool(chunk.on_each), chunk.with_entropy
    route, kind = Triton.open("auto", logits.device, alone=True), (work, form, *dtype)
    return bool(
        route
        and trial.passes("triton loss", "auto", _check, route, logits.device, *kind, alone=True)
    )


def _operation(work: _Work, further: str) -> Callable[..., Tensor]:
    """As one of torch's own, it is seen whole by `torch.compile`, `vmap` and the meta device."""

    def on_chunk(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        count = len(Chunk._fields)
        return lambda *flat: function(Chunk(*flat[:count]), *flat[count:])

    def run(chunk: Chunk, given: Tensor, *dtype: torch.dtype) -> Tensor:
        function = work.by_kernel if _has_kernel(work, chunk, *dtype) else work.plain
        return function(chunk, given, *dtype).contiguous()

    def batched(info: Any, axes: Any, *flat: Any) -> tuple[Tensor, int]:
        def entry(i: int) -> list[Any]:
            return [
                x if axis is None else x.select(axis, i) for x, axis in zip(flat, axes, strict=True)
            ]

        return torch.stack([operation(*entry(i)) for i in range(info.batch_size)]), 0

    name, schema = work.kernel.replace("_", "::", 1), f"({_CHUNK}, {further}) -> Tensor"
    operation = torch.library.custom_op(name, on_chunk(run), mutates_args=(), schema=schema)
    operation.register_fake(on_chunk(work.empty))
    operation.register_vmap(batched)
    return operation


summarise = _operation(_Work("halfstep_summarise", _plain_summary, _empty_summary), "Tensor old")
"""(*chunk, the summary of earlier chunks) -> the summary with this one."""

slopes = _operation(
    _Work("halfstep_slopes", _plain_slopes, _empty_slopes), "Tensor terms, ScalarType dtype"
)
"""(*chunk, terms, dtype) -> the gradient of the chunk's logits."""
