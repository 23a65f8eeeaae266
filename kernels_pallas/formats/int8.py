"""The int8 format: a byte for each element, and a bfloat16 scale for each group of 64 in a row.

How a byte stands for a value depends on the moment, since each fails in its own way:

- A root mean square keeps 8 of its own float bits. On a linear grid it would be rounded to zero
  while its mean is not, and that element would take a step thousands of times the rate.
- The mean beside it is kept as its ratio to that root, which is near 1 for every element however
  their gradients differ.
- A lone momentum is kept on a grid of squares. That is about as fine as a linear one for its
  group's usual values, and much finer for those far below an outlier.
- A gradient is kept on a grid of fourth powers. Adam divides each element by its own size, so even
  one that is 10,000 times below its neighbour must keep a few digits.

All rounding is stochastic and unbiased. A moment that is not finite is stored as zero, so that it
cannot spoil its group's scale. Such a gradient must stay visible to the norm: see `FourthPowers`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.coded import GROUP, Codec, Format, Product, bits_of, from_bits

_FEWEST_ELEMENTS = 4096
_WIDEST_WINDOW = _FEWEST_OUTPUTS = 16  # of a convolution's kernel
_DROPPED = 19  # of a root's 23 bits of mantissa, which leaves 16 octaves to a byte
_LARGEST = np.float32(2.0**126)  # a GPU's quick division takes no larger scale
_SMALLEST = np.float32(1e-30)
_FIXED_UNIT = np.float32(2.0**-20)  # of a grid that reaches from 1e-6 to 240, and has 1 on it
_OVERFLOWS_AT_127 = np.float32(2.0**128 / 126.5**4)  # times a code's fourth power


class Quantised(NamedTuple):
    """One moment of one parameter. Pickles name this class."""

    codes: Any  # of the parameter's shape
    scales: Any  # with rows that are `GROUP` times shorter


def _zero_from(limit: np.float32, x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < limit, x, jnp.zeros_like(x))


def high_bits(noise: Any, count: int) -> jax.Array:
    return bits_of(noise >> np.uint32(32 - count))


def fraction_above_128(noise: Any) -> jax.Array:
    """Floats from 128 to 129 differ in their last 16 bits alone, so this takes no conversion."""
    return from_bits(high_bits(noise, 16) + np.float32(128).view(np.int32))


@dataclasses.dataclass(frozen=True)
class Root(Codec):
    """The scale is the smallest value of the group's grid. The grid itself never moves, so a change
    of scale rounds nothing anew."""

    dtype = np.dtype(np.uint8)
    leads = True

    def decode(self, code: jax.Array, scale: jax.Array, leader: Any) -> jax.Array:
        return from_bits(bits_of(scale) + (code << np.int32(_DROPPED)))

    def measure(self, value: jax.Array, noise: Any, leader: Any) -> jax.Array:
        finite = jnp.where(value < _LARGEST, value, jnp.zeros_like(value))
        return from_bits(bits_of(finite) + high_bits(noise, _DROPPED))

    def magnitude(self, measure: jax.Array) -> jax.Array:
        return measure

    def scale(self, largest: jax.Array) -> jax.Array:
        on_grid = bits_of(largest) & np.int32(-1 << _DROPPED)
        return from_bits(jnp.maximum(on_grid - np.int32(255 << _DROPPED), np.int32(0)))

    def code(self, measure: jax.Array, scale: jax.Array, noise: Any, times: Product) -> Any:
        place, lowest = (bits_of(x) >> np.int32(_DROPPED) for x in (measure, scale))
        return jnp.maximum(place - lowest, np.int32(0))


@dataclasses.dataclass(frozen=True)
class Ratio(Codec):
    """A mean, as a multiple of the root that leads it."""

    def decode(self, code: jax.Array, scale: jax.Array, leader: Any) -> jax.Array:
        return code.astype(jnp.float32) * leader * (scale * np.float32(1 / 127))

    def measure(self, value: jax.Array, noise: Any, leader: Any) -> jax.Array:
        # The root is zero before the first gradient, and next to nothing after a square overflows.
        return _zero_from(np.float32(2.0**10), value / leader)

    def code(self, measure: jax.Array, scale: jax.Array, noise: Any, times: Product) -> Any:
        steps = times(measure, np.float32(127) / jnp.maximum(scale, _SMALLEST))
        # A conversion rounds toward zero, so the sum is made positive first.
        lifted = (steps + fraction_above_128(noise)).astype(jnp.int32)
        return jnp.minimum(lifted, np.int32(255)) - np.int32(128)


@dataclasses.dataclass(frozen=True)
class Squares(Codec):
    def decode(self, code: jax.Array, scale: jax.Array, leader: Any) -> jax.Array:
        signed = code.astype(jnp.float32)
        return signed * jnp.abs(signed) * (scale * np.float32(1 / 127**2))

    def measure(self, value: jax.Array, noise: Any, leader: Any) -> jax.Array:
        return _zero_from(_LARGEST, value)

    def code(self, measure: jax.Array, scale: jax.Array, noise: Any, times: Product) -> Any:
        square = times(jnp.abs(measure), np.float32(127**2) / jnp.maximum(scale, _SMALLEST))
        below = jnp.minimum(jnp.sqrt(square).astype(jnp.int32), np.int32(126))
        low = below.astype(jnp.float32)
        # Each term is exact, so it does not matter whether a compiler makes FMAs.
        fraction = fraction_above_128(noise) - np.float32(128)
        threshold = low * low + fraction * (low + low + np.float32(1))
        size = below + (square > threshold).astype(jnp.int32)
        return jnp.where(measure < np.float32(0), np.int32(0) - size, size)


@dataclasses.dataclass(frozen=True)
class FourthPowers(Codec):
    """A group that holds an inf has an infinite scale. Its codes then lie on a fixed grid, so that
    its other values last until the inf has been clipped away. The largest code stands for inf."""

    def decode(self, code: jax.Array, scale: jax.Array, leader: Any) -> jax.Array:
        signed = code.astype(jnp.float32)
        square = signed * jnp.abs(signed)
        unit = jnp.minimum(scale * np.float32(1 / 127**4), _OVERFLOWS_AT_127)
        back = jnp.full_like(scale, _FIXED_UNIT / _OVERFLOWS_AT_127)
        return (
            square * jnp.abs(square) * unit * jnp.where(scale == np.inf, back, jnp.ones_like(back))
        )

    def measure(self, value: jax.Array, noise: Any, leader: Any) -> jax.Array:
        return jnp.where(value == value, value, jnp.full_like(value, _LARGEST))

    def scale(self, largest: jax.Array) -> jax.Array:
        has_nan = (largest >= _LARGEST) & (largest < np.inf)
        return jnp.where(has_nan, jnp.full_like(largest, np.nan), super().scale(largest))

    def code(self, measure: jax.Array, scale: jax.Array, noise: Any, times: Product) -> Any:
        steps = np.float32(127**4) / jnp.maximum(scale, _SMALLEST)
        steps = jnp.where(scale < np.inf, steps, jnp.full_like(scale, 1 / _FIXED_UNIT))
        power = jnp.abs(measure) * steps
        below = jnp.minimum(jnp.sqrt(jnp.sqrt(power)), np.float32(126)).astype(jnp.int32)
        low = below.astype(jnp.float32)
        floor, ceiling = (times(x * x, x * x) for x in (low, low + np.float32(1)))
        threshold = floor + times(fraction_above_128(noise) - np.float32(128), ceiling - floor)
        size = below + (power > threshold).astype(jnp.int32)
        return jnp.where(measure < np.float32(0), np.int32(0) - size, size)


def _is_kernel(shape: Sequence[int]) -> bool:
    """Whether the shape is (outputs, inputs, *window), as torch and Equinox lay out
    convolutions."""
    return len(shape) > 2 and shape[0] >= _FEWEST_OUTPUTS and max(shape[2:]) <= _WIDEST_WINDOW


class Int8(Format):
    name = "int8"
    Arrays = Quantised

    @classmethod
    def of(cls, buffers: Sequence[Buffer]) -> "Int8":
        mean = Ratio() if any(buffer.is_root for buffer in buffers) else Squares()
        kinds = (
            Root() if x.is_root else FourthPowers() if x.is_gradient else mean for x in buffers
        )
        return Int8(tuple(kinds))

    @staticmethod
    def takes(shape: Sequence[int]) -> bool:
        width = math.prod(shape[1:]) if _is_kernel(shape) else shape[-1] if len(shape) > 1 else 1
        return width % GROUP == 0 and math.prod(shape) >= _FEWEST_ELEMENTS


class Int8Matrices(Int8):
    """int8, but for convolutions. orbax and torch.distributed.checkpoint restore only into the
    layout that was saved, and this is that of the checkpoints in which kernels have 16 bits."""

    name = "int8_matrices"

    @staticmethod
    def takes(shape: Sequence[int]) -> bool:
        return Int8.takes(shape) and shape[-1] % GROUP == 0
