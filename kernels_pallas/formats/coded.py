"""Formats that store a moment as an integer *code* for each element, and a *scale* for each *group*
of 64 neighbours in a row. A row is the last axis or, if that is not whole groups, as in a
convolution's kernel, all axes but the first.

A `Codec` says how the codes of one moment stand for values. A `Format` has a name, says which
parameters it takes, and picks a codec for each of a rule's moments. Kernels, allocation, sharding
and checkpoints are written against these two, so a new format is one file that subclasses them.
"""

import abc
import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.rounding import HALFWAY

GROUP = 64
"""The largest power of two that divides widths such as 576."""

SCALE_DTYPE = jnp.dtype(jnp.bfloat16)

FORMATS: dict[str, type["Format"]] = {}
"""Every format, by the name that `state_dtype` gives it."""

Product = Callable[[Any, Any], jax.Array]
"""x * y, rounded before it is added to anything. Use it for each product that goes into a sum.

A compiler may make an FMA of either product in a * b + c * d, and picks by the array's shape,
which would make the bits depend on the back end and the sharding.
"""


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


class Codec(abc.ABC):
    """Encoding has three stages: `measure` each element, make a `scale` of the group's largest
    `magnitude`, and `code` each measure on that scale.

    Codes are int32 here, scales float32 and noise uint32. `leader` is the decoded value of the
    moment that is coded first, against which the others may be measured.
    """

    dtype: ClassVar[np.dtype] = np.dtype(np.int8)  # of the stored codes
    leads: ClassVar[bool] = False  # whether its moment is coded first

    @abc.abstractmethod
    def decode(self, code: jax.Array, scale: jax.Array, leader: Any) -> jax.Array: ...

    @abc.abstractmethod
    def measure(self, value: jax.Array, noise: Any, leader: Any) -> jax.Array:
        """The number that `code` takes. It must not be NaN."""

    def magnitude(self, measure: jax.Array) -> jax.Array:
        return jnp.abs(measure)

    def scale(self, largest: jax.Array) -> jax.Array:
        """The result must be exact in bfloat16. By default it is `largest`, rounded up."""
        return from_bits((bits_of(largest) + np.int32(0xFFFF)) & np.int32(-0x10000))

    @abc.abstractmethod
    def code(self, measure: jax.Array, scale: jax.Array, noise: Any, times: Product) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Format(abc.ABC):
    """An instance codes all the moments of one parameter together.

    Attributes:
      Arrays: the NamedTuple in which an optax state holds one moment's codes and scales. Its type
        tells the format of a saved state, as its fields' names do in torch's keys.
    """

    codecs: tuple[Codec, ...]

    name: ClassVar[str]
    Arrays: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "name"):  # The weights' format has none, as no moment can take it.
            FORMATS[cls.name] = cls

    @classmethod
    @abc.abstractmethod
    def of(cls, buffers: Sequence[Buffer]) -> "Format": ...

    @staticmethod
    @abc.abstractmethod
    def takes(shape: Sequence[int]) -> bool:
        """Whether a parameter of this whole shape is coded. Its rows must be whole groups."""

    @property
    def order(self) -> list[int]:
        """The numbers of the moments, in the order in which they are coded."""
        return sorted(range(len(self.codecs)), key=lambda i: not self.codecs[i].leads)

    def decode(self, codes: Sequence[Any], scales: Sequence[Any]) -> tuple[jax.Array, ...]:
        """Returns the float32 moments. Each group's scale is broadcast over its codes."""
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
        codes, scales, leader = [*values], [*values], None
        for i in self.order:
            codec = self.codecs[i]
            measure = codec.measure(values[i], noises[i], leader)
            scale = codec.scale(largest_of_group(codec.magnitude(measure)))
            code = codec.code(measure, scale, noises[i], times)
            leader = codec.decode(code, scale, None) if codec.leads else leader
            high_half = (bits_of(scale) >> np.int32(16)).astype(jnp.uint16)
            codes[i] = code.astype(codec.dtype)
            scales[i] = lax.bitcast_convert_type(high_half, SCALE_DTYPE)
        return tuple(codes), tuple(scales)

    def encode_nearest(self, values: Sequence[jax.Array]) -> tuple[tuple[Any, ...], ...]:
        """For a conversion, which happens once. The last axis of the float32 values is a group."""
        halfway = [jnp.uint32(HALFWAY)] * len(values)
        return self.encode(values, halfway, largest_in_last_axis, operator.mul)


def is_coded(node: Any) -> bool:
    """Whether a node of an optax state is a moment's codes and scales."""
    return any(type(node) is each.Arrays for each in FORMATS.values())


def from_fields(node: Any) -> Any:
    """Gives a moment's codes and scales their type back, if they have become a mapping. Flax's NNX
    does that to them at every step."""
    fields = set(node) if isinstance(node, Mapping) else None
    types = (each.Arrays for each in FORMATS.values() if set(each.Arrays._fields) == fields)
    return next((arrays(**node) for arrays in types), node)


def format_in(moments: Iterable[Any], buffers: Sequence[Buffer]) -> Format | None:
    """The format of one parameter's moments in an optax state. None if they are plain."""
    types = set(map(type, moments))
    return next((each.of(buffers) for each in FORMATS.values() if each.Arrays in types), None)


def rows_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The same elements, with a row in the last axis."""
    return (shape[0], math.prod(shape[1:])) if shape[-1] % GROUP else tuple(shape)


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    *leading, width = rows_shape(shape)
    return (*leading, width // GROUP)


def largest_in_last_axis(x: jax.Array) -> jax.Array:
    return jnp.max(x, axis=-1, keepdims=True)


def in_groups(x: jax.Array) -> jax.Array:
    return x.reshape(*scales_shape(x.shape), GROUP)


def out_of_groups(x: jax.Array) -> jax.Array:
    """Joins each row's groups again. For scales, it takes away their last axis of length 1."""
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
