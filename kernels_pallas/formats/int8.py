"""The int8 format: a byte for each element, and a bfloat16 scale for each group of 64 in a row.

How a byte stands for a value depends on the moment, since each fails in its own way:

- A root mean square keeps 8 of its own float bits. On a linear grid it would be rounded to zero
  while its mean is not, and that element would take a step thousands of times the rate.
- The mean beside it is kept as its ratio to that root, which is near 1 for every element however
  their gradients differ.
- A lone momentum is kept on a grid of squares. That is about as fine as a linear one for its
  group's usual values, and much finer for those far below an outlier.

All rounding is stochastic and unbiased. What is not finite is stored as zero, so that it cannot
spoil its group's scale.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

GROUP = 64
"""The largest power of two that divides widths such as 576."""

FEWEST_ELEMENTS = 4096
SCALE_DTYPE = jnp.dtype(jnp.bfloat16)

_DROPPED = 19  # of a root's 23 bits of mantissa, which leaves 16 octaves to a byte
_LARGEST = np.float32(2.0**126)  # a GPU's quick division takes no larger scale
_SMALLEST = np.float32(1e-30)

Product = Callable[[Any, Any], jax.Array]


class Quantised(NamedTuple):
    """One moment of one parameter. Pickles name this class."""

    codes: Any  # of the parameter's shape
    scales: Any  # with a last axis that is `GROUP` times shorter

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim


def is_quantised(node: Any) -> bool:
    return isinstance(node, Quantised)


def takes(shape: Sequence[int]) -> bool:
    """Whether a parameter of this whole shape is quantised."""
    return len(shape) > 1 and shape[-1] % GROUP == 0 and math.prod(shape) >= FEWEST_ELEMENTS


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // GROUP)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _zero_from(limit: np.float32, x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < limit, x, jnp.zeros_like(x))


def _high_bits(noise: Any, count: int) -> jax.Array:
    return _bits(noise >> np.uint32(32 - count))


def _fraction_above_128(noise: Any) -> jax.Array:
    """Floats from 128 to 129 differ in their last 16 bits alone, so this takes no conversion."""
    return _float(_high_bits(noise, 16) + np.float32(128).view(np.int32))


class Codec(abc.ABC):
    """Codes are int32 here and scales float32. `root` is the decoded root beside a mean."""

    dtype: ClassVar[np.dtype] = np.dtype(np.int8)

    @abc.abstractmethod
    def decode(self, code: jax.Array, scale: jax.Array, root: Any) -> jax.Array: ...

    @abc.abstractmethod
    def measure(self, value: jax.Array, noise: Any, root: Any) -> jax.Array:
        """The finite number that `code` takes."""

    def magnitude(self, measure: jax.Array) -> jax.Array:
        return jnp.abs(measure)

    def scale(self, largest: jax.Array) -> jax.Array:
        """From the group's largest magnitude. It is exact in bfloat16."""
        return _float((_bits(largest) + np.int32(0xFFFF)) & np.int32(-0x10000))

    @abc.abstractmethod
    def code(self, measure: jax.Array, scale: jax.Array, noise: Any, times: Product) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Root(Codec):
    """The scale is the smallest value of the group's grid. The grid itself never moves, so a change
    of scale rounds nothing anew."""

    dtype = np.dtype(np.uint8)

    def decode(self, code: jax.Array, scale: jax.Array, root: Any) -> jax.Array:
        return _float(_bits(scale) + (code << np.int32(_DROPPED)))

    def measure(self, value: jax.Array, noise: Any, root: Any) -> jax.Array:
        finite = jnp.where(value < _LARGEST, value, jnp.zeros_like(value))
        return _float(_bits(finite) + _high_bits(noise, _DROPPED))

    def magnitude(self, measure: jax.Array) -> jax.Array:
        return measure

    def scale(self, largest: jax.Array) -> jax.Array:
        on_grid = _bits(largest) & np.int32(-1 << _DROPPED)
        return _float(jnp.maximum(on_grid - np.int32(255 << _DROPPED), np.int32(0)))

    def code(self, measure: jax.Array, scale: jax.Array, noise: Any, times: Product) -> Any:
        place, lowest = (_bits(x) >> np.int32(_DROPPED) for x in (measure, scale))
        return jnp.maximum(place - lowest, np.int32(0))


