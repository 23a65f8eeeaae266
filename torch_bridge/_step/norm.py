"""The gradients' norm over all groups, devices and ranks, and the scaling that follows from it.

Whatever is computed on a GPU stays there, as a tensor, until the step needs it on the host.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.profiler import record_function

from kernels_pallas.elementwise.scaling import GradScaling, Limits, grad_scaling, norm_unit
from torch_bridge._distributed import dtensor
from torch_bridge._routes import packing, selection
from torch_bridge._routes.route import Number, SumSquares, Tensors
from torch_bridge._tensors import torch_dtype


def _total(values: Sequence[Number]) -> Number:
    """Sums numbers and tensors, on the device of the first tensor."""
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    numbers = [x for x in values if not isinstance(x, torch.Tensor)]
    moved = [x.to(tensors[0].device) for x in tensors]
    terms: list[Any] = [*moved, *numbers]
    return functools.reduce(operator.add, terms) if terms else 0.0


class Norm:
    """Sums the squares of gradients like those at `rows` of `grads`. It holds no tensor.

    Every rank of `meshes` takes part in each sum, whichever gradients it has itself.
    """

    def __init__(
        self, backend: str, grads: Sequence[Any], rows: Iterable[int], meshes: Sequence[Any]
    ) -> None:
        wide = any(grad.dtype == torch.float64 for grad in grads)
        self.dtype = np.dtype(np.float64 if wide else np.float32)
        self._meshes, shards = meshes, list(map(dtensor.local, grads))
        alike = collections.defaultdict(list)
        for row in rows:
            mesh = grad.device_mesh if dtensor.is_sharded(grad := grads[row]) else None
            alike[
                mesh, dtensor.replicas(grad), grad.device, packing.in_slot(shards[row])[1]
            ].append(row)
        self._backend, scales_at = backend, packing.scale_rows(shards)
        self._gradients = [
            (mesh, replicas, packing.described(shards, same, scales_at))
            for (mesh, replicas, *_), same in alike.items()
        ]

    @functools.cached_property
    def _parts(self) -> list[tuple[Any, int, SumSquares]]:
        """Most optimizers never need a norm, and then its kernel is not built."""
        return [
            (mesh, replicas, selection.prepare_squares(self._backend, some, self.dtype))
            for mesh, replicas, some in self._gradients
        ]

    @record_function("halfstep_norm")
    def squares(self, unit: Number, tensors: Tensors) -> Number:
        sums: dict[Any, list[Number]] = {mesh: [] for mesh in (None, *self._meshes)}
        for mesh, replicas, sum_squares in self._parts:
            squares = sum_squares(unit, tensors)
            sums[mesh].append(squares if replicas == 1 else squares / replicas)
        for mesh in self._meshes:
            if not isinstance(ours := _total(sums[mesh]), torch.Tensor):
                ours = torch.full((), ours, dtype=torch.float64, device=mesh.device_type)
            sums[None].append(dtensor.sum_over(mesh, ours))
        return _total(sums[None])


def find_scaling(
    limits: Limits, skips: bool, precision: np.dtype, sum_squares: Callable[[Number], Number]
) -> GradScaling:
    """Decides the gradients' factor and whether to skip. The loss scale may be a tensor."""
    number, dtype = precision.type, torch_dtype(precision)
    scale, limit = limits
    with np.errstate(all="ignore"):
        limit = None if limit is None else number(limit)
        if isinstance(scale, torch.Tensor):
            scale, limit = scale.to(dtype).reshape(()), limit and float(limit)
            unit = norm_unit(Limits(scale, limit), torch) if limit else 0.0
        else:
            unit = float(norm_unit(Limits(number(scale), limit), np))
        squares = sum_squares(unit) if skips or limit is not None else 0.0
        if not (isinstance(squares, torch.Tensor) or isinstance(scale, torch.Tensor)):
            factor, active = grad_scaling(Limits(number(scale), limit), skips, number(squares), np)
            return GradScaling(float(factor), bool(active))
        if not isinstance(squares, torch.Tensor):
            squares = scale.new_full((), float(number(squares)))
        elif isinstance(scale, torch.Tensor):
            scale = scale.to(squares.device)
        return grad_scaling(Limits(scale, limit), skips, squares.to(dtype), torch)
