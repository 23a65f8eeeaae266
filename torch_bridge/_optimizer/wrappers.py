"""Trainers hand out optimizers inside wrappers of their own, as Accelerate and Lightning do."""

from typing import Any

import torch


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside any wrappers that share its groups, and do not round its steps."""
    inner = getattr(optimizer, "optimizer", None)
    if not isinstance(inner, torch.optim.Optimizer) or "_halfstep_seed" in vars(optimizer):
        return optimizer
    has_other_groups = (
        getattr(optimizer, "param_groups", inner.param_groups) is not inner.param_groups
    )
    return optimizer if has_other_groups else unwrapped(inner)
