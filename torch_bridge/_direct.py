"""Runs the CPU kernel on the tensors' own memory."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from jax_opt._backends import _cpu
from kernels_pallas._bodies import Step
from kernels_pallas._indexing import Gaps
from torch_bridge._dlpack import jax_dtype

Tensors = Sequence[torch.Tensor]


@functools.cache
def _fields(body: Step, dtypes: tuple[torch.dtype, ...]) -> list[int]:
    return _cpu.leaf_fields(body, [jax_dtype(dtype) for dtype in dtypes])


def step(
    body: Step, gaps: Gaps, scalars: np.ndarray, keys: np.ndarray, leaves: Sequence[Tensors]
) -> None:
    """Steps leaves of (gradient, weight, *moments) that all have the same dtypes and gaps."""
    fields = _fields(body, tuple(x.dtype for x in leaves[0]))
    rows, table = [], []
    for row, leaf in enumerate(leaves):
        if all(map(torch.Tensor.is_contiguous, leaf)) and not (
            leaf[0].is_neg() or leaf[1].is_neg()
        ):
            rows.append(row)
            table.append(leaf[0].numel())
            table += map(torch.Tensor.data_ptr, leaf)
            continue
        # Noise follows the row-major index, so other layouts go through a copy, one at a time.
        copies = [x.resolve_neg().contiguous() for x in leaf]
        step(body, gaps, scalars, keys[row : row + 1], [copies])
        for tensor, copy in zip(leaf[1:], copies[1:], strict=True):
            if copy is not tensor:
                tensor.copy_(copy)
    if rows:
        _cpu.step_at_addresses(fields, gaps, scalars, keys[rows], table, torch.get_num_threads())


def sum_squares(factor: float, grads: Tensors) -> float:
    dense = [g.resolve_neg().contiguous() for g in grads]
    table = [[_cpu.DTYPES.index(jax_dtype(g.dtype)), g.numel(), g.data_ptr()] for g in dense]
    return _cpu.sum_squares_at_addresses(factor, table, torch.get_num_threads())
