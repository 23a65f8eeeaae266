"""The losses in float64. Each returns its value and the gradients of that value's sum."""

import numpy as np


def cross_entropy(
    logits,
    labels,
    ignore_index=-100,
    label_smoothing=0.0,
    reduction="mean",
    softcap=None,
    z_loss=0.0,
    temperature=1.0,
):
    losses, grad = np.zeros(labels.shape), np.zeros(logits.shape)
    counted = np.argwhere(labels != ignore_index)
    for at in map(tuple, counted):
        x = softcap * np.tanh(logits[at] / softcap) if softcap else logits[at]
        slope = (1 - (x / softcap) ** 2 if softcap else 1) / temperature
        log_sum = np.logaddexp.reduce(x / temperature)
        log_probs = x / temperature - log_sum
        target = np.full(len(log_probs), label_smoothing / len(log_probs))
        target[labels[at]] += 1 - label_smoothing
        losses[at] = -target[target > 0] @ log_probs[target > 0] + z_loss * log_sum**2
        grad[at] = (np.exp(log_probs) * (1 + 2 * z_loss * log_sum) - target) * slope
    count = max(len(counted), 1) if reduction == "mean" else 1
    return losses if reduction == "none" else losses.sum() / count, [grad / count]


def linear_cross_entropy(hidden, weight, labels, bias=0.0, **options):
    hidden = np.where(labels[..., None] == options.get("ignore_index", -100), 0, hidden)
    loss, (grad,) = cross_entropy(hidden @ weight.T + bias, labels, **options)
    rows = grad.reshape(-1, len(weight))
    return loss, [grad @ weight, rows.T @ hidden.reshape(-1, weight.shape[1]), rows.sum(0)]


def _log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


@np.errstate(invalid="ignore")
def _weighted(probs, values):
    """A class that cannot occur adds nothing, whatever its value."""
    return np.where(probs > 0, probs * values, 0)


def _through_the_head(grad, hidden, weight):
    rows, weight = grad.reshape(-1, len(weight)), np.where(np.isfinite(weight), weight, 0)
    return [grad @ weight, rows.T @ hidden.reshape(-1, weight.shape[1]), rows.sum(0)]


def linear_token_entropy(hidden, weight, labels, bias=0.0, softcap=None, temperature=1.0):
    counted = labels != -100
    hidden = np.where(counted[..., None], hidden, 0)
    x = hidden @ weight.T + bias
    x, slope = (
        (softcap * np.tanh(x / softcap), 1 - np.tanh(x / softcap) ** 2) if softcap else (x, 1)
    )
    log_probs = _log_softmax(x / temperature)
    entropy = -_weighted(np.exp(log_probs), log_probs).sum(-1)
    grad = -_weighted(np.exp(log_probs), log_probs + entropy[..., None]) * slope / temperature
    return entropy * counted, _through_the_head(grad * counted[..., None], hidden, weight)


def linear_token_log_probs(hidden, weight, labels, entropy=False, **options):
    """With `entropy`, the value is a stack of both results."""
    losses, grads = linear_cross_entropy(hidden, weight, labels, reduction="none", **options)
    if not entropy:
        return -losses, [-grad for grad in grads]
    entropies, more = linear_token_entropy(hidden, weight, labels, **options)
    return np.stack([-losses, entropies]), [y - x for x, y in zip(grads, more, strict=True)]


@np.errstate(invalid="ignore")
def linear_token_kl(
    hidden, weight, teacher_hidden, teacher_weight, mask, temperature=1.0, reverse=False
):
    """Each token's divergence, and 0 outside `mask`, as the caller would make it."""
    hidden, teacher_hidden = (np.where(mask[..., None], x, 1) for x in (hidden, teacher_hidden))
    student = _log_softmax(hidden @ weight.T / temperature)
    teacher = _log_softmax(teacher_hidden @ teacher_weight.T / temperature)
    first, second = (student, teacher) if reverse else (teacher, student)
    divergence = _weighted(np.exp(first), first - second).sum(-1)
    grad = np.exp(student) - np.exp(teacher)
    if reverse:
        grad = _weighted(np.exp(student), student - teacher - divergence[..., None])
    grads = _through_the_head(grad * mask[..., None] / temperature, hidden, weight)[:2]
    return divergence * mask, [*grads, 0 * teacher_hidden, np.zeros(teacher_weight.shape)]


def causal_lm_loss(logits, input_ids, **options):
    loss, (grad,) = cross_entropy(logits[..., :-1, :], input_ids[..., 1:], **options)
    return loss, [np.concatenate([grad, np.zeros_like(logits[..., :1, :])], axis=-2)]


def token_log_probs(logits, labels):
    losses, (grad,) = cross_entropy(logits, labels, reduction="none")
    return -losses, [-grad]


def _masked_mean(mask, losses, *slopes):
    mask = np.ones(losses.shape, bool) if mask is None else mask.astype(bool)
    count = max(mask.sum(), 1)
    return losses[mask].sum() / count, [np.where(mask, slope, 0) / count for slope in slopes]


@np.errstate(invalid="ignore")
def pairwise_reward_loss(chosen, rejected, mask=None, per_pair=False):
    if per_pair:
        each = list(map(pairwise_reward_loss, chosen, rejected, mask))
        pairs = max(mask.any(axis=1).sum(), 1)
        grads = np.array([grads for _, grads in each]).swapaxes(0, 1)
        return sum(loss for loss, _ in each) / pairs, list(grads / pairs)
    doubt = 1 / (1 + np.exp(chosen - rejected))
    return _masked_mean(mask, np.logaddexp(0, rejected - chosen), -doubt, doubt)


def ppo_actor_loss(log_probs, old_log_probs, advantages, mask, clip=0.2):
    ratio = np.exp(log_probs - old_log_probs)
    low, high = np.broadcast_to(clip, 2)
    plain, clipped = -advantages * ratio, -advantages * np.clip(ratio, 1 - low, 1 + high)
    return _masked_mean(mask, np.maximum(plain, clipped), np.where(plain >= clipped, plain, 0))


def ppo_critic_loss(values, old_values, returns, mask, clip=0.2):
    plain = (values - returns) ** 2
    clipped = (np.clip(values, old_values - clip, old_values + clip) - returns) ** 2
    return _masked_mean(
        mask, np.maximum(plain, clipped) / 2, np.where(plain >= clipped, values - returns, 0)
    )
