"""PSGD as torch uses it: a step on a stack of tensors that each keep their own factors."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_opt._backends.selection import Selection
from jax_opt._core.transform import StepCall
from jax_opt._psgd._batches import Batch, batches
from jax_opt._psgd._optimizer import Preset, PSGDState, fit_is_due, psgd_step
from jax_opt._psgd._plan import MOMENTUM, Factoring, Preconditioner, plan_all_dense, plan_kron
from jax_opt._psgd._settings import (
    KRON_MAX_DENSE_SIZE,
    PRO_MAX_DENSE_SIZE,
    check_psgd_hyper,
    shape_limit,
)
from kernels_pallas.elementwise.verdict import Limits, Verdict

__all__ = [
    "KRON_MAX_DENSE_SIZE",
    "MOMENTUM",
    "PRO_MAX_DENSE_SIZE",
    "Batch",
    "Factoring",
    "PSGDState",
    "Preconditioner",
    "Preset",
    "batches",
    "check_psgd_hyper",
    "fit_is_due",
    "plan_all_dense",
    "plan_kron",
    "shape_limit",
    "step_stack",
]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def step_stack(
    preset: Preset,
    plan: Factoring,
    decays: bool,
    fits: bool,
    selection: Selection,
    hyper: dict[str, Any],
    seed: jax.Array,
    count: jax.Array,
    grad_factor: jax.Array,
    positions: np.ndarray,
    stacks: list[jax.Array],
) -> list[jax.Array]:
    """From stacked gradients, weights, momenta and `plan.buffers()` to the new weights, momenta
    and, if it `fits`, buffers."""
    grads, params, momenta, *buffers = stacks
    limits = Limits(1.0, None)
    emits = (False,) * len(params)
    call = StepCall(list(grads), list(params), seed, limits, positions, selection, False, emits)
    *factors, lipschitz = (x.reshape(-1, *x.shape[1 + len(plan.layers) :]) for x in buffers)
    weights, new_momenta, preconditioners = psgd_step(
        preset,
        (plan,) * len(params),
        (decays,) * len(params),
        call,
        hyper,
        Verdict(grad_factor, jnp.array(True)),
        count,
        fits,
        list(momenta),
        [Preconditioner(tuple(factors), lipschitz)],
    )
    fitted = zip(jax.tree.leaves(preconditioners), buffers, strict=True) if fits else ()
    return [
        jnp.stack(weights),
        jnp.stack(new_momenta),
        *(new.reshape(old.shape) for new, old in fitted),
    ]
