"""Lion with stochastic rounding."""

import torch
from torch.optim.optimizer import ParamsT

from kernels_pallas.rules.lion import Lion
from torch_bridge._optimizer.elementwise import ElementwiseOptimizer
from torch_bridge._state.layout import Group
from torch_bridge._state.settings import constructor_arguments


class SRLion(ElementwiseOptimizer):
    """Lion, with weights and momentum rounded stochastically: see `jax_opt.sr_lion`.

    The weight decay is decoupled. The keyword arguments are as in `SRAdamW`, but `error_feedback`
    cannot be "momentum". Its counterpart, for checkpoints, is any Lion that keeps just "exp_avg".
    """

    _kind = "SRLion"
    _setting_names = ("betas", "weight_decay")
    _counterpart_counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        capturable: bool = False,
        state_dtype: torch.dtype | str | None = None,
        grad_dtype: torch.dtype | str | None = None,
        error_feedback: str | None = None,
        seed: int = 0,
        backend: str = "auto",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        offload: bool = False,
    ) -> None:
        super().__init__(params, constructor_arguments(locals()))

    @staticmethod
    def _rule(group: Group) -> Lion:
        return Lion("decoupled")

    def _is_counterpart(self, group: Group, saved: Group) -> bool:
        return "eps" not in saved and super()._is_counterpart(group, saved)  # Adam has betas too
