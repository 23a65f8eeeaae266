"""The back end of plain JAX. It supports everything, and so comes last."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from jax_opt._backends.backend import Backend, DeviceKind
from kernels_pallas.elementwise import xla
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Results
from kernels_pallas.formats.plain import compute_dtype


@dataclasses.dataclass(frozen=True)
class Xla(Backend):
    name = "xla"
    platform = None
    purpose = "it runs anywhere"

    @classmethod
    def open(cls, device: DeviceKind, automatic: bool) -> Self:
        return cls()

    def supports(self, body: Step, leaf: Operands) -> bool:
        return True

    def run(
        self,
        bodies: Sequence[Step],
        wholes: Sequence[tuple[int, ...]],
        scalars: jax.Array,
        keys: jax.Array,
        leaves: Sequence[Operands],
    ) -> list[Results]:
        return [
            xla.run(body, whole, scalars, keys[row], leaf)
            for row, (body, whole, leaf) in enumerate(zip(bodies, wholes, leaves, strict=True))
        ]

    def supports_squares(self, arrays: Sequence[jax.Array]) -> bool:
        return True

    def sum_squares(self, factor: jax.Array, grads: Sequence[jax.Array]) -> jax.Array:
        wide = (g.astype(compute_dtype(g.dtype)) for g in grads)
        sums = (jnp.sum(jnp.square(g * factor.astype(g.dtype))) for g in wide)
        return sum(sums, jnp.zeros_like(factor))
