"""A whole step in JAX: the momentum, then each stack's loop with the rounded write."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_opt._backends import dispatch
from jax_opt._backends.sharding import keeping_shardings, letting_xla_shard
from jax_opt._core import guard
from jax_opt._core.elementwise import step_rule
from jax_opt._core.pending import StepCall
from jax_opt._core.stepping import leaf_keys, stacked
from jax_opt._matrix.layers import LeafPlan, stacks
from jax_opt._matrix.loop import Arrays, Part
from jax_opt._matrix.method import Context, Method
from jax_opt._matrix.stack import run_stack
from kernels_pallas.elementwise.body import MOVE, SharedScalars
from kernels_pallas.elementwise.indexing import Index, strides
from kernels_pallas.elementwise.noise import starting_at
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.rules.momentum import MOMENTUM_RULE
from kernels_pallas.rules.rule import Hyper

METHOD_STREAM = 2

DECAY_METHODS = {"decoupled": 1, "independent": 0, "palm": 2, "l2": 0}
"""The power of the learning rate that multiplies the weight decay."""


class StepSpec(NamedTuple):
    """The part of a step that is fixed at compile time."""

    method: Method
    plans: tuple[LeafPlan, ...]  # of all leaves that have state
    rows: tuple[int, ...]  # of those that have gradients, which are the call's
    decaying: tuple[bool, ...]  # for each of those
    decay_method: str = "decoupled"
    writes_weights: bool = True  # or returns the directions


_run = jax.jit(dispatch.run, static_argnums=(0, 1, 5))  # traced once for pieces that are alike


def _origin(start: Any, stride: int) -> Index:
    if isinstance(start, int):
        return Index.of(start * stride)
    return Index.of(0).plus_multiple(start.astype(jnp.uint32), Index.of(stride))


def _move(
    spec: StepSpec,
    call: StepCall,
    scalars_in: Callable[[np.dtype], jax.Array],
    keys: jax.Array,
    weights: Sequence[jax.Array],
    parts: Sequence[Part],
    targets: Sequence[Any],
) -> list[Any]:
    """Steps each part with the noise of its place in the whole leaf."""
    bodies = call.bodies(MOVE, [on and spec.decay_method != "l2" for on in spec.decaying])
    numbers = [spec.rows.index(part.row) for part in parts]
    leaves, wholes, origins = [], [], []
    for part, target, number in zip(parts, targets, numbers, strict=True):
        view = part.layering.view(weights[number])
        weight, *error = jax.tree.leaves(target)
        weight = part.of(view) if call.emits_update[number] else weight
        leaves.append(Operands(part.direction, weight, tuple(error)))
        wholes.append(view.shape)
        origins.append(_origin(part.start, strides(view.shape)[part.axis]))
    keys = starting_at(keys[np.array(numbers)], Index(*map(jnp.array, zip(*origins, strict=True))))
    scalars, own = scalars_in(spec.plans[parts[0].row].dtype), tuple(bodies[i] for i in numbers)
    results = _run(call.selection, own, scalars, keys, leaves, tuple(wholes))
    return [(x.value, *x.moments) if x.moments else x.value for x in results]


def _with_errors(call: StepCall, weights: Sequence[jax.Array]) -> list[Any]:
    return [x if y is None else (x, y) for x, y in zip(weights, call.feedback, strict=True)]


def matrix_step(
    spec: StepSpec,
    call: StepCall,
    hyper: Hyper,
    scaling: GradScaling,
    count: jax.Array,
    positions: Any,
    momenta: list[list[Any]],
    owns: list[Any],
) -> tuple[list[jax.Array], list[Any], list[Any]]:
    """Returns each leaf's result and momentum, and each stack's own state.

    `hyper` has "learning_rate", "weight_decay", "momentum" and whatever the method reads.
    `positions` are those of all leaves that have state.
    """
    if not call.params:
        return [], [], owns
    before = _with_errors(call, call.params)
    step = letting_xla_shard(functools.partial(_step, spec), (before, momenta, owns))
    results, new, owns = step(call, hyper, scaling, count, positions, momenta, owns)
    # Leaves of one shape are joined, and meet their factors, so shardings would spread among them.
    if call.selection.allows_custom_calls:
        results, new = keeping_shardings((results, new), (before, list(momenta)))
    return results, new, owns


def _step(
    spec: StepSpec,
    call: StepCall,
    hyper: Hyper,
    scaling: GradScaling,
    count: jax.Array,
    positions: Any,
    momenta: list[list[Any]],
    owns: list[Any],
) -> tuple[list[jax.Array], list[Any], list[Any]]:
    l2 = [on and spec.decay_method == "l2" for on in spec.decaying]
    momentum_hyper = {name: hyper[name] for name in ("learning_rate", "weight_decay", "momentum")}
    # The kernel has had the weights' memory. Reading the old ones would make XLA copy them first.
    weights, momenta = step_rule(
        MOMENTUM_RULE, l2, call.for_moments_alone(), momentum_hyper, count, scaling, momenta
    )

    def scalars_in(dtype: np.dtype) -> jax.Array:
        rate, decay = guard.opaque((hyper["learning_rate"], hyper["weight_decay"]), dtype)
        decay = decay * rate ** DECAY_METHODS[spec.decay_method]
        return stacked(SharedScalars(rate, decay, active=scaling.active), dtype)

    def keep(parts: Sequence[Part], targets: Sequence[jax.Array]) -> list[jax.Array]:
        pairs = zip(parts, targets, strict=True)
        return [jnp.where(scaling.active, x.direction, 0).astype(y.dtype) for x, y in pairs]

    write: Any = keep
    targets: list[Any] = list(map(jnp.zeros_like, call.grads))
    if spec.writes_weights:
        # Without the barrier, XLA hashes every leaf's key again for each piece.
        keys = lax.optimization_barrier(leaf_keys(call.seed, count, call.positions))
        scalars = {x: scalars_in(x) for x in {plan.dtype for plan in spec.plans}}
        write = functools.partial(_move, spec, call, scalars.__getitem__, keys, weights)
        pairs = zip(weights, call.emits_update, strict=True)
        targets = _with_errors(call, [jnp.zeros_like(x) if emits else x for x, emits in pairs])

    def by_row(each: Sequence[Any]) -> dict[int, Any]:
        return dict(zip(spec.rows, each, strict=True))

    own_keys = leaf_keys(call.seed, count, positions, METHOD_STREAM)
    arrays = Arrays(
        by_row([x for (x,) in momenta]),
        by_row(call.grads),
        by_row(targets),
        own_keys,
        by_row(call.params),
    )
    due = spec.method.is_due(hyper, count)
    context = Context(hyper, count, scaling.grad_factor, due, scaling.active)
    results, new_owns = dict(arrays.targets), []
    for stack, own in zip(stacks(spec.plans), owns, strict=True):
        written, new_own = run_stack(spec.method, context, stack, arrays, own, write)
        results |= written
        new_owns.append(new_own)
    return [results[row] for row in spec.rows], momenta, new_owns
