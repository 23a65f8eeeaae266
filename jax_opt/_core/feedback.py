"""The state of `error_feedback`. It lies around the optimizer's own, which so never changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_opt._backends.sharding import zeros_like
from jax_opt._core.leaves import STATE_CURE, Leaves, flatten_state, is_narrow, owners
from jax_opt._core.pending import StepCall, optimizer_state
from jax_opt._core.quantized import is_quantized
from kernels_pallas.formats import error_byte

HIDDEN_FROM_LINKS = "a later link scales the updates, and a wrapper hides that from the optimizer"


@optimizer_state
class ErrorFeedbackState(NamedTuple):
    """It also has the fields of `inner_state`, such as `count` and `mu`."""

    inner_state: Any
    weight_error: Any  # with "int8": a tree like the parameters, of a byte for each 16-bit element
    # With "momentum" or quantized weights: an entry for each leaf that has a momentum.
    recent_rates: Any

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


class Places(NamedTuple):
    """Where errors wait. Those of quantized weights go into the momentum with any setting."""

    byte: bool
    momentum: bool

    def __bool__(self) -> bool:
        return self.byte or self.momentum


def places_of(state: Any) -> Places:
    if not isinstance(state, ErrorFeedbackState):
        return Places(False, False)
    has_rates = state.recent_rates is not None
    return Places(state.weight_error is not None or not has_rates, has_rates)


def places_for(setting: str | None, leaves: Leaves) -> Places:
    momentum = setting == "momentum" or bool(leaves.quantized)
    # A lone quantized weight has None for its tree of bytes.
    is_lone = bool(leaves.quantized) and leaves.node_paths == [()]
    return Places(setting == "int8" and not is_lone, momentum)


def around(places: Places, leaves: Leaves, inner_state: Any) -> Any:
    """A state in which no error waits yet."""
    errors = (zeros_like(x, error_byte.DTYPE) if is_narrow(x) else None for x in leaves.stored)
    if not places:
        return inner_state
    rates = None
    if places.momentum:
        rates = jnp.zeros(len(leaves.with_momentum(inner_state)), jnp.float32)
    return ErrorFeedbackState(inner_state, leaves.unflatten(errors) if places.byte else None, rates)


def _parts(state: ErrorFeedbackState, leaves: Leaves) -> tuple[Any, dict[int, jax.Array]]:
    """The bytes and the recent rates, by position."""
    errors, rates, places = None, {}, places_of(state)
    if places.byte:
        errors = list(leaves.nodes_of("state.weight_error", state.weight_error, STATE_CURE))
    if places.momentum:
        positions = leaves.with_momentum(state.inner_state)
        if jnp.shape(state.recent_rates) != (len(positions),):
            raise ValueError(f"state.recent_rates does not have a rate for each leaf. {STATE_CURE}")
        rates = dict(zip(positions, jnp.unstack(state.recent_rates), strict=True))
    return errors, rates


def hand_out(
    setting: str | None, state: ErrorFeedbackState, leaves: Leaves, call: StepCall
) -> list[Any]:
    """The `call`'s feedback: each leaf's byte or recent rate, or None if it has neither."""
    (errors, rates), own = _parts(state, leaves), []
    for row, (i, param) in enumerate(zip(leaves.positions, call.params, strict=True)):
        if is_quantized(param) or (setting == "momentum" and is_narrow(param)):
            own.append(rates.get(i))
        elif setting == "int8" and is_narrow(param):
            found = getattr(errors[i], "shape", None), getattr(errors[i], "dtype", None)
            if found != (param.shape, error_byte.DTYPE):
                raise ValueError(
                    f"{leaves.name(row, 'state.weight_error')} must have a uint8 for each element "
                    f"of its weight. {STATE_CURE}"
                )
            own.append(errors[i])
        else:
            own.append(None)
    return own


def take_back(
    old: ErrorFeedbackState, leaves: Leaves, results: Sequence[Any], inner_state: Any
) -> tuple[list[jax.Array], ErrorFeedbackState]:
    """Parts each result that is a pair of a value and its feedback."""
    (errors, rates), places = _parts(old, leaves), places_of(old)
    for i, result in zip(leaves.positions, results, strict=True):
        if type(result) is tuple:
            (errors if result[1].dtype == error_byte.DTYPE else rates)[i] = result[1]
    trained = (errors[i] for i in leaves.positions)
    return [x[0] if type(x) is tuple else x for x in results], ErrorFeedbackState(
        inner_state,
        leaves.unflatten(trained, old.weight_error) if places.byte else None,
        jnp.stack([*rates.values()]) if rates else old.recent_rates,
    )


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
    return sum(places_of(each).momentum for each in states_in(state))
