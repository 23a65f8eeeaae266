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

from jax_opt._backends.sharding import varying_like
from jax_opt._loss_checks import Softmax
from jax_opt._sharded_head import Split, on_shards
from kernels_pallas.formats.plain import compute_dtype

LARGEST_SLOPE = 2.0**14  # the logits' gradient is scaled to this, to fill float16's range
_CHUNK_LOGITS = 2**22  # on a CPU, whose cache holds that many
_FEWEST_CLASSES = 512  # narrower products are slow
_CHUNK_BYTES = (
    640 * 2**20
)  # elsewhere: a chunk's float32 logits and its part of the head's gradient
LOWEST = -1000.0  # stands for a log-probability of -inf, since it too has an exp of 0
_FEWEST_CHUNKS = 12  # so that a small loss saves as large a share of its memory as a big one


class Inputs(NamedTuple):
    hidden: jax.Array
    weight: jax.Array
    bias: Any  # or None
    teacher: Any  # its hidden states and weight, or None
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


def operand_dtype(inputs: Inputs) -> np.dtype:
    dtypes = (jnp.bfloat16 if x.dtype.itemsize == 1 else x.dtype for x in inputs[:2])
    return jnp.promote_types(*dtypes)


def product(a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    def product_in(operands: np.dtype, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(
            a.astype(operands), b.astype(operands), preferred_element_type=compute_dtype(dtype)
        )

    # A CPU widens 16-bit operands again, so narrowing them there only costs time.
    wide, narrow = (functools.partial(product_in, each) for each in (compute_dtype(dtype), dtype))
    return lax.platform_dependent(a, b, cpu=wide, default=narrow)


def flattened(split: Split, inputs: Inputs) -> Inputs:
    """One row a token, zeroed if it does not count. Labels count from this shard's first class."""
    hidden, weight, bias, teacher, labels, counted = inputs

    def rows(x: jax.Array) -> jax.Array:
        x = jnp.where(counted[..., None], x, jnp.zeros((), x.dtype))
        return x.reshape(math.prod(labels.shape), x.shape[-1])

    labels = labels - (lax.axis_index(split.classes) * len(weight) if split.classes else 0)
    teacher = teacher and (rows(teacher[0]), teacher[1])
    return Inputs(rows(hidden), weight, bias, teacher, labels.ravel(), counted.ravel())


def over_chunks(visit: Callable[..., Any], carry: Any, softmax: Softmax, inputs: Inputs) -> Any:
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
        logits = product(inputs.hidden, rows.T, operand_dtype(inputs))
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


def _rebased(old_peak: jax.Array, peak: jax.Array, total: jax.Array, moment: jax.Array) -> Any:
    """The sums of exp(x) and of x exp(x), for x = logit - `peak` in place of `old_peak`."""
    shift = jnp.maximum(old_peak - peak, LOWEST)
    return total * jnp.exp(shift), (moment + shift * total) * jnp.exp(shift)


def _summarise(softmax: Softmax, classes: int, split: Split, *arrays: Any) -> Any:
    """Each token's loss and entropy; then its largest logit, and with x = logit - largest, its sum
    of exp(x) and its mean of x."""
    inputs, shape = flattened(split, Inputs(*arrays)), Inputs(*arrays).labels.shape

    def visit(carry: Any, start: Any, rows: jax.Array, logits: jax.Array) -> Any:
        old_peak, *sums, target = carry
        peak, columns = jnp.maximum(old_peak, jnp.max(logits, 1)), start + jnp.arange(len(rows))
        (total, moment), shifted = _rebased(old_peak, peak, *sums), logits - peak[:, None]
        if softmax.with_entropy:
            moment += jnp.sum(jnp.exp(shifted) * jnp.maximum(shifted, LOWEST), 1)
        target += _target_logit(logits, inputs.labels, columns, softmax.smoothing, classes)
        return peak, total + jnp.sum(jnp.exp(shifted), 1), moment, target

    zeros = jnp.zeros_like(inputs.labels, compute_dtype(operand_dtype(inputs)))
    start = zeros + jnp.finfo(zeros.dtype).min, zeros, zeros, zeros
    peak, total, moment, target = over_chunks(visit, start, softmax, inputs)
    if split.classes:
        own_peak, peak = peak, lax.pmax(lax.stop_gradient(peak), split.classes)
        own = *_rebased(own_peak, peak, total, moment), target
        total, moment, target = lax.psum(own, split.classes)
    losses = peak - target + jnp.log(total) + _z_loss(softmax, peak, jnp.log(total))
    results = (jnp.where(inputs.counted, x, 0) for x in (losses, jnp.log(total) - moment / total))
    return tuple(x.reshape(shape) for x in (*results, peak, total, moment / total))


def head_gradients(
    slopes_of: Callable[..., jax.Array],
    sizes: jax.Array,
    softmax: Softmax,
    split: Split,
    inputs: Inputs,
) -> Any:
    """The gradients of flat inputs. `slopes_of(first class, logits, unit)` gives that of some
    logits in multiples of `unit`, and `sizes` bounds it in each row."""
    unit = jnp.maximum(jnp.max(sizes, initial=0) / LARGEST_SLOPE, 1e-30)
    dtype = operand_dtype(inputs)

    def written(whole: jax.Array, part: jax.Array, start: Any) -> jax.Array:
        part = lax.psum(part * unit, split.tokens).astype(whole.dtype)
        return lax.dynamic_update_slice_in_dim(whole, part, start, 0)

    def visit(carry: Any, start: Any, rows: jax.Array, logits: jax.Array) -> Any:
        (hidden_grad, weight_grad, bias_grad), slopes = carry, slopes_of(start, logits, unit)
        if inputs.teacher:  # With no bias, a weight of -inf is the way to ban a class.
            rows = jnp.where(jnp.isinf(rows), jnp.zeros((), rows.dtype), rows)
        return (
            hidden_grad + product(slopes, rows, dtype),
            written(weight_grad, product(slopes.T, inputs.hidden, dtype), start),
            None if bias_grad is None else written(bias_grad, jnp.sum(slopes, 0), start),
        )

    zeros = jnp.zeros_like(inputs.hidden, sizes.dtype), *jax.tree.map(jnp.zeros_like, inputs[1:3])
    hidden_grad, *others = over_chunks(visit, zeros, softmax, inputs)
    return lax.psum(hidden_grad * unit, split.classes).astype(inputs.hidden.dtype), *others


def _gradients(softmax: Softmax, classes: int, split: Split, *arrays: Any) -> Any:
    """From the inputs, the last three results of `_summarise`, and the cotangents of its first
    two."""
    inputs = flattened(split, Inputs(*arrays[:6]))
    peak, total, mean, *cotangents = (x.reshape(-1, 1) for x in arrays[6:])
    of_loss, of_entropy = (
        jnp.where(inputs.counted[:, None], x, 0) / softmax.temperature for x in cotangents
    )
    # z_loss's gradient is a multiple of the softmax too.
    gain = 1 + (softmax.z_loss and 2 * softmax.z_loss * (peak + jnp.log(total)))

    def slopes_of(start: Any, logits: jax.Array, unit: jax.Array) -> jax.Array:
        is_label = inputs.labels[:, None] == start + jnp.arange(logits.shape[1])[None]
        target = is_label * (1 - softmax.smoothing) + softmax.smoothing / classes
        probs = jnp.exp(logits - peak) / total
        slopes = (probs * gain - target) * (of_loss / unit)
        if softmax.with_entropy:
            slopes += probs * (mean - jnp.maximum(logits - peak, LOWEST)) * (of_entropy / unit)
        if softmax.softcap is not None:
            slopes *= 1 - jnp.square(logits * (softmax.temperature / softmax.softcap))
        return slopes

    sizes = jnp.abs(of_loss) * jnp.maximum(jnp.abs(gain), 1)
    sizes += jnp.abs(of_entropy) * math.log(classes)
    hidden_grad, *others = head_gradients(slopes_of, sizes, softmax, split, inputs)
    return hidden_grad.reshape(arrays[0].shape), *others


def with_gradients(summarise: Any, gradients: Any, inputs: Inputs, results: int) -> Any:
    """The first `results` of what `summarise` returns for each token. `gradients` is given the
    inputs, the three others, and the cotangents."""

    def forward(inputs: Inputs) -> Any:
        found = on_shards(summarise, inputs, results + 3)
        return found[:results], (inputs, found[results:])

    def backward(saved: Any, cotangents: Any) -> Any:
        grads = on_shards(gradients, (*saved[0], *saved[1], *cotangents), results=None)
        return (Inputs._make((*grads, None, None, None)),)

    function = jax.custom_vjp(lambda inputs: forward(inputs)[0])
    function.defvjp(forward, backward)
    # Inside shard_map, the cast sums the gradient of a replicated head over the devices.
    return function(varying_like(inputs, inputs))


@functools.partial(jax.jit, static_argnums=0)
def from_hidden(softmax: Softmax, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    """The losses of a linear head, whose logits are only ever made a chunk of classes at a time,
    and its entropies, which mean nothing unless they were asked for."""
    both = [functools.partial(x, softmax, len(inputs.weight)) for x in (_summarise, _gradients)]
    return with_gradients(both[0], both[1], inputs, results=2)
