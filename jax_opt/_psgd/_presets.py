"""The public PSGD functions."""

from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from jax_opt._core.arguments import Mask, Rate, SharedOptions, check_stacked
from jax_opt._core.leaves import Leaves
from jax_opt._matrix.layers import is_axes, is_leading, layer_axes_of
from jax_opt._psgd import _plan, _settings
from jax_opt._psgd._method import Whitening
from jax_opt._psgd._optimizer import MakeFactorings, psgd_optimizer
from kernels_pallas.formats.plain import compute_dtype

_KRON, _PRO = Whitening(scale_free=True), Whitening(scale_free=False)


def _kron_plans(
    max_dense_size: int | None, max_dense_skew: float | None, stacked: Mask
) -> MakeFactorings:
    check_stacked(stacked)
    size = _settings.shape_limit("max_dense_size", max_dense_size, _settings.KRON_MAX_DENSE_SIZE)
    skew = _settings.shape_limit("max_dense_skew", max_dense_skew)

    def make_plans(leaves: Leaves) -> list[_plan.Factoring]:
        choices = leaves.choose(stacked, "stacked", is_axes)
        return [
            _plan.plan_kron(
                p.shape,
                compute_dtype(p.dtype),
                layer_axes_of(leaves.name(row), p.shape, choice),
                size,
                skew,
                is_leading(choice),
            )
            for row, (p, choice) in enumerate(zip(leaves.arrays, choices, strict=True))
        ]

    return make_plans


