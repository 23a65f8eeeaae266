"""Tells `GradScaler`, and the trainers around it, what a step does about the loss scale."""

import inspect
from typing import Any

import torch


def unscales_in_step(optimizer: torch.optim.Optimizer) -> bool:
    """The value of `_step_supports_amp_scaling`, which its readers take in two ways.

    GradScaler asks whether the step can unscale and skip, which it always can. Trainers ask whether
    it must: Lightning then refuses to clip, even with no scaler. Only float16 gradients must be
    left to the step, since `GradScaler.unscale_` refuses them.
    """
    frame = inspect.currentframe()
    if frame and frame.f_back and frame.f_back.f_globals is vars(torch.amp.grad_scaler):
        return True
    params = (param for group in optimizer.param_groups for param in group["params"])
    return any(param.requires_grad and param.dtype == torch.float16 for param in params)


def tell_accelerate(optimizer: torch.optim.Optimizer, active: Any) -> None:
    """Accelerate takes any call of `step` for a step that was not skipped, and moves the schedule
    on. It learns of the call through a function that it puts in the method's place."""
    if active is True or not inspect.isfunction(patched := vars(optimizer).get("step")):
        return
    wrapper = inspect.getclosurevars(patched).nonlocals.get("accelerated_optimizer")
    if wrapper is not None:
        wrapper._accelerate_step_called = bool(active)
