"""Each token's cross-entropy in float32, with no float32 logits kept for the backward pass.

Labels are in range here. Rows that are not `counted` give 0, whatever they hold.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_opt._backends.sharding import varying_axes
from jax_opt._loss_checks import Softmax
from jax_opt._sharded_head import Split, on_shards
from kernels_pallas.formats.plain import compute_dtype

LARGEST_SLOPE = 2.0**14  # the logits' gradient is scaled to this, to fill float16's range
_CHUNK_LOGITS = 2**22  # on a CPU, whose cache holds that many
_FEWEST_CLASSES = 512  # narrower products are slow
_CHUNK_BYTES = (
    640 * 2**20
)  # elsewhere: a chunk's float32 logits and its part of the head's gradient
_FEWEST_CHUNKS = 12  # so that a small loss saves as large a share of its memory as a big one


class Inputs(NamedTuple):
    hidden: jax.Array
    weight: jax.Array
    bias: Any  # or None
    labels: jax.Array
    counted: jax.Array


def classes_per_chunk(tokens: int, classes: int, width: int, on_cpu: bool) -> int:
    """Every chunk costs an accelerator dozens of launches, so there chunks are as wide as a budget
    of memory allows. `width` is that of the head, or 0 if the logits are given."""
    in_cache = max(_CHUNK_LOGITS // max(tokens, 1) // _FEWEST_CLASSES, 1)
    in_budget = _CHUNK_BYTES // (4 * max(tokens + width, 1) * _FEWEST_CLASSES)
    a_share = -(-classes // (_FEWEST_CHUNKS * _FEWEST_CLASSES))
    return _FEWEST_CLASSES * (in_cache if on_cpu else max(min(in_budget, a_share), in_cache))


def _capped(softmax: Softmax, logits: jax.Array) -> jax.Array:
    """The logits as the softmax sees them."""
    if softmax.softcap is not None:
        logits = softmax.softcap * jnp.tanh(logits / softmax.softcap)
    return logits if softmax.temperature == 1 else logits / softmax.temperature


def _target_logit(
    logits: jax.Array, labels: jax.Array, columns: jax.Array, smoothing: float, classes: int
) -> jax.Array:
    """The logits' mean under the target distribution, over these columns."""
    picked = jnp.sum(jnp.where(labels[..., None] == columns, logits, 0), axis=-1)
    if not smoothing:  # 0 times a logit of -inf would be NaN
        return picked
    return (1 - smoothing) * picked + smoothing / classes * jnp.sum(logits, axis=-1)


def _z_loss(softmax: Softmax, peak: jax.Array, log_total: jax.Array) -> Any:
    return softmax.z_loss and softmax.z_loss * jnp.square(peak + log_total)


@functools.partial(jax.checkpoint, static_argnums=0)
def from_logits(
    softmax: Softmax, logits: jax.Array, labels: jax.Array, counted: jax.Array
) -> jax.Array:
    classes = logits.shape[-1]
    logits = jnp.where(counted[..., None], logits.astype(compute_dtype(logits.dtype)), 0)
    logits = _capped(softmax, logits)
    peak = lax.stop_gradient(jnp.max(logits, axis=-1))
    shifted = logits - peak[..., None]
    target = _target_logit(shifted, labels, jnp.arange(classes), softmax.smoothing, classes)
    log_total = jnp.log(jnp.sum(jnp.exp(shifted), axis=-1))
    return jnp.where(counted, log_total - target + _z_loss(softmax, peak, log_total), 0)


def _operand_dtype(inputs: Inputs) -> np.dtype:
    dtypes = (jnp.bfloat16 if x.dtype.itemsize == 1 else x.dtype for x in inputs[:2])
    return jnp.promote_types(*dtypes)