@dataclasses.dataclass(frozen=True)
class Ratio(Codec):
    def decode(self, code: jax.Array, scale: jax.Array, root: Any) -> jax.Array:
        return code.astype(jnp.float32) * root * (scale * np.float32(1 / 127))

    def measure(self, value: jax.Array, noise: Any, root: Any) -> jax.Array:
        # The root is zero before the first gradient, and next to nothing after a square overflows.
        return _zero_from(np.float32(2.0**10), value / root)

    def code(self, measure: jax.Array, scale: jax.Array, noise: Any, times: Product) -> Any:
        steps = times(measure, np.float32(127) / jnp.maximum(scale, _SMALLEST))
        # A conversion rounds toward zero, so the sum is made positive first.
        lifted = (steps + _fraction_above_128(noise)).astype(jnp.int32)
        return jnp.minimum(lifted, np.int32(255)) - np.int32(128)


@dataclasses.dataclass(frozen=True)
class Squares(Codec):
    def decode(self, code: jax.Array, scale: jax.Array, root: Any) -> jax.Array:
        signed = code.astype(jnp.float32)
        return signed * jnp.abs(signed) * (scale * np.float32(1 / 127**2))

    def measure(self, value: jax.Array, noise: Any, root: Any) -> jax.Array:
        return _zero_from(_LARGEST, value)

    def code(self, measure: jax.Array, scale: jax.Array, noise: Any, times: Product) -> Any:
        square = times(jnp.abs(measure), np.float32(127**2) / jnp.maximum(scale, _SMALLEST))
        below = jnp.minimum(jnp.sqrt(square).astype(jnp.int32), np.int32(126))
        low = below.astype(jnp.float32)
        # Each term is exact, so it does not matter what a compiler fuses.
        fraction = _fraction_above_128(noise) - np.float32(128)
        threshold = low * low + fraction * (low + low + np.float32(1))
        size = jnp.where(square > threshold, below + np.int32(1), below)
        return jnp.where(measure < np.float32(0), np.int32(0) - size, size)


@dataclasses.dataclass(frozen=True)
class Int8:
    """All of one parameter's moments, which are coded together."""

    codecs: tuple[Codec, ...]

    @staticmethod
    def of(are_roots: Sequence[bool]) -> "Int8":
        mean = Ratio() if any(are_roots) else Squares()
        return Int8(tuple(Root() if is_root else mean for is_root in are_roots))

    @property
    def order(self) -> list[int]:
        """The root comes first, as the mean is coded with its help."""
        return sorted(range(len(self.codecs)), key=lambda i: not isinstance(self.codecs[i], Root))

    def decode(self, codes: Sequence[Any], scales: Sequence[Any]) -> tuple[jax.Array, ...]:
        """Each group's scale is broadcast over its codes."""
        values: dict[int, jax.Array] = {}
        for i in self.order:
            wide = codes[i].astype(jnp.int32), scales[i].astype(jnp.float32)
            values[i] = self.codecs[i].decode(*wide, values.get(self.order[0]))
        return tuple(values[i] for i in range(len(values)))

    def encode(
        self,
        values: Sequence[jax.Array],
        noises: Sequence[Any],
        largest_of_group: Callable[[jax.Array], jax.Array],
        times: Product,
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The codes and the scales. The latter have the shape that `largest_of_group` returns."""
        codes, scales, root = [*values], [*values], None
        for i in self.order:
            codec = self.codecs[i]
            measure = codec.measure(values[i], noises[i], root)
            scale = codec.scale(largest_of_group(codec.magnitude(measure)))
            code = codec.code(measure, scale, noises[i], times)
            root = codec.decode(code, scale, None) if isinstance(codec, Root) else root
            high_half = (_bits(scale) >> np.int32(16)).astype(jnp.uint16)
            codes[i] = code.astype(codec.dtype)
            scales[i] = lax.bitcast_convert_type(high_half, SCALE_DTYPE)
        return tuple(codes), tuple(scales)


def largest_in_last_axis(x: jax.Array) -> jax.Array:
    return jnp.max(x, axis=-1, keepdims=True)


def in_groups(x: jax.Array) -> jax.Array:
    return x.reshape(*scales_shape(x.shape), GROUP)


def out_of_groups(x: jax.Array) -> jax.Array:
    """The inverse of `in_groups`, and for scales that of adding an axis."""
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
