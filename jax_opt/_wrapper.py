"""16-bit weights for any optax optimizer."""

import collections
import dataclasses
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
from jax_opt._core.leaves import Leaves
from jax_opt._core.stepping import MOVE, leaf_keys, move_scalars, run_steps
from jax_opt._core.transform import StepCall, check_state, transformation
from jax_opt._round import round_leaves
from kernels_pallas.elementwise.body import Operands
from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.formats.plain import compute_dtype

_BFLOAT16 = jnp.dtype(jnp.bfloat16)


class StochasticRoundingState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken
    skipped: jax.Array  # steps skipped
    inner_state: Any


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(compute_dtype(x.dtype))


def _find_moments(leaves: Leaves, inner_state: Any) -> dict[int, tuple[int, int]]:
    """Maps each floating-point mirror of a parameter to (that one's position, a noise stream)."""
    flat = jax.tree.leaves(inner_state)
    streams: collections.Counter[int] = collections.Counter()
    moments = {}
    for i, row in leaves.mirrors(inner_state).items():
        if jnp.issubdtype(flat[i].dtype, jnp.floating):
            streams[row] += 1
            moments[i] = leaves.positions[row], streams[row]
    return moments


@jax.jit
def _unscale(call: StepCall) -> tuple[list[jax.Array], jax.Array]:
    verdict = call.verdict()
    return call.unscaled(verdict), verdict.active


@jax.jit
def _write(
    call: StepCall,
    count: jax.Array,
    active: jax.Array,
    updates: list[jax.Array],
    moments: list[jax.Array],
    moment_ids: np.ndarray,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Adds the updates to the weights, and narrows the moments."""
    results = run_steps(
        call.selection,
        dataclasses.replace(MOVE, emits_update=call.emits_update, skippable=call.skip_nonfinite),
        [False] * len(updates),
        functools.partial(move_scalars, -1.0, 0.0, Verdict(1.0, active)),
        leaf_keys(call.seed, count, call.positions),
        list(map(Operands, updates, call.params)),
    )
    keys = leaf_keys(call.seed, count, moment_ids[:, 0], moment_ids[:, 1])
    return [r.value for r in results], round_leaves(call.selection, _BFLOAT16, keys, moments)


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
    `tx`. The result must come **last** in a chain; put anything else inside `tx`.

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
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"tx must be an optax transformation, such as optax.lion(1e-4), got {tx!r}")
    options = SharedOptions(state_dtype, seed, backend, max_grad_norm, skip_nonfinite)
    if state_dtype is not None and jnp.dtype(state_dtype) not in (_BFLOAT16, jnp.float32):
        raise ValueError(
            f"state_dtype must be bfloat16 or float32 here, got {jnp.dtype(state_dtype)}; "
            "float16 lacks the range for squared gradients"
        )
    narrows = state_dtype is not None and jnp.dtype(state_dtype) == _BFLOAT16
    inner = optax.with_extra_args_support(tx)

    def init(leaves: Leaves) -> StochasticRoundingState:
        inner_state = inner.init(leaves.unflatten(map(_widen, leaves.arrays)))
        flat, treedef = jax.tree.flatten(inner_state)
        for i, row in leaves.mirrors(inner_state).items():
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
        old, treedef = jax.tree.flatten(state.inner_state)
        moments = _find_moments(leaves, state.inner_state) if narrows else {}
        grads, active = _unscale(call)
        updates, inner_state = inner.update(
            leaves.unflatten(grads),
            jax.tree.unflatten(
                treedef, [_widen(x) if i in moments else x for i, x in enumerate(old)]
            ),
            leaves.unflatten(map(_widen, leaves.arrays)),
            **extra,
        )
        new, treedef = jax.tree.flatten(inner_state)
        results, narrowed = _write(
            call,
            state.count,
            active,
            leaves.matching("the updates of tx", updates, "tx must return updates like params."),
            [new[i] for i in moments],
            np.array(list(moments.values()), np.uint32).reshape(-1, 2),
        )
        for i, moment in zip(moments, narrowed, strict=True):
            new[i] = moment
        if skip_nonfinite:
            new = [jnp.where(active, *pair) for pair in zip(new, old, strict=True)]
        counts = guard.tally(state.count, state.skipped, active)
        return results, StochasticRoundingState(*counts, jax.tree.unflatten(treedef, new))

    return transformation(options, init, advance)
