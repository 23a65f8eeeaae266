"""Joins a graph's elementwise calls into kernels, as XLA does for JAX.

Each torch call is a launch and a pass over memory. Here an elementwise value is written to memory
only if something else needs it there, as a matrix product does. The kernel that writes it, or that
sums it, computes it all the way from the nearest values that are in memory.
"""

import math
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from torch_bridge._routes.torch_ops.graph import Graph, Node, upload
from torch_bridge._routes.triton import fused
from torch_bridge._routes.triton.fused import Axes, Expression, FusedKernel


def _is_fusable(node: Node, functions: Container[Any]) -> bool:
    return (
        node.function in functions
        and node.constant is None
        and not node.on_host
        and all(x.dtype in fused.TYPES and 0 not in x.shape for x in (node, *node.inputs))
    )


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def _source_axes(view: Node) -> list[int | None] | None:
    """For each axis of a view's source, the view's own axis that runs along it. None unless the
    view only reorders axes, or adds or drops some of length 1."""
    if not view.is_view or view.constant is not None:
        return None
    source = view.inputs[0].shape
    if view.function is Tensor.permute:
        return [view.options[0].index(axis) for axis in range(len(source))]
    if view.function is Tensor.expand:
        return list(range(len(view.shape) - len(source), len(view.shape)))
    before, after = _long_axes(source), _long_axes(view.shape)
    is_alike = [source[i] for i in before] == [view.shape[i] for i in after]
    if view.function is Tensor.reshape and is_alike:
        return list(map(dict(zip(before, after, strict=True)).get, range(len(source))))
    return None


def _in_memory(graph: Graph, results: list[Node]) -> set[Node]:
    """The values that are results, or that a call reads which no kernel can take in."""
    readers = (
        node
        for node in graph.needed_for(results)
        if not _is_fusable(node, fused.ELEMENTWISE | fused.REDUCTIONS)
        and _source_axes(node) is None
    )
    return {x.owner for x in (*results, *(x for node in readers for x in node.inputs))}


class _Collector:
    """Gathers the calls behind one value, back to those that are in memory."""

    def __init__(self, in_memory: set[Node]) -> None:
        self._in_memory = in_memory
        self._numbers: dict[tuple[Node, Axes], int] = {}
        self.expressions: list[Expression] = []
        self.inputs: list[Node] = []

    def value(self, node: Node, axes: Axes, is_root: bool = False) -> int:
        """Returns the number of the node's expression. `axes` has the kernel's axis for each of the
        node's last ones."""
        pairs = zip(node.shape, axes[len(axes) - len(node.shape) :], strict=True)
        axes = tuple(None if length == 1 else axis for length, axis in pairs)
        if (node, axes) in self._numbers:
            return self._numbers[node, axes]
        if node.function is upload and math.prod(node.shape) == 1:
            return self.value(node.inputs[0], axes)
        if not node.on_host and (places := _source_axes(node)) is not None:
            return self.value(node.inputs[0], tuple(x if x is None else axes[x] for x in places))
        if _is_fusable(node, fused.ELEMENTWISE) and (is_root or node not in self._in_memory):
            operands = tuple(self.value(x, axes) for x in node.inputs)
            expression = Expression(node.dtype, node.function, operands)
        else:
            self.inputs.append(node)
            is_number = node.on_host and math.prod(node.shape) == 1
            expression = Expression(node.dtype, axes=None if is_number else axes)
        self.expressions.append(expression)
        return self._numbers.setdefault((node, axes), len(self.expressions) - 1)


def _fuse_one(node: Node, in_memory: set[Node], device: torch.device) -> list[Node]:
    """Makes a kernel compute the node, if that spares a pass. Returns the calls that take its
    place."""
    is_reduction = _is_fusable(node, fused.REDUCTIONS)
    if not (is_reduction or (node in in_memory and _is_fusable(node, fused.ELEMENTWISE))):
        return [node]
    source, collector = node.inputs[0] if is_reduction else node, _Collector(in_memory)
    collector.value(source, tuple(range(len(source.shape))), is_root=not is_reduction)
    if sum(x.function is not None for x in collector.expressions) + is_reduction < 2:
        return [node]
    reduction = (node.function, node.options[0]) if is_reduction else (None, ())
    kernel = FusedKernel(tuple(collector.expressions), source.shape, device, *reduction)
    inputs = tuple(collector.inputs)
    if not is_reduction:
        node.function, node.inputs, node.options, node.overwritable = kernel, inputs, (), 0
        return [node]
    # The kernel reduces each of its tiles, and torch's own call then reduces their results.
    node.inputs = (Node(kernel.result_shape, node.dtype, False, None, kernel, inputs),)
    if math.prod(kernel.result_shape) == math.prod(node.shape):
        node.function, node.options, node.is_view = torch.reshape, (node.shape,), True
    return [*node.inputs, node]


def fuse(graph: Graph, results: list[Node]) -> None:
    in_memory = _in_memory(graph, results)
    # From the last call back, so that a kernel still finds the earlier ones as they were traced.
    calls = reversed(graph.needed_for(results))
    replaced = [_fuse_one(node, in_memory, graph.device) for node in calls]
    graph.nodes = [node for nodes in reversed(replaced) for node in nodes]
