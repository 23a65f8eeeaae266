"""`step`: the fused step, also for an optimizer that optax's wrappers have hidden.

A chain is traced once with stand-ins for halfstep's updates, to see what becomes of each. One that
comes out untouched is replaced, in the real call, by the new weight itself. One that a later link
reads is given to it unrounded, and what comes out is added with stochastic rounding.

Inside `lax.cond` or a `jit` of its own, an optimizer gives its usual update, since such traces are
cached and must keep their dtypes. That update is unbiased, and stays so through any linear link.
"""

import collections
import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import get_opaque_trace_state

from jax_opt._backends.selection import ONLY_XLA
from jax_opt._core.arguments import seed_words
from jax_opt._core.flow import Flow, mark, try_to_trace
from jax_opt._core.leaves import is_absent, is_trainable
from jax_opt._core.stepping import MOVE, leaf_keys, move_scalars, run_steps
from jax_opt._core.transform import (
    Output,
    PendingStep,
    Update,
    intercepted_by,
    is_optimizer_state,
    widen,
)
from kernels_pallas.elementwise.body import Operands
from kernels_pallas.elementwise.verdict import Verdict

_ADDITION_STREAM = 2**31  # far from those of any optimizer, which may have rounded this update


def _is_narrow(leaf: Any) -> bool:
    return is_trainable(leaf) and jax.typeof(leaf).dtype.itemsize < 4


@dataclasses.dataclass
class _Findings:
    """What becomes of the updates. Parameters are given by their positions."""

    # For each call that is not nested in a trace of its own. Later calls give `Output.UPDATE`.
    outputs: list[list[Output]] = dataclasses.field(default_factory=list)
    fused: set[int] = dataclasses.field(default_factory=set)
    frozen: set[int] = dataclasses.field(default_factory=set)


def _warn(cause: str) -> None:
    warnings.warn(
        f"halfstep cannot keep this step as exact as float32: {cause}. Build the whole "
        "transformation from optax's own optimizers, and wrap it in with_stochastic_rounding.",
        RuntimeWarning,
        stacklevel=4,
    )


def _foreign_leaves(state: Any) -> dict[str, Any]:
    entries = jax.tree.leaves_with_path(state, is_leaf=is_optimizer_state)
    return {jax.tree_util.keystr(path): x for path, x in entries if not is_optimizer_state(x)}


def _examine(update: Any, state: Any, params: Any) -> _Findings:
    treedef: Any
    weights, treedef = jax.tree.flatten(params)
    seen: list[list[Any]] = []  # the weights of each direct call
    nested = False

    def rehearse() -> Any:
        level, stand_ins = get_opaque_trace_state(), []

        def stand_in(pending: PendingStep) -> tuple[list[jax.Array], Any]:
            nonlocal nested
            if get_opaque_trace_state() != level:
                nested = True
                results, new_state = pending.take(Output.UPDATE)
                return list(map(mark, results)), new_state
            leaves = pending.leaves
            seen.append([leaves.nodes[position] for position in leaves.positions])
            stand_ins.append([mark(widen(x)) for x in leaves.arrays])
            return stand_ins[-1], pending.state

        with intercepted_by(stand_in):
            updates, new_state = update()
        changes = [None if is_absent(x) else x for x in treedef.flatten_up_to(updates)]
        return changes, _foreign_leaves(new_state), stand_ins

    # Without jit, a call that is nested in this trace would be direct in the real one.
    if jax.config.values["jax_disable_jit"] or not (trace := try_to_trace(rehearse)):
        return _Findings()
    flows, state_flows, _ = trace.flows
    findings = _Findings(frozen={i for i, flow in enumerate(flows) if flow is Flow.ZERO})

    foreign = _foreign_leaves(state)
    fed = [x for path, x in foreign.items() if state_flows.get(path, Flow.ZERO) >= Flow.LINEAR]
    # Exact updates are float32, and would change the dtype of such state.
    must_round = any(map(_is_narrow, fed))
    if any(map(_is_narrow, weights)):
        if any(map(np.ndim, fed)) and any(map(_is_narrow, foreign.values())):
            _warn("a link gathers the updates in its state, and keeps state in 16 bits")
        elif (nested or must_round) and Flow.CURVED in flows:
            _warn("a link that is not linear changes updates that are already rounded")
    if must_round:
        return findings

    names, _, stand_in_names = trace.names
    uses = collections.Counter(jax.tree.leaves(trace.names))
    # One use is the stand-in's own place in the result.
    untouched = {name: i for i, name in enumerate(names) if name != -1 and uses[name] == 2}
    for its_weights, its_names in zip(seen, stand_in_names, strict=True):
        outputs = []
        for weight, name in zip(its_weights, its_names, strict=True):
            if name in untouched and weights[untouched[name]] is weight:
                findings.fused.add(untouched[name])
                outputs.append(Output.WEIGHT)
            else:
                outputs.append(Output.EXACT_UPDATE)
        findings.outputs.append(outputs)
    return findings


