"""The back end of Pallas GPU kernels. Without a GPU it interprets them, slowly, for tests."""

import dataclasses
import functools
import importlib.util
import re
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jax_opt._backends import sharding, trial
from jax_opt._backends.backend import Backend, Broken, DeviceKind, Unsuited, warn_of_fallback
from kernels_pallas.elementwise import launch
from kernels_pallas.elementwise.body import Body, Operands, Results
from kernels_pallas.elementwise.launch import Launcher
from kernels_pallas.elementwise.printer import fits_a_kernel
from kernels_pallas.gram import product

# The smallest leaves that `auto` gives to Pallas, from `bench/kernels.py`. A ragged tail costs
# further launches.
MIN_SIZE = 2**16
_RAGGED_MIN_SIZE = 2**22

_GRAM_MIN_ROWS = 32  # with fewer, a tile is nearly all padding
_GRAM_FASTER_FROM = 4096  # rows, on an H200: see `bench/gram.py`
_HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)
_HOPPER = re.compile(r"\b(G?H[128]00|H20)\b")
# Mosaic has NVIDIA's cards from Ampere on. A mesh tells no more of a card than its name.
_NOT_FOR_MOSAIC = re.compile(r"AMD|Radeon|gfx|Tesla|Quadro|GTX|TITAN|RTX 20[678]0|\bT4|V100")


def _has_pallas_triton() -> bool:
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def _is_hopper(device: DeviceKind) -> bool:
    return device.platform == "gpu" and bool(_HOPPER.search(device.model))


def _local_devices(kind: DeviceKind) -> list[Any]:
    return [device for device in jax.local_devices() if device.device_kind == kind.model]


@functools.cache
def _passes_with_int8(launcher: Launcher) -> bool:
    """That kernel has a layout of its own, and is checked only for those who use it."""
    try:
        for device in [x for x in jax.local_devices() if x.platform == "gpu"][:1]:
            trial.check_in_jax(launcher, device, int8=True)
    except Exception as error:  # the compilers raise many types
        warn_of_fallback(Broken(f"the Pallas kernel for int8 failed its check: {error}"))
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Pallas(Backend):
    launcher: Launcher
    automatic: bool = False
    has_wgmma: bool = True  # Mosaic's Gram kernel needs this instruction, which only Hopper has

    name = "pallas"
    platform = "cuda"
    purpose = "it runs `step` on large leaves, and XLA runs the rest"

    @staticmethod
    def launcher_for(device: DeviceKind, automatic: bool) -> Launcher:
        if automatic and not (_is_hopper(device) and _HAS_MOSAIC):
            raise Unsuited("auto takes Pallas only on Hopper GPUs with jax 0.11.2 or later")
        if device.platform != "gpu":
            return Launcher("mosaic" if _HAS_MOSAIC else "triton", interpret=True)
        if _HAS_MOSAIC and not _NOT_FOR_MOSAIC.search(device.model):
            return Launcher("mosaic")
        if not _has_pallas_triton():
            raise Unsuited(
                f"backend='pallas' has no compiler for the {device.model} in jax "
                f"{jax.__version__}; use backend='xla' or 'auto'"
            )
        return Launcher("triton")

    @classmethod
    def open(cls, device: DeviceKind, automatic: bool) -> Self:
        launcher = cls.launcher_for(device, automatic)
        try:
            # There is none when compiling ahead of time for a card that is not here.
            for local in _local_devices(device)[:1] if automatic else ():
                trial.check_in_jax(launcher, local)
        except Exception as error:  # the compilers raise many types
            raise Broken(f"the Pallas kernel failed its check: {error}") from error
        return cls(launcher, automatic, has_wgmma=_is_hopper(device) or launcher.interpret)

    def supports(self, body: Body, leaf: Operands) -> bool:
        size = leaf.source.size
        if not size or any(x.dtype == jnp.float64 for x in leaf.flat) or not fits_a_kernel(body):
            return False
        if leaf.scales and self.automatic:  # XLA would hold the float32 moments in memory
            return size >= MIN_SIZE and _passes_with_int8(self.launcher)
        # XLA fuses an update with `apply_updates`, and a rounding with its producer.
        least = _RAGGED_MIN_SIZE if size % self.launcher.block else MIN_SIZE
        return not self.automatic or (body.overwrites_weight and size >= least)

    def runs_per_shard(self, arrays: object) -> bool:
        if sharding.varying_axes(arrays):
            raise ValueError(
                "backend='pallas' cannot take arrays that vary along the axes of a shard_map that "
                "checks them; use backend='auto', or pass check_vma=False to shard_map"
            )
        # The callbacks of Mosaic's interpreter cannot be partitioned.
        return not (self.launcher.interpret and self.launcher.compiler == "mosaic")

    def run(
        self,
        bodies: Sequence[Body],
        wholes: Sequence[tuple[int, ...]],
        scalars: jax.Array,
        keys: jax.Array,
        leaves: Sequence[Operands],
    ) -> list[Results]:
        return launch.run(self.launcher, bodies, wholes, scalars, keys, leaves)

    def supports_gram(self, x: jax.Array) -> bool:
        if self.automatic and not (len(x) >= _GRAM_FASTER_FROM and sharding.is_local(x)):
            return False
        has_kernel = self.has_wgmma or _has_pallas_triton()
        return has_kernel and x.dtype == jnp.float32 and len(x) >= _GRAM_MIN_ROWS

    def gram(self, x: jax.Array) -> jax.Array:
        through_triton = dataclasses.replace(self.launcher, compiler="triton")
        return product.gram(self.launcher if self.has_wgmma else through_triton, x)
