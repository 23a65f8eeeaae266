"""The first pass of PSGD and Muon: it averages the gradient, and leaves the weight as it is."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.rule import Hyper, Moments, Product, Range, Rule


@dataclasses.dataclass(frozen=True)
class Momentum(Rule):
    torch_name: str = "exp_avg"

    moves_weight: ClassVar = False
    hyperparameters: ClassVar = {"momentum": Range(1)}

    class Scalars(NamedTuple):
        momentum: ArrayLike
        gradient_share: ArrayLike

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (Buffer("momentum", self.torch_name, self.torch_name),)

    def scalars(self, hyper: Hyper, count: jax.Array, times: Product) -> tuple[ArrayLike, Scalars]:
        return 0.0, self.Scalars(hyper["momentum"], 1 - hyper["momentum"])

    def direction(
        self, s: Scalars, grad: jax.Array, moments: Moments, times: Product
    ) -> tuple[jax.Array, Moments]:
        (mean,) = moments
        return jnp.zeros_like(grad), (times(mean, s.momentum) + times(grad, s.gradient_share),)


MOMENTUM_RULE = Momentum("l2")
