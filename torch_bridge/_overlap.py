"""Finds parameters that share memory, which cannot be stepped at the same time."""

import itertools
from collections.abc import Sequence

import torch

from torch_bridge._dtensor import is_sharded


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def may_overlap(tensors: Sequence[torch.Tensor]) -> bool:
    if any(type(x) is not torch.nn.Parameter and is_sharded(x) for x in tensors):
        return False  # ranks must agree, and each sees only its own memory
    extents = sorted(map(_extent, tensors))
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(extents))


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether several of the tensor's own elements lie at one address."""
    if tensor.is_contiguous():
        return False
    return any(
        n > 1 and stride == 0 for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
