"""Runs the CPU kernel on the tensors' own memory, with no JAX program."""

import ctypes
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from jax_opt._for_torch import DeviceKind, cpu_kernel, select
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Stored
from kernels_pallas.formats.coded import SCALE_DTYPE
from kernels_pallas.rules.factored import Matrices
from kernels_pallas.rules.sum import SUM_RULE
from torch_bridge._routes.route import (
    Gradients,
    Launch,
    LaunchedParam,
    Number,
    Route,
    StepValues,
    SumLines,
    SumSquares,
    Tensors,
    Work,
)
from torch_bridge._routes.table import Table, copier
from torch_bridge._tensors import jax_dtype

_IMPORTED_IN = os.getpid()


def _threads() -> int:
    """Negative for threads of the kernel's own: torch's do not survive a fork."""
    return torch.get_num_threads() * (1 if os.getpid() == _IMPORTED_IN else -1)


@dataclasses.dataclass(frozen=True)
class Cpu(Route):
    automatic: bool

    name = "cpu"
    backends = ("cpu",)
    purpose = "the CPU kernel steps all tensors in place, on torch's threads"

    @classmethod
    def open(cls, backend: str, device: torch.device) -> Self | None:
        if device.type != "cpu":
            if backend == "auto":
                return None
            raise ValueError(f"backend='cpu' cannot step tensors on {device}; use backend='auto'")
        is_built = select(backend, DeviceKind("cpu", "cpu")).name == "cpu"
        return cls(backend == "auto") if is_built else None

    def supports(self, work: Work) -> bool:
        return cpu_kernel.has_kernel(work.body, work.dtypes.map(jax_dtype), self.automatic)

    def prepare(self, work: Work, members: Sequence[LaunchedParam]) -> Launch:
        kernel, table = cpu_kernel.kernel_id(work.body, work.dtypes.map(jax_dtype)), Table(members)
        step_at = cpu_kernel.runtime().halfstep_step_at

        # A step of one small tensor would spend most of its time making these anew.
        groups, count = 1 + max(x.group for x in members), len(work.body.hyperparameters) + 1
        numbers: Any = (ctypes.c_float * (groups * count))()
        seeds: Any = (ctypes.c_uint32 * (groups * 2))()
        arrays = table.values.ctypes.data, ctypes.addressof(numbers), ctypes.addressof(seeds)
        args = kernel, *arrays, len(table.rows), table.gap_count
        copied: object = None
        is_small = sum(x.size for x in members) <= 2**16  # the kernel would use one thread anyway

        def launch(step: StepValues, tensors: Tensors) -> None:
            nonlocal copied
            table.refresh(step, tensors)
            if step.groups != copied:  # the micro-batches of one sum all have the same
                for group, values in enumerate(step.groups[:groups]):
                    seeds[2 * group : 2 * group + 2] = values[:2]
                    numbers[group * count : (group + 1) * count] = values[2:]
                copied = step.groups
            threads = 1 if is_small else _threads()
            # A signal's handler runs as the call returns, before any line that comes after it.
            step.written.update(table.rows)
            if step_at(*args, threads):
                step.written.difference_update(table.rows)
                raise MemoryError("the CPU kernel has no memory for its list of tensors")

        return launch

    def _decoding(self, grads: Gradients) -> tuple[int, Sequence[int]] | None:
        """For plain gradients, 0 and the number of each one's dtype. For codes, the kernel that
        adds to such codes, which has their decoder, and where their scales stand."""
        if not grads.format:
            return 0, [cpu_kernel.DTYPES.index(jax_dtype(x)) for x in grads.dtypes]
        body = Step(SUM_RULE, decays=False, format=grads.format)
        stored = Stored(jax_dtype(grads.dtypes[0]), SCALE_DTYPE)
        dtypes = Operands(jax_dtype(torch.bfloat16), jax_dtype(torch.bfloat16), (stored,))
        if not cpu_kernel.has_kernel(body, dtypes, self.automatic):
            return None
        return cpu_kernel.kernel_id(body, dtypes), grads.scale_rows

    def prepare_squares(self, grads: Gradients, dtype: np.dtype) -> SumSquares | None:
        if dtype != np.float32 or not (decoding := self._decoding(grads)):
            return None
        count, (adder, last) = len(grads.rows), decoding
        table = np.array([grads.sizes, grads.rows, last], np.int64)
        copy_addresses = copier([*grads.rows, *grads.scale_rows], table[1:])
        sum_at, address = cpu_kernel.runtime().halfstep_sum_squares_at, table.ctypes.data

        def sum_squares(unit: Number, tensors: Tensors) -> float:
            copy_addresses(tensors.addresses)
            return sum_at(adder, float(unit), address, count, _threads())

        return sum_squares

    def prepare_lines(self, grads: Gradients, matrices: Sequence[Matrices]) -> SumLines | None:
        if grads.dtypes[0] == torch.float64 or not (decoding := self._decoding(grads)):
            return None
        count, (adder, last) = len(grads.rows), decoding
        sizes = zip(*(each.sizes() for each in matrices), strict=True)
        table = np.array([grads.rows, last, *sizes], np.int64)
        copy_addresses = copier([*grads.rows, *grads.scale_rows], table)
        length = sum(sum(each.factor_lengths()) for each in matrices)
        sum_at = cpu_kernel.runtime().halfstep_sum_lines_at

        def sum_lines(unit: Number, tensors: Tensors) -> torch.Tensor:
            copy_addresses(tensors.addresses)
            sums = torch.zeros(length, dtype=torch.float64, device="cpu")
            if sum_at(adder, float(unit), table.ctypes.data, count, sums.data_ptr(), _threads()):
                raise MemoryError("the CPU kernel has no memory for the sums of a factored step")
            return sums

        return sum_lines
