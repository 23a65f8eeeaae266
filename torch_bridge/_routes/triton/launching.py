"""Starts a Triton kernel on the current stream of its tensors' device. Nothing here waits."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torch_bridge._routes.route import Number
from torch_bridge._routes.triton import source
from torch_bridge._routes.triton.layout import Header


@functools.cache
def _options(device: torch.device, many_registers: bool) -> dict[str, Any]:
    lanes = torch.cuda.get_device_properties(device).warp_size if device.type == "cuda" else 32
    return source.compiler_options(lanes, bool(torch.version.hip), many_registers)


def _upload(table: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy on the device. From pinned memory the host does not wait for it, and torch's allocator
    keeps that memory until it is done. In a CUDA graph it belongs to the graph's own pool."""
    if device.type != "cuda":
        return torch.from_numpy(table.copy())
    return torch.from_numpy(table).pin_memory().to(device, non_blocking=True)


def start(
    kernel: Any, programs: int, device: torch.device, arguments: Sequence[Any], options: Any
) -> None:
    # Triton launches on the current device, and the interpreter computes in NumPy, which warns.
    with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
        kernel[(programs,)](*arguments, **options)


def launch(
    kernel: Any,
    programs: int,
    table: np.ndarray,
    device: torch.device,
    many_registers: bool = False,
    *more: torch.Tensor,
) -> None:
    """Starts a kernel whose first argument is a table."""
    arguments = _upload(table, device), *more
    start(kernel, programs, device, arguments, _options(device, many_registers))


def address(value: torch.Tensor | None, device: torch.device, held: list[torch.Tensor]) -> int:
    """The address of the value on `device`, or 0 for None. If it had to be copied there, `held`
    keeps the copy alive."""
    if value is None:
        return 0
    held.append(value.to(device))
    return held[-1].data_ptr()


def set_unit(table: np.ndarray, unit: Number, device: torch.device) -> list[torch.Tensor]:
    """Puts the factor of the gradients where `kernels.load_unit` finds it. Returns what must stay
    alive until the launch."""
    held: list[torch.Tensor] = []
    live = unit if isinstance(unit, torch.Tensor) else None
    table[Header._fields.index("factor")] = address(live, device, held)
    table[-1:].view(np.float32)[0] = unit if live is None else 0
    return held
