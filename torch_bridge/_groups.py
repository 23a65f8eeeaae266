"""Reads a parameter group's settings."""

import numbers
from typing import Any

import torch

from jax_opt._arguments import Common, check_number
from torch_bridge._checkpoint import Group
from torch_bridge._dlpack import jax_dtype, torch_dtype

FOR_ALL_GROUPS = ("max_grad_norm", "skip_nonfinite")
COMMON = ("state_dtype", "seed", "backend", *FOR_ALL_GROUPS)


def number(name: str, value: Any) -> Any:
    """A group's setting as a Python number; torch allows tensors too."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(
                f"{name} must be one number, got a tensor of shape {tuple(value.shape)}"
            )
        return float(value)
    return float(value) if isinstance(value, numbers.Real) else value


def learning_rate(group: Group) -> float:
    rate = number("lr", group["lr"])
    check_number("lr", rate, signed=True)  # a scheduler may end a rounding error below zero
    return rate


def common_of(group: Group) -> Common:
    return Common(*(group[name] for name in COMMON))


def moment_dtype(group: Group, param: torch.Tensor) -> torch.dtype:
    return torch_dtype(common_of(group).moment_dtype(jax_dtype(param.dtype)))


def arguments(constructor_locals: dict[str, Any]) -> Group:
    """A constructor's arguments, as the defaults of its groups."""
    return {k: v for k, v in constructor_locals.items() if k not in ("self", "params", "__class__")}
