"""A back end: whether it supports a piece of work, and how to run it."""

import abc
import warnings
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import jax

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Results


class DeviceKind(NamedTuple):
    """The sort of device that the code being traced will run on."""

    platform: str
    model: str


class Unsuited(ValueError):
    """The back end is not for this device. `auto` passes it over in silence."""


class Broken(RuntimeError):
    """The back end is for this device, and does not work here. `auto` warns."""


def warn_of_fallback(error: Broken) -> None:
    message = (
        "halfstep is using the slower backend='xla', or in PyTorch backend='torch' (pass that to "
        f"silence this): {error}"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class Backend(abc.ABC):
    """Subclasses are frozen dataclasses, as jitted functions are specialised on them."""

    name: ClassVar[str]
    # The only platform that its kernels lower for. None for plain JAX, which the compiler can
    # also shard, batch and differentiate.
    platform: ClassVar[str | None]
    purpose: ClassVar[str]  # why `auto` takes it

    @classmethod
    @abc.abstractmethod
    def open(cls, device: DeviceKind, automatic: bool) -> Self:
        """Raises `Unsuited` or `Broken`. If `automatic`, it takes only what it is fastest at."""

    @abc.abstractmethod
    def supports(self, body: Step, leaf: Operands) -> bool:
        """Whether it runs this work. If not, the next back end is asked."""

    @abc.abstractmethod
    def run(
        self,
        bodies: Sequence[Step],
        wholes: Sequence[tuple[int, ...]],
        scalars: jax.Array,
        keys: jax.Array,
        leaves: Sequence[Operands],
    ) -> list[Results]:
        """Runs `bodies[i]` with `keys[i]` on `leaves[i]`: arrays of shape `wholes[i]` or shards."""

    def runs_per_shard(self, arrays: object) -> bool:
        """Whether `run` can be given each device's shards. Raises if it cannot take the arrays."""
        return True

    def supports_squares(self, arrays: Sequence[jax.Array]) -> bool:
        return False

    def sum_squares(self, factor: jax.Array, grads: Sequence[jax.Array]) -> jax.Array:
        """The sum of (gradient * factor) ** 2 over all elements of all `grads`."""
        raise NotImplementedError
