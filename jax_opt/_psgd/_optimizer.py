"""One PSGD step over all leaves, and the optax transformation around it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jax_opt._backends.sharding import letting_xla_shard, varying_axes
from jax_opt._core import guard
from jax_opt._core.arguments import Mask, Rate, SharedOptions, check_int8, is_zero, rate_at
from jax_opt._core.elementwise import zero_moment
from jax_opt._core.guard import zero_count
from jax_opt._core.leaves import Leaves
from jax_opt._core.stepping import MOVE, leaf_keys, move_scalars, run_steps
from jax_opt._core.transform import StepCall, check_state, optimizer_state, transformation
from jax_opt._psgd._batches import batches, fit_batch, precondition_batch
from jax_opt._psgd._fit import FitSettings
from jax_opt._psgd._plan import MOMENTUM, Factoring, Preconditioner
from kernels_pallas.elementwise.body import Operands
from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.rules.rule import Hyper

DECAY_METHODS = {"decoupled": 1, "independent": 0, "palm": 2, "l2": 0}
"""The power of the learning rate that multiplies the weight decay."""

_MOMENTUM_STREAM, FIT_STREAM = 1, 2


@optimizer_state
class PSGDState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken
    skipped: jax.Array  # steps skipped
    momentum: Any
    preconditioners: list[Preconditioner]  # one for each of `_batches.batches`


@dataclasses.dataclass(frozen=True)
class Preset:
    """The part of a PSGD optimizer that is fixed at compile time."""

    scale_free: bool  # psgd_kron, not psgd_pro
    decay_method: str
    writes_weights: bool = True  # False for the preconditioner alone

    def start(self, hyper: Hyper) -> tuple[Any, float]:
        """The multiple of the identity that each factor starts as, and the first L."""
        return (1, 0) if self.scale_free else (hyper["precond_init_scale"], 1)

    def fit_settings(self, hyper: Hyper, count: jax.Array, dtype: np.dtype) -> FitSettings:
        hyper = guard.opaque(hyper, dtype)
        if self.scale_free:
            return FitSettings(hyper["precond_lr"], hyper["beta_lip"], hyper["relative_damping"])
        rate = hyper["precond_lr"] / jnp.sqrt(1 + count.astype(dtype) / hyper["warmup_steps"])
        rate = jnp.maximum(rate, hyper["min_precond_lr"])
        return FitSettings(rate, hyper["beta_lip"], hyper["damping_noise_scale"])


def fit_is_due(hyper: Hyper, count: Any, xp: Any = jnp) -> Any:
    """The steps between fits grow by one every `precond_ramp_steps`, to `precond_interval`."""
    ramp, longest = (xp.int32(hyper[name]) for name in ("precond_ramp_steps", "precond_interval"))
    return count % xp.minimum(1 + count // ramp, longest) == 0


def _update_momenta(
    call: StepCall,
    hyper: Hyper,
    verdict: Verdict,
    keys: jax.Array,
    grads: list[jax.Array],
    momenta: list[jax.Array],
) -> list[jax.Array]:
    """m + (1 - β)(g - m) is a move with decay, taken on m as the weight."""

    def scalars_in(dtype: np.dtype) -> jax.Array:
        gain = 1 - guard.opaque(hyper["momentum"], dtype)
        return move_scalars(-gain, gain, verdict, dtype)

    body = dataclasses.replace(MOVE, skippable=call.skip_nonfinite)
    leaves = list(map(Operands, grads, momenta))
    results = run_steps(call.selection, [body] * len(leaves), scalars_in, keys, leaves)
    return [each.value for each in results]


def _write_weights(
    call: StepCall,
    hyper: Hyper,
    active: jax.Array,
    keys: jax.Array,
    decay_method: str,
    decaying: tuple[bool, ...],
    directions: list[jax.Array],
) -> list[jax.Array]:
    def scalars_in(dtype: np.dtype) -> jax.Array:
        rate, decay = guard.opaque((hyper["learning_rate"], hyper["weight_decay"]), dtype)
        decay = decay * rate ** DECAY_METHODS[decay_method]
        return move_scalars(rate, decay, Verdict(1.0, active), dtype)

    shrinking = [decays and decay_method != "l2" for decays in decaying]
    leaves = list(map(Operands, directions, call.params))
    results = run_steps(call.selection, call.bodies(MOVE, shrinking), scalars_in, keys, leaves)
    return [each.value for each in results]


def psgd_step(
    preset: Preset,
    plans: tuple[Factoring, ...],
    decaying: tuple[bool, ...],
    call: StepCall,
    hyper: Hyper,
    verdict: Verdict,
    count: jax.Array,
    fits: jax.Array | bool | None,
    momenta: list[jax.Array],
    preconditioners: list[Preconditioner],
) -> tuple[list[jax.Array], list[jax.Array], list[Preconditioner]]:
    """Returns the weights (or updates, or directions), the momenta and the preconditioners."""
    keys = functools.partial(leaf_keys, call.seed, count, call.positions)
    grads = call.grads
    if preset.decay_method == "l2" and any(decaying):
        grads = call.unscaled(verdict)
        verdict = verdict._replace(grad_factor=jnp.ones(()))
        grads = [
            g + jnp.asarray(hyper["weight_decay"], g.dtype) * p.astype(g.dtype) if decays else g
            for g, p, decays in zip(grads, call.params, decaying, strict=True)
        ]
    momenta = _update_momenta(call, hyper, verdict, keys(_MOMENTUM_STREAM), grads, momenta)

    if not plans:
        return [], [], preconditioners
    groups = batches(plans)
    joined = [batch.join(momenta) for batch in groups]

    def fit(old: list[Preconditioner]) -> list[Preconditioner]:
        return [
            fit_batch(
                batch,
                call.selection,
                preset.scale_free,
                preset.fit_settings(hyper, count, batch.plan.dtype),
                keys(FIT_STREAM),
                batch.join(grads),
                momentum,
                preconditioner,
            )
            for batch, momentum, preconditioner in zip(groups, joined, old, strict=True)
        ]

    if fits is None or fits is True:
        preconditioners = fit(preconditioners)
    elif fits is not False:
        preconditioners = lax.cond(fits, fit, lambda resting: resting, preconditioners)

    by_row = dict(enumerate(momenta))  # an empty leaf's direction is as empty as its momentum
    for batch, momentum, preconditioner in zip(groups, joined, preconditioners, strict=True):
        by_row |= precondition_batch(batch, hyper["max_update_rms"], momentum, preconditioner)
    directions = [u.reshape(m.shape) for u, m in zip(by_row.values(), momenta, strict=True)]
    if preset.writes_weights:
        results = _write_weights(
            call, hyper, verdict.active, keys(), preset.decay_method, decaying, directions
        )
    else:
        pairs = zip(directions, call.grads, strict=True)
        results = [jnp.where(verdict.active, u, 0).astype(g.dtype) for u, g in pairs]
    return results, momenta, preconditioners


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _step(
    preset: Preset,
    plans: tuple[Factoring, ...],
    decaying: tuple[bool, ...],
    call: StepCall,
    hyper: Hyper,
    state: PSGDState,
) -> tuple[list[jax.Array], PSGDState]:
    verdict = call.verdict()
    # psgd_pro fits at every step. That is passed as None, as True would be traced on the way.
    fits = fit_is_due(hyper, state.count) if preset.scale_free else None
    if call.skip_nonfinite:
        fits = verdict.active if fits is None else verdict.active & fits
    held = state.momentum, state.preconditioners
    step = letting_xla_shard(
        functools.partial(psgd_step, preset, plans, decaying), (call.params, *held)
    )
    results, momenta, preconditioners = step(call, hyper, verdict, state.count, fits, *held)
    counts = guard.tally(state.count, state.skipped, verdict.active)
    return results, PSGDState(*counts, momenta, preconditioners)


def _check_plans(
    leaves: Leaves, plans: list[Factoring], preconditioners: list[Preconditioner]
) -> None:
    found = [[x.shape for x in jax.tree.leaves(each)] for each in preconditioners]
    for batch, shapes in itertools.zip_longest(batches(plans), found):
        if batch is None or shapes != batch.plan.shapes():
            name = leaves.name(batch.rows[0]) if batch else "params"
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
    check_int8(options, "PSGD has no int8 momentum")

    def init(leaves: Leaves) -> PSGDState:
        leaves.select(mask)
        start = preset.start(hyper)
        preconditioners = [batch.plan.initial(*start) for batch in batches(make_plans(leaves))]
        # optax.tree.map_params calls init on a tree with no leaves, and needs the result to be a
        # prefix of any real state. A leaf is one; an empty list is not.
        held: Any = preconditioners if leaves.arrays else zero_count()
        return PSGDState(zero_count(), zero_count(), zero_moment(MOMENTUM, leaves, options), held)

    def advance(
        leaves: Leaves, call: StepCall, state: PSGDState, _: Any
    ) -> tuple[list[jax.Array], PSGDState]:
        check_state(state, PSGDState)
        leaves.refuse_lost_gradients()
        if len(jax.tree.leaves(state.momentum)) > len(leaves.arrays) and leaves.frozen:
            raise ValueError(
                "a gradient is None, but PSGD has state for that leaf. Leave it out of the tree "
                "that init gets, or freeze it with optax.partition."
            )
        if varying_axes((call.grads, call.params)):
            raise ValueError(
                "grads or params vary along an axis of shard_map, but PSGD needs whole tensors. "
                "Replicate params and pmean the gradients, or take the step outside shard_map."
            )
        plans = make_plans(leaves)
        flat = state._replace(momentum=leaves.state_buffer("momentum", state.momentum))
        if leaves.arrays:
            _check_plans(leaves, plans, state.preconditioners)
        decaying = tuple(on and not is_zero(hyper["weight_decay"]) for on in leaves.select(mask))
        values = {**hyper, "learning_rate": rate_at(learning_rate, state.count)}
        results, flat = _step(preset, tuple(plans), decaying, call, values, flat)
        return results, flat._replace(momentum=leaves.unflatten(flat.momentum))

    tx = transformation(options, init, advance, preset.writes_weights)
    return optax.GradientTransformationExtraArgs(PlanningInit(tx.init, make_plans), tx.update)
