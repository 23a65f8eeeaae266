"""Dtypes in both frameworks, and what a tensor must be before its address is used."""

import functools
import weakref
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from kernels_pallas.formats import weights
from kernels_pallas.formats.plain import DTYPES


def dtype_name(dtype: Any) -> Any:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype


@functools.cache
def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(dtype_name(dtype))


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


TRAINABLE = frozenset(map(torch_dtype, DTYPES))


def check_plain(name: str, tensor: torch.Tensor) -> None:
    """A wrapper such as DTensor has no memory of its own, and exporting it would crash."""
    if tensor.layout != torch.strided:
        raise TypeError(
            f"{name} is sparse ({tensor.layout}), which halfstep does not support; make it dense, "
            "as with nn.Embedding(sparse=False), or use torch.optim.SparseAdam for it"
        )
    if type(tensor).__name__ == "QuantizedWeight":
        raise weights.refusal(name, "this would need it in 16 bits")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which is not supported here; use plain "
            "tensors or, with halfstep's own optimizers, DTensors"
        )


def span(tensor: torch.Tensor) -> int:
    """The bytes from the tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def fits_its_storage(tensor: torch.Tensor) -> bool:
    """FSDP and offloading tools free a tensor's memory by shrinking its storage."""
    end = tensor.storage_offset() * tensor.itemsize + span(tensor)
    return end <= tensor.untyped_storage().nbytes() or not tensor.numel()


def check_memory(name: str, tensor: torch.Tensor) -> None:
    if not fits_its_storage(tensor):
        raise ValueError(f"the memory of {name} has been freed; restore it before this call")


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether the elements lie at the tensor's address, as they are and in row-major order.

    Autograd's tensors of zeros, such as the gradient of `sgn`, have no address at all.
    """
    has_address = tensor.data_ptr() != 0 or not tensor.numel()
    return has_address and tensor.is_contiguous() and not tensor.is_neg()


def fresh_copy(tensor: torch.Tensor) -> torch.Tensor:
    """An addressable copy, aligned as torch allocates."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_addressable(tensor) else fresh_copy(tensor)


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether several of the tensor's own elements lie at one address."""
    return not tensor.is_contiguous() and any(
        n > 1 and stride == 0 for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


_repeats: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Any, int]]] = weakref.WeakKeyDictionary()


def times_repeated(tensor: torch.Tensor, purpose: int, value: int) -> int:
    """How often in a row this has already been called with the same arguments. Noise that is drawn
    from a value which the caller never changes would stall a tensor, unless this is mixed in."""
    known = _repeats.setdefault(tensor.untyped_storage(), {})
    last, repeats = known.get(key := (tensor.storage_offset(), purpose), (None, 0))
    known[key] = value, repeats + 1 if value == last else 0
    return known[key][1]
