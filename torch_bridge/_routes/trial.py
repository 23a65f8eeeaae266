"""Tries a GPU route on a small step, while there is still time to choose the next."""

import numpy as np
import torch

from kernels_pallas.elementwise.body import Operands, Step
from kernels_pallas.rules.adam import Adam
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes.dlpack import DLPack
from torch_bridge._routes.route import Member, Route, StepValues, Tensors, Work

_BODY = Step(Adam("decoupled"))
_SIZES = (2048, 2048, 1101)


def _aligned(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """At a multiple of 256 bytes, which a GPU's allocator gives unasked and a CPU's does not."""
    room = torch.empty(len(values) + 128, dtype=torch.bfloat16, device=device)
    start = -room.data_ptr() % 256 // room.itemsize
    return room[start : start + len(values)].copy_(torch.from_numpy(values))


def _step_on(route: Route, device: torch.device) -> torch.Tensor:
    random = np.random.default_rng(0)
    flat = [_aligned(random.random(size), device) for size in _SIZES for _ in range(4)]
    members = [
        Member(row, row, 0, size, Place(()), Operands(at, at + 1, (at + 2, at + 3)))
        for row, (size, at) in enumerate(zip(_SIZES, range(0, len(flat), 4), strict=True))
    ]
    step = StepValues(
        numbers=np.array([[0.01, 0.1, 0.9, 0.99, 1e-8, 1]]),
        seeds=np.array([[1, 2]], np.uint32),
        counts=np.arange(len(members)) // 2,
        written=np.zeros(len(members), bool),
    )
    work = Work(_BODY, device, members[0].operands.map(lambda _: torch.bfloat16))
    route.prepare(work, members)(step, Tensors(flat, np.array([x.data_ptr() for x in flat])))
    return torch.cat(flat).cpu()


def fault_of(route: Route, device: torch.device) -> str | None:
    """What is wrong with the route's step, if it does not give the result of XLA on the CPU."""
    host = torch.device("cpu")
    try:
        with torch.no_grad():
            got = _step_on(route, device)
            reference = DLPack.open("xla", host)
            assert reference
            share = (got == _step_on(reference, host)).double().mean().item()
    except Exception as error:  # the compilers raise many types
        return f"{type(error).__name__}: {error}"
    return f"it matches the CPU in only {share:.0%} of elements" if share < 0.99 else None
