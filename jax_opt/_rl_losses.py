"""The arithmetic of the reward and PPO losses, for both frameworks. `xp` is `jax.numpy` or
`torch`."""

from collections.abc import Callable
from typing import Any

from jax_opt import _loss_checks as checks


def _masked_mean(
    xp: Any, loss: Callable[..., Any], mask: Any, by_row: bool = False, **inputs: Any
) -> Any:
    checks.check_same_shape(**inputs, mask=mask)
    dtype = xp.float64 if any(x.dtype == xp.float64 for x in inputs.values()) else xp.float32
    cast = xp.astype if hasattr(xp, "astype") else xp.Tensor.to
    wide = [cast(x, dtype) for x in inputs.values()]
    weights = xp.ones_like(wide[0]) if mask is None else cast(mask, dtype)
    if by_row and weights.ndim:
        totals = weights.sum(axis=-1, keepdims=True)
        weights = weights / xp.where(totals == 0, 1, totals)
    # Masking the inputs, not just the result, keeps NaN out of the gradient.
    losses, total = loss(*(xp.where(weights != 0, x, 0) for x in wide)), weights.sum()
    return (losses * weights).sum() / xp.where(total == 0, 1, total)


def divergent_span(xp: Any, chosen: Any, rejected: Any, *, pad_id: int) -> Any:
    checks.check_pad_id(pad_id)
    checks.check_same_shape(chosen_ids=chosen, rejected_ids=rejected)
    checks.check_sequence(chosen, "chosen_ids")
    is_token = (chosen != pad_id) | (rejected != pad_id)
    has_ended = is_token.cumsum(-1) == is_token.sum(axis=-1, keepdims=True)
    return ((chosen != rejected).cumsum(-1) > 0) & (is_token | ~has_ended)


def pairwise_reward(xp: Any, chosen: Any, rejected: Any, mask: Any, *, per_pair: bool) -> Any:
    def loss(a: Any, b: Any) -> Any:
        return xp.logaddexp(xp.zeros_like(a), b - a)

    return _masked_mean(xp, loss, mask, per_pair, chosen=chosen, rejected=rejected)


def actor(
    xp: Any, log_probs: Any, old_log_probs: Any, advantages: Any, mask: Any, *, clip: Any
) -> Any:
    fall, rise = checks.clip_range(clip)
    # GRPO has one advantage for each sequence.
    if log_probs.ndim and tuple(advantages.shape) == (*log_probs.shape[:-1], 1):
        advantages = advantages + xp.zeros_like(log_probs, dtype=advantages.dtype)

    def loss(new: Any, old: Any, gain: Any) -> Any:
        # Clipping before exp keeps a huge ratio from making the gradient 0 * inf.
        low, high = (xp.log1p((xp.zeros_like(new) + x).clip(min=-1)) for x in (-fall, rise))
        change = xp.where((gain >= 0) & (new - old > high), high, new - old)
        return -gain * xp.exp(xp.where((gain < 0) & (change < low), low, change))

    named = {"log_probs": log_probs, "old_log_probs": old_log_probs, "advantages": advantages}
    return _masked_mean(xp, loss, mask, **named)


def critic(xp: Any, values: Any, old_values: Any, returns: Any, mask: Any, *, clip: Any) -> Any:
    checks.check_clip(clip)

    def loss(new: Any, old: Any, target: Any) -> Any:
        plain, clipped = (xp.square(x - target) for x in (new, new.clip(old - clip, old + clip)))
        return xp.where(clipped > plain, clipped, plain) / 2

    return _masked_mean(xp, loss, mask, values=values, old_values=old_values, returns=returns)
