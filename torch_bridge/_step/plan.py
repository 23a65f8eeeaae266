"""A plan: which tensors go by which route in which launch.

Checking a parameter fully takes longer than stepping a small one. So each step only asks the plan's
`ChangeDetector` whether anything has changed. If so, the optimizer checks the parameters that did,
and makes another plan of their jobs.

A plan holds no tensor, so whatever the user frees or offloads is really gone.
"""

import array
import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.rules.feedback import next_rate
from torch_bridge._distributed import dtensor, owners
from torch_bridge._routes import launch, overlap
from torch_bridge._routes.devices import refuse_in_capture
from torch_bridge._routes.packing import memory_of, scale_rows
from torch_bridge._routes.route import ALL_ON_HOST, DeviceValues, Number, StepValues, Tensors
from torch_bridge._routes.triton.route import count_steps
from torch_bridge._state.layout import RECENT_RATE, Group, State, param_name, places_of, recent_rate
from torch_bridge._state.settings import Rates, Settings
from torch_bridge._step import checks, pieces
from torch_bridge._step.changes import Active, ChangeDetector
from torch_bridge._step.factors import FactorPass
from torch_bridge._step.jobs import Job
from torch_bridge._step.matrix import Wave
from torch_bridge._step.norm import Norm

_STEP = operator.itemgetter("step")
_ADDRESS = torch.Tensor.data_ptr
_GRAD = operator.attrgetter("grad")


def active_params(
    groups: Sequence[Group], state: dict[Any, State], subset: list[int] | None, needs_whole: bool
) -> Active:
    """The parameters at the positions in `subset` or, without that, all that have gradients. The
    gradients are sharded as their parameters are, so every rank must call this."""
    params: list[Any] = []
    for group in groups:
        params += group["params"]
    may_differ = needs_whole and subset is None and not dtensor.PLAIN.issuperset(map(type, params))
    if may_differ and (position := owners.disputed_gradient(params)) is not None:
        index, number = places_of(groups)[position]
        raise ValueError(
            f"{param_name(groups[index], index, number)} has a gradient on some ranks and none on "
            "others, but this optimizer needs whole tensors; give it a gradient of zeros where it "
            "has none"
        )
    positions: Any = range(len(params))
    if subset is not None:
        positions, params = subset, [params[position] for position in subset]
    grads = list(map(_GRAD, params))
    if not dtensor.PLAIN.issuperset(map(type, grads)):  # some are missing, sharded or packed
        rows = [row for row, grad in enumerate(grads) if grad is not None]
        positions, params, grads = ([x[row] for row in rows] for x in (positions, params, grads))
        if not dtensor.PLAIN.issuperset(map(type, grads)):
            grads = list(map(checks.settled, grads, params))
    return Active(positions, grads, params, list(map(state.get, params)))


def _in_rows(jobs: list[Job], active: Active) -> dict[int, Job]:
    """Gives each job its row, and its operands their places among a step's tensors. A parameter
    that is listed twice takes one step."""
    scales_at = scale_rows(list(map(dtensor.local, (*active.grads, *active.params))))
    placed, seen, end = {}, set(), 2 * len(jobs)
    for row, (job, param) in enumerate(zip(jobs, active.params, strict=True)):
        start, end = end, end + len(job.keys)
        if job.request:
            indices = [row, len(jobs) + row, *range(start, start + len(job.moments))]
            factors_at = len(indices) - len(job.request.work.dtypes.factors)
            coded = (x for x in (len(jobs) + row, row) if x in scales_at)  # the weight first
            indices[factors_at:factors_at] = map(scales_at.__getitem__, coded)
            job = job._replace(
                request=job.request.at(row, indices), error_at=(end - 1) * len(job.error)
            )
        if id(param) not in seen:
            seen.add(id(param))
            placed[row] = job
    return placed


