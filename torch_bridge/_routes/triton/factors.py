"""The host's side of a factored step's first pass: three launches, for any number of tensors."""

import functools
import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kernels_pallas.rules.factored import Matrices
from torch_bridge._routes.route import FactoredParam, Gradients, Number, Tensors
from torch_bridge._routes.table import copier
from torch_bridge._routes.triton import launching, layout, source
from torch_bridge._routes.triton.layout import FactorFields, Header, SumFields
from torch_bridge._tensors import jax_dtype

_HEADER = len(Header._fields)


def _starts(lengths: Sequence[int]) -> list[int]:
    """Where each part starts, and last where they all end."""
    return list(itertools.accumulate(lengths, initial=0))


@functools.cache
def _sum_kernels(dtype: torch.dtype, format: Any) -> tuple[Any, Any]:
    written = importlib.import_module("torch_bridge._routes.triton.factor_kernels")
    return source.load(source.lines_source(jax_dtype(dtype), format)), written.halfstep_join_tiles


@functools.cache
def _update_kernel() -> Any:
    return source.load(source.factors_source())


class SumLines:
    def __init__(self, grads: Gradients, matrices: Sequence[Matrices]) -> None:
        self._device, self._count = grads.device, len(matrices)
        count, height, width = np.array([each.sizes() for each in matrices], np.int64).T
        down, across = -(-height // layout.SUM_TILE[0]), -(-width // layout.SUM_TILE[1])
        *partial_at, self._partial_length = _starts(count * (height * across + width * down))
        *sums_at, self._length = _starts(count * (height + width))
        ends, unset = np.cumsum(count * down * across), np.zeros_like(count)
        fields = SumFields(unset, unset, count, height, width, partial_at, sums_at)
        self._table = np.concatenate([Header(self._count), ends, *fields, [0]])
        addresses = self._table[_HEADER + self._count :]
        self._copy_addresses = copier([*grads.rows, *grads.scale_rows], addresses)
        self._programs = int(ends[-1])
        self._stored_as = grads.dtypes[0], grads.format

    def __call__(self, factor: Number, tensors: Tensors) -> torch.Tensor:
        self._copy_addresses(tensors.addresses)
        _held = launching.set_unit(self._table, factor, self._device)
        partial, sums = (
            torch.empty(int(n), dtype=torch.float64, device=self._device)
            for n in (self._partial_length, self._length)
        )
        for kernel, more in zip(
            _sum_kernels(*self._stored_as), [(partial,), (partial, sums)], strict=True
        ):
            launching.launch(kernel, self._programs, self._table, self._device, True, *more)
        return sums


class UpdateFactors:
    def __init__(self, params: Sequence[FactoredParam], device: torch.device) -> None:
        self._device, self._groups = device, [x.group for x in params]
        count, height, width = np.array([x.matrices.sizes() for x in params], np.int64).T
        unset, sums_at = np.zeros_like(count), _starts(count * (height + width))[:-1]
        fields = FactorFields(unset, unset, unset, count, height, width, sums_at)
        self._table = np.concatenate([Header(len(params)), np.cumsum(count), *fields])
        own = self._table[_HEADER + len(params) :].reshape(len(fields), -1)
        self._b2 = FactorFields(*own).b2.view(np.float64)
        places = itertools.chain(*zip(*(x.factors for x in params), strict=True))
        self._copy_addresses, self._programs = copier(list(places), own), int(count.sum())

    def __call__(
        self,
        sums: torch.Tensor,
        b2_by_group: Sequence[float],
        active: torch.Tensor | None,
        tensors: Tensors,
    ) -> None:
        self._copy_addresses(tensors.addresses)
        self._b2[:] = np.take(b2_by_group, self._groups)
        is_active = 0 if active is None else active.data_ptr()
        self._table[:_HEADER] = Header(len(self._groups), active=is_active)
        launching.launch(_update_kernel(), self._programs, self._table, self._device, True, sums)
