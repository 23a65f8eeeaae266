"""Makes an optax transformation of a rule."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_opt._core import factors, guard, moments, rows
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
    why_no_feedback,
)
from jax_opt._core.leaves import Leaves
from jax_opt._core.pending import StepCall, optimizer_state
from jax_opt._core.stepping import leaf_keys, run_steps, step_scalars
from jax_opt._core.transform import check_state, transformation
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Results, Stored
from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.formats.weights import QuantizedWeight
from kernels_pallas.rules.feedback import next_rate
from kernels_pallas.rules.rule import Hyper, Rule

_State = TypeVar("_State", bound=type)
_STATE_TYPES: dict[type, Any] = {}


def state_of(algorithm_type: type) -> Callable[[_State], _State]:
    """Marks the optax state of a rule or a method: a NamedTuple of `count`, `skipped` and a field
    for each buffer that it can have, which is None unless it does."""

    def register(state_type: _State) -> _State:
        _STATE_TYPES[algorithm_type] = state_type
        return optimizer_state(state_type)

    return register


def state_type_of(algorithm: Any) -> Any:
    return next(_STATE_TYPES[cls] for cls in type(algorithm).__mro__ if cls in _STATE_TYPES)


def algorithm_type_of(state: Any) -> type | None:
    return next((cls for cls, each in _STATE_TYPES.items() if each is type(state)), None)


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


def step_rule(
    rule: Rule,
    decaying: Sequence[bool],
    call: StepCall,
    hyper: Hyper,
    count: jax.Array,
    scaling: GradScaling,
    held: list[list[Any]],
    stream: Any = 0,
) -> tuple[list[Any], list[list[Any]]]:
    """Returns each parameter's new weight or update, and its new moments."""
    held, leading = list(held), rule
    for row, (means, old) in enumerate(map(factors.split, held)):
        if old:
            held[row] = [*means, factors.updated(old, call.grads[row], hyper["b2"], scaling)]
            leading = moments.rule_for(rule, held[row])  # its scalars serve the other leaves too
    bodies = [
        dataclasses.replace(body, rule=moments.rule_for(rule, x), format=moments.format_of(rule, x))
        for body, x in zip(call.bodies(Step(rule), decaying), held, strict=True)
    ]
    leaves = list(map(moments.operands, call.grads, call.params, held))
    # The leaves of one list share their scalars. Each one with links has its own rate.
    alike: dict[Any, tuple[Any, list[int]]] = {}
    for row, (body, leaf, links) in enumerate(zip(bodies, leaves, call.links, strict=True)):
        rate = hyper["learning_rate"]
        if body.error_feedback == "int8":
            leaves[row] = leaf._replace(moments=(*leaf.moments, call.feedback[row]))
        if links:
            peak = jnp.max(jnp.abs(links.factor), initial=0)
            own = links.factor / jnp.where(peak == 0, 1, peak), links.offset
            leaves[row], rate = leaf._replace(factors=(*leaf.factors, *own)), rate * peak
            bodies[row] = dataclasses.replace(body, has_links=True)
        alike.setdefault(row if links else body.error_feedback, (rate, []))[1].append(row)
    kernels = {i: x for i, x in enumerate(leaves) if x.scales and rows.is_kernel(x.source.shape)}
    keys = leaf_keys(call.seed, count, call.positions, stream)
    stepped: dict[int, Results] = {}
    feedback: dict[int, jax.Array] = {}
    for rate, same in alike.values():
        numbers, setting = {**hyper, "learning_rate": rate}, bodies[same[0]].error_feedback
        if setting == "momentum":
            numbers["recent_rate"] = recent = _lowest([call.feedback[row] for row in same])
            following = next_rate(jnp.asarray(rate, jnp.float32), recent, scaling.active)
            feedback |= dict.fromkeys(same, following)
        body = Step(leading, error_feedback=setting)
        found = run_steps(
            call.selection,
            [bodies[i] for i in same],
            functools.partial(step_scalars, body, numbers, count, scaling),
            keys if len(alike) == 1 else keys[np.array(same)],
            [rows.operands_as_rows(leaves[i]) if i in kernels else leaves[i] for i in same],
        )
        stepped.update(zip(same, found, strict=True))
    results = [stepped[row] for row in range(len(leaves))]
    restored = rows.results_from_rows(results, kernels, call.selection.allows_custom_calls)
    results = [restored.get(i, x) for i, x in enumerate(results)]
    for row in (i for i, body in enumerate(bodies) if body.error_feedback == "int8"):
        *others, feedback[row] = results[row].moments
        results[row] = results[row]._replace(moments=tuple(others))
    weights = [QuantizedWeight(*x.value) if type(x.value) is Stored else x.value for x in results]
    values = [(x, feedback[i]) if i in feedback else x for i, x in enumerate(weights)]
    return values, list(map(moments.held_in, results, held))


def _lowest(recent_rates: list[jax.Array]) -> jax.Array:
    """They differ only if some leaves have missed steps. The lowest then shrinks the others'
    momenta more than they need, which is safe. Zeros stand for leaves that owe nothing."""
    rates = jnp.stack(recent_rates)
    return jnp.min(rates, where=rates > 0, initial=jnp.max(rates))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    rule: Rule,
    decaying: tuple[bool, ...],
    call: StepCall,
    hyper: Hyper,
    count: jax.Array,
    skipped: jax.Array,
    held: list[list[Any]],
) -> tuple[list[jax.Array], list[list[Any]], tuple[jax.Array, jax.Array]]:
    scaling = call.scaling()
    results, held = step_rule(rule, decaying, call, hyper, count, scaling, held)
    return results, held, guard.tally(count, skipped, scaling.active)


def elementwise_optimizer(
    rule: Rule,
    learning_rate: Rate,
    hyper: Hyper,
    mask: Mask,
    options: SharedOptions,
    is_factored: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`hyper` has the rule's hyperparameters and "weight_decay", which may be a schedule.
    `is_factored` keeps the second moments of Adam's matrices by rows and columns."""
    decay = hyper["weight_decay"]
    check_hyper(rule, hyper)
    check_rate(learning_rate)
    check_mask(mask)
    options.check_format(rule)
    options.check_feedback(rule, hyper)
    state_type, names = state_type_of(rule), [buffer.jax_name for buffer in rule.buffers]

    def init(leaves: Leaves) -> Any:
        leaves.select(mask)
        warn_of_formats(rule, hyper, options, {p.dtype for p in leaves.arrays})
        buffers = moments.new_fields(rule, options, leaves, is_factored)
        return make_state(state_type, (guard.zero_count(), guard.zero_count()), buffers)

    def advance(leaves: Leaves, call: StepCall, state: Any, _: Any) -> tuple[list[jax.Array], Any]:
        check_state(state, state_type)
        check_unused_fields(state, names)
        leaves.refuse_lost_gradients()
        held = moments.from_state(rule, options, leaves, state, is_factored)
        decaying = tuple(on and not is_zero(decay) for on in leaves.select(mask))
        values = {
            **hyper,
            "learning_rate": rate_at(learning_rate, state.count),
            "weight_decay": rate_at(decay, state.count, "weight_decay"),
        }
        results, held, counts = _step(
            rule, decaying, call, values, state.count, state.skipped, held
        )
        return results, make_state(state_type, counts, moments.as_fields(rule, leaves, held, state))

    return transformation(options, init, advance, obstacle=why_no_feedback(rule, hyper))
