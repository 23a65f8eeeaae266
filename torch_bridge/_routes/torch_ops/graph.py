"""A list of torch calls, with no branch or loop."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

HOST = torch.device("cpu")

_MOST_HOST_ELEMENTS = 4096

# torch has few operations on unsigned integers, so their bits are held in signed ones.
_HELD_AS = {"uint16": "int16", "uint32": "int32"}


def storage_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, _HELD_AS.get(dtype.name, dtype.name))


def from_numpy(value: Any) -> torch.Tensor:
    array = np.array(value)
    bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
    return bits.view(storage_dtype(array.dtype))


@dataclasses.dataclass(eq=False)
class Node:
    """An argument, a constant, or the result of one call.

    Its shape may have ones where the traced value's is broadcast, and a scalar's is ().
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool
    constant: torch.Tensor | None = None
    function: Callable[..., torch.Tensor] | None = None
    inputs: tuple["Node", ...] = ()
    options: tuple[Any, ...] = ()  # further arguments of the function
    is_view: bool = False  # whether it may share its first input's memory
    overwritable: int = 0  # how many of its first inputs the function can take as `out`

    @property
    def owner(self) -> "Node":
        return self.inputs[0].owner if self.is_view else self


def stays_on_host(inputs: Sequence[Node], shape: Sequence[int]) -> bool:
    return all(x.on_host for x in inputs) and math.prod(shape) <= _MOST_HOST_ELEMENTS


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=True)


class Graph:
    """Calls on constants are made at once, and a call that has been added is not added again."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.nodes: list[Node] = []
        self.known: dict[Hashable, Node] = {}

    def constant(self, value: Any) -> Node:
        array = np.asarray(value)
        tensor = from_numpy(array)
        node = Node(array.shape, tensor.dtype, True, tensor)
        return self.known.setdefault((array.dtype, array.shape, array.tobytes()), node)

    def on_device(self, node: Node) -> Node:
        if not node.on_host or self.device == HOST:
            return node
        return self._add(Node(node.shape, node.dtype, False, None, upload, (node,), (self.device,)))

    def call(
        self,
        function: Callable[..., torch.Tensor],
        inputs: Sequence[Node],
        shape: Sequence[int],
        dtype: torch.dtype,
        *options: Hashable,
        overwritable: int = 0,
        takes_host_scalar: bool = False,  # as its last input
    ) -> Node:
        """`function(*inputs, *options)`, on the host if its inputs are there and it is small."""
        on_host = stays_on_host(inputs, shape)
        if not on_host:
            moved = len(inputs) - (takes_host_scalar and not inputs[-1].shape)
            inputs = [*map(self.on_device, inputs[:moved]), *inputs[moved:]]
        node = Node(tuple(shape), dtype, on_host, None, function, tuple(inputs), options)
        node.overwritable = overwritable
        return self._add(node)

    def view(
        self,
        function: Callable[..., torch.Tensor],
        source: Node,
        shape: Sequence[int],
        *options: Hashable,
        dtype: torch.dtype | None = None,
    ) -> Node:
        if not (on_host := stays_on_host([source], shape)):
            source = self.on_device(source)
        dtype = dtype or source.dtype
        return self._add(
            Node(tuple(shape), dtype, on_host, None, function, (source,), options, True)
        )

    def expanded(self, node: Node, shape: tuple[int, ...]) -> Node:
        return node if node.shape == shape else self.view(torch.Tensor.expand, node, shape, shape)

    def needed_for(self, results: Sequence[Node]) -> list[Node]:
        """The calls on which the results depend, in their order."""
        needed = set(results)
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.inputs)
        return [node for node in self.nodes if node in needed]

    def _add(self, node: Node) -> Node:
        if (
            known := self.known.setdefault((node.function, node.inputs, node.options), node)
        ) is node:
            assert node.function is not None
            is_small = math.prod(node.shape) <= _MOST_HOST_ELEMENTS
            if is_small and all(x.constant is not None for x in node.inputs):
                node.constant = node.function(*(x.constant for x in node.inputs), *node.options)
            else:
                self.nodes.append(node)
        return known


class Schedule:
    """Runs the calls that some results need. Each value is freed after its last use, or its memory
    takes the result of that."""

    def __init__(self, graph: Graph, arguments: list[Node], results: list[Node]) -> None:
        calls = graph.needed_for(results)
        needed = [*results, *(x for node in calls for x in node.inputs)]
        slots = {node: slot for slot, node in enumerate(dict.fromkeys([*arguments, *needed]))}
        # The results count as the inputs of one more call.
        uses = [
            (x, at)
            for at, inputs in enumerate([*(y.inputs for y in calls), results])
            for x in inputs
        ]
        last_use, last_use_of_memory = dict(uses), {x.owner: at for x, at in uses}

        def spare(node: Node, at: int) -> int | None:
            for x in node.inputs[: node.overwritable]:
                is_ours = x.function is not None and x.constant is None and not x.is_view
                is_alike = (x.shape, x.dtype, x.on_host) == (node.shape, node.dtype, node.on_host)
                is_also_viewed = any(y.owner is x and y is not x for y in node.inputs)
                if is_ours and is_alike and last_use_of_memory[x] == at and not is_also_viewed:
                    return slots[x]
            return None

        self._start: list[Any] = [node.constant for node in slots][len(arguments) :]
        self._results = [slots[node] for node in results]
        self._calls: list[Any] = [
            (
                node.function,
                [slots[x] for x in node.inputs],
                node.options,
                spare(node, at),
                slots[node],
                [slots[x] for x in node.inputs if last_use[x] == at],
            )
            for at, node in enumerate(calls)
        ]

    def __call__(self, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        values = arguments + self._start
        for function, inputs, options, spare, result, finished in self._calls:
            if spare is None:
                values[result] = function(*[values[i] for i in inputs], *options)
            else:
                values[result] = function(*[values[i] for i in inputs], *options, out=values[spare])
            for slot in finished:
                values[slot] = None
        return [values[slot] for slot in self._results]