def _place_counts(active: Active, on_device: bool) -> None:
    for param, state in zip(active.params, active.states, strict=True):
        if torch.is_tensor(state["step"]) != on_device:
            refuse_in_capture("move its counts of steps")
            count = int(state["step"])
            state["step"] = torch.full((), count, device=param.device) if on_device else count
        if RECENT_RATE in state and not _is_placed(state):
            rate = recent_rate("a parameter", state)
            like: Any = {"dtype": torch.float32, "device": param.device}
            state[RECENT_RATE] = torch.full((), rate, **like) if on_device else rate


def _is_placed(state: State) -> bool:
    """Whether a launch can take the recent rate as it is: beside the count."""
    rate, count = state[RECENT_RATE], state["step"]
    if type(count) is int:
        return type(rate) is float and rate >= 0
    return torch.is_tensor(rate) and (rate.dtype, rate.device) == (torch.float32, count.device)


@functools.lru_cache(maxsize=64)  # since the parameters of a group all ask the same
def _next_on_host(rate: float, recent_rate: float) -> float:
    return float(next_rate(np.float32(rate), np.float32(recent_rate), True, np))


class Plan:
    """The launches for one set of parameters with gradients."""

    def __init__(
        self,
        jobs: list[Job],
        active: Active,
        settings: Sequence[Settings],
        meshes: list[Any],
        replicas: Any,
    ) -> None:
        """`meshes` are those of all the optimizer's parameters. The ranks of the process group
        `replicas`, if there is one, share the work of a method."""
        placed, params = _in_rows(jobs, active), active.params
        requests = [job.request for job in placed.values() if job.request and not job.plan]
        turns = overlap.turns([memory_of(params[x.member.row]) for x in requests])
        self.launches, devices = launch.prepare(requests, turns)
        matrices = {row: job for row, job in placed.items() if job.plan and params[row].numel()}
        waves = pieces.waves(list(matrices.values()), active, settings, replicas)
        self.waves = [Wave(by_rank, active, settings, replicas) for by_rank in waves]
        self.other_rows, self._matrix_rows = placed.keys() - matrices, list(matrices)
        self._leads = self._leads_in(list(map(_STEP, active.states)))

        self.rows_by_device = collections.defaultdict(list)
        for row in placed:
            self.rows_by_device[params[row].device].append(row)
        devices = devices.union(*(wave.devices for wave in self.waves))
        # Where every launch can read a rate or a scaling, so that the host need not wait for it.
        self.devices = devices if devices == self.rows_by_device.keys() else ()
        self.counts_on_device = bool(self.devices) and all(x.capturable for x in settings)
        _place_counts(active, self.counts_on_device)
        fed = (x.member for x in requests if x.work.body.error_feedback == "momentum")
        self.fed_groups = {member.row: member.group for member in fed}  # of each such row
        # Recent rates stay with the counts, so beside counts of the host it must know the rates.
        self.rate_devices = self.devices if self.counts_on_device or not self.fed_groups else ()
        self.detector = ChangeDetector(active, [x.keys for x in jobs], self.counts_on_device)

        self.factor_pass = None
        if factored := [x for x in requests if x.work.body.rule.reads_factors]:
            self.factor_pass = FactorPass(factored, active.grads, self.detector.gather(active)[0])
        self.copied_grads = [
            row for row, job in placed.items() if job.request and job.request.needs_copy[0]
        ]
        # With offload, `backend` says how the host steps, and the gradients are not there.
        backend = "auto" if settings[0].offload else settings[0].backend
        self.norm, self.meshes = Norm(backend, active.grads, list(placed), meshes), meshes

    def _leads_in(self, counts: Sequence[int]) -> list[int]:
        """By how many steps each matrix is ahead of the first. A piece has only equal counts."""
        return [counts[row] - counts[self._matrix_rows[0]] for row in self._matrix_rows]

    def step(self, active: Active, tensors: Tensors) -> "PlannedStep":
        """Raises one of `CHANGED` if the counts of steps no longer fit the plan."""
        counts = map(_STEP, active.states)
        # Negative numbers and floats, which only an edit can put there, are refused here.
        words = array.array("Q", map(_ADDRESS, counts) if self.counts_on_device else counts)
        if self.waves and self._leads_in(words) != self._leads:
            raise ValueError("the matrices belong in other pieces")
        return PlannedStep(self, active, words, tensors, self._recent_rates(active.states))

    def _recent_rates(self, states: list[State]) -> Sequence[Any]:
        """Each row's or, if those are on its device, their address."""
        rates: list[Any] = [0] * len(states) if self.fed_groups else []
        for row in self.fed_groups:
            if not _is_placed(states[row]):
                raise ValueError("a recent rate has been edited")
            rate = states[row][RECENT_RATE]
            rates[row] = rate.data_ptr() if self.counts_on_device else rate
        return rates


