"""Muon with stochastic rounding, and AdamW for the parameters that are not matrices."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from jax_opt._for_torch import (
    arguments,
    layers,
    muon,
)
from kernels_pallas.rules.adam import Adam
from kernels_pallas.rules.momentum import Momentum
from torch_bridge._optimizer import roles
from torch_bridge._optimizer.elementwise import checked_hyper
from torch_bridge._optimizer.matrix import MatrixOptimizer, arithmetic_dtype, planned_shape
from torch_bridge._state import counterpart
from torch_bridge._state.layout import Group, State
from torch_bridge._state.settings import (
    OMITTED_AT_DEFAULT,
    Settings,
    SettingsReader,
    constructor_arguments,
    setting,
)

_RULE = Momentum("l2", "momentum_buffer")
_ADAMW = Adam("decoupled")
_SCALES = {None: 1.0, "original": 1.0, "match_rms_adamw": 0.2}


def _parse_adamw(group: Group) -> Settings:
    arguments.check_flag("factored", group["factored"])
    return Settings(group, checked_hyper(_ADAMW, group), _ADAMW, ("torch",))


def _uses_muon(group: Group) -> bool:
    return group.get("use_muon", True)


class SRMuon(MatrixOptimizer):
    """`torch.optim.Muon`, with weights and momentum rounded stochastically.

    It takes that class's arguments and defaults, and those from `maximize` to `skip_nonfinite` are
    as in `SRAdamW`. Unlike in torch, `eps` does not bound the momentum's norm, so the update does
    not depend on the gradients' scale.

    It can train a whole model. Vectors take AdamW's step. So does all of a group with
    `"use_muon": False`, by that group's "lr", "betas", "eps" and "weight_decay".

    Args:
      params: parameters, groups or a model. A model's parameters are sorted into groups by role.
        Its embeddings, head and routers are given to AdamW, and its vectors are not decayed.
      overrides: for a model, from `fnmatch` patterns of its parameters' names to settings for
        their group, or a "role": `{"*qkv_proj*": {"split": 3}, "out.*": {"role": "head"}}`.
      stacked: for parameters of three or more axes, those that count experts, each of which is
        treated alone: True for the first, an axis, several, or "leading" for all but the last two.
        With False the parameter is a kernel, which is the matrix of its first axis by all others.
        None means the same for four or more axes, and is refused for three.
      split: for fused projections such as QKV, a number of equal parts or their sizes, along the
        outputs. Each part is a matrix of its own. The outputs are the first axis or, in a group
        with `"transposed": True`, the second.
      adam_lr: AdamW's rate, by default `lr`. A schedule scales both.
      adam_betas, adam_eps, factored: AdamW's.
      error_feedback: as in `SRAdamW`. "momentum" reaches only what takes AdamW's step.

    `process_group` has ranks with the same parameters and gradients, such as DDP's, which then
    share the work. With None each rank does its own. No checkpoint or copy keeps it.

    Example:
      >>> import torch, torch_bridge
      >>> model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
      >>> optimizer = torch_bridge.SRMuon(model, lr=0.02, adam_lr=1e-3)
      >>> [group["role"] for group in optimizer.param_groups]
      ['matrices', 'vectors']
    """

    _kind = "SRMuon"
    _setting_names = (
        "weight_decay",
        "momentum",
        "nesterov",
        "ns_coefficients",
        "eps",
        "ns_steps",
        "adjust_lr_fn",
    )
    _plan_names = (
        "adjust_lr_fn",
        "use_muon",
        "stacked",
        "split",
        "transposed",
        "unflatten",
        "factored",
    )
    _has_counterpart = True
    _settings_of_vectors: ClassVar[Group] = {"weight_decay": 0.0}

    def __init__(
        self,
        params: ParamsT | torch.nn.Module,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        stacked: bool | int | str | tuple[int, ...] | None = None,
        split: int | tuple[int, ...] | None = None,
        adam_lr: float | None = None,
        adam_betas: tuple[float, float] = (0.9, 0.95),
        adam_eps: float = 1e-8,
        factored: bool = False,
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
        has_adamw = any(self._takes_adamw(x, y) for x in self.param_groups for y in x["params"])
        if any(x.get("error_feedback") == "momentum" for x in self.param_groups) and not has_adamw:
            raise arguments.feedback_refusal(
                "no parameter takes AdamW's step, and Muon's would not give an error back"
            )

    @classmethod
    def _parse(cls, group: Group) -> Settings:
        arguments.check_flag("nesterov", group["nesterov"])
        names = "ns_coefficients", "ns_steps"
        coefficients = muon.coefficients_for(names, *map(group.get, names))
        method = muon.Muon(coefficients, group["nesterov"], corrects_bias=False)
        if (adjustment := group["adjust_lr_fn"]) not in tuple(_SCALES):
            raise ValueError(f"adjust_lr_fn must be one of {tuple(_SCALES)}, got {adjustment!r}")
        hyper = {name: group[name] for name in ("weight_decay", "momentum", "eps")}
        for name, value in hyper.items():
            arguments.check_number(name, value)
        arguments.check_hyper(_RULE, hyper)
        return Settings(group, {**hyper, "scale": _SCALES[adjustment]}, _RULE, ("torch",), method)

    @staticmethod
    def _settings_of_role(role: roles.Role) -> Group:
        if role.kind not in (roles.MATRICES, roles.KERNELS, roles.EXPERTS):
            return {"use_muon": False}
        stacked = {} if role.kind == roles.MATRICES else {"stacked": role.kind == roles.EXPERTS}
        return stacked | role.packing() | ({"transposed": True} if role.is_transposed else {})

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group and creates its state."""
        if isinstance(param_group, dict) and not _uses_muon(param_group):
            for name in ("lr", "betas", "eps"):
                if (value := (self.defaults | param_group).get(f"adam_{name}")) is not None:
                    param_group.setdefault(name, value)
        super().add_param_group(param_group)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        for name in ("use_muon", "transposed"):
            arguments.check_flag(name, group.get(name, False))
        if (rate := setting(group, "adam_lr")) is not None:
            arguments.check_number("adam_lr", rate)
        # The defaults, which have no "params", must stay as they are.
        self._adamw_settings(group if "params" in group else dict(group))

    def _check_new_param(self, group: Group, param: torch.Tensor, name: str) -> None:
        super()._check_new_param(group, param, name)
        if param.ndim == 3 and _uses_muon(group) and group.get("stacked") is None:
            raise ValueError(
                f"{name} has shape {tuple(param.shape)}, which may be a stack of experts or a "
                "kernel; give its group stacked=True or stacked=False, or pass the model itself"
            )

    def _reconcile(self, group: Group, states: list[State]) -> None:
        # A checkpoint may come from a Muon that kept this key without reading it, as torch's does.
        if not _uses_muon(group) and any(
            key.startswith(_RULE.torch_name) for x in states for key in x
        ):
            group["use_muon"] = True

    def _takes_adamw(self, group: Group, param: torch.Tensor) -> bool:
        return param.ndim < 2 or not _uses_muon(group)

    @functools.cached_property
    def _adamw_reader(self) -> SettingsReader:
        return SettingsReader(("betas", "eps", "weight_decay", "factored"), _parse_adamw)

    def _adamw_settings(self, group: Group) -> tuple[Settings, float]:
        own, ratio = OMITTED_AT_DEFAULT | group, 1.0
        betas, eps = own["adam_betas"], own["adam_eps"]
        if not _uses_muon(group):
            betas, eps = group.get("betas", betas), group["eps"]
        elif (rate := own["adam_lr"]) is not None:
            # Schedulers change only "lr", so AdamW's rate keeps its first proportion to that.
            if not (base := group.get("lr_at_adam_lr") or float(group["lr"])):
                raise ValueError("adam_lr is scaled as lr is, so lr cannot start at 0; warm it up")
            group["lr_at_adam_lr"], ratio = base, float(rate) / base
        if "max_momentum" in group:  # OneCycleLR and CyclicLR would cycle an AdamW's first beta too
            betas = group["momentum"], *betas[1:]
        return self._adamw_reader.read({**group, "betas": betas, "eps": eps}), ratio

    def _plan(self, group: Group, param: torch.Tensor, name: str = "a parameter") -> muon.Matrices:
        shape, stacked = planned_shape(group, param, name), setting(group, "stacked")
        layer_axes = layers.layer_axes_of(name, shape, stacked) if len(shape) > 2 else ()
        if len(inputs := [axis for axis in range(len(shape)) if axis not in layer_axes]) < 2:
            raise ValueError(
                f"stacked={stacked!r} leaves no matrices in {name}, of shape {shape}; name "
                "fewer axes"
            )
        output = inputs.pop(1 if group.get("transposed") else 0)
        sizes = muon.split_sizes(name, shape[output], setting(group, "split"))
        dtype, fixes_rms = arithmetic_dtype(param), group["adjust_lr_fn"] == "match_rms_adamw"
        return muon.plan_matrices(shape, dtype, tuple(inputs), (output,), fixes_rms, sizes)

    def torch_state_dict(self) -> dict[str, Any]:
        """A copy of the state that this optimizer's counterpart in torch.optim can load."""
        if any(self._takes_adamw(x, param) for x in self.param_groups for param in x["params"]):
            raise ValueError(
                "torch.optim.Muon cannot hold the parameters that take AdamW's step; save "
                "state_dict() instead"
            )
        return counterpart.torch_state_dict(
            self.state_dict(), self._settings_reader, counts_steps=False
        )
