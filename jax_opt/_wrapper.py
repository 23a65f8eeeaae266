"""16-bit weights for any optax optimizer."""

import collections
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_opt import _guard
from jax_opt._arguments import Common
from jax_opt._backends._sharding import sharded_like
from jax_opt._elementwise import leaf_keys, pack, run_steps, zero_count
from jax_opt._leaves import Leaves
from jax_opt._round import round_leaves
from jax_opt._transform import Request, check_state, transformation
from kernels_pallas._bodies import Step, compute_dtype
from kernels_pallas._rules import Scalars, Sgd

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
def _unscale(request: Request) -> tuple[list[jax.Array], jax.Array]:
    verdict = request.verdict()
    return request.unscaled(verdict), verdict.active


@jax.jit
def _write(
    request: Request,
    count: jax.Array,
    active: jax.Array,
    updates: list[jax.Array],
    moments: list[jax.Array],
    moment_ids: np.ndarray,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Adds the updates to the weights, and narrows the moments."""
    body = Step(Sgd(), "none", request.emits_update, request.skip_nonfinite)
    results = run_steps(
        request.choice,
        [body] * len(updates),
        functools.partial(pack, Scalars(rate=-1.0), _guard.Verdict(jnp.ones(()), active)),
        leaf_keys(request.seed, count, request.positions),
        list(zip(updates, request.params, strict=True)),
    )
    keys = leaf_keys(request.seed, count, moment_ids[:, 0], moment_ids[:, 1])
    return [r[0] for r in results], round_leaves(request.choice, _BFLOAT16, keys, moments)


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
    common = Common(state_dtype, seed, backend, max_grad_norm, skip_nonfinite)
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
            zero_count(), zero_count(), jax.tree.unflatten(treedef, flat)
        )

    def advance(
        leaves: Leaves, request: Request, state: StochasticRoundingState, extra: dict[str, Any]
    ) -> tuple[list[jax.Array], StochasticRoundingState]:
        check_state(state, StochasticRoundingState)
        old, treedef = jax.tree.flatten(state.inner_state)
        moments = _find_moments(leaves, state.inner_state) if narrows else {}
        grads, active = _unscale(request)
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
            request,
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
        counts = _guard.tally(state.count, state.skipped, active)
        return results, StochasticRoundingState(*counts, jax.tree.unflatten(treedef, new))

    return transformation(common, init, advance)
