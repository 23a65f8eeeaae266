"""A step that has been asked for, whose caller may still choose the form of its results."""

import contextlib
import contextvars
import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_opt._backends.selection import Selection, device_kind, select
from jax_opt._core.arguments import SharedOptions, check_number, seed_words
from jax_opt._core.guard import find_scaling
from jax_opt._core.leaves import Leaves
from jax_opt._core.quantized import is_quantized
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.scaling import GradScaling, Limits
from kernels_pallas.formats.plain import compute_dtype
from kernels_pallas.formats.weights import WEIGHTS, refusal

_State = TypeVar("_State", bound=type)
_STATE_TYPES: list[type] = []


def optimizer_state(state_type: _State) -> _State:
    """Marks the state of one of these optimizers: a NamedTuple with a `count` of steps."""
    _STATE_TYPES.append(state_type)
    return state_type


def is_optimizer_state(node: Any) -> bool:
    return type(node) in _STATE_TYPES


def widen(x: jax.Array) -> jax.Array:
    return x.astype(compute_dtype(x.dtype))


class Output(enum.Enum):
    """What an optimizer gives for one leaf."""

    WEIGHT = enum.auto()  # the new one, rounded
    UPDATE = enum.auto()  # the distance to that, which is what `update` returns
    EXACT_UPDATE = enum.auto()  # the change before any rounding, in float32


class Links(NamedTuple):
    """Later links of a chain make factor * update + offset of one leaf's update. An error can go
    into the momentum only if the optimizer does that itself, before it rounds the weight."""

    factor: jax.Array
    offset: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepCall:
    """One call's checked arguments, as a pytree for the optimizer's jitted part.

    A leaf that has `feedback` gets a pair as its result: its value, and its new feedback.
    """

    grads: list[jax.Array]
    params: list[Any]  # arrays, or quantized weights
    seed: jax.Array
    limits: Limits
    positions: np.ndarray
    selection: Selection = dataclasses.field(metadata={"static": True})
    skip_nonfinite: bool = dataclasses.field(metadata={"static": True})
    emits_update: tuple[bool, ...] = dataclasses.field(metadata={"static": True})  # for each leaf
    feedback: list[Any]  # for each leaf: its error's byte, its recent rate, or None
    links: list[Links | None]

    def only(self, chosen: Sequence[bool]) -> "StepCall":
        """The same call for only the chosen leaves."""
        own: Any = {
            name: type(each := getattr(self, name))(itertools.compress(each, chosen))
            for name in ("grads", "params", "emits_update", "feedback", "links")
        }
        positions = self.positions[np.flatnonzero(np.array(chosen, bool))]
        return dataclasses.replace(self, positions=positions, **own)

    def for_moments_alone(self) -> "StepCall":
        """The same call for a rule that leaves the weights as they are."""
        none: list[Any] = [None] * len(self.params)
        return dataclasses.replace(
            self, emits_update=(False,) * len(none), feedback=none, links=none
        )

    def bodies(self, body: Step, decaying: Sequence[bool]) -> list[Step]:
        """`body`, as each leaf's weight needs it."""
        settings = (
            x if x is None else "int8" if x.dtype.itemsize == 1 else "momentum"
            for x in self.feedback
        )
        formats = (WEIGHTS if is_quantized(x) else None for x in self.params)
        each = zip(decaying, self.emits_update, formats, settings, strict=True)
        return [
            Step(body.rule, decays, emits, self.skip_nonfinite, weight_format=x, error_feedback=fed)
            for decays, emits, x, fed in each
        ]

    def scaling(self) -> GradScaling:
        """How to scale these gradients, and whether to take the step."""
        dtypes = (compute_dtype(p.dtype) for p in self.params)
        widest = max(dtypes, default=jnp.dtype(jnp.float32))
        return find_scaling(self.selection, self.limits, self.skip_nonfinite, self.grads, widest)

    def unscaled(self, scaling: GradScaling) -> list[jax.Array]:
        """The gradients unscaled and clipped, in the precision of each parameter's step."""
        pairs = zip(self.grads, (compute_dtype(p.dtype) for p in self.params), strict=True)
        return [g.astype(dtype) * scaling.grad_factor.astype(dtype) for g, dtype in pairs]


