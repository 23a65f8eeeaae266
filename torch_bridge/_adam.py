"""Adam and AdamW with stochastic rounding."""

import torch
from torch.optim.optimizer import ParamsT

from jax_opt._for_torch import arguments
from kernels_pallas.rules.adam import Adam
from torch_bridge._optimizer.elementwise import ElementwiseOptimizer
from torch_bridge._state.layout import Group
from torch_bridge._state.settings import constructor_arguments


class _Adam(ElementwiseOptimizer):
    _setting_names = (
        "betas",
        "eps",
        "weight_decay",
        "amsgrad",
        "decoupled_weight_decay",
        "factored",
    )

    @staticmethod
    def _rule(group: Group) -> Adam:
        arguments.check_flag("amsgrad", group["amsgrad"])
        arguments.check_flag("factored", group["factored"])
        if group["factored"] and (group["amsgrad"] or not group["decoupled_weight_decay"]):
            raise ValueError(
                "factored=True is for AdamW without amsgrad; use SRAdamW, and omit amsgrad"
            )
        return Adam("decoupled" if group["decoupled_weight_decay"] else "l2", group["amsgrad"])

    def _is_counterpart(self, group: Group, saved: Group) -> bool:
        # Checkpoints from before torch 2.6 do not say whether they are Adam's or AdamW's.
        decoupled = group["decoupled_weight_decay"]
        saved = {"decoupled_weight_decay": decoupled, **saved}
        return saved["decoupled_weight_decay"] == decoupled and super()._is_counterpart(
            group, saved
        )


class SRAdamW(_Adam):
    """`torch.optim.AdamW`, with weights and moments rounded stochastically.

    It takes that class's arguments and defaults. `foreach` and `fused` are ignored, and
    `differentiable=True` is refused.

    Args:
      capturable: keeps the counts of steps on the GPU, so that a step can be captured in a CUDA
        graph after a warm-up step. For the rate to change between replays, make it a tensor there.
      state_dtype: the moments' dtype. By default the parameter's, but bfloat16 for float16
        parameters: float16 moments lose gradients below about 1e-6. "int8" stores those of
        matrices and convolutions in a byte an element.
      grad_dtype: "int8" holds their gradients in a byte an element too, from the moment that the
        backward pass makes them. Each `.grad` still behaves as a tensor of its parameter's dtype.
      factored: keeps each matrix's second moment by rows and columns, as Adafactor does (Shazeer
        and Stern, 2018), and holds each element's step to 3 times the rate. This is another
        algorithm than AdamW.
      error_feedback: where a 16-bit weight's rounding error waits for later steps, so that errors
        do not add up in a long run. "momentum" puts it in "exp_avg", at no cost in memory. "int8"
        keeps it in a byte of its own, which `master_weights` adds to the weight. None drops it.
      seed: of the rounding noise. torch's own generators are never used.
      backend: "auto", "triton", "cpu", "torch", "pallas" or "xla".
      max_grad_norm: clips the unscaled gradients of all groups together to this norm.
      skip_nonfinite: if a gradient is inf or NaN, changes nothing but each group's
        "skipped_steps". A `GradScaler` implies it.
      offload: keeps the moments in host memory, and steps on the CPU.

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
        factored: bool = False,
        state_dtype: torch.dtype | str | None = None,
        grad_dtype: torch.dtype | str | None = None,
        error_feedback: str | None = None,
        seed: int = 0,
        backend: str = "auto",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        offload: bool = False,
    ) -> None:
        super().__init__(
            params, {**constructor_arguments(locals()), "decoupled_weight_decay": True}
        )


class SRAdam(_Adam):
    """`torch.optim.Adam`, with weights and moments rounded stochastically.

    It takes that class's arguments, and the further ones of `SRAdamW` but `factored`.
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
        grad_dtype: torch.dtype | str | None = None,
        error_feedback: str | None = None,
        seed: int = 0,
        backend: str = "auto",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        offload: bool = False,
    ) -> None:
        super().__init__(params, constructor_arguments(locals()))
