"""From a `backend=` argument and the device at hand to the back ends that will run."""

import dataclasses
import functools
import os
from typing import Any

import jax

from jax_opt._backends.backend import Backend, Broken, DeviceKind, Unsuited, warn_of_fallback
from jax_opt._backends.cpu.backend import Cpu
from jax_opt._backends.pallas import Pallas
from jax_opt._backends.xla import Xla
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands

BACKENDS: tuple[type[Backend], ...] = (Cpu, Pallas, Xla)
"""The back ends, in the order in which `auto` prefers them."""

BACKEND_NAMES = ("auto", *(backend.name for backend in reversed(BACKENDS)))


@dataclasses.dataclass(frozen=True)
class Selection:
    """The back ends that work here, in order. The last is always XLA."""

    backends: tuple[Backend, ...]
    automatic: bool = False  # if so, XLA also takes the meshes and batches that kernels would slow
    reason: str = dataclasses.field(default="", compare=False)

    @property
    def name(self) -> str:
        return self.backends[0].name

    @property
    def allows_custom_calls(self) -> bool:
        """Whoever names "xla" is promised a program without them."""
        return self.automatic or any(backend.platform for backend in self.backends)

    def backend_for(self, body: Step, leaf: Operands) -> Backend:
        return next(backend for backend in self.backends if backend.supports(body, leaf))


ONLY_XLA = Selection((Xla(),))


@functools.cache
def _first_user() -> int:
    return os.getpid()


def check_not_forked() -> None:
    """Call this before JAX runs anything. Its threads do not survive a fork, and it would hang."""
    if _first_user() != os.getpid():
        raise RuntimeError(
            "this process was forked after halfstep had started JAX, which would hang here; "
            "start it with multiprocessing's 'spawn' or 'forkserver', or fork before the first step"
        )


def device_kind(example: Any = None) -> DeviceKind:
    """The device of `example` or of its mesh, of the mesh in use, or the default one."""
    check_not_forked()
    device: Any = None
    if isinstance(example, jax.core.Tracer):
        device = jax.typeof(example).sharding.mesh.abstract_device
    elif isinstance(example, jax.Array):
        device = next(iter(example.devices()))
    device = device or jax.sharding.get_abstract_mesh().abstract_device
    device = device or jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.devices(device)[0]
    return DeviceKind(device.platform, device.device_kind)


def _select_automatically(device: DeviceKind) -> Selection:
    opened, passed_over = [], ""
    for backend in BACKENDS:
        try:
            opened.append(backend.open(device, automatic=True))
        except Unsuited as error:
            passed_over = passed_over if device.platform == "cpu" else str(error)
        except Broken as error:
            passed_over = str(error)
            warn_of_fallback(error)
    reason = opened[0].purpose if len(opened) > 1 else passed_over
    return Selection(tuple(opened), automatic=True, reason=reason)


@functools.cache
def select(name: str, device: DeviceKind) -> Selection:
    """A back end that is asked for by name raises if it cannot be had."""
    if name == "auto":
        return _select_automatically(device)
    named = next(backend for backend in BACKENDS if backend.name == name)
    return Selection(tuple(dict.fromkeys([named.open(device, automatic=False), Xla()])))
