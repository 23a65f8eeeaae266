"""Each token's divergence between two linear heads, from a chunk of classes at a time.

With logits p and q, KL(P || Q) is the mean of p - q under P, less logsumexp(p), plus logsumexp(q).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_opt import _token_losses as chunked
from jax_opt._loss_checks import Softmax
from jax_opt._sharded_head import Split
from jax_opt._token_losses import Inputs
from kernels_pallas.formats.plain import compute_dtype

LARGEST_LOG_RATIO = 64.0  # for which float16's range is kept; four times as much still fits


def _teachers_logits(softmax: Softmax, inputs: Inputs, start: Any, like: jax.Array) -> jax.Array:
    hidden, weight = inputs.teacher
    rows = lax.dynamic_slice_in_dim(weight, start, like.shape[1])
    dtype = chunked.operand_dtype(inputs._replace(hidden=hidden, weight=weight))
    return chunked.product(hidden, rows.T, dtype).astype(like.dtype) / softmax.temperature


def _weighted(weights: jax.Array, values: jax.Array) -> jax.Array:
    """A class that cannot occur adds nothing, even if both its logits are -inf."""
    return jnp.where(weights == 0, 0, weights * values)


def _summarise(softmax: Softmax, reverse: bool, split: Split, *arrays: Any) -> Any:
    """Each token's divergence, logsumexp(p), logsumexp(q), and mean of p - q."""
    inputs, shape = chunked.flattened(split, Inputs(*arrays)), Inputs(*arrays).labels.shape

    def visit(carry: Any, start: Any, _: jax.Array, student: jax.Array) -> Any:
        old_peaks, totals, moment = carry
        teacher = _teachers_logits(softmax, inputs, start, student)
        pair = (student, teacher) if reverse else (teacher, student)
        peaks = jnp.maximum(old_peaks, jnp.stack([jnp.max(x, 1) for x in pair]))
        powers = [jnp.exp(x - peak[:, None]) for x, peak in zip(pair, peaks, strict=True)]
        kept = jnp.exp(old_peaks - peaks)
        moment = moment * kept[0] + jnp.sum(_weighted(powers[0], pair[0] - pair[1]), 1)
        return peaks, totals * kept + jnp.stack([jnp.sum(x, 1) for x in powers]), moment

    zeros = jnp.zeros_like(inputs.labels, compute_dtype(chunked.operand_dtype(inputs)))
    both = jnp.stack([zeros, zeros])
    start = both + jnp.finfo(zeros.dtype).min, both, zeros
    peaks, totals, moment = chunked.over_chunks(visit, start, softmax, inputs)
    if split.classes:
        own_peaks, peaks = peaks, lax.pmax(lax.stop_gradient(peaks), split.classes)
        kept = jnp.exp(own_peaks - peaks)
        totals, moment = lax.psum((totals * kept, moment * kept[0]), split.classes)
    (first, second), mean = peaks + jnp.log(totals), moment / totals[0]
    return tuple(x.reshape(shape) for x in (mean - first + second, first, second, mean))


def _gradients(softmax: Softmax, reverse: bool, split: Split, *arrays: Any) -> Any:
    # A token that the caller has masked may hold NaN, which must not reach the head's gradient.
    inputs = chunked.flattened(split, Inputs(*arrays[:6])._replace(counted=arrays[-1] != 0))
    first, second, mean, cotangent = (x.reshape(-1, 1) for x in arrays[6:])
    cotangent = cotangent / softmax.temperature

    def slopes_of(start: Any, student: jax.Array, unit: jax.Array) -> jax.Array:
        teacher = _teachers_logits(softmax, inputs, start, student)
        if reverse:
            slopes = _weighted(jnp.exp(student - first), student - teacher - mean)
        else:
            slopes = jnp.exp(student - second) - jnp.exp(teacher - first)
        return _weighted(cotangent / unit, slopes)

    sizes = jnp.abs(cotangent) * (LARGEST_LOG_RATIO if reverse else 1)
    hidden_grad, *others = chunked.head_gradients(slopes_of, sizes, softmax, split, inputs)
    return hidden_grad.reshape(arrays[0].shape), *others


@functools.partial(jax.jit, static_argnums=(0, 1))
def divergences(softmax: Softmax, reverse: bool, student: Any, teacher: Any) -> jax.Array:
    """Each model is its hidden states and its weight."""
    labels = jnp.zeros_like(student[0].sum(-1, jnp.float32), jnp.int32)  # sharded as the tokens are
    inputs = Inputs(student[0], student[1], None, teacher, labels, labels == 0)
    both = [functools.partial(x, softmax, reverse) for x in (_summarise, _gradients)]
    return chunked.with_gradients(both[0], both[1], inputs, results=1)[0]
