"""From a `backend=` argument and the device at hand to the engine that will run."""

import dataclasses
import functools
import importlib.util
import re
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_opt._backends import _build, _trial
from kernels_pallas import _launch
from kernels_pallas._bodies import Body, Step
from kernels_pallas._launch import Launch

BACKENDS = ("auto", "xla", "pallas", "cpu")

# The smallest leaves that `auto` gives to Pallas, from `bench/kernels.py`. A ragged tail costs
# further launches.
PALLAS_MIN_SIZE = 2**16
_RAGGED_MIN_SIZE = 2**22

_GRAM_MIN_ROWS = 32  # with fewer, a tile is nearly all padding
_HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)
_HOPPER = re.compile(r"\b(G?H[128]00|H20)\b")
_BLACKWELL = re.compile(r"\bG?B[123]00\b")


class Target(NamedTuple):
    """The device that the code being traced will run on."""

    platform: str
    kind: str


@dataclasses.dataclass(frozen=True)
class Choice:
    """An engine, and whether `auto` chose it and so may leave some work to XLA."""

    engine: Literal["xla", "cpu"] | Launch
    automatic: bool
    reason: str = dataclasses.field(default="", compare=False)
    lacks_wgmma: bool = False

    @property
    def name(self) -> str:
        return "pallas" if isinstance(self.engine, Launch) else self.engine

    def suits(self, size: int) -> bool:
        """Whether a leaf of `size` elements is for the engine, and not for XLA."""
        if not (self.automatic and isinstance(self.engine, Launch)):
            return size > 0
        least = _RAGGED_MIN_SIZE if size % self.engine.block else PALLAS_MIN_SIZE
        return least <= size <= _launch.SIZE_LIMIT

    def takes(self, body: Body, inputs: Sequence[Any]) -> bool:
        """Whether the engine's own kernel runs this leaf. XLA runs the others."""
        if (
            self.engine == "xla"
            or not self.suits(inputs[0].size)
            or any(x.dtype == jnp.float64 for x in inputs)
        ):
            return False
        if self.engine == "cpu":
            return len({x.dtype for x in inputs[2:]}) <= 1  # it has one dtype for all moments
        if self.automatic:
            # XLA fuses an update with `apply_updates`, and a rounding with its producer.
            return isinstance(body, Step) and not body.emits_update
        return True

    def gram_launch(self, x: Any) -> Launch | None:
        """How to run the Gram kernel on `x`, if it should. `auto` leaves the product to XLA."""
        worthwhile = x.dtype == jnp.float32 and len(x) >= _GRAM_MIN_ROWS
        if self.automatic or not isinstance(self.engine, Launch) or not worthwhile:
            return None
        # Mosaic's kernel uses wgmma, which only Hopper has.
        return (
            dataclasses.replace(self.engine, compiler="triton") if self.lacks_wgmma else self.engine
        )


def find_target(example: Any = None) -> Target:
    """The device of `example` or of its mesh, of the mesh in use, or the default one."""
    device: Any = None
    if isinstance(example, jax.core.Tracer):
        device = jax.typeof(example).sharding.mesh.abstract_device
    elif isinstance(example, jax.Array):
        device = next(iter(example.devices()))
    device = device or jax.sharding.get_abstract_mesh().abstract_device
    device = device or jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.devices(device)[0]
    return Target(device.platform, device.device_kind)


def _pallas_launch(target: Target) -> Launch:
    if target.platform != "gpu":
        return Launch("mosaic" if _HAS_MOSAIC else "triton", interpret=True)
    if _HAS_MOSAIC and (_HOPPER.search(target.kind) or _BLACKWELL.search(target.kind)):
        return Launch("mosaic")
    if importlib.util.find_spec("jax.experimental.pallas.triton") is None:
        raise ValueError(
            f"backend='pallas' has no compiler for the {target.kind} in jax {jax.__version__}; "
            "use backend='xla' or 'auto'"
        )
    return Launch("triton")


def _local_devices(target: Target) -> list[Any]:
    return [device for device in jax.local_devices() if device.device_kind == target.kind]


def _fall_back(reason: str) -> Choice:
    message = f"halfstep is using the slower backend='xla' (pass that to silence this): {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Choice("xla", True, reason)


def _choose_automatically(target: Target) -> Choice:
    if target.platform == "cpu":
        try:
            _build.library()
        except _build.BuildError as error:
            return _fall_back(str(error))
        return Choice("cpu", True, "the device is a CPU and the kernel is built")
    if not (target.platform == "gpu" and _HOPPER.search(target.kind) and _HAS_MOSAIC):
        reason = "auto takes Pallas only on Hopper GPUs with jax 0.11.2 or later"
        return Choice("xla", True, reason)
    launch = _pallas_launch(target)
    try:
        # There is none when compiling ahead of time for a card that is not here.
        for device in _local_devices(target)[:1]:
            _trial.check_in_jax(launch, device)
    except Exception as error:  # the compilers raise many types
        return _fall_back(f"the Pallas kernel failed its check: {error}")
    return Choice(launch, True, "it runs `step` on large leaves, and XLA runs the rest")


@functools.cache
def choose(backend: str, target: Target) -> Choice:
    """Resolves `backend`. One asked for by name raises if it cannot be had."""
    if backend == "auto":
        return _choose_automatically(target)
    if backend == "pallas":
        return Choice(
            _pallas_launch(target), False, lacks_wgmma=bool(_BLACKWELL.search(target.kind))
        )
    if backend == "xla":
        return Choice("xla", False)
    if target.platform != "cpu":
        raise ValueError(
            f"backend='cpu' cannot run on the {target.kind}; use backend='auto', or run under "
            "`jax.default_device(jax.devices('cpu')[0])`"
        )
    _build.library()
    return Choice("cpu", False)
