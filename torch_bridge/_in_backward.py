"""Steps during the backward pass."""

import torch

from torch_bridge._any_optimizer import is_wrapped
from torch_bridge._foreign_steps import check_steps_each_alone
from torch_bridge._gradients.backward import SteppingInBackward
from torch_bridge._optimizer.elementwise import ElementwiseOptimizer
from torch_bridge._optimizer.matrix import MatrixOptimizer
from torch_bridge._optimizer.wrappers import unwrapped


def step_in_backward(optimizer: torch.optim.Optimizer) -> SteppingInBackward:
    """Steps each parameter during the backward pass, and frees its gradient.

    That saves the gradients' memory, and gives the bits of an ordinary step. Keep calling
    `optimizer.step()`, `zero_grad()` and the scheduler as before. Whatever needs all gradients at
    once cannot work: `max_grad_norm`, `skip_nonfinite`, a `GradScaler` and DDP are refused. FSDP2
    works. Until `optimizer.step()`, each `.grad` is a stand-in that has only the gradient's norm,
    so `clip_grad_norm_` returns the true norm, and raises if it would have clipped.

    Args:
      optimizer: any of halfstep's but `OptaxOptimizer`; or one from `with_stochastic_rounding` that
        steps each parameter by itself, whose noise is then not an ordinary step's.

    Returns:
      A handle. Run all micro-batches but the last inside `handle.accumulating()`, and call
      `handle.remove()` to return to ordinary steps.

    Example:
      >>> import torch, torch_bridge
      >>> model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
      >>> optimizer = torch_bridge.SRAdamW(model.parameters())
      >>> handle = torch_bridge.step_in_backward(optimizer)
      >>> model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
      >>> model.weight.grad.norm().item()
      4.0
      >>> optimizer.step()
    """
    inner = unwrapped(optimizer)
    if is_wrapped(inner):
        check_steps_each_alone(inner)
    elif not isinstance(inner, ElementwiseOptimizer | MatrixOptimizer):
        raise TypeError(
            "optimizer must be our SGD, Adam, Lion, Muon or PSGD, or another library's that has "
            f"been given to with_stochastic_rounding; got {type(inner).__name__}"
        )
    if getattr(optimizer, "scaler", None) is not None:
        raise ValueError(
            "a GradScaler needs every gradient before any weight moves; train in bfloat16"
        )
    return SteppingInBackward(inner)
