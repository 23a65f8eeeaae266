"""The first pass of a factored step: it takes the gradients' squares into the factors."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.profiler import record_function

from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.rules.factored import KEYS, Factors, Matrices
from torch_bridge._state.factoring import sums_of_squares
from torch_bridge._state.layout import State
from torch_bridge._state.settings import Settings


@record_function("halfstep_factors")
def update(entries: Sequence[tuple[torch.Tensor, Any, State, Settings]], verdict: Verdict) -> None:
    """Takes each parameter with its gradient, state and settings. Every rank must call this."""
    alike = collections.defaultdict(list)
    for param, grad, state, settings in entries:
        place = getattr(param, "device_mesh", None), param.device, state[KEYS.rows].device
        key = settings.matrices(param), settings.hyper["b2"], param.dtype, place
        alike[key].append((grad, state))
    targets, values = [], []
    for (matrices, b2, _, (_, _, device)), same in alike.items():
        assert matrices is not None
        grads, states = zip(*same, strict=True)
        sums = Factors(*(x.to(device) for x in sums_of_squares(matrices, grads, verdict[0])))
        old = Factors(*(torch.stack([state[key] for state in states]) for key in KEYS))
        stack = Matrices((len(same), *matrices.shape), matrices.row_axis + 1)
        for key, before, new in zip(KEYS, old, stack.factors(sums, torch, old, b2), strict=True):
            if torch.is_tensor(verdict.active):
                new = torch.where(verdict.active.to(device), new, before)
            targets += [state[key] for state in states]
            values += new.unbind()
    torch._foreach_copy_(targets, values)  # The public `copy_` would be a launch for each.
