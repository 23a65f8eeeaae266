"""Writes float32 values into a 16-bit tensor, with the rounding and the noise of a step."""

import functools
import threading

import torch

from kernels_pallas.elementwise.body import Operands, Step
from kernels_pallas.elementwise.indexing import Gaps
from kernels_pallas.rules.move import Move
from torch_bridge import _tensors
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import selection
from torch_bridge._routes.route import Launch, LaunchedParam, StepValues, Tensors, Work

_DESCENT = Step(Move("decoupled"), decays=False)


@functools.lru_cache(maxsize=4096)
def _launch(
    thread: int,  # since a launch keeps its table from call to call
    device: torch.device,
    dtype: torch.dtype,
    size: int,
    place: tuple[int, Gaps, bool],
) -> Launch:
    work = Work(_DESCENT, device, Operands(torch.float32, dtype))
    members = [LaunchedParam(0, 0, 0, size, Place((), *place), Operands(0, 1))]
    return selection.route_for("auto", work, members).prepare(work, members)


def write(target: torch.Tensor, values: torch.Tensor, place: Place, seed: int, count: int) -> None:
    """`place` is that of the target in the whole tensor, whose indices the noise follows."""
    if not target.numel():
        return
    dense = target if _tensors.is_addressable(target) else target.new_empty(target.shape)
    launch = _launch(threading.get_ident(), dense.device, dense.dtype, dense.numel(), place[1:])
    # Descent from zero, at a rate of -1, ends at the values.
    numbers = seed % 2**32, seed >> 32, -1.0, 0.0, 1.0
    tensors = Tensors.located([_tensors.addressable(values), dense.zero_()])
    launch(StepValues([numbers], [count], set()), tensors)
    if dense is not target:
        target.copy_(dense)
