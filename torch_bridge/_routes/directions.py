"""Gets the directions of a piece: some whole tensors of one shape, which are worked on together."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.profiler import record_function

from jax_opt._for_torch import (
    Method,
    matrix,
)
from kernels_pallas.formats.coded import Format, rows_shape
from torch_bridge import _tensors
from torch_bridge._routes.route import Number
from torch_bridge._routes.torch_ops import program
from torch_bridge._routes.traced import DLPack, TracedRoute

PIECE_ELEMENTS = {"cpu": 2**20, "other": 2**25}
"""The most elements in a piece, unless a single layer has more. A step's temporaries are a few
float32 copies of one piece."""


class Inputs(NamedTuple):
    """One parameter's whole tensors."""

    position: int
    momentum: list[torch.Tensor]  # or its codes and scales
    grad: list[torch.Tensor]  # empty unless the method reads it
    own: list[torch.Tensor]  # the method's own buffers, such as PSGD's factors


class Values(NamedTuple):
    """What changes from step to step."""

    hyper: dict[str, float]
    grad_factor: Number
    words: tuple[Any, ...]  # the seed's two, and the count of steps
    due: bool


class MethodCall(NamedTuple):
    """What the parameters of one piece have in common."""

    route: TracedRoute
    method: Method
    plan: Any
    format: Format | None  # of the momenta
    origins: np.ndarray  # of the plan's layers in the whole parameter, which may have more
    values: Any = None

    @property
    def changed_buffers(self) -> Sequence[int]:
        return self.method.changed_buffers(self.plan, self.values.due)

    @property
    def dtype(self) -> torch.dtype:
        return _tensors.torch_dtype(self.plan.dtype)

    @property
    def most_elements(self) -> int:
        return PIECE_ELEMENTS.get(self.route.device.type, PIECE_ELEMENTS["other"])

    def empty_results(self, leaves: int) -> list[torch.Tensor]:
        """Uninitialised tensors like the results of `compute` for a piece of so many leaves."""
        buffers = self.plan.buffers()
        shapes = [self.plan.layering.shape, *(buffers[i].own_shape for i in self.changed_buffers)]
        return [torch.empty(leaves, *x, dtype=self.dtype, device=self.route.device) for x in shapes]


def with_shape(plan: Any, shape: tuple[int, ...]) -> Any:
    """The plan for some of a parameter's layers, which have this shape together."""
    return dataclasses.replace(plan, layering=dataclasses.replace(plan.layering, shape=shape))


def initialise(method: Method, plan: Any, hyper: dict[str, float], own: list[torch.Tensor]) -> None:
    """Fills a parameter's new buffers."""
    if not plan.layering.count:
        return
    numbers = {name: np.array(value, plan.dtype) for name, value in hyper.items()}
    first = program.run(matrix.initial_buffers, (method, plan), own[0].device, numbers)
    for buffer, values in zip(own, first, strict=True):
        buffer.copy_(values.reshape(buffer.shape))


def in_pieces(call: MethodCall, items: list[Any]) -> Iterator[list[Any]]:
    """`items` has one for each of some parameters of the call's plan."""
    most = max(call.most_elements // max(math.prod(call.plan.layering.shape), 1), 1)
    while items:
        length = min(len(items), most)
        if isinstance(call.route, DLPack):  # which compiles for each length
            length = 1 << length.bit_length() - 1
        yield items[:length]
        items = items[length:]


def _run(call: MethodCall, positions: list[int], stacked: list[Any]) -> list[torch.Tensor]:
    route, (hyper, factor, words, due), (momenta, grads, own) = call.route, call.values, stacked
    numbers = matrix.Numbers(
        np.array(list(hyper.values()), call.plan.dtype),
        factor.to(route.device) if torch.is_tensor(factor) else np.array(factor, call.plan.dtype),
        np.array(words, np.uint32),
        np.array(positions, np.uint32),
        call.origins,
    )
    how = due, tuple(hyper), call.most_elements
    static = matrix.Specialisation(call.method, call.plan, call.format, *how)
    arguments = numbers, momenta, grads[0] if grads else None, own
    found, changed = route.run(matrix.directions, static, *arguments)
    return [x.contiguous() for x in (found, *changed)]


def _by_layers(call: MethodCall, positions: list[int], stacked: list[Any]) -> list[torch.Tensor]:
    """Computes the direction of one parameter that has more layers than fit a piece, as a stack of
    experts does, some layers at a time."""
    (momenta, grads, own), layering, results = stacked, call.plan.layering, call.empty_results(1)
    axis, total = layering.axis, layering.shape[layering.axis]
    most = max(call.most_elements * total // math.prod(layering.shape), 1)
    for start in range(0, total, most):
        length = min(most, total - start)
        shape = (*layering.shape[:axis], length, *layering.shape[axis + 1 :])
        first, last = (n * layering.count // total for n in (start, start + length))
        some = call._replace(plan=with_shape(call.plan, shape), origins=call.origins[:, first:last])
        # The method's own buffers have the layers' axes first.
        part = [
            [x.narrow(1 + along, start, length) for x in tensors]
            for tensors, along in ((momenta, axis), (grads, axis), (own, 0))
        ]
        found = _run(some, positions, part)
        for i, (whole, new) in enumerate(zip(results, found, strict=True)):
            whole.narrow(1 if i else 1 + axis, start, length).copy_(new)
    return results


def _stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A GPU's sums take another order on unaligned memory, where DDP may put a gradient at one step
    and not at the next. Such a tensor is copied, so that a resumed run has the same bits."""
    stack = torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0][None]
    return stack.clone() if stack.data_ptr() % 16 else stack


@record_function("halfstep_directions")
def compute(call: MethodCall, piece: Sequence[Inputs]) -> list[torch.Tensor]:
    """The directions, and then each buffer that changes, all with a first axis of parameters."""
    positions, *columns = map(list, zip(*piece, strict=True))
    stacked = [[_stacked(x) for x in zip(*column, strict=True)] for column in columns]
    layering = call.plan.layering
    # Layers that lie within a row could cut a group of codes in two.
    outer_axes = len(rows_shape(layering.shape)) - 1 if call.format else len(layering.shape)
    has_its_shape = piece[0].momentum[0].shape == layering.shape
    can_cut = layering.layer_axes and layering.axis < outer_axes and has_its_shape
    if can_cut and math.prod(layering.shape) > call.most_elements:
        return _by_layers(call, positions, stacked)
    return _run(call, positions, stacked)
