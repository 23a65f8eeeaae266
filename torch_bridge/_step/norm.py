"""Decides once, over all groups and ranks, how to scale the gradients and whether to step."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kernels_pallas.elementwise.verdict import Limits, judge, norm_unit
from torch_bridge._distributed import dtensor
from torch_bridge._routes import selection
from torch_bridge._routes.route import Tensors


class Norm:
    """Sums the squares of gradients like these, given by their rows. It holds no tensor.

    Every rank of `meshes` takes part in each sum, whichever gradients it has itself.
    """

    def __init__(self, backend: str, grads: dict[int, Any], meshes: Sequence[Any]) -> None:
        wide = any(grad.dtype == torch.float64 for grad in grads.values())
        self.dtype = np.dtype(np.float64 if wide else np.float32)
        self._meshes = meshes
        alike = collections.defaultdict(list)
        for row, grad in grads.items():
            mesh = grad.device_mesh if dtensor.is_sharded(grad) else None
            alike[mesh, dtensor.replicas(grad), grad.device].append(row)
        self._parts = []
        for (mesh, replicas, _), rows in alike.items():
            shards = [dtensor.local(grads[row]) for row in rows]
            sum_squares = selection.prepare_squares(backend, rows, shards, self.dtype)
            self._parts.append((mesh, replicas, sum_squares))

    def squares(self, unit: np.floating, tensors: Tensors) -> float:
        totals = dict.fromkeys([None, *self._meshes], 0.0)
        for mesh, replicas, sum_squares in self._parts:
            totals[mesh] += sum_squares(unit, tensors) / replicas
        for mesh in self._meshes:
            ours = torch.tensor(totals[mesh], dtype=torch.float64, device="cpu")
            totals[mesh] = dtensor.sum_over(mesh, ours).item()
        return sum(totals.values())


def grad_factor(limits: Limits, skips: bool, norm: Norm, tensors: Tensors | None) -> float | None:
    """What to multiply every gradient by, or None if the step is to be skipped. Without `tensors`,
    the norm is not needed."""
    number = norm.dtype.type
    with np.errstate(all="ignore"):
        limits = Limits(*(None if limit is None else number(limit) for limit in limits))
        squares = 0 if tensors is None else norm.squares(number(norm_unit(limits, np)), tensors)
        factor, active = judge(limits, skips, number(squares), np)
    return float(factor) if active else None
