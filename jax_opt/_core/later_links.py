"""Makes an update come out right from later links of a chain and from `optax.apply_updates`.

`apply_updates` rounds to nearest, so what reaches it must be the distance to a weight that has
already been rounded stochastically. A link that scales the update would spoil that distance. So the
wrappers around the optimizer are traced once more, to see what they do to each update. If that is
a * update + b, the true result is rounded here, and the links are given the update that they will
turn into just that distance. For anything else there is no such update, and an error says so.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import get_opaque_trace_state

from jax_opt._core.arguments import feedback_refusal, seed_words
from jax_opt._core.callers import OuterUpdate, outer_update
from jax_opt._core.feedback import HIDDEN_FROM_LINKS, bytes_in, feeds_momentum
from jax_opt._core.flow import Flow, mark, try_to_trace
from jax_opt._core.leaves import is_narrow
from jax_opt._core.pending import (
    Links,
    Output,
    PendingStep,
    intercepted_by,
    is_optimizer_state,
    widen,
)
from jax_opt._core.stepping import add_stochastically
from kernels_pallas.elementwise.operands import Operands

# A user context is part of jit's cache key, so a stand-in never reaches a real call's trace.
_rehearsing = jax.make_user_context(default_value=False)


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"{cause}, so with 16-bit weights optax.apply_updates would lose small steps. Step with "
        "jax_opt.step(tx, grads, state, params) in place of update and apply_updates; or build tx "
        "from optax's own optimizers, and wrap all of it in jax_opt.with_stochastic_rounding."
    )


def _repeat(outer: OuterUpdate, give: Callable[[PendingStep], list[jax.Array]]) -> Any:
    """The outer updates by path, and the outer state, with `give` in each optimizer's place."""
    with _rehearsing(True), intercepted_by(lambda pending: (give(pending), pending.state)):
        updates, state = outer.repeat()
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(updates)}, state


def _keys(pending: PendingStep) -> list[str]:
    return list(map(jax.tree_util.keystr, pending.leaves.paths))


def _scaled_keys(outer: OuterUpdate) -> tuple[set[str], bool]:
    """The paths of the 16-bit weights whose updates are scaled, and whether some optimizer runs in
    a branch, where its updates must keep their dtypes. Raises if no update can be right."""
    seen: set[str] = set()
    levels = []

    def stand_ins(pending: PendingStep) -> list[jax.Array]:
        seen.update(_keys(pending))
        levels.append(get_opaque_trace_state())
        return [mark(x) if is_narrow(x) else x for x in pending.leaves.arrays]

    def rehearse() -> Any:
        levels.append(get_opaque_trace_state())
        return _repeat(outer, stand_ins)

    if not (trace := try_to_trace(rehearse)):
        if seen:
            raise _refusal("a link after halfstep's optimizer cannot be traced")
        return set(), False
    if trace.takes_a_float16_norm():
        raise ValueError(
            "a link of this chain takes a norm in float16, whose squares overflow and underflow. "
            "Clip with the optimizer's max_grad_norm, or step with jax_opt.step."
        )
    flows, state_flows = trace.flows
    changed = {key for key, flow in flows.items() if flow >= Flow.SCALED}
    if changed and max(jax.tree.leaves(state_flows), default=Flow.ZERO) >= Flow.KEPT:
        raise _refusal("a link after or around halfstep's optimizer keeps its updates in its state")
    if Flow.CHANGED in flows.values() or not changed <= seen:
        raise _refusal(
            "a link after or around halfstep's optimizer does more than scale its updates"
        )
    return changed, any(level != levels[0] for level in levels)


def _check_multi_steps(state: Any) -> None:
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, optax.MultiStepsState))
    if any(isinstance(x, optax.MultiStepsState) and not x.skip_state for x in nodes):
        raise ValueError(
            "optax.MultiSteps keeps an inf in its sum for good, so skip_nonfinite would skip every "
            "later step. Give it should_skip_update_fn=optax.skip_not_finite, use "
            "jax_opt.accumulate in its place, or step with jax_opt.step."
        )


