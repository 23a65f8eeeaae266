"""Makes an optax transformation of a rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import optax

from jax_opt._core import guard, moments
from jax_opt._core.arguments import (
    Mask,
    Rate,
    SharedOptions,
    check_hyper,
    check_int8,
    check_mask,
    check_rate,
    is_zero,
    rate_at,
    warn_of_formats,
)
from jax_opt._core.leaves import Leaves
from jax_opt._core.stepping import leaf_keys, run_steps, step_scalars
from jax_opt._core.transform import StepCall, check_state, optimizer_state, transformation
from kernels_pallas.elementwise.body import Results, Step
from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.formats import int8
from kernels_pallas.formats.buffer import is_int8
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


def _quantises(options: SharedOptions, param: jax.Array) -> bool:
    return is_int8(options.state_dtype) and int8.takes(param.shape)


def _zero_moments(rule: Rule, options: SharedOptions, leaves: Leaves, row: int) -> list[Any]:
    param = leaves.arrays[row]
    if rule.buffers and _quantises(options, param):
        moments.check_groups_are_whole(leaves.name(row), param)
        return moments.quantised_zeros(param, rule.int8)
    return [moments.zeros(param, options.format_of(x, param.dtype).dtype) for x in rule.buffers]


def _ready_moments(
    rule: Rule, options: SharedOptions, leaves: Leaves, row: int, held: list[Any]
) -> list[Any]:
    """Checks a leaf's moments, and takes them into or out of int8 if `state_dtype` says so."""
    if is_quantised := any(map(int8.is_quantised, held)):
        for buffer, codec, moment in zip(rule.buffers, rule.int8.codecs, held, strict=True):
            name = leaves.name(row, f"state.{buffer.jax_name}")
            moments.check_quantised(name, moment, leaves.arrays[row].shape, codec.dtype)
    if options.state_dtype is None or is_quantised == _quantises(options, leaves.arrays[row]):
        return held
    like = jax.eval_shape(lambda: _zero_moments(rule, options, leaves, row))
    return moments.converted(rule.int8, held, like) if held else held


def pack_moments(
    rule: Rule, leaves: Leaves, held: Sequence[Sequence[Any]], old_state: Any = None
) -> dict[str, Any]:
    """From each leaf's moments to fields of a state. Frozen leaves keep their old ones."""
    names = [buffer.jax_name for buffer in rule.buffers]
    return {
        name: leaves.unflatten((x[i] for x in held), frozen=getattr(old_state, name, None))
        for i, name in enumerate(names)
    }


def unpack_moments(
    rule: Rule, options: SharedOptions, leaves: Leaves, state: Any
) -> list[list[Any]]:
    columns = [leaves.state_buffer(x.jax_name, getattr(state, x.jax_name)) for x in rule.buffers]
    return [
        _ready_moments(rule, options, leaves, row, [column[row] for column in columns])
        for row in range(len(leaves.arrays))
    ]


def zero_moments(rule: Rule, options: SharedOptions, leaves: Leaves) -> dict[str, Any]:
    rows = range(len(leaves.arrays))
    return pack_moments(rule, leaves, [_zero_moments(rule, options, leaves, row) for row in rows])


def step_rule(
    rule: Rule,
    decaying: Sequence[bool],
    call: StepCall,
    hyper: Hyper,
    count: jax.Array,
    verdict: Verdict,
    held: list[list[Any]],
) -> list[Results]:
    return run_steps(
        call.selection,
        call.bodies(Step(rule), decaying),
        functools.partial(step_scalars, Step(rule), hyper, count, verdict),
        leaf_keys(call.seed, count, call.positions),
        list(map(moments.operands, call.grads, call.params, held)),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    rule: Rule,
    decaying: tuple[bool, ...],
    call: StepCall,
    hyper: Hyper,
    count: jax.Array,
    skipped: jax.Array,
    held: list[list[Any]],
) -> tuple[list[Results], tuple[jax.Array, jax.Array]]:
    verdict = call.verdict()
    results = step_rule(rule, decaying, call, hyper, count, verdict, held)
    return results, guard.tally(count, skipped, verdict.active)


def elementwise_optimizer(
    rule: Rule, learning_rate: Rate, hyper: Hyper, mask: Mask, options: SharedOptions
) -> optax.GradientTransformationExtraArgs:
    """`hyper` has the rule's hyperparameters and "weight_decay", which may be a schedule."""
    decay = hyper["weight_decay"]
    check_hyper(rule, hyper)
    check_rate(learning_rate)
    check_mask(mask, hyper)
    check_int8(options, rule.why_not_int8())
    state_type, names = state_type_of(rule), [buffer.jax_name for buffer in rule.buffers]

    def init(leaves: Leaves) -> Any:
        leaves.select(mask)
        warn_of_formats(rule, hyper, options, {p.dtype for p in leaves.arrays})
        buffers = zero_moments(rule, options, leaves)
        return make_state(state_type, (guard.zero_count(), guard.zero_count()), buffers)

    def advance(leaves: Leaves, call: StepCall, state: Any, _: Any) -> tuple[list[jax.Array], Any]:
        check_state(state, state_type)
        check_unused_fields(state, names)
        leaves.refuse_lost_gradients()
        held = unpack_moments(rule, options, leaves, state)
        decaying = tuple(on and not is_zero(decay) for on in leaves.select(mask))
        values = {
            **hyper,
            "learning_rate": rate_at(learning_rate, state.count),
            "weight_decay": rate_at(decay, state.count, "weight_decay"),
        }
        results, counts = _step(rule, decaying, call, values, state.count, state.skipped, held)
        buffers = pack_moments(rule, leaves, list(map(moments.held_in, results)), state)
        return [each.value for each in results], make_state(state_type, counts, buffers)

    return transformation(options, init, advance)
