"""Each token's cross-entropy in float32, with no float32 logits kept for the backward pass.

Labels are in range here. Rows that are not `counted` give 0, whatever they hold.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernels_pallas.formats.plain import compute_dtype

LARGEST_SLOPE = 2.0**14  # the logits' gradient is scaled to this, to fill float16's range
_CHUNK_LOGITS = 2**22
_FEWEST_CLASSES = 512  # narrower products leave a GPU idle


def classes_per_chunk(tokens: int) -> int:
    return max(_CHUNK_LOGITS // max(tokens, 1) // _FEWEST_CLASSES, 1) * _FEWEST_CLASSES


def _target(labels: jax.Array, columns: jax.Array, smoothing: float, classes: int) -> jax.Array:
    return (labels[..., None] == columns) * (1 - smoothing) + smoothing / classes


def _target_logit(
    logits: jax.Array, labels: jax.Array, columns: jax.Array, smoothing: float, classes: int
) -> jax.Array:
    """The logits' mean under the target distribution, over these columns."""
    picked = jnp.sum(jnp.where(labels[..., None] == columns, logits, 0), axis=-1)
    if not smoothing:  # 0 times a logit of -inf would be NaN
        return picked
    return (1 - smoothing) * picked + smoothing / classes * jnp.sum(logits, axis=-1)


@functools.partial(jax.checkpoint, static_argnums=0)
def from_logits(
    smoothing: float, logits: jax.Array, labels: jax.Array, counted: jax.Array
) -> jax.Array:
    classes = logits.shape[-1]
    logits = jnp.where(counted[..., None], logits.astype(compute_dtype(logits.dtype)), 0)
    shifted = logits - lax.stop_gradient(jnp.max(logits, axis=-1, keepdims=True))
    target = _target_logit(shifted, labels, jnp.arange(classes), smoothing, classes)
    return jnp.where(counted, jnp.log(jnp.sum(jnp.exp(shifted), axis=-1)) - target, 0)


def _operand_dtype(hidden: jax.Array, weight: jax.Array) -> np.dtype:
    dtypes = (jnp.bfloat16 if x.dtype.itemsize == 1 else x.dtype for x in (hidden, weight))
    return jnp.promote_types(*dtypes)


def _product(a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    def product_in(operands: np.dtype, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(
            a.astype(operands), b.astype(operands), preferred_element_type=compute_dtype(dtype)
        )

    # A CPU widens 16-bit operands again, so narrowing them there only costs time.
    wide, narrow = (functools.partial(product_in, each) for each in (compute_dtype(dtype), dtype))
    return lax.platform_dependent(a, b, cpu=wide, default=narrow)


def _over_chunks(
    visit: Callable[..., Any], carry: Any, hidden: jax.Array, weight: jax.Array
) -> Any:
    """Folds `visit(carry, first class, rows of weight, their logits)` over the vocabulary."""
    classes = len(weight)
    size = min(classes_per_chunk(len(hidden)), classes)

    def visit_at(carry: Any, start: Any, size: int) -> Any:
        rows = lax.dynamic_slice_in_dim(weight, start, size)
        return visit(carry, start, rows, _product(hidden, rows.T, _operand_dtype(hidden, weight)))

    # The ragged chunk goes first, which also gives the carry its type under shard_map.
    first = classes % size or size
    carry = visit_at(carry, 0, first)
    return lax.fori_loop(
        0,
        (classes - first) // size,
        lambda i, carry: visit_at(carry, first + i * size, size),
        carry,
    )


def _forward(
    smoothing: float, hidden: jax.Array, weight: jax.Array, labels: jax.Array, counted: jax.Array
) -> Any:
    hidden = jnp.where(counted[:, None], hidden, jnp.zeros((), hidden.dtype))

    def visit(carry: Any, start: Any, rows: jax.Array, logits: jax.Array) -> Any:
        peak, total, target = carry
        new_peak = jnp.maximum(peak, jnp.max(logits, axis=1))
        total = total * jnp.exp(peak - new_peak) + jnp.sum(
            jnp.exp(logits - new_peak[:, None]), axis=1
        )
        columns = start + jnp.arange(len(rows))
        return (
            new_peak,
            total,
            target + _target_logit(logits, labels, columns, smoothing, len(weight)),
        )

    zeros = jnp.zeros_like(labels, compute_dtype(_operand_dtype(hidden, weight)))
    peak, total, target = _over_chunks(
        visit, (zeros + jnp.finfo(zeros.dtype).min, zeros, zeros), hidden, weight
    )
    losses = jnp.where(counted, peak - target + jnp.log(total), 0)
    return losses, (hidden, weight, labels, counted, peak, total)


def _backward(smoothing: float, saved: Any, cotangent: jax.Array) -> Any:
    hidden, weight, labels, counted, peak, total = saved
    cotangent, dtype = jnp.where(counted, cotangent, 0), _operand_dtype(hidden, weight)
    unit = jnp.maximum(jnp.max(jnp.abs(cotangent), initial=0) / LARGEST_SLOPE, 1e-30)

    def visit(carry: Any, start: Any, rows: jax.Array, logits: jax.Array) -> Any:
        hidden_grad, weight_grad = carry
        target = _target(labels, start + jnp.arange(len(rows)), smoothing, len(weight))
        slopes = (jnp.exp(logits - peak[:, None]) / total[:, None] - target) * (cotangent / unit)[
            :, None
        ]
        rows_grad = (_product(slopes.T, hidden, dtype) * unit).astype(weight.dtype)
        return hidden_grad + _product(slopes, rows, dtype), lax.dynamic_update_slice_in_dim(
            weight_grad, rows_grad, start, 0
        )

    zeros = jnp.zeros_like(hidden, peak.dtype), jnp.zeros_like(weight)
    hidden_grad, weight_grad = _over_chunks(visit, zeros, hidden, weight)
    return (hidden_grad * unit).astype(hidden.dtype), weight_grad, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def from_hidden(
    smoothing: float, hidden: jax.Array, weight: jax.Array, labels: jax.Array, counted: jax.Array
) -> jax.Array:
    """For `hidden` of shape (tokens, width). It sees the logits a chunk of classes at a time."""
    return _forward(smoothing, hidden, weight, labels, counted)[0]


from_hidden.defvjp(_forward, _backward)
