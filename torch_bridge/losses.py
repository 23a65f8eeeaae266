"""Losses that are computed in float32, whatever the inputs' precision.

These are the functions of `jax_opt.losses`, which documents them, in plain torch. Classes are
on the last axis, unlike in `torch.nn.functional.cross_entropy`. Autocast does not change their
results. The cross-entropies have first derivatives only.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from jax_opt._for_torch import loss_checks as _checks
from torch_bridge import _token_losses

__all__ = [
    "causal_lm_loss",
    "cross_entropy",
    "linear_cross_entropy",
    "pairwise_reward_loss",
    "ppo_actor_loss",
    "ppo_critic_loss",
    "token_log_probs",
]


def _as_labels(name: str, labels: Tensor, source_name: str, source: Tensor) -> Tensor:
    is_integer = not (
        labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool
    )
    _checks.check_labels(name, labels, is_integer, source_name, source)
    return labels.long()


def _reduced(
    token_losses: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
    labels: Tensor,
    classes: int,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    counted = labels != ignore_index
    in_range = labels.clamp(0, classes - 1)
    losses = token_losses(in_range.reshape(-1), counted.reshape(-1))[0].reshape(labels.shape)
    # NaN, because raising would make the host wait for the GPU.
    losses = losses * torch.where(counted & (labels != in_range), math.nan, 1).to(losses.dtype)
    if reduction == "none":
        return losses
    return losses.sum() / (counted.sum().clamp(min=1) if reduction == "mean" else 1)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """Softmax cross-entropy of (..., classes) logits. It keeps no float32 copy of them."""
    _checks.check_options(label_smoothing, reduction)
    labels = _as_labels("labels", labels, "logits", logits)
    rows = logits.reshape(-1, logits.shape[-1])
    token_losses = functools.partial(_token_losses.FromLogits.apply, label_smoothing, rows)
    return _reduced(token_losses, labels, logits.shape[-1], ignore_index, reduction)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, labels)`, without ever holding all the logits."""
    _checks.check_options(label_smoothing, reduction)
    labels = _as_labels("labels", labels, "hidden", hidden)
    _checks.check_weight(hidden, weight)
    rows = hidden.reshape(-1, hidden.shape[-1])
    token_losses = functools.partial(_token_losses.FromHidden.apply, label_smoothing, rows, weight)
    return _reduced(token_losses, labels, len(weight), ignore_index, reduction)


def causal_lm_loss(
    logits: Tensor,
    input_ids: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy` of each position's logits against the next position's id."""
    ids = _as_labels("input_ids", input_ids, "logits", logits)
    _checks.check_sequence(ids)
    labels = torch.cat([ids[..., 1:], torch.full_like(ids[..., :1], ignore_index)], -1)
    loss = cross_entropy(
        logits,
        labels,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    return loss[..., :-1] if reduction == "none" else loss


def token_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-probability of each label, with no shift; 0 for a label of -100."""
    return -cross_entropy(logits, labels, reduction="none")


def _masked_mean(loss: Callable[..., Tensor], mask: Tensor | None, **inputs: Tensor) -> Tensor:
    _checks.check_same_shape(**inputs, mask=mask)
    dtype = _token_losses.wide_dtype(*inputs.values())
    wide = [x.to(dtype) for x in inputs.values()]
    weights = torch.ones_like(wide[0]) if mask is None else mask.to(dtype)
    # Masking the inputs, not just the result, keeps NaN out of the gradient.
    losses, total = loss(*(torch.where(weights != 0, x, 0) for x in wide)), weights.sum()
    return (losses * weights).sum() / torch.where(total == 0, 1, total)


def pairwise_reward_loss(chosen: Tensor, rejected: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean over `mask` of -log sigmoid(chosen - rejected), for rewards of one shape."""
    return _masked_mean(
        lambda a, b: -torch.nn.functional.logsigmoid(a - b), mask, chosen=chosen, rejected=rejected
    )


def ppo_actor_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor | None,
    clip: float = 0.2,
) -> Tensor:
    """The mean over `mask` of -min(r A, clip(r, 1 - clip, 1 + clip) A), r = exp(new - old)."""
    _checks.check_clip(clip)

    def loss(new: Tensor, old: Tensor, gain: Tensor) -> Tensor:
        # Clipping before exp keeps a huge ratio from making the gradient 0 * inf.
        low, high = math.log1p(-clip) if clip < 1 else -math.inf, math.log1p(clip)
        return (
            -gain
            * torch.where(gain >= 0, (new - old).clamp(max=high), (new - old).clamp(min=low)).exp()
        )

    return _masked_mean(
        loss, mask, log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages
    )


def ppo_critic_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor | None, clip: float = 0.2
) -> Tensor:
    """Half the mean over `mask` of the larger squared error: of `values`, or of `values` clipped
    to within `clip` of `old_values`."""
    _checks.check_clip(clip)

    def loss(new: Tensor, old: Tensor, target: Tensor) -> Tensor:
        plain, clipped = ((x - target).square() for x in (new, new.clamp(old - clip, old + clip)))
        return torch.where(clipped > plain, clipped, plain) / 2

    return _masked_mean(loss, mask, values=values, old_values=old_values, returns=returns)
