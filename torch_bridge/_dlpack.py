"""Moves arrays between torch and JAX.

torch owns every tensor. JAX reads them without a copy where it can, and its results are
copied back: no supported route lets it write into torch's memory. Imports are never cached,
because each one also makes JAX's CUDA stream wait for torch's current one.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch_bridge._devices import finish_copies

_ALIGNMENT = 64  # bytes; XLA's demand on a CPU, and more than it on a GPU


def dtype_name(dtype: Any) -> Any:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype


@functools.cache
def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(dtype_name(dtype))


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def check_plain(name: str, tensor: torch.Tensor) -> None:
    """A wrapper such as DTensor has no memory of its own, and exporting it would crash."""
    if tensor.layout != torch.strided:
        raise TypeError(
            f"{name} is sparse ({tensor.layout}), which halfstep does not support; make it dense, "
            "as with nn.Embedding(sparse=False), or use torch.optim.SparseAdam for it"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which is not supported here; use plain "
            "tensors or, with the SGD, Adam and PSGD optimizers, DTensors"
        )


def to_jax(tensor: torch.Tensor) -> jax.Array:
    if tensor.numel() == 0:
        return jnp.zeros(tuple(tensor.shape), jax_dtype(tensor.dtype))
    tensor = tensor.detach().resolve_neg()
    if not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return jax.dlpack.from_dlpack(tensor)


def borrow(array: jax.Array) -> torch.Tensor:
    """A view of JAX's memory: copy from it, then call `finish_copies`."""
    if array.size == 0:
        return torch.empty(array.shape, dtype=torch_dtype(array.dtype))
    # Waiting also ends JAX's reads of the inputs, so that torch may change them again.
    return torch.from_dlpack(array.block_until_ready())


def call(function: Callable[..., Any], *tensors: Any) -> Any:
    """Calls a JAX function on trees of tensors, and returns borrowed tensors."""
    results = jax.block_until_ready(function(*jax.tree.map(to_jax, tensors)))
    return jax.tree.map(borrow, results)


def to_torch(array: jax.Array, device: torch.device) -> torch.Tensor:
    """A tensor with memory of its own."""
    borrowed = borrow(array)
    tensor = borrowed.to(device, copy=True)
    finish_copies(device)
    return tensor


def stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Like `torch.stack`, but a lone tensor, which may be large, is not copied."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def batches(items: list[Any], most: int) -> Iterator[list[Any]]:
    """Splits `items` into batches whose sizes are powers of two, so that few are compiled."""
    while items:
        size = 1 << min(len(items), max(most, 1)).bit_length() - 1
        yield items[:size]
        items = items[size:]
