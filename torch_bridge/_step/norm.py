"""The gradients' norm over all groups, devices and ranks, and the verdict that follows from it.

Whatever is computed on a GPU stays there, as a tensor, until the step needs it on the host.
"""

import collections
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.profiler import record_function

from kernels_pallas.elementwise.verdict import Limits, Verdict, judge, norm_unit
from torch_bridge._distributed import dtensor
from torch_bridge._routes import packing, selection
from torch_bridge._routes.route import Gradients, Number, Tensors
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
        models, scales_at = packing.with_codes(shards), packing.scale_rows(shards)
        alike = collections.defaultdict(list)
        for row in rows:
            mesh = grad.device_mesh if dtensor.is_sharded(grad := grads[row]) else None
            format = packed.packer.format if (packed := packing.packed_form(shards[row])) else None
            alike[mesh, dtensor.replicas(grad), grad.device, format].append(row)
        self._parts = []
        for (mesh, replicas, _, format), same in alike.items():
            scales = [scales_at[row] for row in same if format]
            some = Gradients(same, [models[row] for row in same], format, scales)
            self._parts.append(
                (mesh, replicas, selection.prepare_squares(backend, some, self.dtype))
            )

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


def reach_verdict(limits: Limits, skips: bool, norm: Norm, tensors: Tensors | None) -> Verdict:
    """Decides the gradients' factor and whether to skip. `tensors` is None if the norm is not
    needed. The loss scale may be a tensor."""
    number, dtype = norm.dtype.type, torch_dtype(norm.dtype)
    scale, limit = limits
    with np.errstate(all="ignore"):
        limit = None if limit is None else number(limit)
        if isinstance(scale, torch.Tensor):
            scale, limit = scale.to(dtype).reshape(()), limit and float(limit)
            unit = norm_unit(Limits(scale, limit), torch) if limit else 0.0
        else:
            unit = float(norm_unit(Limits(number(scale), limit), np))
        squares = 0.0 if tensors is None else norm.squares(unit, tensors)
        if not (isinstance(squares, torch.Tensor) or isinstance(scale, torch.Tensor)):
            factor, active = judge(Limits(number(scale), limit), skips, number(squares), np)
            return Verdict(float(factor), bool(active))
        if not isinstance(squares, torch.Tensor):
            squares = scale.new_full((), float(number(squares)))
        elif isinstance(scale, torch.Tensor):
            scale = scale.to(squares.device)
        return judge(Limits(scale, limit), skips, squares.to(dtype), torch)
