"""A body: a pure function from an element as it is stored to the element as it will be.

XLA runs a body on whole arrays, Pallas runs it on blocks, and the printer writes it out for other
compilers. Bodies are hashable, and their fields are all that a kernel is specialised on besides
shapes and dtypes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.noise import buffer_noise, cycled_count, step_words, with_source
from kernels_pallas.elementwise.operands import Operands, Results, Stored, values_of
from kernels_pallas.formats import coded, error_byte, plain, rounding
from kernels_pallas.formats.coded import Format
from kernels_pallas.formats.plain import compute_dtype
from kernels_pallas.rules import feedback
from kernels_pallas.rules.move import Copy, Move
from kernels_pallas.rules.rule import Hyper, Moments, Product, Rule


class SharedScalars(NamedTuple):
    """The scalars that every rule's step needs. Kernels get one vector: these, then the rule's
    own."""

    rate: ArrayLike  # multiplies the direction
    decay: ArrayLike = 0.0  # multiplies the weight, in the gradient or in the change
    grad_factor: ArrayLike = 1.0  # undoes the loss scale, and clips
    active: ArrayLike = 1.0  # 0 on a skipped step
    zero: ArrayLike = -0.0  # for `guarded_product`


def guarded_product(zero: ArrayLike) -> Product:
    """A `Product` for compilers that cannot be told to make no FMAs. Adding a negative zero that
    they cannot see gives the same bits, in an FMA or not."""
    return lambda x, y: x * y + zero


def _with_decay(x: Any, weight: Any, decay: Any, times: Product) -> jax.Array:
    # Without decay an infinite weight must stay so. Mosaic broadcasts no scalar condition.
    return jnp.where(jnp.full_like(weight, decay) != 0, x + times(weight, decay), x)


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of a rule.

    Attributes:
      decays: False spares the work of a weight decay that is known to be zero.
      emits_update: whether to return the change of the weight, as optax expects, or the weight.
      skippable: whether to heed `SharedScalars.active`.
      format: that of the moments, or None if they are plain floating-point arrays.
      source_format, weight_format: the same for the gradient, and for the weight. A coded weight
        is always written, and never emits an update.
      error_feedback: where the weight's rounding error waits. With "int8" the last of the moments
        is its byte, and with "momentum" the hyperparameters have a "recent_rate".
      has_links: whether the last two factors are those of later links of an optax chain, which
        make factor * update + offset of the update. Only XLA runs such a body.
    """

    rule: Rule
    decays: bool = True
    emits_update: bool = False
    skippable: bool = False
    format: Format | None = None
    source_format: Format | None = None
    weight_format: Format | None = None
    error_feedback: str | None = None
    has_links: bool = False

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
        return sum(len(each._fields) for each in self._scalar_types)

    @property
    def _scalar_types(self) -> list[Any]:
        more = [feedback.FeedbackScalars] * (self.error_feedback == "momentum")
        return [SharedScalars, self.rule.Scalars, *more]

    def key_words(self, seed: Any, count: Index, position: Any) -> list[Any]:
        """The words that are hashed to a tensor's key, after `count` steps."""
        if self.rule.copies:
            return list(count)
        return step_words(seed, cycled_count(count).astype(jnp.uint32), position, jnp.uint32(0))

    def scalars(
        self, hyper: Hyper, count: jax.Array, grad_factor: Any, active: Any, times: Product
    ) -> list[Any]:
        """The scalars of the step that follows `count` others, in the order in which kernels take
        them."""
        rate, own = self.rule.scalars(hyper, count, times)
        scalars = [*SharedScalars(rate, self.rule.decay_rate(hyper), grad_factor, active), *own]
        if self.error_feedback == "momentum":
            rates = rate, hyper["learning_rate"], hyper["recent_rate"]
            scalars += feedback.scalars(self.rule, own, *rates)
        return scalars

    def _descent(
        self, scalars: Sequence[Any], values: Operands, spacing: Any, times: Product
    ) -> tuple[jax.Array, Moments]:
        """What to take from the weight, and the new moments. All values are decoded."""
        (shared, own, *owed), moments, slack = scalars, values.moments, None
        if owed:
            moments = feedback.at_this_rate(self.rule, owed[0], moments[0], spacing), *moments[1:]
            slack = feedback.owed_direction(owed[0], spacing, times)
        grad = times(values.source, shared.grad_factor)
        if self.decays and self.rule.decay == "l2":
            grad = _with_decay(grad, values.weight, shared.decay, times)
        direction, moments = self.rule.direction(own, grad, moments, times)
        descent = times(self.rule.bounded(own, direction, slack), shared.rate)
        if self.decays and self.rule.decay == "decoupled":
            descent = _with_decay(descent, values.weight, shared.decay, times)
        if self.has_links:
            descent = times(descent, values.factors[-2]) - values.factors[-1]
        return descent, moments

    def _fed_back(
        self,
        scalars: Sequence[Any],
        exact: Any,
        rounded: Any,
        moments: Moments,
        values: Operands,
        times: Product,
    ) -> Moments:
        (shared, own, owed), read = scalars, (*moments, *values.moments[len(moments) :])
        error = exact - rounded
        if self.has_links:
            error = error / jnp.where(values.factors[-2] == 0, np.inf, values.factors[-2])
        grad = times(values.source, shared.grad_factor)
        payback = self.rule.payback(own, owed, grad, read, self.format is not None, times)
        # An infinite weight has no error, and must not spoil its momentum.
        paying = jnp.where(
            rounding.is_in_range(exact), moments[0] - times(error, payback), moments[0]
        )
        return paying, *moments[1:]

    def __call__(
        self,
        scalars: Sequence[Any],
        hashed: jax.Array,
        index: jax.Array,
        stored: Operands,
        *,
        differentiable: bool = False,
        times: Product | None = None,
        largest_of_group: Callable[[jax.Array], jax.Array] = coded.largest_in_last_axis,
    ) -> Results:
        """Steps stored values, given each one's hash and the low word of its index. If anything is
        coded, the last axis of every array is one group, and that of a scale has length 1."""
        rest = iter(scalars)
        scalars = [each._make(next(rest) for _ in each._fields) for each in self._scalar_types]
        shared, dtype = scalars[0], stored.weight.dtype
        times, wide = times or guarded_product(shared.zero), compute_dtype(dtype)

        def decoded(format: Format | None, *slots: Any) -> tuple[Any, ...]:
            return format.decode(*zip(*slots, strict=True)) if format else slots

        def encoded(format: Format | None, slots: Any, values: Any, first: int) -> tuple[Any, ...]:
            """`first` numbers the first slot's noise."""
            noises = [buffer_noise(hashed, first + number) for number in range(len(slots))]
            if not format:
                each = zip(values, noises, [slot.dtype for slot in slots], strict=True)
                return tuple(plain.encode(*x, differentiable) for x in each)
            narrowed = list(map(rounding.to_float32, values))
            return tuple(map(Stored, *format.encode(narrowed, noises, largest_of_group, times)))

        (source,) = decoded(self.source_format, stored.source)
        if self.rule.copies:
            value = rounding.quiet_nans(source.astype(wide))
            return Results(*encoded(self.weight_format, [stored.weight], [value], 0))
        hashed, count = with_source(hashed, source), len(self.rule.buffers)
        byte: Sequence[Any]
        slots, byte = stored.moments[:count], stored.moments[count:]
        (weight,), held = decoded(self.weight_format, stored.weight), decoded(self.format, *slots)
        if self.rule.reads_factors:
            held = (*held, stored.factors[0] * stored.factors[1])
        master = error_byte.joined(weight, byte[0], index) if byte else weight
        values = Operands(source, master, held, stored.factors).map(lambda x: x.astype(wide))

        is_fed_back = self.error_feedback == "momentum"
        spacing = feedback.Spacing.of(values.weight, stored.weight) if is_fed_back else None
        descent, moments = self._descent(scalars, values, spacing, times)
        exact, rounded = values.weight - descent, stored.weight
        if byte:
            rounded, *byte = error_byte.split(exact, buffer_noise(hashed, 0), index, dtype)
        elif self.rule.moves_weight:
            (rounded,) = encoded(self.weight_format, [rounded], [exact], 0)
        if is_fed_back:
            kept = decoded(self.weight_format, rounded)[0].astype(wide)
            moments = self._fed_back(scalars, exact, kept, moments, values, times)
        new = Results(rounded, (*encoded(self.format, slots, moments, 1), *byte))
        unchanged = stored.kept
        if self.emits_update:
            update = -descent if dtype == wide else rounded.astype(wide) - weight.astype(wide)
            new = new._replace(value=plain.encode(update, rounding.HALFWAY, dtype, differentiable))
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


MOVE = Step(Move("decoupled"))
"""weight - rate * source - decay * weight."""

ADDITION = Step(Move("decoupled"), decays=False)
"""At a rate of -1, it adds the source to the weight."""

AVERAGE = Step(Move("l2", rate_power=0))
"""A running average. Given a decay of 1 and a negated source, it computes weight - rate * (weight -
source)."""

COPY = Step(Copy("decoupled"), decays=False)
"""Stores the source in the weight's format, which rounds or decodes it. It reads no scalars."""


def aliases(bodies: Sequence[Step], leaves: Sequence[Operands], first: int) -> dict[int, int]:
    """Maps each operand that is updated in place to the result that reuses its memory. Both are
    numbered in flattened order, the operands from `first` on."""
    numbers = iter(range(first, first + sum(len(leaf.flat) for leaf in leaves)))
    taken: list[int | None] = []
    for body, leaf in zip(bodies, leaves, strict=True):
        numbered = leaf.map(lambda _: next(numbers))
        taken += [
            values_of(numbered.weight) if body.overwrites_weight else None,
            *numbered.kept.flat[1:],
        ]
    return {operand: result for result, operand in enumerate(taken) if operand is not None}
