"""Pairs torch's devices with JAX's. All that is particular to CUDA is here."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import torch
import torch.distributed as dist

from jax_opt._for_torch import DeviceKind, Selection, check_not_forked, select


def is_capturing() -> bool:
    """Whether the current stream is being captured in a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_in_capture(what: str) -> None:
    if is_capturing():
        raise RuntimeError(
            f"halfstep cannot {what} while a CUDA graph is being captured; make the same call "
            "once before the capture, as a warm-up"
        )


def _gpu_platform() -> str:
    return "rocm" if torch.version.hip else "cuda"


def _own_cards(device: torch.device | None) -> set[int]:
    """The GPUs that this rank uses, found without touching the others."""
    cards = {i for i in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(i)}
    if device is not None and device.type == "cuda":
        cards.add(device.index)
    return cards or {int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()}


def before_using_jax(device: torch.device | None = None) -> None:
    """Every entry that may run a JAX program calls this first."""
    check_not_forked()
    # JAX would take 75% of each GPU when it starts, which it does for CPU tensors too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # It would also open every GPU, in every rank.
    setting = f"jax_{_gpu_platform()}_visible_devices"
    is_rank = "LOCAL_RANK" in os.environ or (dist.is_available() and dist.is_initialized())
    if is_rank and torch.cuda.device_count() > 1 and jax.config.values[setting] == "all":
        jax.config.update(setting, ",".join(map(str, sorted(_own_cards(device)))))


def jax_device(device: torch.device) -> Any:
    before_using_jax(device)
    return _find_device(device)


@functools.cache
def _find_device(device: torch.device) -> Any:
    if device.type == "cpu":
        return jax.local_devices(backend="cpu")[0]
    if device.type != "cuda":
        raise ValueError(
            f"JAX cannot reach tensors on {device}; move them to a CPU, CUDA or ROCm device, or "
            "use one of halfstep's own optimizers with backend='auto'"
        )
    platform = _gpu_platform()
    try:
        candidates = jax.local_devices(backend=platform)
    except RuntimeError as error:
        major = (torch.version.cuda or "13").partition(".")[0]
        cure = "install its ROCm build" if torch.version.hip else f'pip install "jax[cuda{major}]"'
        raise RuntimeError(
            f"this work on {device} needs JAX, which has no support for that device: {cure}, and "
            "unset JAX_PLATFORMS if it is set"
        ) from error
    for candidate in candidates:
        if candidate.local_hardware_id == device.index:
            return candidate
    raise RuntimeError(f"JAX does not see {device}; add it to jax_{platform}_visible_devices")


def kind_of(device: torch.device) -> DeviceKind:
    found = jax_device(device)
    return DeviceKind(found.platform, found.device_kind)


def selection_for(backend: str, device: torch.device) -> Selection:
    """The back ends for a JAX program that runs on the tensors of `device`."""
    kind = kind_of(device)
    # On a GPU, results need new memory here anyway, which leaves Pallas no advantage. Nor can
    # ranks then differ in whether it passes its check.
    return select("xla" if backend == "auto" and device.type != "cpu" else backend, kind)


@contextlib.contextmanager
def running_on(device: torch.device, float64: bool) -> Iterator[None]:
    """The settings for JAX work on tensors of `device`. The user's own come back afterwards."""
    # torch exports only from its current device. Without x64, JAX silently narrows float64.
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with current, jax.default_device(jax_device(device)), jax.enable_x64(float64):
        yield


def finish_copies(device: torch.device) -> None:
    """Waits for torch's copies, after which JAX may reuse the memory that they read."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class CopyQueue:
    """Copies between a device and the host that run in order, behind the work that is queued now
    and beside the caller. Between CPU tensors they run at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], after: Any = None) -> Any:
        """Takes (target, source) pairs. Returns a mark of their end, for `wait` or `after`."""
        if after is not None:
            self._stream.wait_event(after)
        is_queued = self._stream is not None
        with torch.cuda.stream(self._stream) if is_queued else contextlib.nullcontext():
            for target, source in pairs:
                target.copy_(source, non_blocking=is_queued)
        return self._stream.record_event() if is_queued else None

    def wait(self, mark: Any) -> None:
        if mark is not None:
            mark.synchronize()

    def finish(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