def _check_foreign_state(state: Any) -> None:
    """optax's own links keep their averages in the weights' dtype, and round them to nearest."""

    def is_leaf(node: Any) -> bool:
        return is_optimizer_state(node) or isinstance(node, optax.MultiStepsState)

    for path, node in jax.tree.leaves_with_path(state, is_leaf=is_leaf):
        if isinstance(node, optax.MultiStepsState):  # whose short sum starts anew at each step
            _check_foreign_state(node.inner_opt_state)
        elif is_narrow(node) and node.ndim:
            name = f"state{jax.tree_util.keystr(path)}"
            raise _refusal(f"another link keeps {name} in {node.dtype}, where it stalls")


def check_directions_are_rounded(pending: PendingStep) -> None:
    """For a link that gives directions and rounds no weight, outside `jax_opt.step`."""
    pairs = zip(_keys(pending), pending.leaves.arrays, strict=True)
    unrounded = {key for key, x in pairs if is_narrow(x)}

    def note(optimizer: PendingStep) -> list[jax.Array]:
        unrounded.difference_update(_keys(optimizer))
        return optimizer.leaves.arrays

    if unrounded and (outer := outer_update()):
        try_to_trace(lambda: _repeat(outer, note))
        if unrounded:
            raise _refusal("scale_by_psgd_kron rounds no weight, and no later link does either")


def _undone(distance: jax.Array, factor: jax.Array, offset: jax.Array) -> jax.Array:
    """The finite x for which factor * x + offset is the distance."""
    is_lost, largest = factor == 0, float(jnp.finfo(distance.dtype).max)
    x = (widen(distance) - widen(offset)) / jnp.where(is_lost, 1, widen(factor))
    return jnp.where(is_lost, 0, jnp.clip(x, -largest, largest)).astype(distance.dtype)


def update_for_apply_updates(pending: PendingStep) -> tuple[list[jax.Array], Any]:
    """Takes the step of an `update` that `jax_opt.step` has not intercepted."""
    weights, outer = pending.leaves.arrays, outer_update()
    if outer and pending.options.skip_nonfinite:
        _check_multi_steps(outer.state)
    if not (outer and any(map(is_narrow, weights))):
        return pending.take(Output.UPDATE)
    keys, (scaled, is_in_branch) = _keys(pending), _scaled_keys(outer)
    _check_foreign_state(outer.state)
    if not (rows := [row for row, key in enumerate(keys) if key in scaled]):
        return pending.take(Output.UPDATE)

    def through_the_links(ours: Sequence[jax.Array]) -> list[jax.Array]:
        results, _ = _repeat(outer, lambda x: [*ours] if _keys(x) == keys else x.leaves.arrays)
        return [results[keys[row]] for row in rows]

    # The links will work in the weights' dtype, so their factors are measured in that too.
    zeros, ones = (list(map(fill, weights)) for fill in (jnp.zeros_like, jnp.ones_like))
    offsets, factors = jax.jvp(through_the_links, (zeros,), (ones,))
    # A wrapper may have given this optimizer other weights than those that the updates go to.
    targets = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(outer.params)}
    links = {}
    if feeds_momentum(pending.state):
        if not pending.options.error_feedback:
            raise feedback_refusal(HIDDEN_FROM_LINKS)
        linear = offsets, factors
        if not is_in_branch:
            linear = jax.jvp(
                through_the_links, (list(map(widen, zeros)),), (list(map(widen, ones)),)
            )
        fed = pending.rows_with_momentum()
        links = {
            row: Links(widen(a), widen(b))
            for row, b, a in zip(rows, *linear, strict=True)
            if row in fed
        }
    exact = [row for row in rows if row not in links]
    outputs = [Output.EXACT_UPDATE if row in exact else Output.UPDATE for row in range(len(keys))]
    updates, state = pending.take(outputs, links)
    narrowed = [x.astype(like.dtype) for x, like in zip(updates, weights, strict=True)]
    distances = dict(enumerate(narrowed))
    if exact:
        wanted = dict(
            zip(rows, through_the_links(narrowed if is_in_branch else updates), strict=True)
        )
        changes = {
            pending.leaves.positions[row]: Operands(wanted[row], targets[keys[row]])
            for row in exact
        }
        seed, bytes_at = (
            seed_words(pending.options.seed),
            bytes_in(state, pending.leaves.node_paths),
        )
        rounded, state = add_stochastically(
            True, seed, pending.state.count, changes, state, bytes_at
        )
        distances.update(zip(exact, rounded, strict=True))
    for row, factor, offset in zip(rows, factors, offsets, strict=True):
        narrowed[row] = _undone(distances[row], factor, offset)
    return narrowed, state
