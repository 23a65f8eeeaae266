"""Rules without moments: the weight moves along a direction that is given, or is replaced."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
from jax.typing import ArrayLike

from kernels_pallas.rules.rule import Hyper, Moments, Product, Rule


@dataclasses.dataclass(frozen=True)
class Move(Rule):
    rate_power: int = 1  # of the learning rate that multiplies the weight decay

    hyperparameters: ClassVar = {}
    buffers: ClassVar = ()

    class Scalars(NamedTuple):
        pass

    def decay_rate(self, hyper: Hyper) -> Any:
        return hyper["weight_decay"] * math.prod([hyper["learning_rate"]] * self.rate_power)

    def scalars(self, hyper: Hyper, count: jax.Array, times: Product) -> tuple[ArrayLike, Scalars]:
        return hyper["learning_rate"], self.Scalars()

    def direction(
        self, s: Scalars, grad: jax.Array, moments: Moments, times: Product
    ) -> tuple[jax.Array, Moments]:
        return grad, ()


@dataclasses.dataclass(frozen=True)
class Copy(Move):
    copies: ClassVar = True
