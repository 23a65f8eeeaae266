"""Finds the whole weights that FSDP2 computes with.

While FSDP2 does not synchronise, as a Trainer has it for all micro-batches but the last, it sums
their gradients in those weights. An optimizer has only the shards, and the whole weights stand in
their modules only during a forward pass.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from torch_bridge._distributed import dtensor


def _is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it."""
    from torch.distributed.fsdp import FSDPModule  # which is slow to import

    return isinstance(module, FSDPModule)


def at_every_forward(method: Any) -> Callable[[], Any]:
    """Calls `method` before any module's forward pass, for as long as its object lives, or until
    the result is called."""
    hook = register_module_forward_pre_hook(
        functools.partial(_if_alive, weakref.WeakMethod(method))
    )
    return weakref.finalize(method.__self__, hook.remove)


class UnshardedWeights:
    def __init__(self, on_found: Callable[[], None]) -> None:
        self._on_found = weakref.WeakMethod(on_found)
        self._wanted: dict[int, int] = {}  # from a shard's id to its position in the optimizer
        self._found: dict[int, weakref.ref[torch.Tensor]] = {}  # by position
        self._search: Any = None

    def by_position(self) -> list[tuple[int, torch.Tensor]]:
        pairs = ((position, weight()) for position, weight in self._found.items())
        return [(position, weight) for position, weight in pairs if weight is not None]

    def look_for(self, params: Sequence[torch.Tensor]) -> None:
        """Watches every module's forward pass, until the modules of these shards have been seen."""
        self.stop_looking()
        self._wanted = {id(p): i for i, p in enumerate(params) if dtensor.is_sharded(p)}
        if self._wanted:
            self._search = at_every_forward(self.before_any_module)

    def stop_looking(self) -> None:
        if self._search is not None:
            self._search()
            self._search = None

    def before_any_module(self, root: nn.Module, _: Any) -> None:
        """A hook for all modules runs before a module's own, so FSDP2 has gathered nothing yet."""
        if _is_unit(root):
            self._watch_unit(root, [])
        if not self._wanted:
            self.stop_looking()

    def _watch_unit(self, module: nn.Module, slots: list[tuple[nn.Module, str, int]]) -> None:
        """`slots` collects the places of the shards that belong to the enclosing unit."""
        is_unit = _is_unit(module)
        slots = [] if is_unit else slots
        for name, param in module.named_parameters(recurse=False):
            if id(param) in self._wanted:
                slots.append((module, name, self._wanted.pop(id(param))))
        for child in module.children():
            self._watch_unit(child, slots)
        if is_unit and slots:
            notice = functools.partial(_if_alive, weakref.WeakMethod(self._after_gathering), slots)
            hook: Any = module.register_forward_pre_hook(lambda *_: notice() or hook.remove())

    def _after_gathering(self, slots: list[tuple[nn.Module, str, int]]) -> None:
        for module, name, position in slots:
            self._found[position] = weakref.ref(module.get_parameter(name))
        _if_alive(self._on_found)


@torch.compiler.disable
def _if_alive(method: weakref.WeakMethod, *args: Any) -> None:
    if (bound := method()) is not None:
        bound(*args)
