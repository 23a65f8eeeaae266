"""Tells the handles of `step_in_backward` of two things for which torch has no hook.

A scaled loss must be refused before its gradients move a weight, and an optimizer that is built on
the same weights must be the one that steps them. Both of torch's methods go on doing what they did,
and are put back once the last handle has been removed or freed.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

_handles: dict[int, weakref.ref[Any]] = {}
_replaced: list[tuple[type, str, Any, Any]] = []  # a class, a name, its own method and ours


def handles() -> list[Any]:
    return list(filter(None, [reference() for reference in list(_handles.values())]))


def _leaves_behind(outputs: Any) -> Iterator[torch.Tensor]:
    """The tensors to which a backward pass from `outputs` would give gradients."""
    seen = {x.grad_fn for x in jax.tree.leaves(outputs) if getattr(x, "grad_fn", None)}
    waiting = list(seen)
    while waiting:
        if hasattr(node := waiting.pop(), "variable"):
            yield node.variable
        waiting += (new := {x for x, _ in node.next_functions if x is not None} - seen)
        seen |= new


def _scale(scale: Any, scaler: Any, outputs: Any) -> Any:
    if scaler.is_enabled() and any(x._steps_any(_leaves_behind(outputs)) for x in handles()):
        raise RuntimeError(
            "a GradScaler needs every gradient before any weight moves, and step_in_backward never "
            "has them all; train in bfloat16 with no scaler, or call handle.remove()"
        )
    return scale(scaler, outputs)


def _add_param_group(add_param_group: Any, optimizer: Any, param_group: Any) -> None:
    add_param_group(optimizer, param_group)
    for handle in handles():
        if handle._optimizer is not optimizer and handle._steps_any(param_group["params"]):
            handle.remove()


def _replace(cls: type, name: str, observer: Any) -> None:
    @functools.wraps(own := vars(cls)[name])
    def observed(*args: Any, **kwargs: Any) -> Any:
        return observer(own, *args, **kwargs)

    _replaced.append((cls, name, own, observed))
    setattr(cls, name, observed)


def add(handle: Any) -> None:
    if not _handles:
        _replace(GradScaler, "scale", _scale)
        _replace(Optimizer, "add_param_group", _add_param_group)
    key = id(handle)
    _handles[key] = weakref.ref(handle, lambda _: discard(key))


def discard(handle_id: int) -> None:
    _handles.pop(handle_id, None)
    while _replaced and not _handles:
        cls, name, own, ours = _replaced.pop()
        if vars(cls)[name] is ours:  # or another library has wrapped it since, and still calls ours
            setattr(cls, name, own)
