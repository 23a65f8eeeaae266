"""SGD, as torch.optim defines it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.rule import Hyper, Moments, Product, Range, Rule

_VELOCITY = Buffer("momentum", "momentum_buffer", "momentum_buffer")


@dataclasses.dataclass(frozen=True)
class Sgd(Rule):
    has_momentum: bool = False
    nesterov: bool = False

    hyperparameters: ClassVar = {"momentum": Range(1), "dampening": Range(1, closed=True)}

    class Scalars(NamedTuple):
        momentum: ArrayLike
        gradient_share: ArrayLike

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (_VELOCITY,) if self.has_momentum else ()

    def scalars(self, hyper: Hyper, count: jax.Array, times: Product) -> tuple[ArrayLike, Scalars]:
        undamped = (count == 0) | (hyper["momentum"] == 0)
        share = jnp.where(undamped, 1.0, 1 - hyper["dampening"])
        return hyper["learning_rate"], self.Scalars(hyper["momentum"], share)

    def direction(
        self, s: Scalars, grad: jax.Array, moments: Moments, times: Product
    ) -> tuple[jax.Array, Moments]:
        if not self.has_momentum:
            return grad, ()
        (velocity,) = moments
        velocity = times(velocity, s.momentum) + times(grad, s.gradient_share)
        return (grad + times(velocity, s.momentum) if self.nesterov else velocity), (velocity,)

    def why_no_feedback(self, known: Mapping[str, float]) -> str | None:
        return None if self.has_momentum and known.get("momentum") != 0 else "there is no momentum"

    def reach(self, s: Any) -> tuple[Any, Any, Any]:
        # Of the momentum at hand. An error can be as much as two spacings.
        return s.momentum / (1 - s.momentum) * (s.momentum if self.nesterov else 1), 0.25, 1

    def conflict(self, known: Mapping[str, float]) -> str | None:
        if self.nesterov and (not self.has_momentum or known.get("dampening")):
            return "nesterov=True needs momentum above 0 and dampening=0"
        return None
