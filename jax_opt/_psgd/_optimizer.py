"""One PSGD step over all leaves, and the optax transformation around it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jax_opt._core import guard
from jax_opt._core.arguments import Mask, Rate, SharedOptions, is_zero, rate_at
from jax_opt._core.elementwise import pack_moments, unpack_moments, zero_moments
from jax_opt._core.guard import zero_count
from jax_opt._core.leaves import Leaves
from jax_opt._core.transform import StepCall, check_state, optimizer_state, transformation
from jax_opt._matrix import spreading
from jax_opt._matrix.forms import stacks
from jax_opt._matrix.step import Outline, matrix_step, refuse_shards
from jax_opt._psgd._method import Whitening
from jax_opt._psgd._plan import Factoring, Preconditioner
from kernels_pallas.rules.momentum import MOMENTUM_RULE
from kernels_pallas.rules.rule import Hyper


@optimizer_state
class PSGDState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken
    skipped: jax.Array  # steps skipped
    momentum: Any
    preconditioners: list[Preconditioner]  # one for each stack: taking them apart compiles slowly


@dataclasses.dataclass(frozen=True)
class Preset:
    """The part of a PSGD optimizer that is fixed at compile time."""

    scale_free: bool  # psgd_kron, not psgd_pro
    decay_method: str
    writes_weights: bool = True  # False for the preconditioner alone


@functools.partial(jax.jit, static_argnums=0)
def _step(
    outline: Outline, call: StepCall, hyper: Hyper, positions: np.ndarray, state: PSGDState
) -> tuple[list[jax.Array], PSGDState]:
    verdict = call.verdict()
    due = outline.method.is_due(hyper, state.count)
    owns = [(*x.factors, x.lipschitz) for x in state.preconditioners] if outline.plans else []
    results, momenta, owns = matrix_step(
        outline, call, hyper, verdict, state.count, due, positions, state.momentum, owns
    )
    preconditioners = [Preconditioner(own[:-1], own[-1]) for own in owns] or state.preconditioners
    counts = guard.tally(state.count, state.skipped, verdict.active)
    return results, PSGDState(*counts, momenta, preconditioners)


def _check_plans(
    leaves: Leaves, plans: list[Factoring], preconditioners: list[Preconditioner]
) -> None:
    found = [[x.shape for x in jax.tree.leaves(each)] for each in preconditioners]
    for stack, shapes in itertools.zip_longest(stacks(plans), found):
        if stack is None or shapes != stack.plan.shapes(len(stack.layers)):
            name = leaves.name(stack.rows[0]) if stack else "params"
            raise ValueError(
                f"state.preconditioners does not fit {name}. "
                "Use the max_dense_size, max_dense_skew and stacked that the state was made with."
            )


@dataclasses.dataclass(frozen=True)
class PlanningInit:
    """An `init` that can also say what it would allocate."""

    init: optax.TransformInitFn
    make_plans: Callable[[Leaves], list[Factoring]]

    def __call__(self, params: Any) -> Any:
        return self.init(params)


def psgd_optimizer(
    preset: Preset,
    make_plans: Callable[[Leaves], list[Factoring]],
    learning_rate: Rate,
    mask: Mask,
    hyper: Hyper,
    options: SharedOptions,
) -> optax.GradientTransformationExtraArgs:
    method = Whitening(preset.scale_free)

    def init(leaves: Leaves) -> PSGDState:
        leaves.select(mask)
        preconditioners = [
            spreading.allocate(
                functools.partial(method.init, stack.plan, len(stack.layers), hyper),
                leaves.arrays,
            )
            for stack in stacks(make_plans(leaves))
        ]
        # optax.tree.map_params calls init on a tree with no leaves, and needs the result to be a
        # prefix of any real state. A leaf is one; an empty list is not.
        held: Any = preconditioners if leaves.arrays else zero_count()
        momentum = zero_moments(MOMENTUM_RULE, options, leaves)["momentum"]
        return PSGDState(zero_count(), zero_count(), momentum, held)

    def advance(
        leaves: Leaves, call: StepCall, state: PSGDState, _: Any
    ) -> tuple[list[jax.Array], PSGDState]:
        check_state(state, PSGDState)
        leaves.refuse_lost_gradients()
        refuse_shards("PSGD", call)
        momenta = [x for (x,) in unpack_moments(MOMENTUM_RULE, options, leaves, state)]
        holders = leaves.holding("momentum", state.momentum)
        plans = make_plans(holders)
        if holders.arrays:
            _check_plans(holders, plans, state.preconditioners)
        outline = Outline(
            method,
            tuple(plans),
            tuple(map(holders.positions.index, leaves.positions)),
            tuple(on and not is_zero(hyper["weight_decay"]) for on in leaves.select(mask)),
            preset.decay_method,
            preset.writes_weights,
        )
        values = {**hyper, "learning_rate": rate_at(learning_rate, state.count)}
        positions = np.array(holders.positions, np.uint32)
        results, new = _step(outline, call, values, positions, state._replace(momentum=momenta))
        buffers = pack_moments(MOMENTUM_RULE, leaves, [[x] for x in new.momentum], state)
        return results, new._replace(**buffers)

    tx = transformation(options, init, advance, preset.writes_weights)
    return optax.GradientTransformationExtraArgs(PlanningInit(tx.init, make_plans), tx.update)
