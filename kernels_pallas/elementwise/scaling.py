"""Loss scaling, clipping and skipping: decided once, over all leaves, before any is written.

`xp` is `jax.numpy`, `numpy` or `torch`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

# Squares are summed in units of max_grad_norm / _HEADROOM, so that float32 covers norms from
# far below the limit to 1e25 times it.
_HEADROOM = 2.0**-20


class Limits(NamedTuple):
    grad_scale: Any
    max_grad_norm: Any  # None for no clipping


class GradScaling(NamedTuple):
    grad_factor: Any  # multiplies every gradient
    active: Any  # false if the step is skipped


def norm_unit(limits: Limits, xp: Any = jnp) -> Any:
    """The factor to apply to the gradients before their squares are summed for `grad_scaling`."""
    if limits.max_grad_norm is None:
        # The sum is then 0, or NaN if a gradient is not finite.
        return xp.zeros_like(limits.grad_scale)
    return _HEADROOM / (limits.grad_scale * limits.max_grad_norm)


def norm_of(squares: Any, max_grad_norm: Any) -> Any:
    """The unscaled gradients' norm, from their squares in the unit of a finite limit."""
    return squares**0.5 * (max_grad_norm / _HEADROOM)


def grad_scaling(limits: Limits, skip_nonfinite: bool, squares: Any, xp: Any = jnp) -> GradScaling:
    divisor = limits.grad_scale
    if limits.max_grad_norm is not None:
        divisor = divisor * xp.clip(xp.sqrt(squares) * (1 / _HEADROOM), 1, None)
    return GradScaling(1 / divisor, squares < xp.inf if skip_nonfinite else True)
