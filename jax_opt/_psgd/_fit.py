"""One step of one tensor's factors toward whitening its momentum."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_opt._matrix import products
from jax_opt._matrix.method import Block, Layer, norm
from jax_opt._psgd._apply import for_block, precondition
from jax_opt._psgd._norms import PROBES, normal, spectral_lower_bound
from jax_opt._psgd._plan import Preconditioner
from jax_opt._psgd._procrustes import rotate_toward_symmetry
from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.noise import Key, derive_key, starting_at

_RELATIVE_DAMPING = 1e-7  # about float32's rounding error, which would otherwise be whitened
_RESCALE_ABOVE = 1e3  # a whitened RMS that steps of the factors would take too long to correct


class FitSettings(NamedTuple):
    precond_lr: jax.Array
    beta_lip: jax.Array
    damping: jax.Array


class Noise(NamedTuple):
    damping: jax.Array  # like the momentum
    probes: jax.Array  # (PROBES, longest dense axis); each factor takes the columns it needs


def draw_noise(key: jax.Array, factors: Sequence[jax.Array]) -> Noise:
    shape, dtype = tuple(q.shape[0] for q in factors), factors[0].dtype
    longest = max((q.shape[0] for q in factors if q.ndim == 2), default=0)
    return Noise(normal(key, shape, dtype), normal(derive_key(list(key)), (PROBES, longest), dtype))


class _Covariances(NamedTuple):
    """What a fit needs of the whitened momentum Y, which is first divided by its RMS."""

    rms: jax.Array
    # For each axis: the diagonal of C = YYᵀ; or C; or, where going through it twice costs less
    # than forming C, Y itself.
    axes: list[jax.Array]


def _keeps_samples(layer: Layer, q: jax.Array, count: int) -> bool:
    return q.ndim == 2 and len(q) ** 2 > count and layer.blocks == 1


def _covariances_of(
    layer: Layer,
    key: jax.Array,
    damping: jax.Array,
    factors: Sequence[jax.Array],
    block: Block,
) -> _Covariances:
    count, momentum = math.prod(map(len, factors)), block.momentum
    own = for_block(factors, layer, block)
    if layer.blocks > 1:
        start = Index(jnp.uint32(block.number) * jnp.uint32(momentum.size))
        key = starting_at(key, Key.from_array(key).origin(huge=True).plus(start))
    noise = (damping + _RELATIVE_DAMPING * jnp.abs(momentum)) * draw_noise(key, own).damping
    whitened = precondition(own, momentum + noise, products.in_tf32)
    rms = norm(whitened, count)
    whitened = whitened / jnp.maximum(rms, jnp.finfo(rms.dtype).tiny)

    def along(axis: int, q: jax.Array) -> jax.Array:
        if q.ndim == 2:
            y = jnp.moveaxis(whitened, axis, 0).reshape(len(q), -1)
            is_kept = _keeps_samples(layer, q, count)
            return y if is_kept else products.in_tf32(y, y.T)
        diagonal = jnp.sum(jnp.square(whitened), [i for i in range(whitened.ndim) if i != axis])
        if axis != layer.axis:
            return diagonal
        whole = jnp.zeros((layer.blocks, len(diagonal)), diagonal.dtype)
        return lax.dynamic_update_index_in_dim(whole, diagonal, block.number, 0).ravel()[: len(q)]

    return _Covariances(rms, [along(axis, q) for axis, q in enumerate(factors)])


def _joined(first: _Covariances, second: _Covariances) -> _Covariances:
    rms = jnp.hypot(first.rms, second.rms)
    a, b = (
        jnp.square(x.rms / jnp.maximum(rms, jnp.finfo(rms.dtype).tiny)) for x in (first, second)
    )
    return _Covariances(rms, [a * x + b * y for x, y in zip(first.axes, second.axes, strict=True)])


def _fit_axis(
    settings: FitSettings,
    q: jax.Array,
    lipschitz: jax.Array,
    samples: int,
    probes: jax.Array,
    gram: Any,
) -> tuple[jax.Array, jax.Array]:
    """Moves Q so that C nears `samples` times I. `gram` is C, its diagonal, or the pair (Y, Yᵀ)."""
    probes, in_tf32 = probes[:, : len(q)], products.in_tf32
    if isinstance(gram, tuple):
        y, transposed = gram
        largest = jnp.max(jnp.sum(jnp.square(y), axis=1))
        size = spectral_lower_bound(
            lambda rows: in_tf32(in_tf32(rows, y), transposed), largest, probes
        )
        gram_q = in_tf32(y, in_tf32(transposed, q))
    elif q.ndim == 1:
        size, gram_q = jnp.max(gram), gram * q
    else:
        size = spectral_lower_bound(lambda rows: in_tf32(rows, gram), jnp.max(gram), probes)
        gram_q = in_tf32(gram, q)
    bound = size + samples
    lipschitz = jnp.maximum(settings.beta_lip * lipschitz + (1 - settings.beta_lip) * bound, bound)
    q = q - settings.precond_lr / lipschitz * (gram_q - samples * q)
    return (q if q.ndim == 1 else rotate_toward_symmetry(q, probes)), lipschitz


def _balance(factors: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Gives the factors one largest magnitude and keeps their product, so that none overflows."""
    peaks = jnp.stack([jnp.max(jnp.abs(q)) for q in factors])
    shared = jnp.prod(peaks ** (1 / len(factors)))
    return tuple(q * (shared / peak) for q, peak in zip(factors, peaks, strict=True))


def fit(
    layer: Layer,
    key: jax.Array,
    rescales: bool,
    settings: FitSettings,
    old: Preconditioner,
) -> Preconditioner:
    """Moves one layer's factors a step toward whitening its momentum. With `rescales`, factors that
    are new or far too large are first scaled to the momentum's size."""
    (factors, lipschitz), count = old, math.prod(map(len, old.factors))
    measure = functools.partial(_covariances_of, layer, key, settings.damping, factors)
    rms, covariances = layer.total(measure, _joined)
    if rescales:
        restart = (lipschitz[0] == 0) | (rms > _RESCALE_ABOVE)
        shrink = jnp.where(restart, rms, 1) ** (-0.5 / len(factors))
        factors, lipschitz = tuple(q * shrink for q in factors), jnp.where(restart, 0, lipschitz)
        rms = jnp.where(restart, 1, rms)
    probes, fitted = draw_noise(key, factors).probes, []
    for axis, (q, x) in enumerate(zip(factors, covariances, strict=True)):
        gram = (rms * x, rms * x.T) if _keeps_samples(layer, q, count) else rms * rms * x
        fitted.append(_fit_axis(settings, q, lipschitz[axis], count // len(q), probes, gram))
    new_factors, bounds = zip(*fitted, strict=True)
    return Preconditioner(_balance(new_factors), jnp.stack(bounds))
