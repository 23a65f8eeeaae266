"""The state of `error_feedback`. It lies around the optimizer's own, which so never changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_opt._backends.sharding import zeros_like
from jax_opt._core.leaves import STATE_CURE, Leaves, flatten_state, is_narrow, owners
from jax_opt._core.pending import StepCall, optimizer_state
from kernels_pallas.formats import error_byte

HIDDEN_FROM_LINKS = "a later link scales the updates, and a wrapper hides that from the optimizer"


@optimizer_state
class ErrorFeedbackState(NamedTuple):
    """It also has the fields of `inner_state`, such as `count` and `mu`."""

    inner_state: Any
    weight_error: Any  # with "int8": a tree like the parameters, of a byte for each 16-bit element
    last_rates: Any  # with "momentum": for each leaf, the rate at which its error is owed

    @property
    def count(self) -> jax.Array:  # type: ignore[override]
        return self.inner_state.count

    def __getattr__(self, name: str) -> Any:
        if name not in self.inner_state._fields:
            raise AttributeError(name)
        return getattr(self.inner_state, name)


def states_in(state: Any) -> list[ErrorFeedbackState]:
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, ErrorFeedbackState))
    return [node for node in nodes if isinstance(node, ErrorFeedbackState)]


def setting_of(state: Any) -> str | None:
    if not isinstance(state, ErrorFeedbackState):
        return None
    return "int8" if state.last_rates is None else "momentum"


def around(setting: str | None, leaves: Leaves, inner_state: Any) -> Any:
    """The state of an optimizer with this setting, in which no error waits yet."""
    if setting == "momentum":
        return ErrorFeedbackState(inner_state, None, jnp.zeros(len(leaves.nodes), jnp.float32))
    errors = (zeros_like(x, error_byte.DTYPE) if is_narrow(x) else None for x in leaves.arrays)
    return (
        ErrorFeedbackState(inner_state, leaves.unflatten(errors), None) if setting else inner_state
    )


def hand_out(state: ErrorFeedbackState, leaves: Leaves, call: StepCall) -> list[Any]:
    """The `call`'s feedback: each leaf's byte or last rate, or None if it is not rounded."""
    if state.last_rates is not None:
        if jnp.shape(state.last_rates) != (len(leaves.nodes),):
            raise ValueError(f"state.last_rates does not have a rate for each leaf. {STATE_CURE}")
        kept = list(jnp.unstack(state.last_rates))
    else:
        kept = leaves.nodes_of("state.weight_error", state.weight_error, STATE_CURE)
    own = [
        kept[i] if is_narrow(x) else None
        for i, x in zip(leaves.positions, call.params, strict=True)
    ]
    for row, (byte, param) in enumerate(zip(own, call.params, strict=True)):
        found = getattr(byte, "shape", None), getattr(byte, "dtype", None)
        if (
            state.last_rates is None
            and is_narrow(param)
            and found != (param.shape, error_byte.DTYPE)
        ):
            name = leaves.name(row, "state.weight_error")
            raise ValueError(
                f"{name} must have a uint8 for each element of its weight. {STATE_CURE}"
            )
    return own


def take_back(
    old: ErrorFeedbackState, leaves: Leaves, results: Sequence[Any], inner_state: Any
) -> tuple[list[jax.Array], ErrorFeedbackState]:
    """Parts each result that is a pair of a value and its feedback."""
    values = [x[0] if isinstance(x, tuple) else x for x in results]
    new = {i: x[1] for i, x in zip(leaves.positions, results, strict=True) if isinstance(x, tuple)}
    if old.last_rates is not None:
        rates = [new.get(i, x) for i, x in enumerate(jnp.unstack(old.last_rates))]
        return values, ErrorFeedbackState(
            inner_state, None, jnp.stack(rates) if new else old.last_rates
        )
    kept = leaves.nodes_of("state.weight_error", old.weight_error, STATE_CURE)
    errors = leaves.unflatten((new.get(i, kept[i]) for i in leaves.positions), old.weight_error)
    return values, ErrorFeedbackState(inner_state, errors, None)


def bytes_in(state: Any, paths: Sequence[Any]) -> dict[int, int]:
    """For each of these parameters that has a byte anywhere in the state, by number, where
    `flatten_state` puts that."""
    ours = {id(x) for each in states_in(state) for x in jax.tree.leaves(each.weight_error)}
    flat = flatten_state(state)[0] if ours else []
    return (
        {leaf: i for i, leaf in owners(paths, state).items() if id(flat[i]) in ours} if ours else {}
    )


def feeds_momentum(state: Any) -> int:
    """How many optimizers within the state feed errors into their momentum."""
    return sum(setting_of(each) == "momentum" for each in states_in(state))
