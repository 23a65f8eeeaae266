"""The public PSGD classes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from jax_opt._for_torch import (
    Whitening,
    arguments,
    layers,
    psgd_plans,
    psgd_settings,
)
from kernels_pallas.rules.momentum import MOMENTUM_RULE
from torch_bridge._optimizer import roles
from torch_bridge._optimizer.matrix import MatrixOptimizer, arithmetic_dtype, planned_shape
from torch_bridge._state.layout import Group
from torch_bridge._state.settings import Settings, constructor_arguments, setting

_SHARED = (
    "momentum",
    "weight_decay",
    "weight_decay_method",
    "precond_lr",
    "beta_lip",
    "max_update_rms",
)


def _settings(group: Group, names: tuple[str, ...], scale_free: bool) -> Settings:
    hyper = {name: group[name] for name in names if name != "weight_decay_method"}
    arguments.check_number("weight_decay", hyper["weight_decay"])  # here it is no schedule
    psgd_settings.check_psgd_hyper(hyper, group["weight_decay_method"])
    return Settings(group, hyper, MOMENTUM_RULE, ("torch",), Whitening(scale_free))


class PSGDKron(MatrixOptimizer):
    """`jax_opt.psgd_kron`, which explains the arguments. Those from `maximize` on are as in
    `SRMuon`.

    `stacked`, usually set for one group, says which axes of each parameter count layers or
    experts, each of which gets its own factors: True for the first, an axis, several, or
    "leading" for all but the last two.

    Given a model in place of `params`, it makes a group for each role, as `SRMuon` does, and sets
    `stacked` for the experts. `overrides` is as in `SRMuon` too.
    """

    _kind = "PSGDKron"
    _setting_names = (*_SHARED, "relative_damping", "precond_interval", "precond_ramp_steps")
    _plan_names = ("stacked", "unflatten", "max_dense_size", "max_dense_skew")

    def __init__(
        self,
        params: ParamsT | torch.nn.Module,
        lr: float | torch.Tensor = 1e-3,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_method: str = "decoupled",
        precond_lr: float = 0.5,
        beta_lip: float = 0.9,
        relative_damping: float = 1e-3,
        max_update_rms: float = 1.1,
        precond_interval: int = 10,
        precond_ramp_steps: int = 100,
        max_dense_size: int | None = None,
        max_dense_skew: float | None = None,
        stacked: bool | int | str | tuple[int, ...] = False,
        overrides: Mapping[str, Any] | None = None,
        maximize: bool = False,
        state_dtype: torch.dtype | str | None = None,
        grad_dtype: torch.dtype | str | None = None,
        error_feedback: str | None = None,
        seed: int = 0,
        backend: str = "auto",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        process_group: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        super().__init__(params, constructor_arguments(locals()))

    @classmethod
    def _parse(cls, group: Group) -> Settings:
        return _settings(group, cls._setting_names, scale_free=True)

    @staticmethod
    def _settings_of_role(role: roles.Role) -> Group:
        return {"stacked": True, **role.packing()} if role.kind == roles.EXPERTS else {}

    def _plan(
        self, group: Group, param: torch.Tensor, name: str = "a parameter"
    ) -> psgd_plans.Factoring:
        shape, stacked = planned_shape(group, param, name), setting(group, "stacked")
        layer_axes, by_expert = (
            layers.layer_axes_of(name, shape, stacked),
            layers.is_leading(stacked),
        )
        size = psgd_settings.shape_limit(
            "max_dense_size", group["max_dense_size"], psgd_settings.KRON_MAX_DENSE_SIZE
        )
        skew = psgd_settings.shape_limit("max_dense_skew", group["max_dense_skew"])
        return psgd_plans.plan_kron(
            shape, arithmetic_dtype(param), layer_axes, size, skew, by_expert
        )


class PSGDPro(MatrixOptimizer):
    """`PSGDPro` of NVIDIA's Emerging-Optimizers, in any dtype: see `jax_opt.psgd_pro`.

    The arguments from `maximize` on are as in `SRMuon`.
    """

    _kind = "PSGDPro"
    _setting_names = (
        *_SHARED,
        "precond_init_scale",
        "damping_noise_scale",
        "min_precond_lr",
        "warmup_steps",
    )
    _plan_names = ("max_dense_size",)

    def __init__(
        self,
        params: ParamsT | torch.nn.Module,
        lr: float | torch.Tensor = 3e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.9,
        *,
        weight_decay_method: str = "decoupled",
        beta_lip: float = 0.9,
        precond_lr: float = 0.1,
        precond_init_scale: float = 1.0,
        damping_noise_scale: float = 0.1,
        min_precond_lr: float = 0.01,
        warmup_steps: int = 10000,
        max_update_rms: float = 0.0,
        max_dense_size: int | None = None,
        maximize: bool = False,
        state_dtype: torch.dtype | str | None = None,
        grad_dtype: torch.dtype | str | None = None,
        error_feedback: str | None = None,
        seed: int = 0,
        backend: str = "auto",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        process_group: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        super().__init__(params, constructor_arguments(locals()))

    @classmethod
    def _parse(cls, group: Group) -> Settings:
        return _settings(group, cls._setting_names, scale_free=False)

    def _plan(
        self, group: Group, param: torch.Tensor, name: str = "a parameter"
    ) -> psgd_plans.Factoring:
        size = psgd_settings.shape_limit(
            "max_dense_size", group["max_dense_size"], psgd_settings.PRO_MAX_DENSE_SIZE
        )
        return psgd_plans.plan_all_dense(name, tuple(param.shape), arithmetic_dtype(param), size)
