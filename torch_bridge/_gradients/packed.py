"""A gradient that is held in 8 bits, and looks to torch like a tensor of its parameter's dtype.

Adding runs a kernel on the codes, the norm reads them, and scaling touches only the scales.
"""

import functools
import numbers
from typing import Any

import torch

from torch_bridge._coded.stand_in import NORMS
from torch_bridge._coded.tensor import CodedTensor
from torch_bridge._routes.packing import Packed


def _add(grad: Any, addend: Any, alpha: Any = 1) -> Any:
    """Autograd calls this for each micro-batch. It reads no attribute of the gradient itself, which
    would go through `__torch_function__`."""
    if not (grad.packed and type(addend) is torch.Tensor and addend.layout == torch.strided):
        return NotImplemented
    if (addend.shape, addend.device, addend.dtype) != grad._facts:
        return NotImplemented
    grad.packed.packer.add(grad.packed, addend, float(alpha))
    return grad


def _scale(operation: Any, grad: Any, factor: Any, **options: Any) -> Any:
    is_tensor = type(factor) is torch.Tensor and factor.numel() == 1
    if options or not (grad.packed and (is_tensor or isinstance(factor, numbers.Real))):
        return NotImplemented
    # In float32, since a factor such as 2 ** -16 may not fit the gradient's own dtype.
    factor = factor.reshape(()).float() if is_tensor else factor
    grad.packed.scales.copy_(operation(grad.packed.scales.float(), factor))
    return grad


def _zero(grad: Any) -> Any:
    if not grad.packed:
        return NotImplemented
    grad.packed.scales.zero_()
    return grad


def _record_stream(grad: Any, stream: Any) -> None:
    grad._whole.codes.record_stream(stream)
    grad._whole.scales.record_stream(stream)


def _unscale(grad: Any, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> Any:
    found_inf.masked_fill_(~grad._whole.scales.isfinite().all(), 1)
    return _scale(torch.mul, grad, inverse_scale)


class PackedGradient(CodedTensor):
    operations = NORMS | {
        "add_": _add,
        "mul_": functools.partial(_scale, torch.mul),
        "div_": functools.partial(_scale, torch.div),
        "zero_": _zero,
        "record_stream": _record_stream,
        "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    }

    def __init__(self, like: torch.Tensor, whole: Packed, *, device: Any = None) -> None:
        self._whole, self._facts = whole, (like.shape, device or like.device, like.dtype)
        is_whole = (like.shape, like.dtype) == (whole.codes.shape, whole.dtype)
        self.packed = whole if is_whole and like.is_contiguous() else None

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.decoded())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.decoded().clone()

    def squares(self) -> float | torch.Tensor | None:
        return self.packed.squares() if self.packed else None
