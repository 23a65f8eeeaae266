"""Gradient accumulation in 16 or 8 bits."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jax_opt._core import conversion, guard, moments, rows
from jax_opt._core.arguments import SharedOptions, dtype_name
from jax_opt._core.elementwise import step_rule
from jax_opt._core.leaves import Leaves
from jax_opt._core.pending import StepCall, optimizer_state, widen
from jax_opt._core.stepping import in_place_if, leaf_keys, moved
from jax_opt._core.transform import (
    FAST_GRADIENTS_ONLY,
    Update,
    check_state,
    check_transformation,
    transformation,
)
from jax_opt._step import step
from kernels_pallas.elementwise.body import AVERAGE
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.formats.coded import is_coded
from kernels_pallas.formats.plain import DTYPES
from kernels_pallas.rules.sum import SUM_RULE

_DTYPE_NAMES = (*(dtype.name for dtype in DTYPES), "int8")
_STREAM = np.uint32(2**30)  # far from those of the optimizer inside


@optimizer_state
class AccumulationState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # micro-batches in all
    mini_step: jax.Array  # those in this window; 0 just after a step of tx
    mean: Any  # of their unscaled gradients
    inner_state: Any


class _FormChanged(Exception):
    """A step of `tx` converts its state to the form in `args[0]`. A loop cannot carry that."""


@jax.jit
def _add(
    call: StepCall, count: jax.Array, mini_step: jax.Array, means: list[Any]
) -> tuple[list[jax.Array], list[Any]]:
    """Returns the weights, unchanged, and the means with these gradients in them."""
    share, factor = 1 / (mini_step + jnp.float32(1)), call.scaling().grad_factor
    has_codes = list(map(is_coded, means))
    is_plain = [not x for x in has_codes]

    plain = call.only(is_plain)
    keys = leaf_keys(call.seed, count, plain.positions, _STREAM)
    leaves = list(map(Operands, plain.grads, itertools.compress(means, is_plain)))
    averaged = moved(call.selection, AVERAGE, keys, leaves, share, 1.0, -factor)

    no = (False,) * sum(has_codes)
    coded = call.only(has_codes).for_moments_alone()
    hyper = {"learning_rate": 0.0, "weight_decay": 0.0, "kept": 1 - share}
    held = [[x] for x in itertools.compress(means, has_codes)]
    # The kernel has had the weights' memory. Reading the old ones would make XLA copy them first.
    weights, held = step_rule(
        SUM_RULE, no, coded, hyper, count, GradScaling(share * factor, True), held, _STREAM
    )

    results = {
        False: zip(plain.params, averaged, strict=True),
        True: zip(weights, (x for (x,) in held), strict=True),
    }
    pairs = [next(results[x]) for x in has_codes]
    return [weight for weight, _ in pairs], [mean for _, mean in pairs]


def _as_gradient(mean: Any) -> jax.Array:
    if not is_coded(mean):
        return mean
    return conversion.decoded(SUM_RULE.buffers, [mean])[0].astype(jnp.bfloat16)


def _cleared(params: list[jax.Array], means: list[Any]) -> list[Any]:
    # The compiler would shard a kernel's new scales as it sees fit.
    return [
        x._replace(scales=rows.placed_as_scales(x.scales, p)) if is_coded(x) else x
        for x, p in zip(optax.tree.zeros_like(means), params, strict=True)
    ]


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
        Beyond about 256 micro-batches, use float32. "int8" holds the mean of matrices and
        convolutions in a byte an element, and that of other leaves in bfloat16. It suits windows
        of up to about 64. `tx` is given the mean decoded to bfloat16.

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
    dtype = None if dtype is None else dtype_name("dtype", dtype, _DTYPE_NAMES)
    options = SharedOptions(dtype, 0, "auto", None, False)
    if isinstance(tx.update, Update):
        own = tx.update.options
        options = dataclasses.replace(options, seed=own.seed, backend=own.backend)
    inner = tx if isinstance(tx.update, Update) else optax.with_extra_args_support(tx)

    def init(leaves: Leaves) -> AccumulationState:
        inner_state = inner.init(leaves.unflatten(leaves.stored))
        zero = guard.zero_count
        mean = moments.new_fields(SUM_RULE, options, leaves)["mean"]
        return AccumulationState(zero(), zero(), mean, inner_state)

    def advance(
        leaves: Leaves, call: StepCall, state: AccumulationState, extra: dict[str, Any]
    ) -> tuple[list[jax.Array], AccumulationState]:
        check_state(state, AccumulationState)
        means = [x for (x,) in moments.from_state(SUM_RULE, options, leaves, state)]
        params, means = _add(call, state.count, state.mini_step, means)
        fast_only = extra.pop(FAST_GRADIENTS_ONLY, False)

        def take_step(before: tuple[list[jax.Array], Any]) -> Any:
            """From what each leaf would give, and the state, if `tx` did not run."""
            held = zip(before[0], params, call.emits_update, strict=True)
            weights = [weight if emits_update else x for x, weight, emits_update in held]
            grads = leaves.unflatten(map(_as_gradient, means))
            arguments = grads.fast if fast_only else grads, before[1], leaves.unflatten(weights)
            if all(call.emits_update) and isinstance(inner.update, Update):
                tree, inner_state = inner.update(*arguments, **extra)
                results = leaves.matching("the updates of tx", tree, "")
            else:
                tree, inner_state = step(inner, *arguments, **extra)
                nodes = leaves.nodes_of("params", tree, "")
                pairs = zip((nodes[i] for i in leaves.positions), weights, strict=True)
                results = [
                    widen(new) - widen(old) if emits_update else new
                    for (new, old), emits_update in zip(pairs, call.emits_update, strict=True)
                ]
            if len({jax.tree.structure(x) for x in (inner_state, before[1])}) > 1:
                raise _FormChanged(jax.eval_shape(lambda: inner_state))
            return optax.tree.cast_like((results, inner_state), before)

        pairs = zip(params, call.emits_update, strict=True)
        waiting = [jnp.zeros_like(x) if emits_update else x for x, emits_update in pairs]
        due = state.mini_step + 1 >= every
        try:
            taken, after = in_place_if(due, take_step, (waiting, state.inner_state))
        except _FormChanged as change:
            inner_state = conversion.all_in_form_of(change.args[0], state.inner_state)
            taken, after = in_place_if(due, take_step, (waiting, inner_state))
        results, inner_state = after
        # No weighting would take an inf out of the next window's mean.
        _, means = in_place_if(taken, functools.partial(_cleared, leaves.arrays), means)
        count, _ = guard.tally(state.count, state.count, jnp.bool(True))
        mini_step = jnp.where(due, 0, state.mini_step + 1)
        mean = leaves.unflatten(means, frozen=state.mean)
        return results, AccumulationState(count, mini_step, mean, inner_state)

    return transformation(options, init, advance, obstacle=None, delegates=True)
