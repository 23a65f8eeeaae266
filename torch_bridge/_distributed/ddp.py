"""Notices a DistributedDataParallel around some parameters, which know nothing of it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle


def watch_for_wrappers(notice: Callable[[nn.Module], None]) -> RemovableHandle:
    """Calls the method `notice` with the model of any wrapper, before that wrapper first runs."""
    reference = weakref.WeakMethod(notice)

    def check(module: nn.Module, model: Any) -> None:
        if isinstance(module, DistributedDataParallel) and (method := reference()):
            method(model)

    if dist.is_available() and dist.is_initialized():  # so there may be one already
        handle = hooks.register_module_forward_pre_hook(lambda module, _: check(module, module))
    else:
        handle = hooks.register_module_module_registration_hook(
            lambda module, _, model: check(module, model)
        )
    weakref.finalize(notice.__self__, handle.remove)  # type: ignore[attr-defined]
    return handle
