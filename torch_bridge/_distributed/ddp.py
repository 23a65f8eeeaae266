"""Finds the DistributedDataParallel around some parameters, which know nothing of it."""

import gc
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def wrapper_of(params: Iterable[torch.Tensor]) -> DistributedDataParallel | None:
    """It looks through all objects, so call it once and not at every step."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    ours = set(map(id, params))
    wrappers = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
    holders = (x for x in wrappers if "module" in dir(x) and ours & set(map(id, x.parameters())))
    return next(holders, None)
