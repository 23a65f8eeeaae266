"""The most memory that a torch call holds beyond what was held before it."""

from collections.abc import Callable

from bench._timing import torch_device
from torch_bridge.demo._memory import peak_memory


def torch_peak_bytes(call: Callable[[], object], device: str | None = None) -> int:
    with peak_memory(device or torch_device()) as peak:
        call()
    return peak.bytes