def _product(a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    def product_in(operands: np.dtype, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(
            a.astype(operands), b.astype(operands), preferred_element_type=compute_dtype(dtype)
        )

    # A CPU widens 16-bit operands again, so narrowing them there only costs time.
    wide, narrow = (functools.partial(product_in, each) for each in (compute_dtype(dtype), dtype))
    return lax.platform_dependent(a, b, cpu=wide, default=narrow)


def _flattened(split: Split, inputs: Inputs) -> Inputs:
    """One row a token, zeroed if it does not count. Labels count from this shard's first class."""
    hidden, weight, bias, labels, counted = inputs
    hidden = jnp.where(counted[..., None], hidden, jnp.zeros((), hidden.dtype))
    labels = labels - (lax.axis_index(split.classes) * len(weight) if split.classes else 0)
    rows = hidden.reshape(math.prod(labels.shape), hidden.shape[-1])
    return Inputs(rows, weight, bias, labels.ravel(), counted.ravel())


def _over_chunks(visit: Callable[..., Any], carry: Any, softmax: Softmax, inputs: Inputs) -> Any:
    """Folds `visit(carry, first class, rows of weight, their logits)` over the vocabulary."""
    shape = len(inputs.hidden), len(inputs.weight), inputs.weight.shape[1]
    sizes = [min(classes_per_chunk(*shape, on_cpu), len(inputs.weight)) for on_cpu in (True, False)]
    narrow, wide = (functools.partial(_in_chunks_of, x, visit, softmax, inputs) for x in sizes)
    return (
        narrow(carry)
        if sizes[0] == sizes[1]
        else lax.platform_dependent(carry, cpu=narrow, default=wide)
    )


def _in_chunks_of(
    size: int, visit: Callable[..., Any], softmax: Softmax, inputs: Inputs, carry: Any
) -> Any:
    classes = len(inputs.weight)

    def visit_at(carry: Any, start: Any, size: int) -> Any:
        rows = lax.dynamic_slice_in_dim(inputs.weight, start, size)
        logits = _product(inputs.hidden, rows.T, _operand_dtype(inputs))
        if inputs.bias is not None:
            logits += lax.dynamic_slice_in_dim(inputs.bias, start, size).astype(logits.dtype)[None]
        return visit(carry, start, rows, _capped(softmax, logits))

    # The ragged chunk goes first, which also gives the carry its type under shard_map.
    first = classes % size or size
    carry = visit_at(carry, 0, first)
    return lax.fori_loop(
        0,
        (classes - first) // size,
        lambda i, carry: visit_at(carry, first + i * size, size),
        carry,
    )


def _summarise(softmax: Softmax, classes: int, split: Split, *arrays: Any) -> Any:
    """Each token's loss, its largest logit, and its sum of exp(logit - largest)."""
    inputs, shape = _flattened(split, Inputs(*arrays)), Inputs(*arrays).labels.shape

    def visit(carry: Any, start: Any, rows: jax.Array, logits: jax.Array) -> Any:
        peak, total, target = carry
        new_peak, columns = jnp.maximum(peak, jnp.max(logits, 1)), start + jnp.arange(len(rows))
        total = total * jnp.exp(peak - new_peak) + jnp.sum(jnp.exp(logits - new_peak[:, None]), 1)
        target += _target_logit(logits, inputs.labels, columns, softmax.smoothing, classes)
        return new_peak, total, target

    zeros = jnp.zeros_like(inputs.labels, compute_dtype(_operand_dtype(inputs)))
    start = zeros + jnp.finfo(zeros.dtype).min, zeros, zeros
    peak, total, target = _over_chunks(visit, start, softmax, inputs)
    if split.classes:
        own_peak, peak = peak, lax.pmax(lax.stop_gradient(peak), split.classes)
        total, target = lax.psum((total * jnp.exp(own_peak - peak), target), split.classes)
    losses = peak - target + jnp.log(total) + _z_loss(softmax, peak, jnp.log(total))
    return tuple(x.reshape(shape) for x in (jnp.where(inputs.counted, losses, 0), peak, total))


def _gradients(softmax: Softmax, classes: int, split: Split, *arrays: Any) -> Any:
    """The gradients, computed from the inputs and from each token's largest logit, sum and
    cotangent."""
    inputs = _flattened(split, Inputs(*arrays[:5]))
    peak, total, cotangent = (x.reshape(-1, 1) for x in arrays[5:])
    cotangent = jnp.where(inputs.counted[:, None], cotangent, 0) / softmax.temperature
    # z_loss's gradient is a multiple of the softmax too.
    gain = 1 + (softmax.z_loss and 2 * softmax.z_loss * (peak + jnp.log(total)))
    largest = jnp.max(jnp.abs(cotangent) * jnp.maximum(jnp.abs(gain), 1), initial=0)
    unit, dtype = jnp.maximum(largest / LARGEST_SLOPE, 1e-30), _operand_dtype(inputs)

    def written(whole: jax.Array, part: jax.Array, start: Any) -> jax.Array:
        part = lax.psum(part * unit, split.tokens).astype(whole.dtype)
        return lax.dynamic_update_slice_in_dim(whole, part, start, 0)

    def visit(carry: Any, start: Any, rows: jax.Array, logits: jax.Array) -> Any:
        hidden_grad, weight_grad, bias_grad = carry
        is_label = inputs.labels[:, None] == start + jnp.arange(len(rows))[None]
        target = is_label * (1 - softmax.smoothing) + softmax.smoothing / classes
        slopes = (jnp.exp(logits - peak) / total * gain - target) * (cotangent / unit)
        if softmax.softcap is not None:
            slopes *= 1 - jnp.square(logits * (softmax.temperature / softmax.softcap))
        return (
            hidden_grad + _product(slopes, rows, dtype),
            written(weight_grad, _product(slopes.T, inputs.hidden, dtype), start),
            None if bias_grad is None else written(bias_grad, jnp.sum(slopes, 0), start),
        )

    zeros = jnp.zeros_like(inputs.hidden, peak.dtype), *jax.tree.map(jnp.zeros_like, inputs[1:3])
    hidden_grad, *others = _over_chunks(visit, zeros, softmax, inputs)
    hidden_grad = lax.psum(hidden_grad * unit, split.classes)
    return hidden_grad.astype(inputs.hidden.dtype).reshape(arrays[0].shape), *others


def _forward(softmax: Softmax, inputs: Inputs) -> Any:
    summarise = functools.partial(_summarise, softmax, len(inputs.weight))
    losses, *summary = on_shards(summarise, inputs, gives_gradients=False)
    return losses, (inputs, summary)


def _backward(softmax: Softmax, saved: Any, cotangent: jax.Array) -> Any:
    inputs, summary = saved
    gradients = functools.partial(_gradients, softmax, len(inputs.weight))
    grads = on_shards(gradients, (*inputs, *summary, cotangent), gives_gradients=True)
    return (Inputs._make((*grads, None, None)),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _from_hidden(softmax: Softmax, inputs: Inputs) -> jax.Array:
    return _forward(softmax, inputs)[0]


_from_hidden.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=0)
def from_hidden(softmax: Softmax, inputs: Inputs) -> jax.Array:
    """The loss of a linear head, whose logits are only ever made a chunk of classes at a time."""

    def varying_with_the_rest(x: jax.Array) -> jax.Array:
        """Inside shard_map, this sums the gradient of a replicated head over the devices."""
        missing = varying_axes(inputs) - varying_axes(x)
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    return _from_hidden(softmax, jax.tree.map(varying_with_the_rest, inputs))
