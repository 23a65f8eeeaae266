"""The format of `quantize_weights`: an int8 code for each element, times a power of two for each
group of 64 in a row.

A power of two wastes half a bit on average, and brings three things. Every value is exactly a
bfloat16. A new scale rounds few weights anew. And as a group's largest code always lies between 64
and 127, the values alone give the codes and scales back, so checkpoints can hold plain values.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.coded import GROUP, Codec, Format, Product, bits_of, from_bits
from kernels_pallas.formats.int8 import Int8Matrices, fraction_above_128, high_bits

_DROPPED = 17  # of a float32's 23 bits of mantissa, which leaves the 7 bits of a code's size
_EXPONENT = np.int32(0x7F800000)
_NOT_FINITE = np.float32(2.0**126)  # stands for any such value until the scale is made
_SECOND_DRAW = np.uint32(0x2C9277B5)  # odd, so that it permutes the words


class QuantizedWeight(NamedTuple):
    """One weight in a tree of JAX parameters. Pickles name this class."""

    codes: Any  # of the weight's shape
    scales: Any  # with rows that are `GROUP` times shorter

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> np.dtype:
        """That of the values."""
        return jnp.dtype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class PowerOfTwoGrid(Codec):
    """A value is rounded twice: to 7 bits, and then to its group's grid. The first decides on which
    side of a power of two the largest falls. As the grids are nested, the two have no more noise
    than one. A group that holds an inf or a NaN becomes NaN."""

    def decode(self, code: jax.Array, scale: jax.Array, leader: Any) -> jax.Array:
        return code.astype(jnp.float32) * scale

    def measure(self, value: jax.Array, noise: Any, leader: Any) -> jax.Array:
        rounded = (bits_of(value) + high_bits(noise, _DROPPED)) & np.int32(-1 << _DROPPED)
        return jnp.where(jnp.abs(value) < _NOT_FINITE, from_bits(rounded), _NOT_FINITE)

    def scale(self, largest: jax.Array) -> jax.Array:
        bits = jnp.maximum((bits_of(largest) & _EXPONENT) - np.int32(6 << 23), np.int32(1 << 23))
        return jnp.where(largest < _NOT_FINITE, from_bits(bits), np.float32(np.nan))

    def code(self, measure: jax.Array, scale: jax.Array, noise: Any, times: Product) -> Any:
        inverse = from_bits(jnp.maximum(np.int32(254 << 23) - bits_of(scale), np.int32(0)))
        # The product is exact. A conversion rounds toward zero, so the sum is made positive first.
        lifted = measure * inverse + fraction_above_128(noise * _SECOND_DRAW)
        return lifted.astype(jnp.int32) - np.int32(128)


class Weights(Format):
    Arrays = QuantizedWeight
    takes = staticmethod(Int8Matrices.takes)

    @classmethod
    def of(cls, buffers: Sequence[Buffer] = ()) -> "Weights":
        return cls((PowerOfTwoGrid(),))


WEIGHTS = Weights.of()
MISFIT = f"it needs two axes, at least 4,096 elements, and rows that are whole groups of {GROUP}"


def nearest(groups: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The codes and scales nearest to float32 values whose last axis is one group. Both are still
    float32. `xp` is `jax.numpy` or `torch`."""
    largest = xp.clip(xp.amax(abs(groups), -1), 2.0**-120, None)
    # The powers of two are made of bits, since a GPU's powers and quotients are approximate.
    exponent = largest.view(xp.int32) & int(_EXPONENT)
    scales, inverses = (
        x.view(xp.float32) for x in (exponent - (6 << 23), (6 << 23) - exponent + (254 << 23))
    )
    codes = xp.clip(xp.nan_to_num(xp.round(groups * inverses[..., None])), -127, 127)
    return codes, xp.where(xp.isfinite(largest), scales, xp.nan)


def refusal(name: str, obstacle: str) -> ValueError:
    return ValueError(
        f"{name} has been quantized, and {obstacle}. Only halfstep's Adam, and its SGD with "
        "momentum, can train such weights; for anything else, call dequantize_weights first."
    )
