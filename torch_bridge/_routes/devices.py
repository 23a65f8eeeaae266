"""Pairs torch's devices with JAX's. All that is particular to CUDA is here."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
import torch

from jax_opt._for_torch import DeviceKind, Selection, check_not_forked, select


def before_using_jax() -> None:
    """Every entry that may run a JAX program calls this first."""
    check_not_forked()
    # JAX would take 75% of each GPU when it starts, which it does for CPU tensors too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def jax_device(device: torch.device) -> Any:
    before_using_jax()
    return _find_device(device)


@functools.cache
def _find_device(device: torch.device) -> Any:
    if device.type == "cpu":
        return jax.local_devices(backend="cpu")[0]
    if device.type != "cuda":
        raise ValueError(f"halfstep runs on CPU and CUDA tensors; move this one from {device}")
    try:
        candidates = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise RuntimeError(
            f"the tensors are on {device}, but JAX has no CUDA support: "
            f'pip install "jax[cuda{major}]", and unset JAX_PLATFORMS if it is set'
        ) from error
    for candidate in candidates:
        if candidate.local_hardware_id == device.index:
            return candidate
    raise RuntimeError(f"JAX does not see {device}; add it to jax_cuda_visible_devices")


def selection_for(backend: str, device: torch.device) -> Selection:
    found = jax_device(device)
    return select(backend, DeviceKind(found.platform, found.device_kind))


@contextlib.contextmanager
def running_on(device: torch.device, float64: bool) -> Iterator[None]:
    """The settings for JAX work on tensors of `device`. The user's own come back afterwards."""
    # torch exports only from its current device. Without x64, JAX silently narrows float64.
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with current, jax.default_device(jax_device(device)), jax.enable_x64(float64):
        yield


@contextlib.contextmanager
def on_default_stream(device: torch.device) -> Iterator[None]:
    """Makes work on the default stream, where Mosaic launches, take its turn in the current one."""
    current = torch.cuda.current_stream(device) if device.type == "cuda" else None
    if current is None or current == (default := torch.cuda.default_stream(device)):
        yield
        return
    default.wait_stream(current)
    try:
        yield
    finally:
        current.wait_stream(default)


def finish_copies(device: torch.device) -> None:
    """Waits for torch's copies, after which JAX may reuse the memory that they read."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