def psgd_kron(
    learning_rate: Rate,
    *,
    momentum: ArrayLike = 0.9,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
    weight_decay_method: str = "decoupled",
    precond_lr: ArrayLike = 0.5,
    beta_lip: ArrayLike = 0.9,
    relative_damping: ArrayLike = 1e-3,
    max_update_rms: ArrayLike = 1.1,
    precond_interval: ArrayLike = 10,
    precond_ramp_steps: ArrayLike = 100,
    max_dense_size: int | None = None,
    max_dense_skew: float | None = None,
    stacked: Mask = None,
    state_dtype: DTypeLike | None = None,
    error_feedback: str | None = None,
    seed: ArrayLike = 0,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """PSGD-Kron: momentum, whitened by a Kronecker product of one fitted factor per axis.

        m <- momentum * m + (1 - momentum) * g
        p <- p - learning_rate * (clip(P(m)) + weight_decay * p)

    Updates have an RMS near 1 whatever the gradients' scale. Weights and momentum are
    rounded stochastically; factors are float32, or float64 for float64 parameters.

    Args:
      learning_rate: a number or a schedule. Its best is usually below AdamW's.
      momentum: in [0, 1).
      weight_decay: its strength: a number or a schedule.
      weight_decay_method: each step takes from the weight "decoupled" (lr * wd * p),
        "independent" (wd * p) or "palm" (lr**2 * wd * p); "l2" adds wd * p to the gradient.
      precond_lr: the step size of the factors, in [0, 1).
      beta_lip: how slowly the bound that normalises that step may fall.
      relative_damping: noise added to the momentum for the fit, relative to its RMS. It
        limits how much a direction with little gradient is amplified.
      max_update_rms: clips each layer's update to this RMS; 0 for no limit.
      precond_interval: the most steps from one fit of the factors to the next.
      precond_ramp_steps: the interval starts at 1 and grows by one in this many steps.
      max_dense_size: longer axes get a diagonal factor. Default: 8192.
      max_dense_skew: so do axes more than this many times as long as the product of the
        others. Default: 4 for an axis of up to 512; beyond that 1, so that no large factor
        has more elements than its parameter.
      stacked: like `mask`, says which axes of a leaf count layers or experts, each of which gets
        its own factors: True for the first, an axis, a tuple of axes, or
        "leading" for all but the last two, which suits experts. By default, none.
      mask, state_dtype, seed, backend, max_grad_norm, skip_nonfinite: as in `sr_adamw`.
      error_feedback: None or "int8", as in `sr_adamw`.

    Example:
      >>> import jax.numpy as jnp, jax_opt
      >>> tx = jax_opt.psgd_kron(3e-3)
      >>> params = {"w": jnp.ones((32, 8), jnp.bfloat16)}
      >>> params, state = jax_opt.step(tx, params, tx.init(params), params)
    """
    hyper = {
        "momentum": momentum,
        "weight_decay": weight_decay,
        "precond_lr": precond_lr,
        "beta_lip": beta_lip,
        "relative_damping": relative_damping,
        "max_update_rms": max_update_rms,
        "precond_interval": precond_interval,
        "precond_ramp_steps": precond_ramp_steps,
    }
    options = SharedOptions(
        state_dtype, seed, backend, max_grad_norm, skip_nonfinite, (), error_feedback
    )
    plans = _kron_plans(max_dense_size, max_dense_skew, stacked)
    return psgd_optimizer(_KRON, plans, learning_rate, hyper, mask, options, weight_decay_method)


def scale_by_psgd_kron(
    *,
    momentum: ArrayLike = 0.9,
    precond_lr: ArrayLike = 0.5,
    beta_lip: ArrayLike = 0.9,
    relative_damping: ArrayLike = 1e-3,
    max_update_rms: ArrayLike = 1.1,
    precond_interval: ArrayLike = 10,
    precond_ramp_steps: ArrayLike = 100,
    max_dense_size: int | None = None,
    max_dense_skew: float | None = None,
    stacked: Mask = None,
    state_dtype: DTypeLike | None = None,
    seed: ArrayLike = 0,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The momentum and preconditioner of `psgd_kron` alone, with the same arguments.

    It returns clip(P(m)) in the gradients' dtype and rounds no weight. For 16-bit weights,
    step with `jax_opt.step`, or wrap the chain in `with_stochastic_rounding`.

    Example:
      >>> import jax_opt, optax
      >>> chain = optax.chain(jax_opt.scale_by_psgd_kron(), optax.scale_by_learning_rate(3e-3))
      >>> tx = jax_opt.with_stochastic_rounding(chain)
    """
    hyper = {
        "momentum": momentum,
        "weight_decay": 0.0,
        "precond_lr": precond_lr,
        "beta_lip": beta_lip,
        "relative_damping": relative_damping,
        "max_update_rms": max_update_rms,
        "precond_interval": precond_interval,
        "precond_ramp_steps": precond_ramp_steps,
    }
    options = SharedOptions(state_dtype, seed, backend, max_grad_norm, skip_nonfinite)
    plans = _kron_plans(max_dense_size, max_dense_skew, stacked)
    tx = psgd_optimizer(_KRON, plans, 0.0, hyper, None, options, writes_weights=False)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        return tx.update(updates, state, updates if params is None else params, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def psgd_pro(
    learning_rate: Rate = 3e-3,
    weight_decay: Rate = 0.01,
    momentum: ArrayLike = 0.9,
    *,
    mask: Mask = None,
    weight_decay_method: str = "decoupled",
    beta_lip: ArrayLike = 0.9,
    precond_lr: ArrayLike = 0.1,
    precond_init_scale: ArrayLike = 1.0,
    damping_noise_scale: ArrayLike = 0.1,
    min_precond_lr: ArrayLike = 0.01,
    warmup_steps: ArrayLike = 10000,
    max_update_rms: ArrayLike = 0.0,
    max_dense_size: int | None = None,
    state_dtype: DTypeLike | None = None,
    error_feedback: str | None = None,
    seed: ArrayLike = 0,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`PSGDPro` of NVIDIA's Emerging-Optimizers, with its names and defaults, in any dtype.

    Every factor is dense and is fitted at every step. Prefer `psgd_kron` for new work: the
    default damping here swamps the gradients of most real models.

    Args:
      precond_lr: the factors' step size at first. At step t it is
        max(precond_lr / sqrt(1 + t / warmup_steps), min_precond_lr).
      precond_init_scale: each factor starts as this multiple of the identity.
      damping_noise_scale: noise added to the momentum for the fit, in the gradients' units.
      max_dense_size: a longer axis is refused. Default: 16384, a factor of 1 GiB.
      learning_rate, weight_decay, momentum and the others: as in `psgd_kron`.
    """
    hyper = {
        "momentum": momentum,
        "weight_decay": weight_decay,
        "precond_lr": precond_lr,
        "beta_lip": beta_lip,
        "precond_init_scale": precond_init_scale,
        "damping_noise_scale": damping_noise_scale,
        "min_precond_lr": min_precond_lr,
        "warmup_steps": warmup_steps,
        "max_update_rms": max_update_rms,
    }
    size = _settings.shape_limit("max_dense_size", max_dense_size, _settings.PRO_MAX_DENSE_SIZE)
    options = SharedOptions(
        state_dtype, seed, backend, max_grad_norm, skip_nonfinite, (), error_feedback
    )

    def make_plans(leaves: Leaves) -> list[_plan.Factoring]:
        return [
            _plan.plan_all_dense(leaves.name(row), p.shape, compute_dtype(p.dtype), size)
            for row, p in enumerate(leaves.arrays)
        ]

    return psgd_optimizer(
        _PRO, make_plans, learning_rate, hyper, mask, options, weight_decay_method
    )
