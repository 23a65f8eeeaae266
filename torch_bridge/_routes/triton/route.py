"""The Triton route, with the tables of a step and of the norm."""

import dataclasses
import functools
import importlib
import importlib.util
import os
import struct
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.elementwise.printer import fits_a_kernel
from kernels_pallas.formats.coded import Format
from kernels_pallas.rules.factored import Matrices
from torch_bridge import _tensors
from torch_bridge._routes import trial
from torch_bridge._routes.route import (
    ALL_ON_HOST,
    DeviceValues,
    FactoredParam,
    Gradients,
    Launch,
    LaunchedParam,
    Number,
    Route,
    StepValues,
    SumLines,
    SumSquares,
    Tensors,
    UpdateFactors,
    Work,
)
from torch_bridge._routes.table import Table, copier
from torch_bridge._routes.triton import factors, launching, layout, source
from torch_bridge._routes.triton.layout import Header

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # in the order of `halfstep_squares`
_HEADER = len(Header._fields)


def _kernels() -> Any:
    return importlib.import_module("torch_bridge._routes.triton.kernels")


@functools.cache
def _step_kernel(body: Step, dtypes: Operands, huge: bool, gap_count: int) -> Any:
    return source.load(source.step_source(body, dtypes, huge, gap_count))


def _program_ends(sizes: Sequence[int], chunk: int) -> np.ndarray:
    return np.cumsum(-(-np.array(sizes, np.int64) // chunk))


class _StepLaunch:
    def __init__(self, work: Work, members: Sequence[LaunchedParam]) -> None:
        self._device, fields = work.device, Table(members)
        ends = _program_ends([member.size for member in members], layout.STEP_CHUNK)
        number_count = len(work.body.hyperparameters) + 1
        self._groups = 1 + max(member.group for member in members)
        records = np.zeros((self._groups, layout.group_words(number_count) // 2), np.int64)
        parts = Header(len(members)), ends, fields.values.ravel(), records.ravel()
        self._table = np.concatenate(parts)
        self._fields = fields.moved_to(self._table[_HEADER + len(ends) : -records.size])
        self._rate_addresses = self._table[-records.size :].reshape(records.shape)[:, 0]
        self._points_to_none, self._bytes = True, self._table.data
        self._pack_values = struct.Struct(f"2I{number_count}f").pack_into
        first = 4 * layout.GroupWords().seed - records.nbytes  # counted from the table's end
        self._value_starts = list(enumerate(range(first, 0, records[0].nbytes)))
        self._programs = int(ends[-1])
        huge = any(member.place.huge for member in members)
        dtypes = work.dtypes.map(_tensors.jax_dtype)
        self._kernel = _step_kernel(work.body, dtypes, huge, fields.gap_count)
        self._many_registers = source.needs_many_registers(
            work.body, dtypes, huge, fields.gap_count
        )

    def _point_to(self, values: DeviceValues) -> list[torch.Tensor]:
        """Writes their addresses. Returns what must stay alive until the launch."""
        held: list[torch.Tensor] = []
        rates, factor, active, by_address = values
        factor_at, active_at = (launching.address(x, self._device, held) for x in (factor, active))
        self._table[:_HEADER] = Header(len(self._fields.rows), factor_at, active_at, by_address)
        self._rate_addresses[:] = [
            launching.address(x, self._device, held) for x in rates[: self._groups]
        ] or 0
        self._points_to_none = values is ALL_ON_HOST
        return held

    def __call__(self, step: StepValues, tensors: Tensors) -> None:
        groups, _, written, on_device, _ = step
        self._fields.refresh(step, tensors)
        for group, start in self._value_starts:
            self._pack_values(self._bytes, start, *groups[group])
        is_set = on_device is ALL_ON_HOST and self._points_to_none
        _held = None if is_set else self._point_to(on_device)
        launching.launch(
            self._kernel, self._programs, self._table, self._device, self._many_registers
        )
        written.update(self._fields.rows)


@functools.cache
def _squares_kernel(format: Format | None) -> Any:
    return source.load(source.squares_source(format)) if format else _kernels().halfstep_squares


class _Squares:
    def __init__(self, grads: Gradients) -> None:
        rows, sizes, dtypes, self._device, self._format, scale_rows = grads
        last = scale_rows or list(map(_DTYPES.index, dtypes))
        ends = _program_ends(sizes, layout.NORM_CHUNK)
        self._table = np.concatenate([Header(len(rows)), ends, sizes, rows, last, [0]])
        self._copy_addresses = copier([*rows, *scale_rows], self._table[_HEADER + 2 * len(rows) :])
        self._programs = int(ends[-1])

    def __call__(self, unit: Number, tensors: Tensors) -> Number:
        self._copy_addresses(tensors.addresses)
        _held = launching.set_unit(self._table, unit, self._device)
        totals = torch.empty(self._programs, dtype=torch.float64, device=self._device)
        if self._programs:
            kernel = _squares_kernel(self._format)
            launching.launch(kernel, self._programs, self._table, self._device, False, totals)
        return totals.sum()


def _takes_cpu_tensors() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _why_unsuited(backend: str, device: torch.device) -> str | None:
    if device.type == "cuda" or (
        backend != "auto" and device.type == "cpu" and _takes_cpu_tensors()
    ):
        return None
    return f"backend='triton' needs CUDA or ROCm tensors, and these are on {device}"


@dataclasses.dataclass(frozen=True)
class Triton(Route):
    name = "triton"
    backends = ("triton",)
    purpose = "one launch steps all tensors, in place and without waiting"
    reads_device_values = needs_trial = True

    @classmethod
    def open(cls, backend: str, device: torch.device, alone: bool = False) -> Self | None:
        if reason := _why_unsuited(backend, device):
            if backend == "auto":
                return None
            raise ValueError(f"{reason}; use backend='auto'")
        if importlib.util.find_spec("triton"):
            return cls()
        missing = "the triton package, which GPU builds of torch for Linux bring, is not installed"
        trial.accepted(cls.name, backend, device, missing, alone)
        return None

    def supports(self, work: Work) -> bool:
        dtypes = work.dtypes.map(_tensors.jax_dtype)
        return np.float64 not in dtypes.flat and fits_a_kernel(work.body, dtypes)

    def prepare(self, work: Work, members: Sequence[LaunchedParam]) -> Launch:
        return _StepLaunch(work, members)

    def prepare_squares(self, grads: Gradients, dtype: np.dtype) -> SumSquares | None:
        return _Squares(grads) if dtype == np.float32 else None

    def prepare_lines(self, grads: Gradients, matrices: Sequence[Matrices]) -> SumLines | None:
        return None if grads.dtypes[0] == torch.float64 else factors.SumLines(grads, matrices)

    def prepare_factors(
        self, params: Sequence[FactoredParam], like: torch.Tensor
    ) -> UpdateFactors | None:
        return factors.UpdateFactors(params, like.device) if like.dtype == torch.float32 else None


def count_steps(addresses: list[int], active: torch.Tensor | None, device: torch.device) -> None:
    """Adds 1 to the int64 at each of the distinct addresses, unless the step was skipped."""
    held: list[torch.Tensor] = []
    table = np.concatenate(
        [Header(len(addresses), 0, launching.address(active, device, held)), addresses]
    )
    launching.launch(
        _kernels().halfstep_count, -(-len(addresses) // layout.MASKED_BLOCK), table, device
    )
