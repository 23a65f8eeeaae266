"""Steps parameters on any device with moments that stay on the host.

The gradients and weights come to the host a bucket at a time, a route of the CPU steps them there,
and the weights go back. While one bucket is stepped, the next comes down and the last goes up. The
host keeps no copy of the weights between steps, so they may be loaded or changed at any time.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import torch

from kernels_pallas.elementwise.operands import Operands
from torch_bridge._routes import selection
from torch_bridge._routes.buckets import Chunk, fill
from torch_bridge._routes.devices import CopyQueue
from torch_bridge._routes.route import Launch, LaunchedParam, StepValues, Tensors, Work

BUCKET_ELEMENTS = 2**22
_HOST = torch.device("cpu")
_ROOMS = 3  # one for each of the three stages
_ALIGNMENT = 64  # elements


def _on_the_host(chunks: list[Chunk]) -> list[LaunchedParam]:
    """The chunks as members of a launch of their own."""
    numbers, members = itertools.count(), []
    for member, start, size, _ in chunks:
        place = member.place
        origin = place.index_at(start)
        operands = member.operands.map(lambda _: next(numbers))
        members.append(
            member._replace(size=size, place=place._replace(origin=origin), operands=operands)
        )
    return members


class _Pipeline:
    """Moves one launch's buckets to the host and back, overlapping the copies with the steps."""

    def __init__(self, work: Work, buckets: list[list[Chunk]], tensors: Tensors) -> None:
        length = max(chunks[-1].offset + chunks[-1].size for chunks in buckets)
        like = {"device": _HOST, "pin_memory": work.device.type == "cuda"}
        # The gradient and the weight travel. The rest is on the host.
        numbered = work.dtypes.like(range(len(work.dtypes.flat)))
        self._spans = {
            i: numbered.spans[i] for i in jax.tree.leaves((numbered.source, numbered.weight))
        }
        self._rooms = [
            {
                i: torch.empty(length // span, dtype=work.dtypes.flat[i], **like)  # type: ignore[call-overload]
                for i, span in self._spans.items()
            }
            for _ in buckets[:_ROOMS]
        ]
        self._buckets, self._tensors = buckets, tensors
        self.down, self.up = CopyQueue(work.device), CopyQueue(work.device)
        self._left: list[Any] = [None] * _ROOMS  # when each room's weights have gone up

    def _pairs(self, number: int) -> Iterator[tuple[Operands, Operands]]:
        """For each chunk of a bucket: its views of the real tensors, and the same with the host's
        staging memory in place of those that travel."""
        rooms = self._rooms[number % _ROOMS]
        for chunk in self._buckets[number]:
            own = chunk.of(self._tensors)
            staged = list(own.flat)
            for i, span in self._spans.items():
                staged[i] = rooms[i].narrow(0, chunk.offset // span, chunk.size // span)
            yield own, own.like(staged)

    def fetch(self, number: int) -> Any:
        pairs = self._pairs(number)
        copies = [(staged.flat[i], own.flat[i]) for own, staged in pairs for i in self._spans]
        return self.down.copy(copies, after=self._left[number % _ROOMS])

    def staged(self, number: int) -> Tensors:
        return Tensors.located([x for _, staged in self._pairs(number) for x in staged.flat])

    def send(self, number: int) -> None:
        weights = [(own.weight, staged.weight) for own, staged in self._pairs(number)]
        copies = [x for pair in weights for x in zip(*map(jax.tree.leaves, pair), strict=True)]
        self._left[number % _ROOMS] = self.up.copy(copies)


def prepare(backend: str, work: Work, members: Sequence[LaunchedParam]) -> Launch:
    on_host = work._replace(device=_HOST)
    buckets = fill(members, BUCKET_ELEMENTS, _ALIGNMENT, cuts="between runs")
    route = selection.route_for(backend, on_host, members)
    launches = [route.prepare(on_host, _on_the_host(chunks)) for chunks in buckets]

    def launch(values: StepValues, tensors: Tensors) -> None:
        step = _Pipeline(work, buckets, tensors)
        try:
            arrival = step.fetch(0)
            for number, step_bucket in enumerate(launches):
                following = step.fetch(number + 1) if number + 1 < len(buckets) else None
                step.down.wait(arrival)
                try:
                    step_bucket(values, step.staged(number))
                finally:
                    step.send(number)
                arrival = following
        finally:
            step.down.finish()
            step.up.finish()

    return launch
