"""Makes an optax transformation of an optimizer that can also write the weights itself."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_opt._core import feedback
from jax_opt._core.arguments import SharedOptions
from jax_opt._core.conversion import without_feedback
from jax_opt._core.later_links import check_directions_are_rounded, update_for_apply_updates
from jax_opt._core.leaves import Leaves, is_narrow
from jax_opt._core.pending import INTERCEPTOR, Advance, Output, PendingStep, StepCall
from jax_opt._core.quantized import is_quantized
from kernels_pallas.formats.weights import refusal

FAST_GRADIENTS_ONLY = "halfstep: only the fast weights have gradients"


# The fused step is a method of `update` and not an attribute of it, so that replacing or
# wrapping `update`, even with functools.wraps, cannot leave a stale one behind.
class Update:
    def __init__(self, options: SharedOptions, advance: Advance, moves_weights: bool) -> None:
        self.options, self._advance, self._moves_weights = options, advance, moves_weights

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        pending = self.pending(updates, state, params, extra)
        if self._moves_weights:
            results, state = (INTERCEPTOR.get() or update_for_apply_updates)(pending)
        else:
            if not INTERCEPTOR.get():
                check_directions_are_rounded(pending)
            results, state = pending.take(Output.UPDATE)
        return pending.leaves.as_updates(results), state

    def pending(self, grads: Any, state: Any, params: Any, extra: dict[str, Any]) -> PendingStep:
        if params is None:
            raise ValueError(
                "params is missing: stochastic rounding needs the weights. "
                "Call update(grads, state, params)."
            )
        if isinstance(params, optax.LookaheadParams) and type(grads) is not type(params):
            # The slow weights have no gradient, and yet they move.
            grads = optax.LookaheadParams(grads, jax.tree.map(jnp.zeros_like, grads))
            extra = {**extra, FAST_GRADIENTS_ONLY: True}
        return PendingStep(self.options, self._advance, Leaves(params, grads), grads, state, extra)


def transformation(
    options: SharedOptions,
    init: Callable[[Leaves], Any],
    advance: Advance,
    moves_weights: bool = True,
    obstacle: str | None = "this optimizer cannot feed its rounding errors back",
    delegates: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Makes the optax transformation. If it does not move weights, its results are directions for
    later links, and `jax_opt.step` leaves them alone. `obstacle` says why it cannot train quantized
    weights. If it `delegates`, an optimizer inside it rounds the weights."""
    setting = options.error_feedback

    def places_for(leaves: Leaves) -> feedback.Places:
        for row, weight in enumerate(leaves.stored):
            if obstacle and is_quantized(weight):
                raise refusal(leaves.name(row), obstacle)
        if delegates or (obstacle and not setting):
            return feedback.Places(False, False)
        return feedback.places_for(setting, leaves)

    def init_fn(params: Any) -> Any:
        return feedback.around(places_for(leaves := Leaves(params)), leaves, init(leaves))

    def with_feedback(leaves: Leaves, call: StepCall, state: Any, extra: dict[str, Any]) -> Any:
        if (places := places_for(leaves)) != feedback.places_of(state):
            state = _with_places(places, leaves, call, state)
        if not places:
            return advance(leaves, call, state, extra)
        call = dataclasses.replace(call, feedback=feedback.hand_out(setting, state, leaves, call))
        return feedback.take_back(state, leaves, *advance(leaves, call, state.inner_state, extra))

    return optax.GradientTransformationExtraArgs(
        init_fn, Update(options, with_feedback, moves_weights)
    )


def _with_places(places: feedback.Places, leaves: Leaves, call: StepCall, state: Any) -> Any:
    """Converts the state of an optimizer that had another `error_feedback`."""
    if places.byte and not any(map(is_narrow, call.params)):
        # A chain may have widened the weights, which hides those that need a byte.
        raise ValueError("state has another error_feedback; convert it with jax_opt.adopt_state")
    return feedback.around(places, Leaves(leaves.params), without_feedback(state))


def check_transformation(tx: Any) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"tx must be an optax transformation, such as optax.lion(1e-4), got {tx!r}")


def check_state(state: Any, expected: Any) -> None:
    if not isinstance(state, expected):
        raise TypeError(
            f"state is a {type(state).__name__}, not the {expected.__name__} that this optimizer's "
            "init returns. The order of arguments is (grads, state, params)."
        )
    for name in {"count", "skipped"}.intersection(state._fields):
        value = getattr(state, name)
        dtype = getattr(value, "dtype", np.dtype(int if type(value) is int else object))
        if not jnp.issubdtype(dtype, jnp.integer) or np.ndim(value):
            raise TypeError(f"state.{name} is {value!r}; set it to an int32 number of steps")
