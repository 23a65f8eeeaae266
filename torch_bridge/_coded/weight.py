"""A weight that is held in 8 bits, and looks to torch like a bfloat16 tensor."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernels_pallas.formats import weights
from kernels_pallas.formats.coded import GROUP, Format
from torch_bridge._coded.tensor import CodedTensor
from torch_bridge._routes.packing import elements_at_once

DTYPE = torch.bfloat16


class Quantized(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor  # flat

    @property
    def format(self) -> Format:
        return weights.WEIGHTS

    @staticmethod
    def empty(shape: Any, device: Any) -> "Quantized":
        codes = torch.empty(shape, dtype=torch.int8, device=device)
        return Quantized(codes, codes.new_empty(codes.numel() // GROUP, dtype=DTYPE))

    @staticmethod
    def nearest_to(values: torch.Tensor) -> "Quantized":
        new, groups = Quantized.empty(values.shape, values.device), values.reshape(-1, GROUP)
        length = max(len(groups), 1) if values.is_meta else elements_at_once(values.device) // GROUP
        parts = (x.split(length) for x in (groups, new.codes.view(-1, GROUP), new.scales))
        for part, *stored in zip(*parts, strict=True):
            for target, source in zip(stored, weights.nearest(part.float(), torch), strict=True):
                target.copy_(source)
        return new

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Quantized":
        return Quantized(*map(function, self))

    def groups(self, first: int, end: int) -> "Quantized":
        return Quantized(self.codes.view(-1, GROUP)[first:end], self.scales[first:end])

    def decoded(self) -> torch.Tensor:
        codes, scales = self.codes.view(-1, GROUP), self.scales[:, None]
        # Were the backward pass to decode in the same words as the forward pass, torch.compile
        # would decode once, and keep the result in between.
        return codes * scales if torch.is_grad_enabled() else scales * codes

    def assign(self, values: torch.Tensor) -> None:
        new = Quantized.nearest_to(values)
        if not (values.is_meta or torch.equal(new.decoded(), values)):
            raise weights.refusal("this weight", "most of a change in place would be lost")
        self.codes.view(-1).copy_(new.codes.view(-1))
        self.scales.copy_(new.scales)


def _moved(weight: Any, *, dtype: Any = DTYPE, device: Any = None, **options: Any) -> Any:
    if dtype not in (DTYPE, None) or device is None:
        return NotImplemented
    waits = {"non_blocking": options.get("non_blocking", False)}
    return weight._with(weight._whole.map(lambda x: x.to(device, copy=True, **waits)))


def _pinned(weight: Any, *_: Any) -> Any:
    return weight._with(weight._whole.map(torch.Tensor.pin_memory))


def _copy(weight: Any, source: Any, *_: Any) -> Any:
    is_alike = type(source) is QuantizedWeight and source.shape == weight.shape
    if not (is_alike and (ours := weight.packed) and (theirs := source.packed)):
        return NotImplemented
    for target, values in zip(ours, theirs, strict=True):
        target.copy_(values)
    return weight


def _empty_like(weight: Any, *, device: Any = None, dtype: Any = None, **_: Any) -> Any:
    """For `Module.to_empty`."""
    if dtype or not (device and weight.is_meta):
        return NotImplemented
    return weight._with(Quantized.empty(weight._whole.codes.shape, device))


def _new_zeros(weight: Any, shape: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """FSDP2 makes room for a shard in this way."""
    is_for_a_model = weight.requires_grad and torch.is_grad_enabled()
    if dtype or device or is_for_a_model or tuple(shape[1:]) != weight.shape[1:]:
        return NotImplemented
    return QuantizedWeight.of(Quantized.empty(shape, weight.device).map(torch.Tensor.zero_))


def _rebuilt(codes: torch.Tensor, scales: torch.Tensor, requires_grad: bool | None) -> Any:
    """Pickles name this function. `requires_grad` is None unless the weight is a parameter."""
    weight = QuantizedWeight.of(Quantized(codes, scales))
    return weight if requires_grad is None else torch.nn.Parameter(weight, requires_grad)


class QuantizedWeight(CodedTensor):
    """It is decoded at each use. Only a change that its codes can hold exactly is taken."""

    operations = {  # noqa: RUF012
        "_to_copy": _moved,
        "_pin_memory": _pinned,
        "is_pinned": lambda weight, *_: weight._whole.codes.is_pinned(),
        "copy_": _copy,
        "empty_like": _empty_like,
        "new_zeros": _new_zeros,
    }

    # As for a plain parameter, calls go straight to the dispatcher, where torch.compile sees them.
    __torch_function__: Any = torch.nn.Parameter.__torch_function__

    @staticmethod
    def of(whole: Quantized) -> "QuantizedWeight":
        like = torch.empty(whole.codes.shape, dtype=DTYPE, device="meta")
        return QuantizedWeight(like, whole, device=whole.codes.device)

    @staticmethod
    def nearest_to(values: torch.Tensor) -> "QuantizedWeight":
        return QuantizedWeight.of(Quantized.nearest_to(values))

    def _with(self, whole: Quantized) -> "QuantizedWeight":
        return QuantizedWeight(self, whole, device=whole.codes.device)

    def _groups(self) -> tuple[int, int]:
        """The first group that it reaches, and the one after the last."""
        start, pairs = self.storage_offset(), zip(self.shape, self.stride(), strict=True)
        last = start + sum((n - 1) * stride for n, stride in pairs) if self.numel() else start - 1
        return start // GROUP, last // GROUP + 1

    @functools.cached_property
    def packed(self) -> Quantized | None:
        is_aligned = self.storage_offset() % GROUP == 0 and self.ndim and not self.size(-1) % GROUP
        if not (is_aligned and self.is_contiguous() and self.dtype == DTYPE):
            return None
        codes, scales = self._whole.groups(*self._groups())
        return Quantized(codes.view(self.shape), scales)

    def decoded(self) -> torch.Tensor:
        """One expert of a stack is decoded without the others."""
        if self.dtype != DTYPE:
            return super().decoded()
        first, end = self._groups()
        return self._part_of(self._whole.groups(first, end).decoded(), first * GROUP)

    def _replace_data(self, values: torch.Tensor) -> None:
        if (values.dtype, values.device, values.shape) != (self.dtype, self.device, self.shape):
            raise weights.refusal("this weight", "cannot take another dtype, device or shape")
        self.detach().copy_(values)

    def data_ptr(self) -> int:  # type: ignore[override]
        """Accelerate tells parameters apart by this. Other libraries' kernels would misread the
        codes, and those run without autograd: in a step, or inside an `autograd.Function`."""
        if not torch.is_grad_enabled():
            raise weights.refusal("this weight", "has no bfloat16 memory for a kernel to use")
        return self._whole.codes.data_ptr()

    def share_memory_(self) -> "QuantizedWeight":
        self._whole.map(torch.Tensor.share_memory_)
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight(shape={tuple(self.shape)}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.packed:
            return self.decoded().__reduce_ex__(protocol)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _rebuilt, (*self.packed, self.requires_grad if is_parameter else None)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        rebuild, arguments = self.__reduce_ex__(2)
        return rebuild(*copy.deepcopy(arguments, memo))

    # For torch.compile, which traces the decoding.

    codes = property(lambda self: self._whole.codes)
    scales = property(lambda self: self._whole.scales)

    def __tensor_flatten__(self) -> tuple[list[str], int]:
        return list(Quantized._fields), int(self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: Any, offset: int, shape: Any, strides: Any) -> Any:
        whole = Quantized(**inner)
        like = torch.empty(whole.codes.shape, dtype=DTYPE, device="meta")
        like = like.as_strided(shape, strides, offset)
        return QuantizedWeight(like, whole, device=whole.codes.device)

    # For FSDP2, which then gathers the codes and scales.

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[Quantized, None]:
        return self._whole, None

    def fsdp_post_all_gather(self, gathered: Any, _: None, dtype: Any, *, out: Any = None) -> Any:
        if dtype != DTYPE:
            raise weights.refusal("this weight", f"cannot be gathered with param_dtype={dtype}")
        # Later gatherings go into the same memory.
        return (QuantizedWeight.of(Quantized(*gathered)), gathered) if out is None else None
