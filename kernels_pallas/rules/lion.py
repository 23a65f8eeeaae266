"""Lion, as optax defines it: a step of fixed size along the sign of a blend."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.rule import Hyper, Moments, Product, Range, Rule


@dataclasses.dataclass(frozen=True)
class Lion(Rule):
    hyperparameters: ClassVar = {"b1": Range(1), "b2": Range(1)}

    class Scalars(NamedTuple):
        b1: ArrayLike
        one_minus_b1: ArrayLike
        b2: ArrayLike
        one_minus_b2: ArrayLike

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (Buffer("mu", "exp_avg", "exp_avg"),)

    def scalars(self, hyper: Hyper, count: jax.Array, times: Product) -> tuple[ArrayLike, Scalars]:
        b1, b2 = hyper["b1"], hyper["b2"]
        return hyper["learning_rate"], self.Scalars(b1, 1 - b1, b2, 1 - b2)

    def direction(
        self, s: Scalars, grad: jax.Array, moments: Moments, times: Product
    ) -> tuple[jax.Array, Moments]:
        (mean,) = moments
        blend = times(mean, s.b1) + times(grad, s.one_minus_b1)
        # Zero and NaN are their own signs.
        sign = jnp.where(blend > 0, 1.0, jnp.where(blend < 0, -1.0, blend))
        return sign, (times(mean, s.b2) + times(grad, s.one_minus_b2),)
