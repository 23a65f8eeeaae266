"""The arrays that a body reads and writes for one parameter.

Each has a *slot*: the source, the weight, or one of the rule's moments. A slot holds a plain array,
or a `Stored` if its format is coded. Launchers see only `flat` and `spans`, so they need not know
which slots are coded.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from kernels_pallas.formats import coded


class Stored(NamedTuple):
    """Codes, and a scale for each group of them. It has the shape and the dtype of the codes."""

    values: Any
    scales: Any

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "ndim", "size", "dtype"):
            raise AttributeError(name)
        return getattr(self.values, name)


def values_of(slot: Any) -> Any:
    """The slot's array that has an entry for each element."""
    return slot.values if type(slot) is Stored else slot


def _scales_of(*slots: Any) -> tuple[Any, ...]:
    return tuple(slot.scales for slot in slots if type(slot) is Stored)


def _with_scales(slot: Any, values: Any, scales: Iterator[Any]) -> Any:
    return Stored(values, next(scales)) if type(slot) is Stored else values


class Results(NamedTuple):
    """What a body returns. The moments take the memory of the old ones."""

    value: Any  # the new weight, or its update
    moments: tuple[Any, ...] = ()

    @property
    def scales(self) -> tuple[Any, ...]:
        return _scales_of(*self.moments, self.value)

    @property
    def flat(self) -> tuple[Any, ...]:
        return values_of(self.value), *map(values_of, self.moments), *self.scales

    def like(self, flat: Iterable[Any]) -> "Results":
        """The inverse of `flat`. It takes no more items than it needs."""
        rest = iter(flat)
        value, codes = next(rest), [next(rest) for _ in self.moments]
        moments = tuple(_with_scales(*pair, rest) for pair in zip(self.moments, codes, strict=True))
        return Results(_with_scales(self.value, value, rest), moments)

    def map(self, function: Any) -> "Results":
        return self.like(map(function, self.flat))


class Operands(NamedTuple):
    """One parameter's slots, or something about each of their arrays, such as its dtype."""

    source: Any  # only read: the gradient, or the values to be rounded
    weight: Any
    moments: tuple[Any, ...] = ()  # one for each of the rule's buffers
    # A factor for each row and one for each column, if the rule reads them. They are only read. XLA
    # takes them broadcast to the parameter's shape, and a kernel looks them up by the index.
    factors: tuple[Any, ...] = ()

    @property
    def kept(self) -> Results:
        """The slots that a step replaces."""
        return Results(self.weight, self.moments)

    @property
    def model(self) -> Any:
        """The array whose shape, sharding and precision the work follows."""
        return values_of(self.weight)

    @property
    def scales(self) -> tuple[Any, ...]:
        """Those of all coded slots."""
        return _scales_of(*self.moments, self.weight, self.source)

    @property
    def flat(self) -> tuple[Any, ...]:
        """Each slot's values, then the scales, and last the factors."""
        return values_of(self.source), *self.kept.flat, *_scales_of(self.source), *self.factors

    def like(self, flat: Iterable[Any]) -> "Operands":
        """The inverse of `flat`."""
        source = next(rest := iter(flat))
        weight, moments = self.kept.like(rest)
        return Operands(_with_scales(self.source, source, rest), weight, moments, tuple(rest))

    def map(self, function: Any) -> "Operands":
        return self.like(map(function, self.flat))

    @property
    def spans(self) -> tuple[int, ...]:
        """For each array in `flat`, how many of the parameter's elements one value covers: 1, or a
        whole group for a scale. It is 0 for a factor, which is never cut up."""
        scales, factors = len(self.scales), len(self.factors)
        return (1,) * (len(self.flat) - scales - factors) + (coded.GROUP,) * scales + (0,) * factors

    def in_groups(self, of_scales: Callable[[Any], Any] = lambda x: x) -> "Operands":
        """The same arrays, reshaped so that the last axis is one group of codes."""
        pairs = zip(self.flat, self.spans, strict=True)
        return self.like(of_scales(x) if span > 1 else coded.in_groups(x) for x, span in pairs)

    def part(self, begin: Any, end: Any = None) -> "Operands":
        """A chunk of flattened arrays, which must be whole groups."""
        pairs = zip(self.flat, self.spans, strict=True)
        return self.like(x[begin // n : end and end // n] if n else x for x, n in pairs)


def dtypes_of(operands: Operands) -> Operands:
    return operands.map(lambda x: x.dtype)


# JAX then hands a kernel its arrays in the order of `flat`.
_types: Any = Operands, Results
for _type in _types:
    jax.tree_util.register_pytree_node(
        _type, lambda x: (x.flat, x.map(lambda _: 0)), lambda form, flat: form.like(flat)
    )
