"""SGD with stochastic rounding."""

import torch
from torch.optim.optimizer import ParamsT

from jax_opt._for_torch import arguments
from kernels_pallas.rules.sgd import Sgd
from torch_bridge._optimizer.elementwise import ElementwiseOptimizer
from torch_bridge._state.layout import Group
from torch_bridge._state.settings import constructor_arguments


class SRSGD(ElementwiseOptimizer):
    """`torch.optim.SGD`, with weights and momentum rounded stochastically.

    It takes that class's arguments, and the further ones of `SRAdamW` but `factored`.
    """

    _kind = "SRSGD"
    _setting_names = ("momentum", "dampening", "weight_decay", "nesterov")
    _counterpart_counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | torch.Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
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
    def _rule(group: Group) -> Sgd:
        arguments.check_flag("nesterov", group["nesterov"])
        return Sgd("l2", has_momentum=bool(group["momentum"]), nesterov=group["nesterov"])
