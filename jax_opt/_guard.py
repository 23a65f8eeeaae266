"""Loss scaling, clipping and skipping: decided once, over all leaves, before any is written."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from kernels_pallas._bodies import compute_dtype

# Squares are summed in units of max_grad_norm / _HEADROOM, so that float32 covers norms from
# far below the limit to 1e25 times it.
_HEADROOM = 2.0**-20


class Limits(NamedTuple):
    grad_scale: ArrayLike
    max_grad_norm: ArrayLike | None


class Verdict(NamedTuple):
    grad_factor: jax.Array  # multiplies every gradient
    active: jax.Array  # False if the step is skipped


def widest_dtype(arrays: Sequence[Any]) -> np.dtype:
    return max((compute_dtype(x.dtype) for x in arrays), default=jnp.dtype(jnp.float32))


def opaque(values: Any, dtype: np.dtype) -> Any:
    """Casts hyperparameters and hides them from constant folding, which rounds differently."""
    return lax.optimization_barrier(jax.tree.map(lambda x: jnp.asarray(x, dtype), values))


def norm_unit(limits: Limits, dtype: np.dtype) -> jax.Array:
    """What to multiply gradients by before summing their squares for `judge`."""
    grad_scale, max_grad_norm = opaque(limits, dtype)
    if max_grad_norm is None:
        return jnp.zeros((), dtype)  # the sum is then 0, or NaN if a gradient is not finite
    return _HEADROOM / (grad_scale * max_grad_norm)


def judge(limits: Limits, skip_nonfinite: bool, squares: jax.Array) -> Verdict:
    grad_scale, max_grad_norm = opaque(limits, squares.dtype)
    if max_grad_norm is not None:
        grad_scale = grad_scale * jnp.maximum(jnp.sqrt(squares) * (1 / _HEADROOM), 1)
    return Verdict(1 / grad_scale, jnp.isfinite(squares) if skip_nonfinite else jnp.array(True))


def tally(count: jax.Array, skipped: jax.Array, active: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The counts of steps taken and skipped, after this one."""
    return (
        jnp.where(active, optax.safe_increment(count), count),
        jnp.where(active, skipped, optax.safe_increment(skipped)),
    )
