"""The one way to run a rule in torch: on any tensors, by whichever route takes them.

`prepare` sorts the work into launches, and needs no tensor for that. A `Launcher` looks at the
tensors of each call, and keeps what it has prepared for others like them. An optimizer's plan is a
quicker cache in front of `prepare`, for the same parameters step after step.
"""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, dtypes_of, values_of
from torch_bridge import _tensors
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import buckets, offload, overlap, selection
from torch_bridge._routes.route import (
    ALL_ON_HOST,
    DeviceValues,
    Launch,
    LaunchedParam,
    Number,
    StepValues,
    Tensors,
    Work,
)

_STAGED_ELEMENTS = 2**24  # in one launch of tensors that go through copies
_MOST_KEPT = 4096


class Request(NamedTuple):
    """All that decides how one tensor is launched."""

    member: LaunchedParam
    work: Work
    backend: str
    offloads: bool
    needs_copy: tuple[bool, bool]  # whether the source and the weight need addressable copies
    turn: int  # among the weights that share its memory


class Launches(NamedTuple):
    each: list[Launch]
    devices: set[torch.device]  # where they all read rates and factors; empty unless all can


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


def prepare(requests: Sequence[Request]) -> Launches:
    alike = collections.defaultdict(list)
    for x in requests:
        alike[x.turn, x.work, x.backend, x.offloads, any(x.needs_copy)].append(x)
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
            some = [stretch.member for stretch in bucket]
            launches.append(
                _through_copies(prepare_some(work, some), [by_row[x.row] for x in some])
            )
    return Launches(launches, set() if None in devices else devices)


class Job(NamedTuple):
    """One tensor's step. The caller has checked that its operands fit each other."""

    body: Step
    operands: Operands  # this rank's part of each
    position: int  # with the steps that it has taken, this gives the tensor noise of its own
    steps: int
    place: Place


class Launcher:
    """It holds no tensor. Its launches keep their tables, so only one thread may use it at once."""

    def __init__(self) -> None:
        self._prepared: dict[Any, Launches] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Launcher, ()

    def _launches(self, backend: str, jobs: Sequence[Job], flat: list[torch.Tensor]) -> Launches:
        weights = [job.operands.model for job in jobs]
        turns = overlap.turns(weights) if len(jobs) > 1 else (0,)
        key = (
            backend,
            *turns,
            *[(x.body, x.position, x.place[1:], x.operands.model.device) for x in jobs],
            *[(x.dtype, x.numel(), _tensors.is_addressable(x)) for x in flat],
        )
        if (known := self._prepared.get(key)) is not None:
            return known
        if len(self._prepared) >= _MOST_KEPT:
            self._prepared.clear()
        numbers, requests = iter(range(len(flat))), []
        for row, ((body, operands, position, _, place), turn) in enumerate(
            zip(jobs, turns, strict=True)
        ):
            source, weight, *_ = operands.flat
            places = operands.map(lambda _: next(numbers))
            member = LaunchedParam(row, position, 0, weight.numel(), place, places)
            work = Work(body, weight.device, dtypes_of(operands))
            copies = not _tensors.is_addressable(source), not _tensors.is_addressable(weight)
            if member.size:
                requests.append(Request(member, work, backend, False, copies, turn))
        return self._prepared.setdefault(key, prepare(requests))

    def __call__(
        self,
        backend: str,
        jobs: Sequence[Job],
        seed: tuple[int, int],
        rate: Number,
        hyper: Sequence[float],
        factor: Number = 1.0,
        written: set[int] | None = None,
    ) -> None:
        """`hyper` has the weight decay and then the rule's own numbers, and `factor` multiplies the
        sources. If this raises, `written` has the numbers of the jobs that were done."""
        flat = [x for job in jobs for x in job.operands.flat]
        launches, devices = self._launches(backend, jobs, flat)
        live = ALL_ON_HOST
        if type(rate) is not float or type(factor) is not float:
            (rate, live_rate), (factor, live_factor) = (
                (unused, x) if torch.is_tensor(x) and x.device in devices else (float(x), None)
                for x, unused in ((rate, 0.0), (factor, 1.0))
            )
            live = DeviceValues([live_rate], live_factor)
        written = set() if written is None else written
        numbers = [(*seed, rate, *hyper, factor)]
        step = StepValues(numbers, [job.steps for job in jobs], written, live)
        tensors = Tensors.located(flat)
        for launch in launches:
            launch(step, tensors)
        written.update(range(len(jobs)))  # also those with no element on this rank
