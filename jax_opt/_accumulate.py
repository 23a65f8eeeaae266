"""Gradient accumulation in 16 bits."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jax_opt._core import guard, moments
from jax_opt._core.arguments import SharedOptions, parse_dtype
from jax_opt._core.leaves import Leaves
from jax_opt._core.pending import StepCall, optimizer_state, widen
from jax_opt._core.stepping import AVERAGE, in_place_if, leaf_keys, move_scalars, run_steps
from jax_opt._core.transform import (
    FAST_GRADIENTS_ONLY,
    Update,
    check_state,
    check_transformation,
    transformation,
)
from jax_opt._step import step
from kernels_pallas.elementwise.body import Operands
from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.plain import DTYPES

_MEAN = Buffer("mean", "mean")
_STREAM = np.uint32(2**30)  # far from those of the optimizer inside


@optimizer_state
class AccumulationState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # micro-batches in all
    mini_step: jax.Array  # those in this window; 0 just after a step of tx
    mean: Any  # of their unscaled gradients
    inner_state: Any


@jax.jit
def _add(call: StepCall, count: jax.Array, mini_step: jax.Array, means: list[jax.Array]) -> Any:
    share, factor = 1 / (mini_step + jnp.float32(1)), call.verdict().grad_factor
    scalars_in = functools.partial(move_scalars, share, 1.0, Verdict(-factor, True))
    keys = leaf_keys(call.seed, count, call.positions, _STREAM)
    leaves = list(map(Operands, call.grads, means))
    results = run_steps(call.selection, [AVERAGE] * len(leaves), scalars_in, keys, leaves)
    return [each.value for each in results]


def accumulate(
    tx: optax.GradientTransformation, every: int, *, dtype: DTypeLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Takes the mean of `every` gradients, then one step of `tx`.

    Unlike `optax.MultiSteps`, it keeps the mean in 16 bits, rounded stochastically; runs `tx` only
    when a window is full; and stays fused under `jax_opt.step`. Each gradient is divided by its own
    `grad_scale`, so `tx` sees them unscaled. An inf or NaN reaches `tx`, whose `skip_nonfinite`
    then skips that window alone. Other extra arguments go to `tx`.

    Args:
      tx: the optimizer. Its state is `state.inner_state`, and its schedules count windows.
      every: the micro-batches in a window.
      dtype: of the mean. By default bfloat16 for 16-bit parameters, and otherwise the parameter's.
        Beyond about 256 micro-batches, use float32.

    Example:
      >>> import jax.numpy as jnp, jax_opt
      >>> tx, params = jax_opt.accumulate(jax_opt.sr_sgd(1.0), 2), jnp.zeros((), jnp.bfloat16)
      >>> state = tx.init(params)
      >>> for grad in (1, 3):
      ...     params, state = jax_opt.step(tx, jnp.bfloat16(grad), state, params)
      ...     print(params)
      0
      -2
    """
    check_transformation(tx)
    if isinstance(every, bool) or not isinstance(every, int | np.integer) or every < 1:
        raise ValueError(f"every must be a whole number of at least 1, got {every!r}")
    dtype = None if dtype is None else parse_dtype("dtype", dtype, DTYPES)
    options = SharedOptions(dtype, 0, "auto", None, False)
    if isinstance(tx.update, Update):
        own = tx.update.options
        options = dataclasses.replace(options, seed=own.seed, backend=own.backend)
    inner = tx if isinstance(tx.update, Update) else optax.with_extra_args_support(tx)

    def init(leaves: Leaves) -> AccumulationState:
        inner_state = inner.init(leaves.unflatten(leaves.arrays))
        zero = guard.zero_count
        means = (moments.zeros(p, options.plain_dtype(_MEAN, p.dtype)) for p in leaves.arrays)
        return AccumulationState(zero(), zero(), leaves.unflatten(means), inner_state)

    def advance(
        leaves: Leaves, call: StepCall, state: AccumulationState, extra: dict[str, Any]
    ) -> tuple[list[jax.Array], AccumulationState]:
        check_state(state, AccumulationState)

        means = _add(call, state.count, state.mini_step, leaves.state_buffer("mean", state.mean))
        mean_tree = leaves.unflatten(means)
        mean_tree = mean_tree.fast if extra.pop(FAST_GRADIENTS_ONLY, False) else mean_tree

        def take_step(before: tuple[list[jax.Array], Any]) -> Any:
            """From what each leaf would give, and the state, if `tx` did not run."""
            held = zip(before[0], call.params, call.emits_update, strict=True)
            weights = [weight if emits_update else x for x, weight, emits_update in held]
            arguments = mean_tree, before[1], leaves.unflatten(weights)
            if all(call.emits_update) and isinstance(inner.update, Update):
                tree, inner_state = inner.update(*arguments, **extra)
                results = leaves.matching("the updates of tx", tree, "")
            else:
                tree, inner_state = step(inner, *arguments, **extra)
                pairs = zip(leaves.matching("params", tree, ""), weights, strict=True)
                results = [
                    widen(new) - widen(old) if emits_update else new
                    for (new, old), emits_update in zip(pairs, call.emits_update, strict=True)
                ]
            return optax.tree.cast_like((results, inner_state), before)

        pairs = zip(call.params, call.emits_update, strict=True)
        waiting = [jnp.zeros_like(x) if emits_update else x for x, emits_update in pairs]
        due = state.mini_step + 1 >= every
        taken, (results, inner_state) = in_place_if(due, take_step, (waiting, state.inner_state))
        # No weighting would take an inf out of the next window's mean.
        _, means = in_place_if(taken, optax.tree.zeros_like, means)
        count, _ = guard.tally(state.count, state.count, jnp.bool(True))
        mini_step = jnp.where(due, 0, state.mini_step + 1)
        mean = leaves.unflatten(means, frozen=state.mean)
        return results, AccumulationState(count, mini_step, mean, inner_state)

    return transformation(options, init, advance)
