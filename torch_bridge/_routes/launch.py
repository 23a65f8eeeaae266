"""The one way to run a rule in torch: on any tensors, by whichever route takes them.

`prepare` sorts the work into launches, and needs no tensor for that. A `Launcher` looks at the
tensors of each call, and keeps what it has prepared for others like them. An optimizer's plan is a
quicker cache in front of `prepare`, for the same parameters step after step.
"""

import collections
import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from kernels_pallas.elementwise.body import ADDITION, COPY, Step
from kernels_pallas.elementwise.indexing import is_huge
from kernels_pallas.elementwise.operands import Operands, dtypes_of, values_of
from torch_bridge import _tensors
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import buckets, offload, overlap, selection
from torch_bridge._routes.route import (
    ALL_ON_HOST,
    DeviceValues,
    Launch,
    LaunchedParam,
    StepValues,
    Tensors,
    Work,
)

_STAGED_ELEMENTS = 2**24  # in one launch of tensors that go through copies
_MOST_KEPT = 4096


class Request(NamedTuple):
    """All that decides how one tensor is launched. It holds no tensor."""

    member: LaunchedParam
    work: Work
    backend: str
    needs_copy: tuple[bool, bool]  # whether the source and the weight need addressable copies
    offloads: bool = False

    @classmethod
    def of(
        cls, body: Step, operands: Operands, position: int, place: Place, backend: str
    ) -> "Request":
        """For this rank's part of each operand, and a launch that is given no other tensors."""
        source, weight, *_ = flat = operands.flat
        member = LaunchedParam(
            0, position, 0, weight.numel(), place, operands.like(range(len(flat)))
        )
        copies = not _tensors.is_addressable(source), not _tensors.is_addressable(weight)
        return cls(member, Work(body, weight.device, dtypes_of(operands)), backend, copies)

    def at(self, row: int, indices: Iterable[int]) -> "Request":
        """The same among others, with its operands at these `indices` of the step's tensors."""
        operands = self.member.operands.like(indices)
        return self._replace(member=self.member._replace(row=row, operands=operands))


class Launches(NamedTuple):
    each: list[Launch]
    devices: set[Any]  # where they read rates and factors. It has None if some need the host's.


def with_copies(tensors: Tensors, indices: Sequence[int]) -> Tensors:
    """The same tensors, with addressable copies of some."""
    if not indices:
        return tensors
    flat, addresses = list(tensors.flat), list(tensors.addresses)
    for index in indices:
        flat[index] = _tensors.fresh_copy(flat[index])
        addresses[index] = flat[index].data_ptr()
    return Tensors(flat, tuple(addresses))


def _through_copies(launch: Launch, requests: Sequence[Request]) -> Launch:
    """Noise follows the row-major index, so tensors of other layouts are stepped as copies."""
    sources = [values_of(x.member.operands.source) for x in requests if x.needs_copy[0]]
    weights = {x.member.row: x.member.operands.model for x in requests if x.needs_copy[1]}

    def staged(step: StepValues, tensors: Tensors) -> None:
        copies = with_copies(tensors, [*sources, *weights.values()])
        try:
            launch(step, copies)
        finally:
            for row, index in weights.items():
                if row in step.written:
                    tensors.flat[index].copy_(copies.flat[index])

    return staged


def prepare(requests: Sequence[Request], turns: Sequence[int]) -> Launches:
    """`turns` has each one's turn among the weights that share its memory."""
    alike = collections.defaultdict(list)
    for x, turn in zip(requests, turns, strict=True):
        if x.member.size:
            alike[turn, x.work, x.backend, x.offloads, any(x.needs_copy)].append(x)
    devices: set[Any] = set()
    launches = []
    prepare_some: Callable[[Work, Sequence[LaunchedParam]], Launch]
    for key in sorted(alike, key=operator.itemgetter(0)):
        (_, work, backend, offloads, is_staged), members = key, [x.member for x in alike[key]]
        if offloads:
            prepare_some, reads_device_values = functools.partial(offload.prepare, backend), False
        else:
            route = selection.route_for(backend, work, members)
            prepare_some, reads_device_values = route.prepare, route.reads_device_values
        devices.add(work.device if reads_device_values else None)
        if not is_staged:
            launches.append(prepare_some(work, members))
            continue
        by_row = {x.member.row: x for x in alike[key]}
        for bucket in buckets.fill(members, _STAGED_ELEMENTS, cuts="nowhere"):
            some = [chunk.member for chunk in bucket]
            launches.append(
                _through_copies(prepare_some(work, some), [by_row[x.row] for x in some])
            )
    return Launches(launches, devices)


class Job(NamedTuple):
    """One tensor's step. The caller has checked that its operands fit each other."""

    body: Step
    operands: Operands  # this rank's part of each
    position: int  # with the steps that it has taken, this gives the tensor noise of its own
    steps: Any  # an int, or an int64 on the tensor's device
    place: Place


def _prepare_jobs(backend: str, jobs: Sequence[Job], turns: Sequence[int]) -> Launches:
    requests, start = [], 0
    for row, (body, operands, position, _, place) in enumerate(jobs):
        indices = range(start, start := start + len(operands.flat))
        requests.append(Request.of(body, operands, position, place, backend).at(row, indices))
    return prepare(requests, turns)


class Launcher:
    """It holds no tensor. Its launches keep their tables, so only one thread may use it at once."""

    def __init__(self) -> None:
        self._prepared: dict[Any, Launches] = {}

    def __call__(self, backend: str, jobs: Sequence[Job], seed: int, *numbers: float) -> None:
        """`numbers` are the body's hyperparameters, and then a factor for the sources."""
        flat = [x for job in jobs for x in job.operands.flat]
        turns = overlap.turns([job.operands.model for job in jobs]) if len(jobs) > 1 else (0,)
        key = (
            backend,
            *turns,
            *[(x.body, x.position, x.place[1:], x.operands.model.device) for x in jobs],
            *[(x.dtype, x.numel(), _tensors.is_addressable(x)) for x in flat],
        )
        if key not in self._prepared:
            if len(self._prepared) >= _MOST_KEPT:
                self._prepared.clear()
            self._prepared[key] = _prepare_jobs(backend, jobs, turns)
        (launches, devices), counts, live = (
            self._prepared[key],
            [x.steps for x in jobs],
            ALL_ON_HOST,
        )
        if counts and torch.is_tensor(counts[0]):
            if counts[0].device in devices:
                counts, live = (
                    [x.data_ptr() for x in counts],
                    DeviceValues(counts_are_addresses=True),
                )
            else:
                counts = [int(x) % 2**64 for x in counts]
        step = StepValues([(seed % 2**32, seed >> 32, *numbers)], counts, set(), live)
        for launch in launches:
            launch(step, Tensors.located(flat))

    def copy(self, backend: str, source: Any, target: Any, count: Any = 0, **formats: Any) -> None:
        """Stores the source in the target's format, with the noise of `count`."""
        body, place = dataclasses.replace(COPY, **formats), Place((), huge=is_huge(source.shape))
        self(backend, [Job(body, Operands(source, target), 0, count, place)], 0, 0.0, 0.0, 1.0)

    def add(
        self, backend: str, source: Any, target: Any, seed: int, steps: int, place: Place
    ) -> None:
        """Adds a plain source to the target, and rounds the sum."""
        job = Job(ADDITION, Operands(source, target), 0, steps, place)
        self(backend, [job], seed, -1.0, 0.0, 1.0)


_launchers: dict[int, Launcher] = collections.defaultdict(Launcher)


def launcher() -> Launcher:
    """This thread's."""
    return _launchers[threading.get_ident()]
