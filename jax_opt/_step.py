"""`step`: the fused step, also for an optimizer that optax's wrappers have hidden.

A chain is traced once with stand-ins for halfstep's updates, to see what becomes of each. One that
comes out untouched is replaced, in the real call, by the new weight itself. For any other 16-bit
weight the chain runs in float32, and what comes out is added with stochastic rounding.

Inside `lax.cond` or a `jit` of its own, an optimizer cannot be asked for a weight, since such
traces are cached and must keep their dtypes. It gives its usual update there.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import get_opaque_trace_state

from jax_opt import _foreign_state as foreign
from jax_opt._core.arguments import feedback_refusal, seed_words
from jax_opt._core.feedback import HIDDEN_FROM_LINKS, bytes_in, feeds_momentum, places_of
from jax_opt._core.flow import Flow, mark, try_to_trace
from jax_opt._core.leaves import Leaves, is_absent, is_narrow
from jax_opt._core.pending import (
    Links,
    Output,
    PendingStep,
    intercepted_by,
    is_optimizer_state,
    widen,
)
from jax_opt._core.quantized import decoded, is_quantized
from jax_opt._core.stepping import add_stochastically
from jax_opt._core.transform import Update
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.formats.weights import refusal


@dataclasses.dataclass
class _Findings:
    """What becomes of the updates. Parameters are given by their positions."""

    # For each call that is not nested in a trace of its own. Later calls give `Output.UPDATE`.
    outputs: list[list[Output]] = dataclasses.field(default_factory=list)
    fused: set[int] = dataclasses.field(default_factory=set)  # the update is the new weight
    frozen: set[int] = dataclasses.field(default_factory=set)  # the update is zero
    rounded: set[int] = dataclasses.field(default_factory=set)  # it is a nested optimizer's own
    # The ids of the gradients that halfstep's optimizers get as they are, and of those whose
    # weights such an optimizer steps in the outermost trace.
    untouched_grads: set[int] = dataclasses.field(default_factory=set)
    direct_weights: set[int] = dataclasses.field(default_factory=set)
    # For each of those calls, from row to position: the weights whose updates later links scale,
    # and whose errors go into the momentum.
    linked: list[dict[int, int]] = dataclasses.field(default_factory=list)


def _note_quantized(pending: PendingStep, quantized: dict[int, Any]) -> None:
    """A chain is given decoded weights. `quantized` has what each was decoded from, by its id."""
    leaves = pending.leaves
    leaves.quantized = {
        i: quantized[id(x)] for i, x in enumerate(leaves.nodes) if id(x) in quantized
    }


def _examine(
    update: Callable[[], Any], params: Any, state: Any, quantized: dict[int, Any]
) -> _Findings:
    treedef: Any
    weights, treedef = jax.tree.flatten(params)
    findings, seen, fed = _Findings(), [], []

    def rehearse() -> Any:
        level, stand_ins = get_opaque_trace_state(), []

        def stand_in(pending: PendingStep) -> tuple[list[jax.Array], Any]:
            findings.untouched_grads.update(map(id, jax.tree.leaves(pending.grads)))
            if get_opaque_trace_state() != level:
                results, new_state = pending.take(Output.UPDATE)
                return list(map(mark, results)), new_state
            leaves = pending.leaves
            seen.append([leaves.nodes[position] for position in leaves.positions])
            _note_quantized(pending, quantized)
            fed.append((places_of(pending.state).momentum, pending.rows_with_momentum()))
            stand_ins.append([mark(widen(x)) for x in leaves.arrays])
            return stand_ins[-1], pending.state

        with intercepted_by(stand_in):
            updates, new_state = update()
        changes = [None if is_absent(x) else x for x in treedef.flatten_up_to(updates)]
        return changes, foreign.foreign_leaves(new_state), stand_ins

    # Without jit, a call that is nested in this trace would be direct in the real one.
    if jax.config.values["jax_disable_jit"] or not (trace := try_to_trace(rehearse)):
        if feeds_momentum(state) and not quantized:
            raise feedback_refusal("the links around the optimizer cannot be traced")
        return _Findings()
    (flows, state_flows, _), (names, _, stand_in_names) = trace.flows, trace.names
    findings.frozen = {i for i, flow in enumerate(flows) if flow is Flow.ZERO}
    findings.rounded = {i for i, flow in enumerate(flows) if flow in (Flow.KEPT, Flow.MOVED)}
    uses = collections.Counter(jax.tree.leaves(trace.names))
    # One use is the stand-in's own place in the result.
    untouched = {name: i for i, name in enumerate(names) if name != -1 and uses[name] == 2}
    for its_weights, its_names in zip(seen, stand_in_names, strict=True):
        findings.direct_weights.update(map(id, its_weights))
        outputs = []
        for weight, name in zip(its_weights, its_names, strict=True):
            if name in untouched and weights[untouched[name]] is weight:
                findings.fused.add(untouched[name])
                outputs.append(Output.WEIGHT)
            else:
                outputs.append(Output.EXACT_UPDATE)
        findings.outputs.append(outputs)
    if not feeds_momentum(state):
        return findings
    settled = findings.fused | findings.frozen
    moved = {id(x): i for i, x in enumerate(weights) if is_narrow(x) and i not in settled}
    for its_weights, (_, rows) in zip(seen, fed, strict=True):
        ids = {row: id(its_weights[row]) for row in rows}
        findings.linked.append({row: moved[x] for row, x in ids.items() if x in moved})
    linked = [flows[i] for each in findings.linked for i in each.values()]
    keeps_updates = max(jax.tree.leaves(state_flows), default=Flow.ZERO) >= Flow.KEPT
    if linked and (keeps_updates or not set(linked) <= {Flow.KEPT, Flow.SCALED}):
        raise feedback_refusal("a later link does more than scale the updates")
    is_hidden = feeds_momentum(state) > sum(feeds for feeds, _ in fed)
    if is_hidden and any(flows[i] >= Flow.SCALED for i in moved.values()):
        raise feedback_refusal(HIDDEN_FROM_LINKS)
    return findings


def _check_quantized(
    findings: _Findings, params: Any, grads: Any, quantized: dict[int, Any]
) -> None:
    treedef: Any
    entries, treedef = jax.tree.flatten_with_path(params)
    settled = findings.fused.union(findings.frozen, *(x.values() for x in findings.linked))
    for i, ((path, weight), grad) in enumerate(
        zip(entries, treedef.flatten_up_to(grads), strict=True) if quantized else ()
    ):
        if id(weight) in quantized and i not in settled and not is_absent(grad):
            raise refusal(
                f"params{jax.tree_util.keystr(path)}",
                "tx does not hand it to our Adam or SGD. In place of apply_if_finite and "
                "MultiSteps, use skip_nonfinite=True and jax_opt.accumulate. If tx has links of "
                "optax's with state, or labels that go by names, pass error_feedback='momentum' "
                "and call tx.init(dequantize_weights(params))",
            )


def _links(update: Callable[[], Any], findings: _Findings, params: Any) -> dict[int, Links]:
    """Measures what the later links do to the updates of the linked weights."""
    treedef: Any
    weights, treedef = jax.tree.flatten(params)

    def through_the_links(ours: dict[int, jax.Array]) -> dict[int, jax.Array]:
        level, linked = get_opaque_trace_state(), iter(findings.linked)

        def stand_in(pending: PendingStep) -> tuple[list[jax.Array], Any]:
            if get_opaque_trace_state() != level:
                return pending.take(Output.UPDATE)
            own, zeros = next(linked), map(jnp.zeros_like, pending.leaves.arrays)
            return [
                ours[own[row]] if row in own else x for row, x in enumerate(zeros)
            ], pending.state

        with intercepted_by(stand_in):
            changes = treedef.flatten_up_to(update()[0])
        return {i: widen(changes[i]) for i in ours}

    zeros = {
        i: jnp.zeros_like(weights[i], jnp.float32) for x in findings.linked for i in x.values()
    }
    if not zeros:
        return {}
    offsets, factors = jax.jvp(through_the_links, (zeros,), (optax.tree.ones_like(zeros),))
    return {i: Links(factors[i], offsets[i]) for i in zeros}


def _widened_inputs(findings: _Findings, grads: Any, params: Any) -> tuple[Any, Any]:
    """The gradients and weights, in float32 wherever optax's own links compute with them."""
    treedef: Any
    weights, treedef = jax.tree.flatten(params)
    if isinstance(params, optax.LookaheadParams):
        return foreign.widened((grads, params))
    changes = treedef.flatten_up_to(grads)
    for i, (weight, grad) in enumerate(zip(weights, changes, strict=True)):
        if not is_narrow(weight) or is_absent(grad) or i in findings.frozen:
            continue
        # An earlier link may take the norm of a float16 gradient, which would overflow.
        lacks_range = weight.dtype == jnp.float16 and id(grad) not in findings.untouched_grads
        is_direct = id(weight) in findings.direct_weights
        is_settled = i in findings.fused or (i in findings.rounded and not lacks_range)
        if lacks_range or not (is_direct or is_settled):
            changes[i] = foreign.widened(grad)
        if not is_settled:
            weights[i] = widen(weight)
    return treedef.unflatten(changes), treedef.unflatten(weights)


