"""`error_feedback="momentum"`: a weight's rounding error goes into its momentum.

A momentum that gets no further gradient still moves the weight, by less at each step. Its *reach*
is the sum of those later moves, in steps. So adding error / (rate * reach) to the momentum gives
the error back to the weight over the next steps, and errors no longer add up. This is ECO (Nikdan
and others, 2026, arXiv 2601.22101).

Where a step is far below the weight's spacing, the momentum is then mostly error, which a rise in
the rate would multiply. So there it shrinks when the rate jumps. That also loses its gradients'
part, and must therefore be rare. A jump counts only if it passes the *recent rate*: the highest so
far, which fades over some hundreds of steps. In return, at a rate far below the recent one only
part of each error is fed back, which adds noise but no bias.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kernels_pallas.rules.rule import Product, Rule

SETTINGS = None, "momentum", "int8"

_SMALLEST_REACH = 2.0**-80  # times the rate; below this, the momentum could overflow
_FADING = np.float32(0.998)  # of the recent rate, at each step
_MOST_OWED = 2.0  # spacings


class FeedbackScalars(NamedTuple):
    share: ArrayLike  # the direction that moves the weight by 1 over all later steps
    idle: ArrayLike  # the part of that which suffices for an element that gets no gradient
    shrink: ArrayLike  # of a momentum that is mostly error; 1 unless the rate has jumped
    threshold: ArrayLike  # the spacing above which the momentum is mostly error


def scalars(
    rule: Rule, own: Any, rate: Any, learning_rate: Any, recent_rate: Any
) -> FeedbackScalars:
    """`rate` multiplies the direction. `recent_rate` is 0 if no error has been fed back yet."""
    reach, usual, idle = rule.reach(own)
    moves = jnp.abs(rate * reach) > _SMALLEST_REACH
    share = jnp.where(moves, 1 / jnp.where(moves, rate * reach, 1.0), 0.0)
    # A return to the recent rate may at most double an error that is fed back now.
    size = jnp.where(learning_rate != 0, jnp.abs(learning_rate), 1.0)
    part = size / jnp.maximum(size, recent_rate * 0.5)
    # Errors fade from the momentum faster than a gentler rise multiplies them.
    harmless = recent_rate * (1 + 0.5 / jnp.maximum(reach, 1.0))
    has_jumped = (jnp.abs(learning_rate) > harmless) & (recent_rate > 0)
    shrink = jnp.where(has_jumped, harmless / size, 1.0)
    # A waiting error is about half a spacing.
    return FeedbackScalars(share * part, idle, shrink, 2 * recent_rate * reach * usual)


def next_rate(learning_rate: Any, recent_rate: Any, is_taken: Any, xp: Any = jnp) -> Any:
    """The recent rate after this step, from float32 values. A rate of zero feeds no error back."""
    highest = xp.maximum(abs(learning_rate), recent_rate * _FADING)
    return xp.where(is_taken & (learning_rate != 0), highest, recent_rate)


class Spacing(NamedTuple):
    """The gap between a weight's neighbours is about `size` times `unit`. The unit is the same for
    all elements, so no kernel multiplies each by it."""

    size: jax.Array
    unit: np.float32

    @staticmethod
    def of(weight: jax.Array, stored: Any) -> "Spacing":
        if hasattr(stored, "scales"):
            return Spacing(stored.scales.astype(weight.dtype), np.float32(1))
        size, info = jnp.abs(weight), jnp.finfo(stored.dtype)
        if stored.dtype != jnp.bfloat16:
            size = jnp.maximum(size, np.float32(info.smallest_normal))
        return Spacing(size, np.float32(0.7 * float(info.eps)))


def at_this_rate(
    rule: Rule, s: FeedbackScalars, momentum: jax.Array, spacing: Spacing
) -> jax.Array:
    threshold = s.threshold * (1 / spacing.unit)
    threshold = threshold if rule.normalises else threshold * jnp.abs(momentum)
    return jnp.where(spacing.size > threshold, momentum * s.shrink, momentum)


def owed_direction(s: FeedbackScalars, spacing: Spacing, times: Product) -> jax.Array:
    """The most that an error adds to a direction."""
    return times(spacing.size, jnp.abs(s.share) * (_MOST_OWED * spacing.unit))


def without_errors(momentum: Any, root: Any, steps: Any, xp: Any = jnp) -> Any:
    """A momentum that is safe at any rate, for an optimizer that does not know of its errors.

    Gradients keep Adam's near or below the root of their mean square, so the rest is error. SGD has
    no root, and starts its momentum again. The weight loses less than a spacing either way.
    """
    if root is None:
        return xp.zeros_like(momentum)
    limit = root / (1 - 0.999 ** (steps + 1)) ** 0.5  # without the usual bias toward zero
    return xp.where(abs(momentum) > 4 * limit, 0, xp.clip(momentum, -limit, limit))
