"""Makes an optax transformation of a rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from jax_opt._backends.sharding import sharded_like
from jax_opt._core import guard
from jax_opt._core.arguments import (
    Mask,
    Rate,
    SharedOptions,
    check_hyper,
    check_mask,
    check_rate,
    is_zero,
    rate_at,
    warn_of_formats,
)
from jax_opt._core.leaves import Leaves
from jax_opt._core.stepping import leaf_keys, run_steps, step_scalars
from jax_opt._core.transform import StepCall, check_state, optimizer_state, transformation
from kernels_pallas.elementwise.body import Operands, Results, Step
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.rule import Hyper, Rule

_State = TypeVar("_State", bound=type)
_STATE_TYPES: dict[type[Rule], Any] = {}


def state_of(rule_type: type[Rule]) -> Callable[[_State], _State]:
    """Marks a rule's optax state: a NamedTuple of `count`, `skipped` and a field for each buffer
    that the rule can have, which is None unless it does."""

    def register(state_type: _State) -> _State:
        _STATE_TYPES[rule_type] = state_type
        return optimizer_state(state_type)

    return register


def state_type_of(rule: Rule) -> Any:
    return next(_STATE_TYPES[cls] for cls in type(rule).__mro__ if cls in _STATE_TYPES)


def make_state(state_type: Any, counts: Sequence[jax.Array], buffers: dict[str, Any]) -> Any:
    count, skipped = counts
    fields = dict.fromkeys(state_type._fields) | buffers | {"count": count, "skipped": skipped}
    return state_type(**fields)


def check_unused_fields(state: Any, used: Sequence[str]) -> None:
    for name in state._fields:
        if name not in ("count", "skipped", *used) and jax.tree.leaves(getattr(state, name)):
            raise ValueError(
                f"state.{name} is set, but this optimizer's arguments leave it unused and it "
                f"would be lost. Restore the arguments, or pass state._replace({name}=None)."
            )


def zero_moment(buffer: Buffer, leaves: Leaves, options: SharedOptions) -> Any:
    return leaves.unflatten(
        sharded_like(jnp.zeros_like(p, options.format_of(buffer, p.dtype).dtype), p)
        for p in leaves.arrays
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    rule: Rule,
    decaying: tuple[bool, ...],
    call: StepCall,
    hyper: Hyper,
    count: jax.Array,
    skipped: jax.Array,
    moments: list[list[jax.Array]],
) -> tuple[list[Results], tuple[jax.Array, jax.Array]]:
    verdict = call.verdict()
    results = run_steps(
        call.selection,
        call.bodies(Step(rule), decaying),
        functools.partial(step_scalars, Step(rule), hyper, count, verdict),
        leaf_keys(call.seed, count, call.positions),
        [
            Operands(grad, weight, tuple(held))
            for grad, weight, *held in zip(call.grads, call.params, *moments, strict=True)
        ],
    )
    return results, guard.tally(count, skipped, verdict.active)


def elementwise_optimizer(
    rule: Rule, learning_rate: Rate, hyper: Hyper, mask: Mask, options: SharedOptions
) -> optax.GradientTransformationExtraArgs:
    """`hyper` has the rule's hyperparameters and "weight_decay", which may be a schedule."""
    decay = hyper["weight_decay"]
    hyper = {**hyper, "weight_decay": 0.0 if callable(decay) else decay}
    check_hyper(rule, hyper)
    check_rate(learning_rate)
    check_mask(mask, hyper)
    state_type, names = state_type_of(rule), [buffer.jax_name for buffer in rule.buffers]

    def init(leaves: Leaves) -> Any:
        leaves.select(mask)
        warn_of_formats(rule, hyper, options, {p.dtype for p in leaves.arrays})
        moments = {each.jax_name: zero_moment(each, leaves, options) for each in rule.buffers}
        return make_state(state_type, (guard.zero_count(), guard.zero_count()), moments)

    def advance(leaves: Leaves, call: StepCall, state: Any, _: Any) -> tuple[list[jax.Array], Any]:
        check_state(state, state_type)
        check_unused_fields(state, names)
        leaves.refuse_lost_gradients()
        moments = [leaves.state_buffer(name, getattr(state, name)) for name in names]
        decaying = tuple(on and not is_zero(decay) for on in leaves.select(mask))
        values = {
            **hyper,
            "learning_rate": rate_at(learning_rate, state.count),
            "weight_decay": rate_at(decay, state.count, "weight_decay"),
        }
        results, counts = _step(rule, decaying, call, values, state.count, state.skipped, moments)
        new_moments = {
            name: leaves.unflatten((each.moments[number] for each in results), getattr(state, name))
            for number, name in enumerate(names)
        }
        return [each.value for each in results], make_state(state_type, counts, new_moments)

    return transformation(options, init, advance)
