"""Muon as an optax transformation."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_opt._core.arguments import (
    Mask,
    Rate,
    SharedOptions,
    check_flag,
    check_hyper,
    check_mask,
    check_number,
    check_rate,
    check_stacked,
    is_zero,
)
from jax_opt._core.elementwise import state_of
from jax_opt._core.leaves import Leaves
from jax_opt._matrix.layers import is_axes, layer_axes_of
from jax_opt._matrix.optimizer import Auxiliary, matrix_optimizer
from jax_opt._muon.method import PRECONDITIONINGS, Matrices, Muon, coefficients_for, plan_matrices
from jax_opt._muon.roles import hidden_matrices
from kernels_pallas.formats.plain import compute_dtype
from kernels_pallas.rules.adam import NO_EPS_ROOT, Adam
from kernels_pallas.rules.momentum import MOMENTUM_RULE
from kernels_pallas.rules.rule import Hyper

_Axes = optax.contrib.MuonDimensionNumbers


@state_of(Muon)
class SRMuonState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken
    skipped: jax.Array  # steps skipped
    momentum: Any  # of Muon's leaves, with None for the others
    mu: Any  # Adam's moments, likewise
    nu_sqrt: Any


def _plan(
    name: str, param: jax.Array, numbers: Any, layer_axes: tuple[int, ...], fixes_rms: bool
) -> Matrices:
    """`numbers` count the axes that are not among `layer_axes`."""
    if not isinstance(numbers, _Axes):
        raise TypeError(
            f"muon_weight_dimension_numbers has {numbers!r} for {name}; give an "
            "optax.contrib.MuonDimensionNumbers, or None for Adam"
        )
    axes = [axis for axis in range(param.ndim) if axis not in layer_axes]
    given = [np.ravel(each).tolist() for each in numbers]
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    if all(-len(axes) <= axis < len(axes) for axis in given[0] + given[1]):
        inputs, outputs = (tuple(axes[axis] for axis in each) for each in given)
    if not (inputs and outputs) or len({*inputs, *outputs}) < len(inputs + outputs):
        raise ValueError(
            f"{numbers} does not fit {name}, of shape {param.shape}; name distinct axes of "
            f"{'one of its layers' if layer_axes else 'it'}, or give None for Adam"
        )
    dtype = compute_dtype(param.dtype)
    return plan_matrices(param.shape, dtype, inputs, outputs, fixes_rms, (), bool(layer_axes))


def _preset(name: str) -> Any:
    """optax's own coefficients of that name."""
    states = jax.tree.leaves(
        optax.contrib.muon(1.0, name).init({}),
        is_leaf=lambda x: isinstance(x, optax.contrib.MuonState),
    )
    return next(x.ns_coeffs for x in states if isinstance(x, optax.contrib.MuonState))