def _noise_count(state: Any, weights: list[Any]) -> jax.Array:
    """A number that differs from step to step. optax's own states need not count their steps, so
    there the weights' bits serve too: they change as long as any one element moves."""
    nodes = jax.tree.leaves(state, is_leaf=is_optimizer_state)
    if not (terms := [node.count for node in nodes if is_optimizer_state(node)]):
        terms = [x for x in nodes if getattr(x, "dtype", None) == jnp.int32 and not x.ndim]
        bits = (jax.lax.bitcast_convert_type(x, jnp.uint16) for x in weights if is_narrow(x))
        terms += [jnp.sum(x, dtype=jnp.uint32) for x in bits]
    return sum((jnp.asarray(x).astype(jnp.uint32) for x in terms), jnp.uint32(0))


def step(
    tx: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra: Any
) -> tuple[Any, Any]:
    """Takes one optimizer step and returns `(params, state)`.

    For halfstep's optimizers this is one pass over memory, in place when `state` and `params` are
    donated. That holds inside `chain`, `partition`, `masked` and `inject_hyperparams` too. optax's
    own optimizers and links run in float32, and their 16-bit weights and state are rounded
    stochastically.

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

    treedef: Any
    stored, treedef = jax.tree.flatten(params, is_leaf=is_quantized)
    weights = list(map(decoded, stored))
    quantized = {id(x): y for x, y in zip(weights, stored, strict=True) if is_quantized(y)}
    params = treedef.unflatten(weights)
    narrow = foreign.narrow_leaves(tx, state, params) if any(map(is_narrow, weights)) else {}
    wide_state = foreign.replaced(state, foreign.widened(narrow))

    def update(grads: Any, params: Any) -> Any:
        return tx.update(grads, wide_state, params, **extra)

    foreign.check_range(narrow, grads, lambda x: update(x, foreign.widened(params))[1])
    findings = _examine(lambda: update(grads, params), params, state, quantized)
    _check_quantized(findings, params, grads, quantized)
    inputs = _widened_inputs(findings, grads, params)
    links, linked = _links(lambda: update(*inputs), findings, params), iter(findings.linked)
    level, planned, seeds = get_opaque_trace_state(), iter(findings.outputs), []

    def take_planned(pending: PendingStep) -> tuple[list[jax.Array], Any]:
        if get_opaque_trace_state() != level:
            return pending.take(Output.UPDATE)
        seeds.append(pending.options.seed)
        outputs: Any
        outputs, own = next(planned, Output.UPDATE), next(linked, {})
        for row, i in own.items():  # as they were before the chain's inputs were widened
            pending.leaves.nodes[pending.leaves.positions[row]] = weights[i]
        _note_quantized(pending, quantized)
        if not own:
            return pending.take(outputs)
        # These are stepped at once, and the links are given zeros.
        for row, i in own.items():
            pending.leaves.arrays[row], outputs[row] = weights[i], Output.WEIGHT
        results, new_state = pending.take(outputs, {row: links[i] for row, i in own.items()})
        for row, i in own.items():
            weights[i], results[row] = results[row], jnp.zeros_like(links[i].offset)
        return results, new_state

    count = _noise_count(state, weights)
    with intercepted_by(take_planned):
        updates, state = update(*inputs)

    seed, to_round = seed_words(seeds[0] if seeds else 0), {}
    for i, (weight, change) in enumerate(zip(weights, treedef.flatten_up_to(updates), strict=True)):
        if i in findings.fused:
            weights[i] = change
        elif i in links:
            continue
        elif i in findings.frozen or is_absent(change):
            weights[i] = stored[i]
        elif is_narrow(weight):
            to_round[i] = Operands(jnp.broadcast_to(change, weight.shape), jnp.asarray(weight))
        else:
            weights[i] = optax.apply_updates(weight, change)
    if to_round:
        paths = [path for path, _ in jax.tree.leaves_with_path(params)]
        bytes_at = bytes_in(state, Leaves(params).in_state(paths))
        rounded, state = add_stochastically(False, seed, count, to_round, state, bytes_at)
        for i, weight in zip(to_round, rounded, strict=True):
            weights[i] = weight
    state = foreign.with_sums_cleared(foreign.rounded_back(state, narrow, seed, count))
    return jax.tree.unflatten(treedef, weights), state
