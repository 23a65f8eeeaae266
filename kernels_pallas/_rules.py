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


Moments = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Sgd:
    """SGD, with one moment if it has momentum and none otherwise."""

    nesterov: bool = False

    def __call__(self, s: Scalars, grad: jax.Array, moments: Moments) -> tuple[jax.Array, Moments]:
        if not moments:
            return grad, ()
        velocity = moments[0] * s.keep1 + grad * s.gain1
        return (grad + velocity * s.keep2 if self.nesterov else velocity), (velocity,)


@dataclasses.dataclass(frozen=True)
class Adam:
    """Adam, on the mean, the root mean square and, for AMSGrad, the largest such root."""

    def __call__(self, s: Scalars, grad: jax.Array, moments: Moments) -> tuple[jax.Array, Moments]:
        mean, rms, *peak = moments
        mean = mean * s.keep1 + grad * s.gain1
        rms = jnp.sqrt(rms * s.keep2 * rms + grad * s.gain2 * grad)
        peak = [jnp.maximum(old, rms) for old in peak]
        return mean / ((peak[0] if peak else rms) * s.debias2 + s.eps), (mean, rms, *peak)


Rule = Sgd | Adam