class PlannedStep(NamedTuple):
    """A step whose every input has been checked, and that has written nothing yet. If it fails,
    each parameter's count says whether it has moved."""

    plan: Plan
    active: Active
    counts: Sequence[int]  # each row's steps or, if those are on its device, their address
    tensors: Tensors
    recent_rates: Sequence[Any]

    def squares(self, unit: Number) -> Number:
        """The sum of (gradient * unit) ** 2. Every rank must call this."""
        tensors = launch.with_copies(self.tensors, self.plan.copied_grads)
        return self.plan.norm.squares(unit, tensors)

    def _values(
        self, settings: Sequence[Settings], rates: Rates, scaling: GradScaling
    ) -> StepValues:
        (factor, active), live, by_address = scaling, ALL_ON_HOST, self.plan.counts_on_device
        if rates.on_device or type(factor) is not float or active is not True or by_address:
            tensors = (x if torch.is_tensor(x) else None for x in scaling)
            live = DeviceValues(rates.on_device, *tensors, by_address)  # type: ignore[arg-type, call-arg]
            factor = factor if live.factor is None else 1.0
        groups = []
        for group, each in enumerate(settings):
            groups.append((*each.seed, rates.numbers[group], *each.numbers, each.sign * factor))
        return StepValues(groups, self.counts, set(), live, self.recent_rates)

    def run_rules(self, settings: Sequence[Settings], rates: Rates, scaling: GradScaling) -> None:
        plan, values = self.plan, self._values(settings, rates, scaling)
        if plan.factor_pass:
            plan.factor_pass.run(settings, scaling, self.tensors)
        try:
            for each in plan.launches:
                each(values, self.tensors)
            values.written.update(plan.other_rows)  # also those with no element on this rank
        finally:
            self._count(values)
            if plan.fed_groups:
                self._keep_rates(values)

    def run_methods(self, settings: Sequence[Settings], rates: Rates, scaling: GradScaling) -> None:
        values = self._values(settings, rates, scaling)
        try:
            for wave in self.plan.waves:
                wave.run(settings, values, scaling.grad_factor, self.active, self.tensors)
        finally:
            self._count(values)

    def _count(self, values: StepValues) -> None:
        """Counts a step for each row that was written."""
        states, counts = self.active.states, self.counts
        if not self.plan.counts_on_device:
            for row in values.written:
                states[row]["step"] = counts[row] + 1
            return
        for device, rows in self.plan.rows_by_device.items():
            if addresses := [counts[row] for row in rows if row in values.written]:
                count_steps(addresses, values.on_device.active, device)

    def _keep_rates(self, values: StepValues) -> None:
        """Updates the recent rate of each row that was written."""
        states, (rates, _, active, on_device) = self.active.states, values.on_device
        alike = collections.defaultdict(list)
        for row in values.written & self.plan.fed_groups.keys():
            group = self.plan.fed_groups[row]
            if on_device:
                alike[group, states[row][RECENT_RATE].device].append(states[row][RECENT_RATE])
            else:
                state = states[row]
                state[RECENT_RATE] = _next_on_host(values.groups[group][2], state[RECENT_RATE])
        for (group, device), kept in alike.items():
            old, live = torch.stack(kept), rates[group] if rates else None
            new = old.new_full((), values.groups[group][2]) if live is None else live.to(device)
            is_taken = True if active is None else active.to(device)
            torch._foreach_copy_(kept, next_rate(new, old, is_taken, torch).unbind())
