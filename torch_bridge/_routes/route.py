"""A route: whether it supports a piece of work, and the launch that does it.

A route sees only addressable tensors that have been checked. What it prepares is kept from step to
step, so that holds numbers and never a tensor of the user's.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.noise import LAST_COUNT, cycled_count
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.formats.coded import Format
from kernels_pallas.rules.factored import Factors, Matrices
from torch_bridge._distributed.dtensor import Place


class Work(NamedTuple):
    """What the tensors of one launch have in common."""

    body: Step
    device: torch.device
    dtypes: Operands  # of torch


class LaunchedParam(NamedTuple):
    """One parameter in a launch."""

    row: int  # among the parameters of this step
    position: int  # among all of the optimizer's, which is what its noise depends on
    group: int
    size: int  # on this rank
    place: Place
    operands: Operands  # where each of its tensors stands in `Tensors`
    matrix: tuple[int, ...] = ()  # with factors: the whole tensor's matrices, rows and columns


class Tensors(NamedTuple):
    """This rank's part of every tensor of one step."""

    flat: list[torch.Tensor]
    addresses: tuple[int, ...]
    only_sources_move: bool = False  # if so, all others lie where they did at the last step

    @staticmethod
    def located(flat: list[torch.Tensor]) -> "Tensors":
        return Tensors(flat, tuple(map(torch.Tensor.data_ptr, flat)))

    def of(self, member: LaunchedParam) -> Operands:
        return member.operands.map(self.flat.__getitem__)


Number = float | torch.Tensor
"""A tensor is a scalar on a device, which the host would have to wait for."""


class DeviceValues(NamedTuple):
    """The values of a step that stay on a device, for routes that read them there."""

    rates: Sequence[torch.Tensor | None] = ()  # float32; each replaces its group's
    factor: torch.Tensor | None = None  # float32; multiplies every group's
    active: torch.Tensor | None = None  # bool
    counts_are_addresses: bool = False  # of int64 tensors, and the recent rates of float32 ones


ALL_ON_HOST = DeviceValues()


class StepValues(NamedTuple):
    """What changes from step to step, as Python's own numbers: a step of a few tensors would spend
    most of its time in NumPy's calls."""

    # For each group: the two words of its seed, the body's hyperparameters, and then the factor of
    # its gradients.
    groups: Sequence[tuple[float, ...]]
    counts: Sequence[int]  # the steps that each row has taken
    written: set[int]  # a launch adds a row as it first changes that row's tensors
    on_device: DeviceValues = ALL_ON_HOST
    recent_rates: Sequence[Any] = ()  # of each row, if some feed their errors into the momentum


def count_for_jax(steps: int) -> np.int32:
    """torch's count of steps, which has no end, as JAX keeps it."""
    return np.int32(steps if steps <= LAST_COUNT else cycled_count(Index.of(steps), np))


Launch = Callable[[StepValues, Tensors], None]


class Gradients(NamedTuple):
    """Gradients on one device, and where they stand in `Tensors`."""

    rows: Sequence[int]
    sizes: Sequence[int]
    dtypes: Sequence[torch.dtype]
    device: torch.device
    format: Format | None = None  # if they are codes
    scale_rows: Sequence[int] = ()


SumSquares = Callable[[Number, Tensors], Number]
"""The sum of (gradient * unit) ** 2 over some of the tensors."""

SumLines = Callable[[Number, Tensors], torch.Tensor]
"""The sums of (gradient * unit) ** 2 along rows and columns. The result is flat: for each gradient,
the sums of its rows and then those of its columns."""


class FactoredParam(NamedTuple):
    row: int
    group: int
    matrices: Matrices  # of the whole tensor
    factors: Factors  # where they stand in `Tensors`


UpdateFactors = Callable[[torch.Tensor, Sequence[float], torch.Tensor | None, Tensors], None]
"""Takes the whole tensors' sums, each group's b2, and whether the step is taken if only the device
knows that."""


class Route(abc.ABC):
    name: ClassVar[str]
    backends: ClassVar[tuple[str, ...]]  # the values of `backend`, besides "auto", that take it
    purpose: ClassVar[str]  # why `auto` takes it
    reads_device_values: ClassVar[bool] = False

    @property
    def needs_trial(self) -> bool:
        """Whether it runs on hardware that the project's tests may not have seen."""
        return False

    @classmethod
    @abc.abstractmethod
    def open(cls, backend: str, device: torch.device) -> Self | None:
        """None if the route is not for this device. Raises if it was named and cannot be had."""

    @abc.abstractmethod
    def supports(self, work: Work) -> bool:
        """Whether it runs this work. If not, the next route is asked."""

    @abc.abstractmethod
    def prepare(self, work: Work, members: Sequence[LaunchedParam]) -> Launch: ...

    @abc.abstractmethod
    def prepare_squares(self, grads: Gradients, dtype: np.dtype) -> SumSquares | None:
        """Prepares a sum of squares in `dtype`. None leaves that to the next route."""

    def prepare_lines(self, grads: Gradients, matrices: Sequence[Matrices]) -> SumLines | None:
        """The gradients have one dtype, and `matrices` describes this rank's part of each."""
        return None

    def prepare_factors(
        self, params: Sequence[FactoredParam], like: torch.Tensor
    ) -> UpdateFactors | None:
        """All their factors have the dtype and device of `like`."""
        return None