@jax.jit
def _add_stochastically(
    seed: Any, counts: list[jax.Array], positions: Any, leaves: list[Operands]
) -> list[jax.Array]:
    # XLA fuses this with the last link's own arithmetic.
    scalars_in = functools.partial(move_scalars, -1.0, 0.0, Verdict(1.0, True))
    keys = leaf_keys(seed, sum(counts[1:], counts[0]), positions, np.uint32(_ADDITION_STREAM))
    body = dataclasses.replace(MOVE, decays=False)
    results = run_steps(ONLY_XLA, [body] * len(leaves), scalars_in, keys, leaves)
    return [each.value for each in results]


def step(
    tx: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra: Any
) -> tuple[Any, Any]:
    """Takes one optimizer step and returns `(params, state)`.

    For halfstep's optimizers this is one pass over memory, in place when `state` and `params` are
    donated. That holds inside `chain`, `partition`, `masked` and `inject_hyperparams` too. If a
    later link changes an update, the result is added with stochastic rounding. For a
    transformation that holds none of them, this is `tx.update` and `optax.apply_updates`.

    Have the jitted function take `params` and `state` in the order in which it returns them.
    JAX pairs donated arrays with results by order, and copies them all if the orders differ.

    Args:
      tx: any optax transformation.
      grads: the gradients, a tree like `params`. A leaf whose gradient is None is left alone.
      state: from `tx.init` or the last step.
      params: the weights.
      **extra: passed to `tx.update`. halfstep's optimizers take `grad_scale`, the loss scale.

    Example:
      >>> import functools, jax, jax.numpy as jnp, jax_opt
      >>> tx = jax_opt.sr_adamw(1e-3)
      >>> params = {"w": jnp.ones(8, jnp.bfloat16)}
      >>> @functools.partial(jax.jit, donate_argnums=(0, 1))
      ... def train_step(params, state):
      ...     grads = jax.grad(lambda p: jnp.sum(p["w"] ** 2))(params)
      ...     return jax_opt.step(tx, grads, state, params)
      >>> params, state = train_step(params, tx.init(params))
    """
    if isinstance(tx.update, Update):
        pending = tx.update.pending(grads, state, params, extra)
        results, state = pending.take(Output.WEIGHT)
        return pending.leaves.unflatten(results, frozen=params), state

    update = functools.partial(tx.update, grads, state, params, **extra)
    nodes = jax.tree.leaves(state, is_leaf=is_optimizer_state)
    counts = [node.count for node in nodes if is_optimizer_state(node)]
    findings = _examine(update, state, params) if counts else _Findings()
    level, planned, seeds = get_opaque_trace_state(), iter(findings.outputs), []

    def take_planned(pending: PendingStep) -> tuple[list[jax.Array], Any]:
        if get_opaque_trace_state() != level:
            return pending.take(Output.UPDATE)
        seeds.append(pending.options.seed)
        return pending.take(next(planned, Output.UPDATE))

    with intercepted_by(take_planned):
        updates, state = update()

    treedef: Any
    weights, treedef = jax.tree.flatten(params)
    to_round = {}
    for i, (weight, change) in enumerate(zip(weights, treedef.flatten_up_to(updates), strict=True)):
        if i in findings.fused:
            weights[i] = change
        elif i in findings.frozen or is_absent(change):
            continue
        elif counts and _is_narrow(weight):
            change = jnp.broadcast_to(change, weight.shape)
            to_round[i] = Operands(change, jnp.asarray(weight))
        else:
            weights[i] = optax.apply_updates(weight, change)
    if to_round:
        seed, positions = seed_words(seeds[0] if seeds else 0), np.array([*to_round], np.uint32)
        rounded = _add_stochastically(seed, counts, positions, [*to_round.values()])
        for i, weight in zip(to_round, rounded, strict=True):
            weights[i] = weight
    return jax.tree.unflatten(treedef, weights), state
