"""Each token's divergence between two linear heads, as `jax_opt._token_kl` explains it.

Inputs are flat: one row a token.
"""

from typing import Any

import torch
from torch import Tensor

from jax_opt._for_torch import LARGEST_LOG_RATIO
from torch_bridge import _token_losses as chunked
from torch_bridge._token_losses import Vocabulary


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    """A class that cannot occur adds nothing, even if both its logits are -inf."""
    return (weights * values).masked_fill_(weights == 0, 0)


def _tempered(logits: Tensor, temperature: float, dtype: torch.dtype) -> Tensor:
    return (logits if temperature == 1 else logits.div_(temperature)).to(dtype)


class Divergences(chunked.ChunkedLoss):
    @staticmethod
    def forward(
        how: tuple[float, bool],  # the temperature, and whether it is the reverse divergence
        vocabulary: Vocabulary,
        hidden: Tensor,
        weight: Tensor,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
    ) -> Any:
        (temperature, reverse), dtype = how, chunked.wide_dtype(hidden, weight)
        heads = [(hidden, weight), (teacher_hidden, teacher_weight)][:: 1 if reverse else -1]
        heads = [(chunked.operands(x, y, None), y) for x, y in heads]
        moment = hidden.new_zeros(len(hidden), dtype=dtype)
        totals = torch.stack([moment, moment])
        peaks = totals + torch.finfo(dtype).min
        for span in chunked.spans(hidden, weight):
            p, q = (_tempered(chunked.logits_of(x, y[span]), temperature, dtype) for x, y in heads)
            old_peaks, peaks = peaks, torch.maximum(peaks, torch.stack([p.amax(1), q.amax(1)]))
            powers, kept = (p - peaks[0, :, None]).exp_(), (old_peaks - peaks).exp()
            sums = powers.sum(1), (q - peaks[1, :, None]).exp_().sum(1)
            totals = totals * kept + torch.stack(sums)
            moment = moment * kept[0] + _weighted(powers, p - q).sum(1)
            del p, q, powers  # before the next chunk is made
        if vocabulary.groups:
            own_peaks, peaks = peaks, vocabulary.reduce_(peaks.clone(), "MAX")
            kept = (own_peaks - peaks).exp()
            totals, moment = vocabulary.reduce_(totals * kept), vocabulary.reduce_(moment * kept[0])
        (first, second), mean = peaks + totals.log(), moment / totals[0]
        return mean - first + second, torch.stack([first, second, mean])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor, _: Any) -> Any:
        hidden, weight, teacher_hidden, teacher_weight, summary = ctx.saved_tensors
        (temperature, reverse), vocabulary = ctx.settings
        # A token that the caller has masked may hold NaN, which must not reach the head's gradient.
        counted, (first, second, mean) = cotangent != 0, summary[..., None]
        x = chunked.operands(hidden, weight, counted)
        teachers = chunked.operands(teacher_hidden, teacher_weight, counted)

        def slopes_of(span: slice, logits: Tensor, unit: Any) -> Tensor:
            both = logits, chunked.logits_of(teachers, teacher_weight[span])
            student, teacher = (_tempered(y, temperature, summary.dtype) for y in both)
            if reverse:
                slopes = _weighted((student - first).exp_(), (student - mean).sub_(teacher))
            else:
                slopes = (student - second).exp_().sub_((teacher - first).exp_())
            return _weighted(cotangent[:, None] / (temperature * unit), slopes).to(x.dtype)

        sizes = cotangent.abs() * ((LARGEST_LOG_RATIO if reverse else 1) / temperature)
        head, needs = (hidden, weight, None), ctx.needs_input_grad[2:]
        sizes = sizes + torch.zeros_like(summary[0])  # which under vmap is batched if any input is
        # With no bias, a weight of -inf is the way to ban a class.
        grads = chunked.head_gradients(slopes_of, sizes, x, head, vocabulary, needs, True)
        return None, None, *grads[:2], None, None
