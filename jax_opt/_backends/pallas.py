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
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.launch import Launcher
from kernels_pallas.elementwise.operands import Operands, Results, dtypes_of
from kernels_pallas.elementwise.printer import fits_a_kernel
from kernels_pallas.rules.adam import Adam

# The smallest leaves that `auto` gives to Pallas, from `bench/kernels.py`. A ragged tail costs
# further launches.
MIN_SIZE = 2**16
_RAGGED_MIN_SIZE = 2**22

_HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)
_HOPPER = re.compile(r"\b(G?H[128]00|H20)\b")
# Mosaic has NVIDIA's cards from Ampere on. A mesh tells no more of a card than its name.
_NOT_FOR_MOSAIC = re.compile(r"AMD|Radeon|gfx|Tesla|Quadro|GTX|TITAN|RTX 20[678]0|\bT4|V100")

_BF16 = jnp.dtype(jnp.bfloat16)
_BF16_ADAMW = Step(Adam("decoupled")), Operands(_BF16, _BF16, (_BF16, _BF16))


def _is_hopper(device: DeviceKind) -> bool:
    return device.platform == "gpu" and bool(_HOPPER.search(device.model))


def _local_devices(kind: DeviceKind) -> list[Any]:
    return [device for device in jax.local_devices() if device.device_kind == kind.model]


_warn_once = functools.cache(lambda fault: warn_of_fallback(Broken(fault)))


@dataclasses.dataclass(frozen=True)
class Pallas(Backend):
    launcher: Launcher
    automatic: bool = False
    # The device on which kernels are tried. There is none when they are interpreted, or compiled
    # ahead of time for a card that is not here.
    card: Any = None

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
        if not importlib.util.find_spec("jax.experimental.pallas.triton"):
            raise Unsuited(
                f"backend='pallas' has no compiler for the {device.model} in jax "
                f"{jax.__version__}; use backend='xla' or 'auto'"
            )
        return Launcher("triton")

    @classmethod
    def open(cls, device: DeviceKind, automatic: bool) -> Self:
        launcher = cls.launcher_for(device, automatic)
        card = None if launcher.interpret else next(iter(_local_devices(device)), None)
        # The commonest kernel shows whether the compiler works here at all.
        if automatic and card and (fault := trial.fault_of(launcher, card, *_BF16_ADAMW)):
            raise Broken(fault)
        return cls(launcher, automatic, card)

    def _is_fastest(self, body: Step, leaf: Operands) -> bool:
        size = leaf.source.size
        if leaf.scales:  # XLA would hold the float32 moments in memory
            return size >= MIN_SIZE
        # XLA fuses an update with `apply_updates`, and a rounding with its producer.
        least = _RAGGED_MIN_SIZE if size % self.launcher.block else MIN_SIZE
        return body.overwrites_weight and not body.rule.copies and size >= least

    def supports(self, body: Step, leaf: Operands) -> bool:
        dtypes = dtypes_of(leaf)
        if not leaf.source.size or jnp.float64 in dtypes.flat or not fits_a_kernel(body, dtypes):
            return False
        if leaf.factors:  # XLA fuses the broadcast of those into the step
            return False
        if self.automatic and not self._is_fastest(body, leaf):
            return False
        if fault := self.card and trial.fault_of(self.launcher, self.card, body, dtypes):
            if not self.automatic:
                raise Broken(f"{fault}; use backend='xla'")
            _warn_once(fault)
        return not fault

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
        bodies: Sequence[Step],
        wholes: Sequence[tuple[int, ...]],
        scalars: jax.Array,
        keys: jax.Array,
        leaves: Sequence[Operands],
    ) -> list[Results]:
        return launch.run(self.launcher, bodies, wholes, scalars, keys, leaves)
