"""Makes an optax transformation of a method."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jax_opt._backends.sharding import varying_axes
from jax_opt._core import guard, moments
from jax_opt._core.arguments import Mask, Rate, SharedOptions, feedback_refusal, is_zero, rate_at
from jax_opt._core.elementwise import algorithm_type_of, make_state, state_type_of, step_rule
from jax_opt._core.leaves import Leaves
from jax_opt._core.pending import StepCall, is_optimizer_state
from jax_opt._core.transform import check_state, transformation
from jax_opt._matrix import spreading
from jax_opt._matrix.layers import LeafPlan, Stack, stacks
from jax_opt._matrix.method import Method
from jax_opt._matrix.step import StepSpec, matrix_step
from kernels_pallas.rules.momentum import MOMENTUM_RULE
from kernels_pallas.rules.rule import Hyper, Rule

MakePlans = Callable[[Leaves], Sequence[LeafPlan | None]]
"""Gives each leaf its plan, or None to leave it to the `Auxiliary`."""


class Auxiliary(NamedTuple):
    """An elementwise optimizer for the leaves that the method does not take."""

    rule: Rule
    learning_rate: Rate
    hyper: Hyper  # with "weight_decay"


def state_by_layer(state: Any) -> list[Any]:
    """The leaves of any optax state that are a method's own, and have a first axis of layers."""
    nodes = jax.tree.leaves(state, is_leaf=is_optimizer_state)
    fields = ((x, getattr(algorithm_type_of(x), "state_field", None)) for x in nodes)
    own = [getattr(node, field) for node, field in fields if field]
    inner = [state_by_layer(x.inner_state) for x in nodes if hasattr(x, "inner_state")]
    return jax.tree.leaves((own, inner))


def _hyper_at(count: jax.Array, learning_rate: Rate, hyper: Hyper) -> Hyper:
    decay = rate_at(hyper["weight_decay"], count, "weight_decay")
    return {**hyper, "learning_rate": rate_at(learning_rate, count), "weight_decay": decay}


def _initial(method: Method, stack: Stack, hyper: Hyper) -> Any:
    return jax.tree.map(stack.as_stored, method.init(stack.plan, len(stack.layers), hyper))


def _check_own_state(method: Method, holders: Leaves, plans: Sequence[Any], own: Any) -> None:
    found = [[x.shape for x in jax.tree.leaves(each)] for each in own]
    for stack, shapes in itertools.zip_longest(stacks(plans), found):
        if stack is None or shapes != stack.buffer_shapes():
            name = holders.name(stack.rows[0]) if stack else "params"
            raise ValueError(
                f"state.{method.state_field} does not fit {name}. "
                f"Use the {method.shaping_arguments} that the state was made with."
            )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _step(
    spec: StepSpec,
    is_matrix: tuple[bool, ...],
    auxiliary: tuple[Rule, bool] | None,  # with whether it decays
    call: StepCall,
    hypers: list[Hyper],
    counts: tuple[jax.Array, jax.Array],
    positions: np.ndarray,
    held: list[list[list[Any]]],  # the moments of the method's leaves, then of the auxiliary's
    own: Any,
) -> Any:
    scaling, (count, skipped) = call.scaling(), counts
    flat = [tuple(jax.tree.leaves(each)) for each in own] or [() for _ in stacks(spec.plans)]
    own_call = call.only(is_matrix)
    # Only a byte keeps a matrix's error.
    errors = [x if x is not None and x.dtype.itemsize == 1 else None for x in own_call.feedback]
    values, momenta, flat = matrix_step(
        spec,
        dataclasses.replace(own_call, feedback=errors),
        hypers[0],
        scaling,
        count,
        positions,
        held[0],
        flat,
    )
    own = jax.tree.unflatten(jax.tree.structure(own), jax.tree.leaves(flat))
    new, results = [momenta], {True: iter(values)}
    if auxiliary:
        (rule, decays), others = auxiliary, call.only([not x for x in is_matrix])
        decaying = [decays] * len(others.params)
        values, stepped = step_rule(rule, decaying, others, hypers[1], count, scaling, held[1])
        new, results[False] = [momenta, stepped], iter(values)
    counts = guard.tally(count, skipped, scaling.active)
    return [next(results[x]) for x in is_matrix], new, own, counts


