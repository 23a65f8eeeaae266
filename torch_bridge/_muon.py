"""Muon with stochastic rounding."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from jax_opt._for_torch import arguments, muon
from kernels_pallas.rules.momentum import Momentum
from torch_bridge._optimizer.matrix import MatrixOptimizer, arithmetic_dtype
from torch_bridge._state import counterpart
from torch_bridge._state.layout import Group
from torch_bridge._state.settings import Algorithm, constructor_arguments, plain

_RULE = Momentum("l2", "momentum_buffer")
_SCALES = {None: 1.0, "original": 1.0, "match_rms_adamw": 0.2}


def _muon(group: Group) -> muon.Muon:
    arguments.check_flag("nesterov", nesterov := plain(group["nesterov"]))
    names = "ns_coefficients", "ns_steps"
    coefficients = muon.coefficients_for(names, *(plain(group[name]) for name in names))
    return muon.Muon(coefficients, nesterov, corrects_bias=False)


class SRMuon(MatrixOptimizer):
    """`torch.optim.Muon`, with weights and momentum rounded stochastically.

    It takes that class's arguments and defaults, and the next seven are as in `SRAdamW`. A kernel
    of three or more axes is the matrix of its first axis by all others. Give vectors, embeddings
    and the output layer to an `SRAdamW`. Unlike in torch, `eps` does not bound the momentum's norm,
    so the update does not depend on the gradients' scale.

    `process_group` has ranks with the same parameters and gradients, such as DDP's, which then
    share the work. With None each rank does its own. No checkpoint or copy keeps it.

    Example:
      >>> import torch, torch_bridge
      >>> model = torch.nn.Linear(4, 4, bias=False, dtype=torch.bfloat16)
      >>> optimizer = torch_bridge.SRMuon(model.parameters(), lr=0.02)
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
    _plan_names = ("adjust_lr_fn",)
    _has_counterpart = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        maximize: bool = False,
        state_dtype: torch.dtype | str | None = None,
        grad_dtype: torch.dtype | str | None = None,
        seed: int = 0,
        backend: str = "auto",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        process_group: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        super().__init__(params, constructor_arguments(locals()))

    @classmethod
    def _parse(cls, group: Group) -> Algorithm:
        _muon(group)
        if (adjustment := group["adjust_lr_fn"]) not in tuple(_SCALES):
            raise ValueError(f"adjust_lr_fn must be one of {tuple(_SCALES)}, got {adjustment!r}")
        hyper = {name: group[name] for name in ("weight_decay", "momentum", "eps")}
        for name, value in hyper.items():
            arguments.check_number(name, value)
        arguments.check_hyper(_RULE, hyper)
        return Algorithm({**hyper, "scale": _SCALES[adjustment]}, _RULE, ("torch",))

    def _check_param(self, param: torch.Tensor, name: str) -> None:
        super()._check_param(param, name)
        if param.ndim < 2:
            raise ValueError(
                f"{name} has shape {tuple(param.shape)}, and Muon takes matrices; use SRAdamW"
            )

    def _method(self, group: Group) -> muon.Muon:
        return _muon(group)

    def _plan(self, group: Group, param: torch.Tensor, name: str = "a parameter") -> muon.Matrices:
        inputs, fixes_rms = tuple(range(1, param.ndim)), group["adjust_lr_fn"] == "match_rms_adamw"
        return muon.plan_matrices(
            tuple(param.shape), arithmetic_dtype(param), inputs, (0,), fixes_rms
        )

    def torch_state_dict(self) -> dict[str, Any]:
        """A copy of the state that this optimizer's counterpart in torch.optim can load."""
        return counterpart.torch_state_dict(
            self.state_dict(), self._settings_reader, counts_steps=False
        )
