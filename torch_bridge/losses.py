"""Losses that are computed in float32, whatever the inputs' precision.

These are the functions of `jax_opt.losses`, which documents them, in plain torch. Classes are
on the last axis, unlike in `torch.nn.functional.cross_entropy`. Autocast does not change their
results. The cross-entropies have first derivatives only.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jax_opt._for_torch import loss_checks as _checks
from jax_opt._for_torch import rl_losses as _rl_losses
from torch_bridge import _token_kl, _token_losses
from torch_bridge._distributed import dtensor, head

__all__ = [
    "causal_lm_loss",
    "cross_entropy",
    "divergent_span",
    "linear_cross_entropy",
    "linear_token_kl",
    "linear_token_log_probs",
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
    signed = dtensor.whole(labels).long()
    # The largest unsigned labels would wrap round to negative ones.
    return signed.where(signed >= 0, 2**62) if labels.dtype == torch.uint64 else signed


def _reduced(
    token_losses: Callable[[Tensor, Tensor], Tensor],
    labels: Tensor,
    classes: int,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    _checks.check_reduction(reduction)
    counted = labels != ignore_index
    in_range = labels.clamp(0, classes - 1)
    losses = token_losses(in_range, counted)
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
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Softmax cross-entropy of (..., classes) logits. It keeps no float32 copy of them."""
    softmax = _checks.softmax(label_smoothing, softcap, z_loss)
    labels = _as_labels("labels", labels, "logits", logits)
    vocabulary = _token_losses.Vocabulary(logits.shape[-1])

    def token_losses(labels: Tensor, counted: Tensor) -> Tensor:
        flat = logits.reshape(-1, vocabulary.size), labels.reshape(-1), counted.reshape(-1)
        return _token_losses.FromLogits.apply(softmax, vocabulary, *flat)[0].reshape(labels.shape)

    return _reduced(token_losses, labels, vocabulary.size, ignore_index, reduction)


def _linear_losses(
    softmax: _checks.Softmax,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    reduction: str,
    temperatures: Tensor | None = None,
) -> Tensor:
    """With the softmax's entropy, it gives a stack of the losses and the entropies."""
    labels = _as_labels("labels", labels, "hidden", hidden)
    _checks.check_head(hidden, weight, bias)

    def token_losses(labels: Tensor, counted: Tensor) -> Tensor:
        own = head.localise(hidden, weight, bias)
        usable = None if temperatures is None else temperatures.where(counted, 1)
        *results, _ = _token_losses.FromHidden.apply(
            softmax,
            _token_losses.Vocabulary(len(weight), own.groups),
            own.hidden.reshape(-1, hidden.shape[-1]),
            own.weight,
            own.bias,
            labels[own.tokens].reshape(-1) - own.first_class,
            counted[own.tokens].reshape(-1),
            None if usable is None else usable[own.tokens].reshape(-1),
        )
        wanted = results[: 1 + softmax.with_entropy]
        whole = [own.gather(x.reshape(own.hidden.shape[:-1])) for x in wanted]
        return torch.stack(whole) if softmax.with_entropy else whole[0]

    return _reduced(token_losses, labels, len(weight), ignore_index, reduction)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    bias: Tensor | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy(hidden @ weight.T + bias, labels)`, without ever holding all the logits.

    With a DTensor `hidden`, a head that is sharded by classes stays so. With a plain one, a
    DTensor head is treated as FSDP2 would: it is gathered, and its gradient is the ranks' mean.
    The result is a plain tensor.
    """
    softmax = _checks.softmax(label_smoothing, softcap, z_loss)
    return _linear_losses(softmax, hidden, weight, bias, labels, ignore_index, reduction)


def causal_lm_loss(
    logits: Tensor,
    input_ids: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    z_loss: float = 0.0,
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
        softcap=softcap,
        z_loss=z_loss,
    )
    return loss[..., :-1] if reduction == "none" else loss


def token_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-probability of each label, with no shift; 0 for a label of -100."""
    return -cross_entropy(logits, labels, reduction="none")


def linear_token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
) -> Any:
    """`token_log_probs` of `hidden @ weight.T + bias`, capped and then divided by `temperature`,
    without ever holding all the logits. With `entropy` it returns each position's entropy too."""
    softmax = _checks.softmax(softcap=softcap, temperature=temperature, entropy=entropy)
    found = _linear_losses(softmax, hidden, weight, bias, labels, -100, "none")
    return (-found[0], found[1]) if entropy else -found


def linear_token_kl(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    temperature: float = 1.0,
    reverse: bool = False,
) -> Tensor:
    """Each token's KL(teacher || student) or its `reverse`, without ever holding either model's
    logits. The teacher may have any width and sharding, and gets no gradient."""
    how = _checks.softmax(temperature=temperature).temperature, bool(reverse)
    _checks.check_teacher(hidden, weight, teacher_hidden, teacher_weight)
    own = head.localise(hidden, weight, None)
    teacher, rows = head.same_share(own, weight, teacher_hidden.detach(), teacher_weight.detach())
    divergences = _token_kl.Divergences.apply(
        how,
        _token_losses.Vocabulary(len(weight), own.groups),
        own.hidden.reshape(-1, hidden.shape[-1]),
        own.weight,
        teacher.reshape(-1, teacher.shape[-1]),
        rows,
    )[0]
    return own.gather(divergences.reshape(own.hidden.shape[:-1]))


def divergent_span(chosen_ids: Tensor, rejected_ids: Tensor, pad_id: int) -> Tensor:
    """A mask, from the first position at which a pair differs to the end of the longer one."""
    return _rl_losses.divergent_span(torch, chosen_ids, rejected_ids, pad_id=pad_id)


def pairwise_reward_loss(
    chosen: Tensor, rejected: Tensor, mask: Tensor | None = None, *, per_pair: bool = False
) -> Tensor:
    """The mean over `mask` of -log sigmoid(chosen - rejected), for rewards of one shape. With
    `per_pair` it is the mean along the last axis, and then over the pairs."""
    return _rl_losses.pairwise_reward(torch, chosen, rejected, mask, per_pair=per_pair)


def ppo_actor_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor | None,
    clip: float | tuple[float, float] = 0.2,
) -> Tensor:
    """The mean over `mask` of -min(r A, clip(r, 1 - low, 1 + high) A), r = exp(new - old).

    `clip` is `(low, high)`, or one number for both.
    """
    return _rl_losses.actor(torch, log_probs, old_log_probs, advantages, mask, clip=clip)


def ppo_critic_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor | None, clip: float = 0.2
) -> Tensor:
    """Half the mean over `mask` of the larger squared error: of `values`, or of `values` clipped
    to within `clip` of `old_values`."""
    return _rl_losses.critic(torch, values, old_values, returns, mask, clip=clip)
