"""Bodies: pure functions from an element as it is stored to the element as it will be.

XLA runs a body on whole arrays, Pallas runs it on blocks, and the printer writes it out for other
compilers. Bodies are hashable, and their fields are all that a kernel is specialised on besides
shapes and dtypes.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kernels_pallas.elementwise.noise import buffer_noise, with_source
from kernels_pallas.formats import coded, rounding
from kernels_pallas.formats.coded import Format
from kernels_pallas.formats.plain import Plain, compute_dtype
from kernels_pallas.rules.rule import Hyper, Moments, Product, Rule


class Operands(NamedTuple):
    """One parameter's arrays, or something about each of them, such as its dtype."""

    source: Any  # only read: the gradient, or the values to be rounded
    weight: Any = None  # None for a rounding
    moments: tuple[Any, ...] = ()  # one for each of the rule's buffers
    scales: tuple[Any, ...] = ()  # of each moment, if those are codes
    source_scales: tuple[Any, ...] = ()  # one array, if the source is codes
    # A factor for each row and one for each column, if the rule reads them. They are only read. XLA
    # takes them broadcast to the parameter's shape, and a kernel looks them up by the index.
    factors: tuple[Any, ...] = ()

    @property
    def model(self) -> Any:
        """The array whose shape, sharding and precision the work follows."""
        return self.source if self.weight is None else self.weight

    @property
    def flat(self) -> tuple[Any, ...]:
        if self.weight is None:
            return (self.source,)
        return self.source, *self.kept.flat, *self.source_scales, *self.factors

    @property
    def has_groups(self) -> bool:
        return bool(self.scales or self.source_scales)

    @property
    def kept(self) -> "Results":
        """The arrays that a step replaces."""
        return Results(self.model, self.moments, self.scales)

    @property
    def spans(self) -> tuple[int, ...]:
        """For each array in `flat`, how many of the parameter's elements one value covers: 1, or a
        whole group for a scale. It is 0 for a factor, which is never cut up."""
        scales, factors = len(self.scales + self.source_scales), len(self.factors)
        return (1,) * (len(self.flat) - scales - factors) + (coded.GROUP,) * scales + (0,) * factors

    def in_groups(self, of_scales: Callable[[Any], Any] = lambda x: x) -> "Operands":
        """The same arrays, reshaped so that the last axis is one group of codes."""
        pairs = zip(self.flat, self.spans, strict=True)
        return self.like(of_scales(x) if span > 1 else coded.in_groups(x) for x, span in pairs)

    def part(self, begin: Any, end: Any = None) -> "Operands":
        """A stretch of flattened arrays, which must be whole groups."""
        pairs = zip(self.flat, self.spans, strict=True)
        return self.like(x[begin // n : end and end // n] if n else x for x, n in pairs)

    def like(self, flat: Iterable[Any]) -> "Operands":
        """The inverse of `flat`."""
        source, *others = flat
        if self.weight is None:
            return Operands(source)
        rest = iter(others[1:])
        return Operands(source, others[0], *(tuple(next(rest) for _ in x) for x in self[2:]))

    def map(self, function: Any) -> "Operands":
        return self.like(map(function, self.flat))


class Results(NamedTuple):
    """What a body returns. The moments take the memory of the old ones."""

    value: Any  # the new weight, its update, or the rounded values
    moments: tuple[Any, ...] = ()
    scales: tuple[Any, ...] = ()

    @property
    def flat(self) -> tuple[Any, ...]:
        return self.value, *self.moments, *self.scales

    def like(self, flat: Iterable[Any]) -> "Results":
        value, *others = flat
        return Results(value, (*others[: len(self.moments)],), (*others[len(self.moments) :],))

    def map(self, function: Any) -> "Results":
        return self.like(map(function, self.flat))


class SharedScalars(NamedTuple):
    """The scalars that every rule's step needs. Kernels get one vector: these, then the rule's
    own."""

    rate: ArrayLike  # multiplies the direction
    decay: ArrayLike = 0.0  # multiplies the weight, in the gradient or in the change
    grad_factor: ArrayLike = 1.0  # undoes the loss scale, and clips
    active: ArrayLike = 1.0  # 0 on a skipped step
    zero: ArrayLike = -0.0  # for `guarded_product`


def guarded_product(zero: ArrayLike) -> Product:
    """A `Product` for compilers that cannot be told not to fuse. Adding a negative zero that they
    cannot see gives the same bits, fused or not."""
    return lambda x, y: x * y + zero


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of a rule.

    Attributes:
      decays: False spares the work of a weight decay that is known to be zero.
      emits_update: whether to return the change of the weight, as optax expects, or the weight.
      skippable: whether to heed `SharedScalars.active`.
      format: that of the moments, or None if they are plain floating-point arrays.
      source_format: the same for the gradient.
    """

    rule: Rule
    decays: bool = True
    emits_update: bool = False
    skippable: bool = False
    format: Format | None = None
    source_format: Format | None = None

    @property
    def overwrites_weight(self) -> bool:
        return not self.emits_update

    @property
    def writes_value(self) -> bool:
        """False if a kernel has to store nothing but the moments."""
        return self.rule.moves_weight or self.emits_update

    @property
    def hyperparameters(self) -> tuple[str, ...]:
        return "learning_rate", "weight_decay", *self.rule.hyperparameters

    @property
    def scalar_count(self) -> int:
        return len(SharedScalars._fields) + len(self.rule.Scalars._fields)

    def value_dtype(self, dtypes: Operands) -> np.dtype:
        return dtypes.weight

    def scalars(
        self, hyper: Hyper, count: jax.Array, grad_factor: Any, active: Any, times: Product
    ) -> list[Any]:
        """The scalars of the step that follows `count` others, in the order in which kernels take
        them."""
        rate, own = self.rule.scalars(hyper, count, times)
        return [*SharedScalars(rate, self.rule.decay_rate(hyper), grad_factor, active), *own]

    def _split(self, scalars: Sequence[Any]) -> tuple[SharedScalars, Any]:
        shared = len(SharedScalars._fields)
        return SharedScalars(*scalars[:shared]), self.rule.Scalars(*scalars[shared:])

    def _add_decay(self, x: Any, weight: Any, decay: Any, times: Product) -> jax.Array:
        # Without decay an infinite weight must stay so. Mosaic broadcasts no scalar condition.
        return jnp.where(jnp.full_like(weight, decay) != 0, x + times(weight, decay), x)

    def direction(
        self, scalars: Sequence[Any], values: Operands, times: Product
    ) -> tuple[jax.Array, Moments]:
        """The first half of the arithmetic, on decoded values. The factors' product, if the rule
        reads it, follows the moments."""
        shared, own = self._split(scalars)
        grad = times(values.source, shared.grad_factor)
        if self.decays and self.rule.decay == "l2":
            grad = self._add_decay(grad, values.weight, shared.decay, times)
        return self.rule.direction(own, grad, values.moments, times)

    def descent(
        self, scalars: Sequence[Any], weight: jax.Array, direction: jax.Array, times: Product
    ) -> jax.Array:
        """The second half: what to take from the weight."""
        shared, _ = self._split(scalars)
        descent = times(direction, shared.rate)
        if self.decays and self.rule.decay == "decoupled":
            descent = self._add_decay(descent, weight, shared.decay, times)
        return descent

    def __call__(
        self,
        scalars: Sequence[Any],
        hashed: jax.Array,
        stored: Operands,
        *,
        differentiable: bool = False,
        times: Product | None = None,
        largest_of_group: Callable[[jax.Array], jax.Array] = coded.largest_in_last_axis,
    ) -> Results:
        """Steps stored values. If anything is coded, the last axis of every array is one group,
        and that of a scale has length 1."""
        shared, _ = self._split(scalars)
        times = times or guarded_product(shared.zero)
        wide, source, held = compute_dtype(stored.weight.dtype), stored.source, stored.moments
        formats = stored.map(lambda x: Plain(x.dtype, differentiable))
        if self.source_format:
            (source,) = self.source_format.decode([source], stored.source_scales)
        if self.format:
            held = self.format.decode(held, stored.scales)
        if stored.factors:
            held = (*held, stored.factors[0] * stored.factors[1])
        hashed = with_source(hashed, source)
        values = Operands(source, stored.weight, held).map(lambda x: Plain(x.dtype).decode(x, wide))

        direction, moments = self.direction(scalars, values, times)
        descent = self.descent(scalars, values.weight, direction, times)
        weight = stored.weight
        if self.rule.moves_weight:
            weight = formats.weight.encode(values.weight - descent, buffer_noise(hashed, 0))
        noises = [buffer_noise(hashed, 1 + number) for number in range(len(moments))]
        if self.format:
            narrowed = list(map(rounding.to_float32, moments))
            new = Results(weight, *self.format.encode(narrowed, noises, largest_of_group, times))
        else:
            new = Results(weight, tuple(map(Plain.encode, formats.moments, moments, noises)))
        unchanged = stored.kept
        if self.emits_update:
            exact = stored.weight.dtype == wide
            update = -descent if exact else formats.weight.decode(new.value, wide) - values.weight
            new = new._replace(value=formats.weight.encode(update, rounding.HALFWAY))
            unchanged = unchanged._replace(value=jnp.zeros_like(stored.weight))
        if self.skippable:

            def if_active(x: jax.Array, otherwise: jax.Array) -> jax.Array:
                active = jnp.full_like(x, shared.active, wide) != 0
                if x.dtype.itemsize > 1:
                    return jnp.where(active, x, otherwise)
                # Mosaic selects no bytes, and would narrow a selection of widened ones again.
                old = otherwise.astype(jnp.int32)
                return (old + active.astype(jnp.int32) * (x.astype(jnp.int32) - old)).astype(
                    x.dtype
                )

            new = jax.tree.map(if_active, new, unchanged)
        return new


@dataclasses.dataclass(frozen=True)
class Round:
    """Rounds float32 values to `dtype`. It takes no scalars."""

    dtype: np.dtype
    overwrites_weight = False
    writes_value = True

    def value_dtype(self, dtypes: Operands) -> np.dtype:
        return self.dtype

    def __call__(
        self,
        scalars: Sequence[Any],
        hashed: jax.Array,
        stored: Operands,
        *,
        differentiable: bool = False,
    ) -> Results:
        values, noise = rounding.quiet_nans(stored.source), buffer_noise(hashed, 0)
        return Results(Plain(self.dtype, differentiable).encode(values, noise))


Body = Step | Round


def dtypes_of(operands: Operands) -> Operands:
    return operands.map(lambda x: x.dtype)


def result_dtypes(body: Body, operands: Operands) -> Results:
    dtypes = dtypes_of(operands)
    return dtypes.kept._replace(value=body.value_dtype(dtypes))


def aliases(bodies: Sequence[Body], leaves: Sequence[Operands], first: int) -> dict[int, int]:
    """Maps each operand that is updated in place to the result that reuses its memory. Both are
    numbered in flattened order, the operands from `first` on."""
    numbers = iter(range(first, first + sum(len(leaf.flat) for leaf in leaves)))
    taken: list[int | None] = []
    for body, leaf in zip(bodies, leaves, strict=True):
        numbered = leaf.map(lambda _: next(numbers))
        taken += [numbered.weight if body.overwrites_weight else None, *numbered.kept.flat[1:]]
    return {operand: result for result, operand in enumerate(taken) if operand is not None}
