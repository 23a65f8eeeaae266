"""The first pass of a factored step: it takes the gradients' squares into the factors."""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.profiler import record_function

from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.rules.factored import Matrices
from torch_bridge._distributed import dtensor
from torch_bridge._routes import factors, packing, selection
from torch_bridge._routes.route import FactoredParam, Gradients, Tensors
from torch_bridge._state.factoring import ShardedSums
from torch_bridge._state.settings import Settings


class _Batch:
    """Parameters whose gradients one launch sums, and whose factors another updates."""

    def __init__(
        self,
        backends: tuple[str, str],
        params: list[FactoredParam],
        grads: Sequence[Any],
        tensors: Tensors,
        scales_at: dict[int, int],
    ) -> None:
        own = [grads[x.row] for x in params]
        shards = {x.row: dtensor.local(grad) for x, grad in zip(params, own, strict=True)}
        filled = [x for x in params if shards[x.row].numel()]
        self._device, self._sum_lines = shards[params[0].row].device, None
        if filled:
            rows, packed = [x.row for x in filled], packing.packed_form(shards[filled[0].row])
            coding = (packed.packer.format, [scales_at[row] for row in rows]) if packed else ()
            stored = Gradients(rows, [tensors.flat[row] for row in rows], *coding)
            local = [Matrices(tuple(shards[x.row].shape), x.matrices.row_axis) for x in filled]
            self._sum_lines = selection.prepare_lines(backends[0], stored, local)
        self._over_ranks = ShardedSums(own, [x.matrices for x in params])
        model = tensors.flat[params[0].factors.rows]
        self._factors_device = model.device
        self._update = selection.prepare_factors(backends[1], params, model)

    def run(self, b2_by_group: Sequence[float], verdict: Verdict, tensors: Tensors) -> None:
        if self._sum_lines:
            sums = self._sum_lines(verdict.grad_factor, tensors)
        else:
            sums = torch.empty(0, dtype=factors.sum_dtype(self._device), device=self._device)
        device = self._factors_device
        active = verdict.active.to(device) if torch.is_tensor(verdict.active) else None
        self._update(self._over_ranks(sums).to(device), b2_by_group, active, tensors)


class FactorPass:
    """It is kept with its plan, and holds no tensor of the user's. Every rank must run it."""

    def __init__(
        self,
        params: Sequence[FactoredParam],
        settings: Sequence[Settings],
        grads: Sequence[Any],
        tensors: Tensors,
        unaddressable: Collection[int],
    ) -> None:
        alike = collections.defaultdict(list)
        for param in sorted(params, key=lambda x: (x.matrices, x.group)):
            grad, own = grads[param.row], settings[param.group]
            factor = tensors.flat[param.factors.rows]
            place = getattr(grad, "device_mesh", None), dtensor.replicas(grad), grad.device
            stored = grad.dtype, bool(packing.packed_form(dtensor.local(grad)))
            # With offload, `backend` says how the host steps, and the gradients are not there.
            backends = "auto" if own.offload else own.backend, own.backend
            if param.row in unaddressable:
                backends = "torch", own.backend
            alike[backends, place, stored, factor.dtype, factor.device].append(param)
        scales_at = packing.scale_rows(list(map(dtensor.local, grads)))
        self._batches = [
            _Batch(backends, same, grads, tensors, scales_at)
            for (backends, *_), same in alike.items()
        ]

    @record_function("halfstep_factors")
    def run(self, settings: Sequence[Settings], verdict: Verdict, tensors: Tensors) -> None:
        b2_by_group = [each.hyper["b2"] for each in settings]
        for batch in self._batches:
            batch.run(b2_by_group, verdict, tensors)
