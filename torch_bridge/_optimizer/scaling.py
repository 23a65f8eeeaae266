"""Decides whether a step is taken, and by what its gradients are multiplied: the loss scale of a
`GradScaler`, clipping, and skipping."""

import functools
import inspect
import math
import traceback
from typing import Any

import torch

from jax_opt._for_torch import arguments
from kernels_pallas.elementwise.scaling import GradScaling, Limits, norm_of
from torch_bridge._routes.devices import refuse_in_capture
from torch_bridge._routes.route import Number
from torch_bridge._state.layout import Group
from torch_bridge._step.norm import find_scaling
from torch_bridge._step.plan import PlannedStep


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


def is_built_by_zero() -> bool:
    """Whether a `ZeroRedundancyOptimizer` is calling, of which it gives no other sign."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        x.f_globals.get("__name__", "").endswith(".zero_redundancy_optimizer") for x in frames
    )


def check_sees_every_gradient(optimizer: Any, options: arguments.SharedOptions) -> None:
    if optimizer._is_partition and (options.max_grad_norm is not None or options.skip_nonfinite):
        raise ValueError(
            "max_grad_norm and skip_nonfinite need every gradient, and ZeroRedundancyOptimizer "
            "gives each rank only some; call torch.nn.utils.clip_grad_norm_ on the model's "
            "parameters before the step, or shard the model with fully_shard"
        )


def _tell_accelerate(optimizer: torch.optim.Optimizer, active: Any) -> None:
    """Accelerate takes any call of `step` for a step that was not skipped, and moves the schedule
    on. It learns of the call through a function that it puts in the method's place."""
    if active is True or not inspect.isfunction(patched := vars(optimizer).get("step")):
        return
    wrapper = inspect.getclosurevars(patched).nonlocals.get("accelerated_optimizer")
    if wrapper is not None:
        wrapper._accelerate_step_called = bool(active)


def _skipped_on_device(groups: list[Group], device: torch.device) -> torch.Tensor:
    """The count of skipped steps, as one tensor that all groups share."""
    skipped = groups[0]["skipped_steps"]
    if not (torch.is_tensor(skipped) and skipped.device == device):
        refuse_in_capture("start counting skipped steps")
        skipped = torch.full((), int(skipped), device=device)
    for group in groups:
        group["skipped_steps"] = skipped
    return skipped


def _scaling_of(optimizer: Any, options: arguments.SharedOptions, step: PlannedStep) -> GradScaling:
    # GradScaler sets these two.
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    skips = bool(options.skip_nonfinite)
    if found_inf is not None and step.plan.meshes:  # it may have seen only this rank's shards
        skips, found_inf = True, None
    limits = Limits(1.0 if scale is None else scale, options.max_grad_norm)

    def sum_squares(unit: Number) -> Number:
        if limits.max_grad_norm == math.inf:  # whose own unit is zero
            squares = step.squares(1 / limits.grad_scale)
            optimizer._norm = functools.partial(pow, squares, 0.5)
            return squares * 0
        squares = step.squares(unit)
        if limits.max_grad_norm is not None:  # the root is taken only if someone asks for it
            optimizer._norm = functools.partial(norm_of, squares, limits.max_grad_norm)
        return squares

    factor, active = find_scaling(limits, skips, step.plan.norm.dtype, sum_squares)
    if found_inf is not None:
        is_finite = found_inf == 0
        if isinstance(is_finite, torch.Tensor) and isinstance(active, torch.Tensor):
            is_finite = is_finite.to(active.device)  # it is on the loss's, of perhaps several
        active = is_finite & active
    return GradScaling(factor, active.reshape(()) if isinstance(active, torch.Tensor) else active)


def decide(optimizer: Any, options: arguments.SharedOptions, step: PlannedStep) -> GradScaling:
    """Counts a skip, and brings to the host whatever the launches cannot read on a device."""
    check_sees_every_gradient(optimizer, options)
    factor, active = _scaling_of(optimizer, options, step)
    _tell_accelerate(optimizer, active)
    if torch.is_tensor(active) and step.plan.counts_on_device:
        _skipped_on_device(optimizer.param_groups, active.device).add_(~active)
    elif not (active := bool(active)):  # a skippable step's one wait
        for group in optimizer.param_groups:
            group["skipped_steps"] = int(group["skipped_steps"]) + 1
    if torch.is_tensor(factor):
        factor = factor.float() if factor.device in step.plan.devices else float(factor)
    return GradScaling(factor, active)
