"""Tells the handles of `step_in_backward` of two things for which torch has no hook.

A scaled loss must be refused before its gradients move a weight, and an optimizer that is built on
the same weights must be the one that steps them. Both methods go on doing what they did.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

handles: weakref.WeakSet[Any] = weakref.WeakSet()


def _leaves_behind(outputs: Any) -> Iterator[torch.Tensor]:
    """The tensors to which a backward pass from `outputs` would give gradients."""
    seen = {x.grad_fn for x in tree_leaves(outputs) if getattr(x, "grad_fn", None)}
    waiting = list(seen)
    while waiting:
        if hasattr(node := waiting.pop(), "variable"):
            yield node.variable
        waiting += (new := {x for x, _ in node.next_functions if x is not None} - seen)
        seen |= new


@functools.cache
def install() -> None:
    scale, add_param_group = torch.amp.GradScaler.scale, torch.optim.Optimizer.add_param_group

    @functools.wraps(scale)
    def observed_scale(scaler: Any, outputs: Any) -> Any:
        for handle in list(handles) if scaler.is_enabled() else ():
            if handle._is_sharded or handle._steps_any(_leaves_behind(outputs)):
                raise RuntimeError(
                    "a GradScaler needs every gradient before any weight moves, and "
                    "step_in_backward never has them all; train in bfloat16 with no scaler, or "
                    "call handle.remove()"
                )
        return scale(scaler, outputs)

    @functools.wraps(add_param_group)
    def observed_add_param_group(optimizer: Any, param_group: Any) -> None:
        add_param_group(optimizer, param_group)
        for handle in list(handles):
            if handle._optimizer is not optimizer and handle._steps_any(param_group["params"]):
                handle.remove()

    torch.amp.GradScaler.scale = observed_scale  # type: ignore[method-assign, assignment]
    torch.optim.Optimizer.add_param_group = observed_add_param_group  # type: ignore[method-assign, assignment]
