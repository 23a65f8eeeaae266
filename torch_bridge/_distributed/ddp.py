"""Notices a DistributedDataParallel around some parameters, which know nothing of it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle


def watch_for_wrappers(notice: Callable[[nn.Module], None]) -> RemovableHandle:
    """Calls the method `notice` with the model of any wrapper, before that wrapper first runs."""
    reference = weakref.WeakMethod(notice)

    @torch.compiler.disable
    def check(module: nn.Module, *given: Any) -> None:
        """Before a forward pass it is given the inputs. At a registration it is given the name and
        the model, which the wrapper does not have yet."""
        if isinstance(module, DistributedDataParallel) and (method := reference()):
            method(given[1] if len(given) > 1 else module)

    if dist.is_available() and dist.is_initialized():  # so there may be one already
        handle = hooks.register_module_forward_pre_hook(check)
    else:
        handle = hooks.register_module_module_registration_hook(check)
    weakref.finalize(notice.__self__, handle.remove)  # type: ignore[attr-defined]
    return handle
