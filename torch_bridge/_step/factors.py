"""The first pass of a factored step: it takes the gradients' squares into the factors."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.profiler import record_function

from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.rules.factored import Factors, Matrices
from torch_bridge._distributed import dtensor
from torch_bridge._routes import selection
from torch_bridge._routes.launch import Request
from torch_bridge._routes.route import FactoredParam, Tensors
from torch_bridge._state.factoring import WholeSums
from torch_bridge._state.settings import Settings


class FactorPass:
    """It is kept with its plan, and holds no tensor of the user's. Every rank must run it."""

    def __init__(self, requests: Sequence[Request], grads: Sequence[Any], flat: list[Any]) -> None:
        alike = collections.defaultdict(list)
        for member, work, backend, needs_copy, offloads in requests:
            grad, factors = grads[member.row], Factors(*member.operands.factors)
            place = getattr(grad, "device_mesh", None), dtensor.replicas(grad), grad.device
            # With offload, `backend` says how the host steps, and the gradients are not there.
            for_sums = "torch" if needs_copy[0] else "auto" if offloads else backend
            matrices: Any = Matrices.of(tuple(grad.shape))
            key = for_sums, backend, place, work.dtypes.source, work.dtypes.factors, offloads
            alike[key].append(FactoredParam(member.row, member.group, matrices, factors))
        # One launch sums the gradients of each batch, and another updates their factors.
        self._batches = []
        for (for_sums, backend, *_), same in alike.items():
            same.sort(key=lambda x: (x.matrices, x.group))
            sums = WholeSums(for_sums, grads, {x.row: x.matrices for x in same})
            like = flat[same[0].factors.rows]
            self._batches.append(
                (sums, selection.prepare_factors(backend, same, like), like.device)
            )

    @record_function("halfstep_factors")
    def run(self, settings: Sequence[Settings], scaling: GradScaling, tensors: Tensors) -> None:
        b2_by_group = [each.hyper["b2"] for each in settings]
        for sums, update, device in self._batches:
            active = scaling.active.to(device) if torch.is_tensor(scaling.active) else None
            update(sums(scaling.grad_factor, tensors).to(device), b2_by_group, active, tensors)
