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
import numpy as np
from jax.typing import ArrayLike

from jax_opt import _loss_checks as _checks
from jax_opt import _rl_losses, _token_kl, _token_losses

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


def _as_labels(name: str, labels: ArrayLike, source_name: str, source: jax.Array) -> jax.Array:
    given: Any = labels if isinstance(labels, np.ndarray | np.generic) else jnp.asarray(labels)
    is_integer = jnp.issubdtype(given.dtype, jnp.integer)
    _checks.check_labels(name, given, is_integer, source_name, source)
    # A label that the cast would wrap round must stay out of range.
    own, kept = jnp.iinfo(given.dtype), jnp.iinfo(jax.dtypes.canonicalize_dtype(int))
    if own.max > kept.max:
        given = given.clip(max(own.min, kept.min), kept.max)
    return jnp.asarray(given).astype(int)  # in uint8, -100 would be class 156


def _reduced(
    token_losses: Callable[[jax.Array, jax.Array], jax.Array],
    labels: jax.Array,
    classes: int,
    ignore_index: int,
    reduction: str,
) -> jax.Array:
    _checks.check_reduction(reduction)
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
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> jax.Array:
    """Softmax cross-entropy. The backward pass keeps only the logits as they came.

    Args:
      logits: of shape (..., classes).
      labels: integers of shape (...).
      ignore_index: a label that counts for nothing.
      label_smoothing: the share of the target that is spread evenly over all classes.
      reduction: "mean" over the labels not ignored, "sum" or "none".
      softcap: c turns each logit x into c * tanh(x / c).
      z_loss: adds this multiple of logsumexp(logits)**2 to each counted token's loss.

    Example:
      >>> import jax.numpy as jnp
      >>> f"{cross_entropy(jnp.zeros(50257, jnp.bfloat16), 0):.4f}"
      '10.8249'
    """
    softmax, logits = _checks.softmax(label_smoothing, softcap, z_loss), jnp.asarray(logits)
    return _reduced(
        lambda *targets: _token_losses.from_logits(softmax, logits, *targets),
        _as_labels("labels", labels, "logits", logits),
        logits.shape[-1],
        ignore_index,
        reduction,
    )


def _linear_losses(
    softmax: _checks.Softmax,
    hidden: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    labels: ArrayLike,
    ignore_index: int,
    reduction: str,
) -> Any:
    head = jnp.asarray(hidden), jnp.asarray(weight), None if bias is None else jnp.asarray(bias)
    labels = _as_labels("labels", labels, "hidden", head[0])
    _checks.check_head(*head)

    def token_losses(labels: jax.Array, counted: jax.Array) -> jax.Array:
        both = _token_losses.from_hidden(
            softmax, _token_losses.Inputs(*head, None, labels, counted)
        )
        return jnp.stack(both) if softmax.with_entropy else both[0]

    return _reduced(token_losses, labels, len(head[1]), ignore_index, reduction)


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> jax.Array:
    """`cross_entropy(hidden @ weight.T + bias, labels)`, without ever holding all the logits.

    `hidden` is (..., width), `weight` is (classes, width) and `bias` is (classes,). Logits and
    gradients are summed in float32. Tokens and classes may be sharded. It has reverse-mode
    derivatives only.
    """
    softmax = _checks.softmax(label_smoothing, softcap, z_loss)
    return _linear_losses(softmax, hidden, weight, bias, labels, ignore_index, reduction)


def causal_lm_loss(
    logits: ArrayLike,
    input_ids: ArrayLike,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    z_loss: float = 0.0,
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
        softcap=softcap,
        z_loss=z_loss,
    )
    return loss[..., :-1] if reduction == "none" else loss


def token_log_probs(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The log-probability of each label, with no shift; 0 for a label of -100."""
    return -cross_entropy(logits, labels, reduction="none")


def linear_token_log_probs(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
) -> Any:
    """`token_log_probs` of `hidden @ weight.T + bias`, without ever holding all the logits.

    The logits are capped as in `cross_entropy`, and then divided by `temperature`. With `entropy`
    it returns the log-probabilities and the entropy at each position, which is differentiable too,
    and is 0 for a label of -100.
    """
    softmax = _checks.softmax(softcap=softcap, temperature=temperature, entropy=entropy)
    found = _linear_losses(softmax, hidden, weight, bias, labels, -100, "none")
    return (-found[0], found[1]) if entropy else -found


def linear_token_kl(
    hidden: ArrayLike,
    weight: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_weight: ArrayLike,
    *,
    temperature: float = 1.0,
    reverse: bool = False,
) -> jax.Array:
    """Each token's KL(teacher || student), without ever holding either model's logits.

    A token whose result you discard, as with `where`, may hold anything.

    Args:
      hidden, weight: the student's, as in `linear_cross_entropy`.
      teacher_hidden, teacher_weight: the same tokens and classes, at any width. They get no
        gradient.
      temperature: divides both models' logits. The result is not multiplied by its square.
      reverse: whether to give KL(student || teacher).
    """
    heads = tuple(map(jnp.asarray, (hidden, weight, teacher_hidden, teacher_weight)))
    _checks.check_teacher(*heads)
    softmax, teacher = _checks.softmax(temperature=temperature), jax.lax.stop_gradient(heads[2:])
    return _token_kl.divergences(softmax, bool(reverse), heads[:2], teacher)


def _arrays(*given: ArrayLike | None) -> list[Any]:
    return [None if x is None else jnp.asarray(x) for x in given]


def divergent_span(chosen_ids: ArrayLike, rejected_ids: ArrayLike, pad_id: int) -> jax.Array:
    """A mask, from the first position at which a pair differs to the end of the longer one.

    Both are (..., length). Two equal sequences have an empty span.

    Example:
      >>> divergent_span([5, 6, 7, 0, 0], [5, 8, 7, 9, 0], pad_id=0).tolist()
      [False, True, True, True, False]
    """
    return _rl_losses.divergent_span(jnp, *_arrays(chosen_ids, rejected_ids), pad_id=pad_id)


def pairwise_reward_loss(
    chosen: ArrayLike, rejected: ArrayLike, mask: ArrayLike | None = None, *, per_pair: bool = False
) -> jax.Array:
    """The mean over `mask` of -log sigmoid(chosen - rejected), for rewards of one shape.

    With `per_pair` it is the mean along the last axis, and then over the pairs that have any
    unmasked position. With `divergent_span` as the mask, that is DeepSpeed-Chat's loss.
    """
    return _rl_losses.pairwise_reward(jnp, *_arrays(chosen, rejected, mask), per_pair=per_pair)


def ppo_actor_loss(
    log_probs: ArrayLike,
    old_log_probs: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike | None,
    clip: float | tuple[float, float] = 0.2,
) -> jax.Array:
    """The mean over `mask` of -min(r A, clip(r, 1 - low, 1 + high) A), r = exp(new - old).

    `clip` is `(low, high)`, or one number for both. `advantages` may have a last axis of length 1,
    as in GRPO.
    """
    return _rl_losses.actor(jnp, *_arrays(log_probs, old_log_probs, advantages, mask), clip=clip)


def ppo_critic_loss(
    values: ArrayLike,
    old_values: ArrayLike,
    returns: ArrayLike,
    mask: ArrayLike | None,
    clip: float = 0.2,
) -> jax.Array:
    """Half the mean over `mask` of the larger squared error: of `values`, or of `values` clipped
    to within `clip` of `old_values`."""
    return _rl_losses.critic(jnp, *_arrays(values, old_values, returns, mask), clip=clip)
