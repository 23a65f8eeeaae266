"""Adam and AdamW with stochastic rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from jax_opt._adam import adam_algorithm
from jax_opt._arguments import check_flag, check_number
from jax_opt._elementwise import Algorithm
from torch_bridge._checkpoint import Group, State
from torch_bridge._elementwise import ElementwiseOptimizer
from torch_bridge._groups import arguments, learning_rate, moment_dtype, number

_ROOTS = {"exp_avg_sq": "exp_avg_sq_sqrt", "max_exp_avg_sq": "max_exp_avg_sq_sqrt"}


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _Adam(ElementwiseOptimizer):
    _buffer_names = ("exp_avg", *_ROOTS.values())

    def _hyper(self, group: Group) -> dict[str, Any]:
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise ValueError(f"betas must be a pair such as (0.9, 0.999), got {group['betas']!r}")
        hyper = {"learning_rate": learning_rate(group)}
        for i, beta in enumerate(group["betas"]):
            hyper[f"b{i + 1}"] = beta = number("betas", beta)
            check_number(f"betas[{i}]", beta, below=1)
        for name in ("eps", "weight_decay"):
            hyper[name] = number(name, group[name])
            check_number(name, hyper[name])
        check_flag("amsgrad", group["amsgrad"])
        return hyper

    def _algorithm(self, group: Group) -> Algorithm:
        return adam_algorithm(
            "decoupled" if group["decoupled_weight_decay"] else "l2", bool(group["amsgrad"])
        )

    def _from_torch(
        self, group: Group, saved: Group
    ) -> Callable[[State, torch.Tensor], State] | None:
        def convert(state: State, param: torch.Tensor) -> State:
            buffers = {
                root: _wide(state[key]).sqrt() for key, root in _ROOTS.items() if key in state
            }
            buffers["exp_avg"] = state["exp_avg"]
            dtype = moment_dtype(group, param)
            return {"step": state["step"], **{key: x.to(dtype) for key, x in buffers.items()}}

        # Checkpoints from before torch 2.6 do not say whether they are Adam's or AdamW's.
        decoupled = group["decoupled_weight_decay"]
        same_decay = saved.get("decoupled_weight_decay", decoupled) == decoupled
        return convert if same_decay and {"betas", "eps", "amsgrad"} <= saved.keys() else None

    def _to_torch(self, state: State) -> State:
        squares = {
            key: _wide(state[root]).square() for key, root in _ROOTS.items() if root in state
        }
        return {
            "step": torch.tensor(float(state["step"])),
            "exp_avg": state["exp_avg"].clone(),
            **squares,
        }


class SRAdamW(_Adam):
    """`torch.optim.AdamW`, with weights and moments rounded stochastically.

    It takes that class's arguments and defaults. `foreach` and `fused` are ignored, and
    `capturable=True` and `differentiable=True` are refused.

    Args:
      state_dtype: the moments' dtype. By default the parameter's, but bfloat16 for float16
        parameters: float16 moments lose gradients below about 1e-6.
      seed: of the rounding noise. torch's own generators are never used.
      backend: "auto", "xla", "pallas" or "cpu".
      max_grad_norm: clips the unscaled gradients of all groups together to this norm.
      skip_nonfinite: if a gradient is inf or NaN, changes nothing but each group's
        "skipped_steps". A `GradScaler` implies it.

    Example:
      >>> import torch, torch_bridge
      >>> model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
      >>> optimizer = torch_bridge.SRAdamW(model.parameters(), lr=1e-3)
      >>> model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
      >>> optimizer.step()
    """

    _kind = "SRAdamW"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | str | None = None,
        seed: int = 0,
        backend: str = "auto",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(params, {**arguments(locals()), "decoupled_weight_decay": True})


class SRAdam(_Adam):
    """`torch.optim.Adam`, with weights and moments rounded stochastically.

    It takes that class's arguments, and the further ones of `SRAdamW`.
    """

    _kind = "SRAdam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        state_dtype: torch.dtype | str | None = None,
        seed: int = 0,
        backend: str = "auto",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(params, arguments(locals()))