def sr_muon(
    learning_rate: Rate,
    *,
    ns_coeffs: Any = (3.4445, -4.7750, 2.0315),
    ns_steps: int = np.int64(5),  # type: ignore[assignment]  # an int would be injected as an array
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = NO_EPS_ROOT,
    adam_weight_decay: Rate = 0.0,
    adam_learning_rate: Rate | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: ArrayLike | None = None,
    stacked: Mask = None,
    by_role: bool = False,
    state_dtype: DTypeLike | None = None,
    error_feedback: str | None = None,
    seed: ArrayLike = 0,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.contrib.muon`, with weights and moments rounded stochastically.

        m <- beta * m + (1 - beta) * g
        p <- p - learning_rate * (scale * orthogonalise(m) + weight_decay * p)

    The arguments and their defaults are optax's: matrices take this step, and all other leaves
    that of AdamW. Unlike in optax, `eps` is not added to the momentum's norm, so the update does
    not depend on the gradients' scale.

    Args:
      learning_rate: a number or a schedule.
      ns_coeffs, ns_steps: the polynomial of the Newton-Schulz iteration, and its turns.
      beta, nesterov: the momentum's decay, and whether to look ahead, as Adam then does too.
      eps, adam_b1, adam_b2, adam_eps_root, adam_weight_decay, adam_learning_rate: Adam's.
      weight_decay, weight_decay_mask: the decoupled decay of Muon's leaves.
      mu_dtype: the dtype of both momenta. It overrides `state_dtype`.
      adaptive: whether to scale the update by its inner product with the momentum.
      preconditioning: how the momentum is first scaled: "frobenius", "spectral", "aol", "schatten".
      muon_weight_dimension_numbers: a tree (or a prefix, or a function that returns one) of
        `optax.contrib.MuonDimensionNumbers`, with None for Adam's leaves. Axes that it does not
        name count layers. By default Muon takes all leaves of two axes, embeddings included.
      consistent_rms: the update's RMS, such as 0.2 to share AdamW's rate. By default `scale` is
        sqrt(max(1, outputs / inputs)).
      stacked: as in `psgd_kron`, the axes that count layers or experts. "leading" is all but the
        last two. `muon_weight_dimension_numbers` and its default then apply to one layer.
      by_role: sorts a Linen, NNX or Equinox model by its names and shapes, in place of those two.
        Embeddings, heads, routers, depthwise kernels and vectors take AdamW. Other matrices take
        Muon, and each scanned layer or expert by itself.
      state_dtype, seed, backend, max_grad_norm, skip_nonfinite: as in `sr_adamw`.
      error_feedback: as in `sr_adamw`. "momentum" reaches only the leaves that take AdamW.

    Example:
      >>> import jax.numpy as jnp, jax_opt
      >>> tx = jax_opt.sr_muon(0.02)
      >>> params = {"w": jnp.ones((8, 4), jnp.bfloat16), "b": jnp.ones(4, jnp.bfloat16)}
      >>> params, state = jax_opt.step(tx, params, tx.init(params), params)
    """
    own_dtypes = tuple(("mu_dtype", name, mu_dtype) for name in ("momentum", "mu"))
    options = SharedOptions(
        state_dtype, seed, backend, max_grad_norm, skip_nonfinite, own_dtypes, error_feedback
    )
    adam_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    for name, flag in {"nesterov": nesterov, "adaptive": adaptive, "by_role": by_role}.items():
        check_flag(name, flag)
    if by_role and not (stacked is None and muon_weight_dimension_numbers is None):
        raise ValueError(
            "by_role=True finds each leaf's axes itself; leave out stacked and "
            "muon_weight_dimension_numbers, or leave out by_role"
        )
    if preconditioning not in PRECONDITIONINGS:
        raise ValueError(
            f"preconditioning must be one of {PRECONDITIONINGS}, got {preconditioning!r}"
        )
    if isinstance(ns_coeffs, str):
        with jax.ensure_compile_time_eval():
            ns_coeffs = _preset(ns_coeffs)
    coefficients = coefficients_for(("ns_coeffs", "ns_steps"), ns_coeffs, ns_steps)
    method = Muon(coefficients, bool(nesterov), True, preconditioning, bool(adaptive))
    adam = Adam("decoupled", nesterov=bool(nesterov), has_eps_root=not is_zero(adam_eps_root))

    hyper: Hyper
    adam_hyper: Hyper
    scale = 1.0 if consistent_rms is None else consistent_rms
    hyper = {"momentum": beta, "eps": eps, "scale": scale, "weight_decay": weight_decay}
    adam_hyper = {"b1": adam_b1, "b2": adam_b2, "eps": eps, "eps_root": adam_eps_root}
    check_number("consistent_rms", scale)
    check_rate(learning_rate)
    check_rate(adam_rate)
    check_mask(weight_decay_mask, "weight_decay_mask")
    check_stacked(stacked)
    check_hyper(MOMENTUM_RULE, hyper, {"momentum": "beta"})
    spelled = {name: f"adam_{name}" for name in ("b1", "b2", "eps_root", "weight_decay")}
    check_hyper(adam, adam_hyper := {**adam_hyper, "weight_decay": adam_weight_decay}, spelled)

    def make_plans(leaves: Leaves) -> list[Matrices | None]:
        names, params = map(leaves.name, range(len(leaves.arrays))), leaves.arrays
        each = list(zip(names, params, leaves.choose(stacked, "stacked", is_axes), strict=True))
        layers = [layer_axes_of(name, p.shape, choice) for name, p, choice in each]
        chosen = [
            _Axes() if p.ndim - len(x) == 2 else None for p, x in zip(params, layers, strict=True)
        ]
        if (given := muon_weight_dimension_numbers) is not None:
            name = "muon_weight_dimension_numbers"
            chosen = leaves.choose(given, name, lambda x: isinstance(x, _Axes))
        if by_role:
            found = hidden_matrices(leaves)
            layers = [x.layers if x else () for x in found]
            chosen = [x and _Axes(x.inputs, x.outputs) for x in found]
        return [
            None if axes is None else _plan(name, p, axes, layer_axes, consistent_rms is not None)
            for (name, p, _), axes, layer_axes in zip(each, chosen, layers, strict=True)
        ]

    return matrix_optimizer(
        method,
        make_plans,
        learning_rate,
        hyper,
        weight_decay_mask,
        options,
        mask_name="weight_decay_mask",
        auxiliary=Auxiliary(adam, adam_rate, adam_hyper),
    )
