"""SGD with stochastic rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from jax_opt._arguments import check_number
from jax_opt._elementwise import Algorithm
from jax_opt._sgd import check_sgd, sgd_algorithm
from torch_bridge._checkpoint import Group, State
from torch_bridge._elementwise import ElementwiseOptimizer
from torch_bridge._groups import arguments, learning_rate, moment_dtype, number


class SRSGD(ElementwiseOptimizer):
    """`torch.optim.SGD`, with weights and momentum rounded stochastically.

    It takes that class's arguments, and the further ones of `SRAdamW`.
    """

    _kind = "SRSGD"
    _buffer_names = ("momentum_buffer",)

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
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | str | None = None,
        seed: int = 0,
        backend: str = "auto",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(params, arguments(locals()))

    def _hyper(self, group: Group) -> dict[str, Any]:
        hyper = {
            name: number(name, group[name]) for name in ("momentum", "dampening", "weight_decay")
        }
        check_sgd(hyper["momentum"], hyper["dampening"], group["nesterov"])
        check_number("weight_decay", hyper["weight_decay"])
        return {**hyper, "learning_rate": learning_rate(group)}

    def _algorithm(self, group: Group) -> Algorithm:
        return sgd_algorithm(bool(group["momentum"]), bool(group["nesterov"]))

    def _from_torch(
        self, group: Group, saved: Group
    ) -> Callable[[State, torch.Tensor], State] | None:
        def convert(state: State, param: torch.Tensor) -> State:
            # torch counts no steps; all that matters is whether the first is past.
            if (buffer := state.get("momentum_buffer")) is None:
                return self._new_state({**group, **saved}, param, "")
            return {"step": 1, "momentum_buffer": buffer.to(moment_dtype(group, param))}

        return convert if {"momentum", "dampening", "nesterov"} <= saved.keys() else None

    def _to_torch(self, state: State) -> State:
        return {name: state[name].clone() for name in self._buffer_names if name in state}
