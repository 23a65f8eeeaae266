"""16-bit weights for any optax optimizer."""

import collections
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_opt._backends.sharding import sharded_like
from jax_opt._core import guard
from jax_opt._core.arguments import SharedOptions
from jax_opt._core.feedback import states_in
from jax_opt._core.flow import Flow, try_to_trace
from jax_opt._core.leaves import Leaves, flatten_state, is_compound, owners, shape_of
from jax_opt._core.pending import StepCall, optimizer_state, widen
from jax_opt._core.stepping import leaf_keys, run_steps, stacked
from jax_opt._core.transform import (
    FAST_GRADIENTS_ONLY,
    check_state,
    check_transformation,
    transformation,
)
from jax_opt._round import round_leaves
from kernels_pallas.elementwise.body import MOVE, SharedScalars
from kernels_pallas.elementwise.operands import Operands

_BFLOAT16 = jnp.dtype(jnp.bfloat16)


@optimizer_state
class StochasticRoundingState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken
    skipped: jax.Array  # steps skipped
    inner_state: Any


def _find_moments(leaves: Leaves, inner_state: Any) -> dict[int, tuple[int, int]]:
    """Maps each floating-point mirror of a parameter to (that one's position, a noise stream)."""
    flat, _ = flatten_state(inner_state)
    streams: collections.Counter[int] = collections.Counter()
    moments = {}
    for i, row in leaves.mirrors(inner_state).items():
        if not is_compound(flat[i]) and jnp.issubdtype(flat[i].dtype, jnp.floating):
            streams[row] += 1
            moments[i] = leaves.positions[row], streams[row]
    return moments


def _without_frozen(leaves: Leaves, inner_state: Any) -> Any:
    """The state with None for what belongs to a frozen leaf, as optax has where a parameter is."""
    flat, treedef = flatten_state(inner_state)
    for i, row in owners([leaves.node_paths[i] for i in leaves.frozen], inner_state).items():
        # A scalar may be a hyperparameter that only shares its name.
        if shape_of(flat[i]) or not np.ndim(leaves.nodes[leaves.frozen[row]]):
            flat[i] = None
    return jax.tree.unflatten(treedef, flat)


def _with_frozen(new: Any, old: Any) -> Any:
    return jax.tree.map(lambda x, y: y if x is None else x, new, old, is_leaf=lambda x: x is None)


def _has_branches(inner_state: Any) -> bool:
    """Whether `optax.partition` or `optax.masked` may have frozen some leaves."""
    nodes = jax.tree.leaves(inner_state, is_leaf=lambda x: isinstance(x, optax.MaskedState))
    return any(isinstance(node, optax.MaskedState) for node in nodes)


@jax.jit
def _unscale(call: StepCall) -> tuple[list[jax.Array], jax.Array]:
    scaling = call.scaling()
    return call.unscaled(scaling), scaling.active


@jax.jit
def _write(
    call: StepCall,
    count: jax.Array,
    active: jax.Array,
    updates: list[jax.Array | None],
    moments: list[jax.Array],
    moment_ids: np.ndarray,
) -> tuple[dict[int, jax.Array], list[jax.Array]]:
    """Adds the updates, where there are any, to the weights, and narrows the moments."""
    rows = [row for row, update in enumerate(updates) if update is not None]
    bodies = call.bodies(MOVE, [False] * len(updates))
    results = run_steps(
        call.selection,
        [bodies[row] for row in rows],
        functools.partial(stacked, SharedScalars(-1.0, active=active)),
        leaf_keys(call.seed, count, call.positions[np.array(rows, int)]),
        [Operands(updates[row], call.params[row]) for row in rows],
    )
    values = {row: each.value for row, each in zip(rows, results, strict=True)}
    keys = leaf_keys(call.seed, count, moment_ids[:, 0], moment_ids[:, 1])
    return values, round_leaves(call.selection, _BFLOAT16, keys, moments)


