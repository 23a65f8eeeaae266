"""Adds a micro-batch's gradient to a stored one, and leaves the weight as it is."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.rule import Hyper, Moments, Product, Range, Rule


@dataclasses.dataclass(frozen=True)
class Sum(Rule):
    moves_weight: ClassVar = False
    hyperparameters: ClassVar = {"kept": Range(1, closed=True)}  # below 1 for a running mean
    buffers: ClassVar = (Buffer("mean", "grad", is_gradient=True),)

    class Scalars(NamedTuple):
        kept: ArrayLike

    def scalars(self, hyper: Hyper, count: jax.Array, times: Product) -> tuple[ArrayLike, Scalars]:
        return 0.0, self.Scalars(hyper["kept"])

    def direction(
        self, s: Scalars, grad: jax.Array, moments: Moments, times: Product
    ) -> tuple[jax.Array, Moments]:
        return jnp.zeros_like(grad), (times(moments[0], s.kept) + grad,)


SUM_RULE = Sum("decoupled")