class Advance(Protocol):
    """Returns each leaf's update or new value, as `call.emits_update` says; and the state."""

    def __call__(
        self, leaves: Leaves, call: StepCall, state: Any, extra: dict[str, Any], /
    ) -> tuple[list[jax.Array], Any]: ...


class PendingStep(NamedTuple):
    """A call of an optimizer's `update` whose step has not been taken yet."""

    options: SharedOptions
    advance: Advance
    leaves: Leaves
    grads: Any
    state: Any
    extra: dict[str, Any]

    def rows_with_momentum(self) -> set[int]:
        """The rows whose errors go into their momentum."""
        if getattr(self.state, "recent_rates", None) is None:
            return set()
        if self.options.error_feedback != "momentum":
            return {row for row, x in enumerate(self.leaves.stored) if is_quantized(x)}
        positions = set(self.leaves.with_momentum(self.state))
        return {row for row, i in enumerate(self.leaves.positions) if i in positions}

    def take(
        self, outputs: Output | Sequence[Output], links: Mapping[int, Links] | None = None
    ) -> tuple[list[jax.Array], Any]:
        """Takes the step. Returns what was asked for each trained leaf, and the new state. The
        results of the rows in `links` have been through those."""
        options, leaves, extra = self.options, self.leaves, dict(self.extra)
        each = [outputs] * len(leaves.arrays) if isinstance(outputs, Output) else outputs
        for row, weight in enumerate(leaves.stored):
            if is_quantized(weight) and each[row] is not Output.WEIGHT:
                raise refusal(leaves.name(row), "so has no update to add; use jax_opt.step")
        call = StepCall(
            grads=leaves.gradients(self.grads),
            params=[
                widen(p) if output is Output.EXACT_UPDATE else p
                for p, output in zip(leaves.stored, each, strict=True)
            ],
            seed=seed_words(options.seed),
            limits=Limits(_checked_scale(extra.pop("grad_scale", 1.0)), options.max_grad_norm),
            positions=np.array(leaves.positions, np.uint32),
            selection=select(options.backend, device_kind(*leaves.arrays[:1])),
            skip_nonfinite=bool(options.skip_nonfinite),
            emits_update=tuple(output is not Output.WEIGHT for output in each),
            feedback=[None] * len(each),
            links=[(links or {}).get(row) for row in range(len(each))],
        )
        # A wrapped optimizer's update is for its wrapper to round.
        with intercepted_by(_plain_update):
            return self.advance(leaves, call, self.state, extra)


def _plain_update(pending: PendingStep) -> tuple[list[jax.Array], Any]:
    return pending.take(Output.UPDATE)


Interceptor = Callable[[PendingStep], tuple[list[jax.Array], Any]]
INTERCEPTOR: contextvars.ContextVar[Interceptor | None] = contextvars.ContextVar(
    "interceptor", default=None
)


@contextlib.contextmanager
def intercepted_by(interceptor: Interceptor) -> Iterator[None]:
    """Lets `jax_opt.step` reach these optimizers inside transformations that hide them."""
    token = INTERCEPTOR.set(interceptor)
    try:
        yield
    finally:
        INTERCEPTOR.reset(token)


def _checked_scale(grad_scale: Any) -> ArrayLike:
    if isinstance(grad_scale, jax.Array | np.ndarray | np.generic) and grad_scale.itemsize < 4:
        grad_scale = grad_scale.astype("float32")  # a loss scale is exact in 16 bits
    check_number("grad_scale", grad_scale, positive=True)
    return float(grad_scale) if isinstance(grad_scale, int) else grad_scale
