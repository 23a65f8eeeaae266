"""`error_feedback="momentum"`: a weight's rounding error goes into its momentum.

A momentum that gets no further gradient still moves the weight, by less at each step. Its *reach*
is the sum of those later moves, in steps. So adding error / (rate * reach) to the momentum gives
the error back to the weight over the next steps, and errors no longer add up. This is ECO (Nikdan
and others, 2026, arXiv 2601.22101).

Where a step is far below the weight's spacing, the momentum is then mostly error, which a rise in
the rate would multiply. There the momentum shrinks as the rate rises.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kernels_pallas.rules.rule import Product, Rule

SETTINGS = None, "momentum", "int8"

_SMALLEST_REACH = 2.0**-80  # times the rate; below this, the momentum could overflow
_MOST_OWED = 2.0  # spacings


class FeedbackScalars(NamedTuple):
    share: ArrayLike  # the direction that moves the weight by 1 over all later steps
    idle: ArrayLike  # the part of that which suffices for an element that gets no gradient
    shrink: ArrayLike  # the last rate over this one, if that is higher
    threshold: ArrayLike  # the spacing above which the momentum is mostly error


def scalars(rule: Rule, own: Any, rate: Any, learning_rate: Any, last_rate: Any) -> FeedbackScalars:
    """`rate` multiplies the direction. `last_rate` is 0 if no error has been fed back yet."""
    reach, usual, idle = rule.reach(own)
    moves = jnp.abs(rate * reach) > _SMALLEST_REACH
    has_risen = (jnp.abs(learning_rate) > last_rate) & (last_rate > 0)
    share = jnp.where(moves, 1 / jnp.where(moves, rate * reach, 1.0), 0.0)
    return FeedbackScalars(
        share,
        idle,
        jnp.where(has_risen, last_rate / jnp.where(has_risen, jnp.abs(learning_rate), 1.0), 1.0),
        # A waiting error is about half a spacing.
        2 * last_rate * reach * usual,
    )


def next_rate(learning_rate: Any, last_rate: Any, is_taken: Any, xp: Any = jnp) -> Any:
    """The rate at which the errors are owed after this step. A rate of zero feeds none back."""
    return xp.where(is_taken & (learning_rate != 0), abs(learning_rate), last_rate)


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