def matrix_optimizer(
    method: Method,
    make_plans: MakePlans,
    learning_rate: Rate,
    hyper: Hyper,
    mask: Mask,
    options: SharedOptions,
    *,
    mask_name: str = "mask",
    decay_method: str = "decoupled",
    writes_weights: bool = True,
    auxiliary: Auxiliary | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`hyper` has "momentum", "weight_decay" and whatever the method reads, all checked. Without
    `writes_weights`, the updates are the directions themselves."""
    state_type, field = state_type_of(method), method.state_field
    rules = [MOMENTUM_RULE, *([auxiliary.rule] if auxiliary else [])]
    options.check_feedback(rules[-1], auxiliary.hyper if auxiliary else hyper)

    def divide(leaves: Leaves) -> tuple[tuple[bool, ...], list[Any], list[Leaves]]:
        """Which leaves are the method's, their plans, and the leaves of each of `rules`."""
        plans = make_plans(leaves)
        is_matrix = tuple(plan is not None for plan in plans)
        parts = [leaves.only(is_matrix), leaves.only([not x for x in is_matrix])]
        return is_matrix, list(itertools.compress(plans, is_matrix)), parts[: len(rules)]

    def init(leaves: Leaves) -> Any:
        _, plans, parts = divide(leaves)
        parts[0].select(mask, mask_name)
        if options.error_feedback == "momentum" and leaves.arrays and not parts[-1].arrays:
            raise feedback_refusal(
                f"no leaf takes AdamW's step, and {method.name}'s would not give an error back"
            )
        fields: dict[str, Any] = {}
        for rule, part in zip(rules, parts, strict=True):
            fields |= moments.new_fields(rule, options, part)
        if field:
            makers = (functools.partial(_initial, method, x, hyper) for x in stacks(plans))
            own = [spreading.allocate(make, leaves.arrays) for make in makers]
            # optax.tree.map_params calls init on a tree with no leaves, and needs the result to be
            # a prefix of any real state. A leaf is one; an empty list is not.
            fields[field] = own if leaves.arrays else guard.zero_count()
        return make_state(state_type, (guard.zero_count(), guard.zero_count()), fields)

    def advance(leaves: Leaves, call: StepCall, state: Any, _: Any) -> tuple[list[jax.Array], Any]:
        check_state(state, state_type)
        leaves.refuse_lost_gradients()
        if varying_axes((call.grads, call.params)):
            raise ValueError(
                f"grads or params vary along an axis of shard_map, but {method.name} needs whole "
                "tensors. Replicate params and pmean the gradients, or take the step outside "
                "shard_map."
            )
        is_matrix, plans, parts = divide(leaves)
        held = [moments.from_state(x, options, y, state) for x, y in zip(rules, parts, strict=True)]
        holders, own = parts[0], []
        # A stack's own state also has the layers of leaves that have no gradient at this step.
        if field and (holders := leaves.holding("momentum", state.momentum)).arrays:
            plans, own = list(make_plans(holders)), getattr(state, field)
            _check_own_state(method, holders, plans, own)
        decays = not is_zero(hyper["weight_decay"])
        spec = StepSpec(
            method,
            tuple(plans),
            tuple(map(holders.positions.index, parts[0].positions)),
            tuple(on and decays for on in parts[0].select(mask, mask_name)),
            decay_method,
            writes_weights,
        )
        hypers, second = [_hyper_at(state.count, learning_rate, hyper)], None
        if auxiliary:
            hypers.append(_hyper_at(state.count, auxiliary.learning_rate, auxiliary.hyper))
            second = auxiliary.rule, not is_zero(auxiliary.hyper["weight_decay"])
        counts, positions = (state.count, state.skipped), np.array(holders.positions, np.uint32)
        results, held, own, counts = _step(
            spec, is_matrix, second, call, hypers, counts, positions, held, own
        )
        fields = {field: own or getattr(state, field)} if field else {}
        for rule, part, new in zip(rules, parts, held, strict=True):
            fields |= moments.as_fields(rule, part, new, state)
        return results, make_state(state_type, counts, fields)

    return transformation(options, init, advance, writes_weights)
