"""Kernel bodies: pure functions from stored elements to stored elements.

XLA runs a body on whole arrays and Pallas runs it on blocks. Bodies are hashable, and
their fields are all that a kernel is specialised on besides shapes and dtypes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas import _rounding
from kernels_pallas._noise import buffer_noise
from kernels_pallas._rules import Rule, Scalars

Arrays = tuple[jax.Array, ...]
Decay = Literal["none", "l2", "decoupled"]
Store = Callable[[jax.Array, _rounding.Noise, np.dtype], jax.Array]


class Output(NamedTuple):
    dtype: np.dtype
    overwrites: int | None  # the input whose memory it takes


def compute_dtype(dtype: jax.typing.DTypeLike) -> np.dtype:
    """The dtype in which a parameter of `dtype` is stepped."""
    return jnp.dtype("float64" if jnp.dtype(dtype) == jnp.float64 else "float32")


@dataclasses.dataclass(frozen=True)
class Step:
    """(gradient, weight, *moments) -> (new weight or its update, *new moments)."""

    rule: Rule
    decay: Decay = "none"
    emits_update: bool = False
    skippable: bool = False

    def outputs(self, inputs: Arrays) -> tuple[Output, ...]:
        weight = Output(inputs[1].dtype, None if self.emits_update else 1)
        return weight, *(Output(x.dtype, i) for i, x in enumerate(inputs[2:], start=2))

    def __call__(
        self,
        scalars: Sequence[jax.Array],
        hashed: jax.Array,
        inputs: Arrays,
        store: Store = _rounding.store,
    ) -> Arrays:
        s = Scalars(*scalars)
        wide, dtype = compute_dtype(inputs[1].dtype), inputs[1].dtype
        grad, weight, *moments = (x.astype(wide) for x in inputs)

        grad = s.product(grad, s.grad_factor)
        if self.decay == "l2":
            grad = grad + s.product(weight, s.decay)
        direction, new_moments = self.rule(s, grad, tuple(moments))
        descent = s.product(direction, s.rate)
        if self.decay == "decoupled":
            descent = descent + s.product(weight, s.decay)

        new = [
            store(value, buffer_noise(hashed, buffer), old.dtype)
            for buffer, (value, old) in enumerate(
                zip((weight - descent, *new_moments), inputs[1:], strict=True)
            )
        ]
        unchanged = list(inputs[1:])
        if self.emits_update:
            update = -descent if dtype == wide else new[0].astype(wide) - weight
            new[0] = store(update, _rounding.HALFWAY, dtype)
            unchanged[0] = jnp.zeros_like(inputs[1])
        if self.skippable:
            # Mosaic does not broadcast a scalar condition itself.
            active = jnp.full_like(weight, s.active) != 0
            new = [jnp.where(active, *pair) for pair in zip(new, unchanged, strict=True)]
        return tuple(new)


@dataclasses.dataclass(frozen=True)
class Round:
    """(float32 value,) -> (the value rounded to `dtype`,). It takes no scalars."""

    dtype: np.dtype

    def outputs(self, inputs: Arrays) -> tuple[Output, ...]:
        return (Output(self.dtype, None),)

    def __call__(
        self,
        scalars: Sequence[jax.Array],
        hashed: jax.Array,
        inputs: Arrays,
        store: Store = _rounding.store,
    ) -> Arrays:
        return (store(_rounding.quiet_nans(inputs[0]), buffer_noise(hashed, 0), self.dtype),)


Body = Step | Round
