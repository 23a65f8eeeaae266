"""Losses that are computed in float32, whatever the inputs' precision.

bfloat16, float16 and float8 inputs give a float32 loss (float64 gives float64), and gradients
in the inputs' dtype. Classes are on the last axis. What is ignored or masked may hold anything,
NaN included, and a batch with nothing else gives 0. A label out of range gives NaN.
`torch_bridge.losses` has the same functions.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_opt import _loss_checks as _checks
from jax_opt import _token_losses
from kernels_pallas.formats import plain

__all__ = [
    "causal_lm_loss",
    "cross_entropy",
    "linear_cross_entropy",
    "pairwise_reward_loss",
    "ppo_actor_loss",
    "ppo_critic_loss",
    "token_log_probs",
]


def _as_labels(name: str, labels: ArrayLike, source_name: str, source: jax.Array) -> jax.Array:
    labels = jnp.asarray(labels)
    _checks.check_labels(
        name, labels, jnp.issubdtype(labels.dtype, jnp.integer), source_name, source
    )
    return labels.astype(int)  # in uint8, -100 would be class 156


def _reduced(
    token_losses: Callable[[jax.Array, jax.Array], jax.Array],
    labels: jax.Array,
    classes: int,
    ignore_index: int,
    reduction: str,
) -> jax.Array:
    counted = labels != ignore_index
    out_of_range = counted & ((labels < 0) | (labels >= classes))
    losses = token_losses(jnp.clip(labels, 0, classes - 1), counted)
    losses = losses * jnp.where(out_of_range, jnp.nan, 1)  # a product spoils the gradient too
    if reduction == "none":
        return losses
    return jnp.sum(losses) / (jnp.maximum(jnp.sum(counted), 1) if reduction == "mean" else 1)


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> jax.Array:
    """Softmax cross-entropy. The backward pass keeps only the logits as they came.

    Args:
      logits: of shape (..., classes).
      labels: integers of shape (...).
      ignore_index: a label that counts for nothing.
      label_smoothing: the share of the target that is spread evenly over all classes.
      reduction: "mean" over the labels not ignored, "sum" or "none".

    Example:
      >>> import jax.numpy as jnp
      >>> f"{cross_entropy(jnp.zeros(50257, jnp.bfloat16), 0):.4f}"
      '10.8249'
    """
    _checks.check_options(label_smoothing, reduction)
    logits = jnp.asarray(logits)
    return _reduced(
        lambda *targets: _token_losses.from_logits(label_smoothing, logits, *targets),
        _as_labels("labels", labels, "logits", logits),
        logits.shape[-1],
        ignore_index,
        reduction,
    )


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> jax.Array:
    """`cross_entropy(hidden @ weight.T, labels)`, without ever holding all the logits.

    `hidden` is (..., width) and `weight` is (classes, width). Logits and both gradients are
    summed in float32. It has reverse-mode derivatives only.
    """
    _checks.check_options(label_smoothing, reduction)
    hidden, weight = jnp.asarray(hidden), jnp.asarray(weight)
    labels = _as_labels("labels", labels, "hidden", hidden)
    _checks.check_weight(hidden, weight)

    def token_losses(labels: jax.Array, counted: jax.Array) -> jax.Array:
        rows = hidden.reshape(-1, hidden.shape[-1])
        flat = _token_losses.from_hidden(
            label_smoothing, rows, weight, labels.ravel(), counted.ravel()
        )
        return flat.reshape(labels.shape)

    return _reduced(token_losses, labels, len(weight), ignore_index, reduction)


def causal_lm_loss(
    logits: ArrayLike,
    input_ids: ArrayLike,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> jax.Array:
    """`cross_entropy` of each position's logits against the next position's id.

    `logits` is (..., length, classes) and `input_ids` is (..., length); set ids that are not to
    be predicted to `ignore_index`. With "none" the result is (..., length - 1).
    """
    ids = _as_labels("input_ids", input_ids, "logits", jnp.asarray(logits))
    _checks.check_sequence(ids)
    # Shifting the labels spares a copy of the logits.
    labels = jnp.concatenate([ids[..., 1:], jnp.full_like(ids[..., :1], ignore_index)], axis=-1)
    loss = cross_entropy(
        logits,
        labels,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    return loss[..., :-1] if reduction == "none" else loss


def token_log_probs(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The log-probability of each label, with no shift; 0 for a label of -100."""
    return -cross_entropy(logits, labels, reduction="none")


def _masked_mean(
    loss: Callable[..., jax.Array], mask: ArrayLike | None, **inputs: Any
) -> jax.Array:
    arrays = {name: jnp.asarray(x) for name, x in inputs.items()}
    _checks.check_same_shape(**arrays, mask=None if mask is None else jnp.asarray(mask))
    dtype = max(plain.compute_dtype(x.dtype) for x in arrays.values())
    wide = [x.astype(dtype) for x in arrays.values()]
    weights = jnp.ones_like(wide[0]) if mask is None else jnp.asarray(mask).astype(dtype)
    # Masking the inputs, not just the result, keeps NaN out of the gradient.
    losses, total = loss(*(jnp.where(weights != 0, x, 0) for x in wide)), jnp.sum(weights)
    return jnp.sum(losses * weights) / jnp.where(total == 0, 1, total)


def pairwise_reward_loss(
    chosen: ArrayLike, rejected: ArrayLike, mask: ArrayLike | None = None
) -> jax.Array:
    """The mean over `mask` of -log sigmoid(chosen - rejected), for rewards of one shape."""
    return _masked_mean(
        lambda a, b: -jax.nn.log_sigmoid(a - b), mask, chosen=chosen, rejected=rejected
    )


def ppo_actor_loss(
    log_probs: ArrayLike,
    old_log_probs: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike | None,
    clip: float = 0.2,
) -> jax.Array:
    """The mean over `mask` of -min(r A, clip(r, 1 - clip, 1 + clip) A), r = exp(new - old)."""
    _checks.check_clip(clip)

    def loss(new: jax.Array, old: jax.Array, gain: jax.Array) -> jax.Array:
        # Clipping before exp keeps a huge ratio from making the gradient 0 * inf.
        low, high, change = jnp.log1p(-jnp.minimum(clip, 1)), jnp.log1p(clip), new - old
        change = jnp.where((gain >= 0) & (change > high), high, change)
        return -gain * jnp.exp(jnp.where((gain < 0) & (change < low), low, change))

    return _masked_mean(
        loss, mask, log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages
    )


def ppo_critic_loss(
    values: ArrayLike,
    old_values: ArrayLike,
    returns: ArrayLike,
    mask: ArrayLike | None,
    clip: float = 0.2,
) -> jax.Array:
    """Half the mean over `mask` of the larger squared error: of `values`, or of `values` clipped
    to within `clip` of `old_values`."""
    _checks.check_clip(clip)

    def loss(new: jax.Array, old: jax.Array, target: jax.Array) -> jax.Array:
        plain, clipped = (
            jnp.square(x - target) for x in (new, jnp.clip(new, old - clip, old + clip))
        )
        return jnp.where(clipped > plain, clipped, plain) / 2

    return _masked_mean(loss, mask, values=values, old_values=old_values, returns=returns)