def with_stochastic_rounding(
    tx: optax.GradientTransformation,
    *,
    state_dtype: DTypeLike | None = None,
    seed: ArrayLike = 0,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Gives any optax optimizer or chain 16-bit weights.

    It unscales and clips the gradients, runs `tx` in float32 (float64 for float64 leaves)
    and rounds the new weights stochastically. Extra arguments other than `grad_scale` go to
    `tx`. To `tx`, a leaf that cannot be trained or has no gradient is None.

    Args:
      tx: a complete optimizer, learning rate included.
      state_dtype: "bfloat16" stores the state leaves that have their parameter's shape in
        bfloat16, rounded stochastically. Optimizers that take small differences of their
        state, such as Prodigy, do not survive that. By default state stays float32.
      seed, backend, max_grad_norm, skip_nonfinite: as in `sr_adamw`.

    Example:
      >>> import jax.numpy as jnp, jax_opt, optax
      >>> tx = jax_opt.with_stochastic_rounding(optax.lion(1e-4), state_dtype="bfloat16")
      >>> params = {"w": jnp.ones(8, jnp.bfloat16)}
      >>> params, state = jax_opt.step(tx, params, tx.init(params), params)
    """
    check_transformation(tx)
    options = SharedOptions(state_dtype, seed, backend, max_grad_norm, skip_nonfinite)
    if state_dtype is not None and jnp.dtype(state_dtype) not in (_BFLOAT16, jnp.float32):
        raise ValueError(
            f"state_dtype must be bfloat16 or float32 here, got {jnp.dtype(state_dtype)}; "
            "float16 lacks the range for squared gradients"
        )
    narrows = state_dtype is not None and jnp.dtype(state_dtype) == _BFLOAT16
    inner = optax.with_extra_args_support(tx)

    def init(leaves: Leaves) -> StochasticRoundingState:
        inner_state = inner.init(leaves.unflatten(map(widen, leaves.arrays)))
        if states_in(inner_state):
            raise ValueError(
                "tx has error_feedback, but inside with_stochastic_rounding it rounds no weight. "
                "Step tx itself with jax_opt.step, or leave error_feedback out."
            )
        flat, treedef = flatten_state(inner_state)
        for i, row in leaves.mirrors(inner_state).items():
            if not is_compound(flat[i]):
                flat[i] = sharded_like(flat[i], leaves.arrays[row])
        for i in _find_moments(leaves, inner_state) if narrows else ():
            flat[i] = flat[i].astype(_BFLOAT16)
        return StochasticRoundingState(
            guard.zero_count(), guard.zero_count(), jax.tree.unflatten(treedef, flat)
        )

    def advance(
        leaves: Leaves, call: StepCall, state: StochasticRoundingState, extra: dict[str, Any]
    ) -> tuple[list[jax.Array], StochasticRoundingState]:
        check_state(state, StochasticRoundingState)
        has_branches = _has_branches(state.inner_state)
        if not has_branches:
            leaves.refuse_lost_gradients()
        live_state = _without_frozen(leaves, state.inner_state)
        old, treedef = flatten_state(live_state)
        moments = _find_moments(leaves, live_state) if narrows else {}
        grads, active = _unscale(call)
        tree = leaves.unflatten(grads)
        tree = tree.fast if extra.pop(FAST_GRADIENTS_ONLY, False) else tree

        def update_inside() -> tuple[list[jax.Array], Any]:
            updates, new_state = inner.update(
                tree,
                jax.tree.unflatten(
                    treedef, [widen(x) if i in moments else x for i, x in enumerate(old)]
                ),
                leaves.unflatten(map(widen, leaves.arrays)),
                **extra,
            )
            cure = "tx must return updates like params."
            return leaves.matching("the updates of tx", updates, cure), new_state

        updates, inner_state = update_inside()
        # Zeros that a kernel is to read would take 4 bytes for each frozen parameter.
        trace = try_to_trace(update_inside) if has_branches else None
        flows = trace.flows[0] if trace else [Flow.UNRELATED] * len(updates)
        new, new_treedef = flatten_state(inner_state)
        written, narrowed = _write(
            call,
            state.count,
            active,
            [None if flow is Flow.ZERO else x for x, flow in zip(updates, flows, strict=True)],
            [new[i] for i in moments],
            np.array(list(moments.values()), np.uint32).reshape(-1, 2),
        )
        results = [
            written[row] if row in written else jnp.zeros_like(p) if call.emits_update[row] else p
            for row, p in enumerate(call.params)
        ]
        for i, moment in zip(moments, narrowed, strict=True):
            new[i] = moment
        if skip_nonfinite:
            new = jax.tree.map(lambda *pair: jnp.where(active, *pair), new, old)
        inner_state = jax.tree.unflatten(new_treedef, new)
        if leaves.frozen:
            inner_state = _with_frozen(inner_state, state.inner_state)
        return results, StochasticRoundingState(
            *guard.tally(state.count, state.skipped, active), inner_state
        )

    return transformation(options, init, advance)
