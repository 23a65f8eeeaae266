"""One step of one tensor's factors toward whitening its momentum."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_opt._backends import dispatch
from jax_opt._backends.selection import Selection
from jax_opt._psgd._apply import precondition
from jax_opt._psgd._norms import PROBES, normal, rms, spectral_lower_bound
from jax_opt._psgd._plan import Preconditioner
from jax_opt._psgd._procrustes import rotate_toward_symmetry
from kernels_pallas.elementwise.noise import derive_key

_RELATIVE_DAMPING = 1e-7  # about float32's rounding error, which would otherwise be whitened
_SMALLEST_MOMENTUM = 1e-30  # below this, the factors that whiten it would overflow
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


def _fit_axis(
    selection: Selection,
    settings: FitSettings,
    q: jax.Array,
    lipschitz: jax.Array,
    whitened: jax.Array,
    axis: int,
    probes: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Moves Q so that the Gram matrix C of `whitened` along `axis` nears `samples` times I."""
    n = q.shape[0]
    samples = whitened.size // n
    others = tuple(other for other in range(whitened.ndim) if other != axis)
    y, probes = jnp.moveaxis(whitened, axis, 0).reshape(n, samples), probes[:, :n]
    if q.ndim == 1:
        diagonal = jnp.sum(jnp.square(whitened), others)
        norm, gram_q = jnp.max(diagonal), diagonal * q
    elif samples < n:  # going through Y twice then costs less than forming C = YYᵀ
        largest = jnp.max(jnp.sum(jnp.square(whitened), others))
        norm = spectral_lower_bound(lambda rows: rows @ y @ y.T, largest, probes)
        gram_q = y @ (y.T @ q)
    else:
        gram = dispatch.gram(selection, y)
        norm = spectral_lower_bound(lambda rows: rows @ gram, jnp.max(jnp.diag(gram)), probes)
        gram_q = gram @ q
    bound = norm + samples
    lipschitz = jnp.maximum(settings.beta_lip * lipschitz + (1 - settings.beta_lip) * bound, bound)
    q = q - settings.precond_lr / lipschitz * (gram_q - samples * q)
    return (q if q.ndim == 1 else rotate_toward_symmetry(q, probes)), lipschitz


def _balance(factors: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Gives the factors one largest magnitude and keeps their product, so that none overflows."""
    peaks = jnp.stack([jnp.max(jnp.abs(q)) for q in factors])
    shared = jnp.prod(peaks ** (1 / len(factors)))
    return tuple(q * (shared / peak) for q, peak in zip(factors, peaks, strict=True))


def _whiten(
    old: Preconditioner, momentum: jax.Array, damping: jax.Array, z: jax.Array
) -> jax.Array:
    return precondition(
        old.factors, momentum + (damping + _RELATIVE_DAMPING * jnp.abs(momentum)) * z
    )


def _descend(
    selection: Selection,
    settings: FitSettings,
    old: Preconditioner,
    whitened: jax.Array,
    noise: Noise,
) -> Preconditioner:
    fitted = [
        _fit_axis(selection, settings, q, old.lipschitz[axis], whitened, axis, noise.probes)
        for axis, q in enumerate(old.factors)
    ]
    factors, lipschitz = zip(*fitted, strict=True)
    return Preconditioner(_balance(factors), jnp.stack(lipschitz))


def fit(
    selection: Selection,
    settings: FitSettings,
    old: Preconditioner,
    momentum: jax.Array,
    noise: Noise,
) -> Preconditioner:
    """The plain step, with damping in the gradient's own units."""
    whitened = _whiten(old, momentum, settings.damping, noise.damping)
    return _descend(selection, settings, old, whitened, noise)


def fit_scale_free(
    selection: Selection,
    settings: FitSettings,
    old: Preconditioner,
    momentum: jax.Array,
    noise: Noise,
    has_gradient: jax.Array,
) -> Preconditioner:
    """The step with damping relative to the momentum, and factors scaled to fit it at first.

    Without a gradient the factors rest. They would otherwise grow as fast as the momentum
    decays, and keep the weights moving at full speed.
    """
    size = rms(momentum)
    whitened = _whiten(old, momentum, settings.damping * size, noise.damping)
    excess = rms(whitened)
    restart = (old.lipschitz[0] == 0) | (excess > _RESCALE_ABOVE)
    excess = jnp.where(restart, excess, 1)
    shrink = excess ** (-0.5 / len(old.factors))
    scaled = Preconditioner(
        tuple(q * shrink for q in old.factors), jnp.where(restart, 0, old.lipschitz)
    )
    new = _descend(selection, settings, scaled, whitened / excess, noise)
    moves = has_gradient & (size > _SMALLEST_MOMENTUM)
    return jax.tree.map(lambda a, b: jnp.where(moves, a, b), new, old)
