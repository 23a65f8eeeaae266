"""The update rules: from a gradient and moments to a direction and new moments.

All values are float32, or float64 for float64 parameters. `_bodies.Step` adds what the
rules share: unscaling, weight decay and rounding.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Scalars(NamedTuple):
    """What a step needs that is the same for every element, computed once outside.

    Kernels receive these as one vector, in this order.
    """

    rate: ArrayLike  # multiplies the direction
    decay: ArrayLike = 0.0  # multiplies the weight, in the gradient or in the change
    grad_factor: ArrayLike = 1.0  # undoes the loss scale, and clips
    active: ArrayLike = 1.0  # 0 on a skipped step
    keep1: ArrayLike = 0.0  # first moment <- keep1 * itself + gain1 * gradient
    gain1: ArrayLike = 0.0
    keep2: ArrayLike = 0.0  # likewise for the second moment; Nesterov's look-ahead in SGD
    gain2: ArrayLike = 0.0
    debias2: ArrayLike = 0.0  # multiplies the root of the second moment
    eps: ArrayLike = 0.0
    zero: ArrayLike = -0.0  # see `product`

    def product(self, x: jax.Array, y: ArrayLike) -> jax.Array:
        """x * y, rounded before it is added to anything.

        A compiler may fuse either product of a * b + c * d into the sum, and picks by the
        array's shape. Adding a zero that it cannot see gives the same bits, fused or not.
        """
        return x * y + self.zero


Moments = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Sgd:
    """SGD, with one moment if it has momentum and none otherwise."""

    nesterov: bool = False

    def __call__(self, s: Scalars, grad: jax.Array, moments: Moments) -> tuple[jax.Array, Moments]:
        if not moments:
            return grad, ()
        velocity = s.product(moments[0], s.keep1) + s.product(grad, s.gain1)
        return (grad + s.product(velocity, s.keep2) if self.nesterov else velocity), (velocity,)


@dataclasses.dataclass(frozen=True)
class Adam:
    """Adam, on the mean, the root mean square and, for AMSGrad, the largest such root."""

    def __call__(self, s: Scalars, grad: jax.Array, moments: Moments) -> tuple[jax.Array, Moments]:
        mean, rms, *peak = moments
        mean = s.product(mean, s.keep1) + s.product(grad, s.gain1)
        rms = jnp.sqrt(s.product(rms * s.keep2, rms) + s.product(grad * s.gain2, grad))
        peak = [jnp.maximum(old, rms) for old in peak]
        denominator = s.product(peak[0] if peak else rms, s.debias2) + s.eps
        return mean / denominator, (mean, rms, *peak)


Rule = Sgd | Adam
