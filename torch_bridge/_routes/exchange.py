"""Moves arrays between torch and JAX through DLPack.

torch owns every tensor. JAX reads them without a copy where it can, and its results are
copied back: no supported route lets it write into torch's memory. Imports are never cached,
because each one also makes JAX's CUDA stream wait for torch's current one.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils.dlpack import DLDeviceType

from torch_bridge import _tensors
from torch_bridge._routes.devices import finish_copies

_ALIGNMENT = 64  # bytes; XLA's demand on a CPU, and more than it on a GPU


class _OnHost:
    """torch exports pinned memory as CUDA's, and JAX would then want a GPU to read it with."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.__dlpack__ = tensor.__dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLDeviceType.kDLCPU, 0


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """The array keeps the memory alive, so hold it until the work that reads it is done."""
    if tensor.numel() == 0:
        return jnp.zeros(tuple(tensor.shape), _tensors.jax_dtype(tensor.dtype))
    _tensors.check_memory("a tensor", tensor := tensor.detach())
    if not _tensors.is_addressable(tensor) or tensor.data_ptr() % _ALIGNMENT:
        tensor = _tensors.fresh_copy(tensor)
    return jax.dlpack.from_dlpack(_OnHost(tensor) if tensor.is_cpu else tensor)


def borrow(array: jax.Array) -> torch.Tensor:
    """A view of JAX's memory: copy from it, then call `finish_copies`."""
    if array.size == 0:
        return torch.empty(array.shape, dtype=_tensors.torch_dtype(array.dtype))
    return torch.from_dlpack(array.block_until_ready())


def call(function: Callable[..., Any], *tensors: Any) -> Any:
    """Calls a JAX function on trees of tensors, and returns its arrays once they are ready.

    XLA does not hold the inputs of a call that it has queued on a GPU. If they were dropped sooner,
    torch would give their memory to the next tensor, and XLA would read that one's values.
    """
    inputs = jax.tree.map(lambda x: to_jax(x) if torch.is_tensor(x) else x, tensors)
    return jax.block_until_ready(function(*inputs))


def to_torch(array: jax.Array, device: torch.device) -> torch.Tensor:
    """A tensor with memory of its own."""
    borrowed = borrow(array)
    tensor = borrowed.to(device, copy=True)
    finish_copies(device)
    return tensor
