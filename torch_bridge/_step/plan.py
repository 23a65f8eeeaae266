"""A plan: which tensors go by which route in which launch.

Checking a parameter fully takes longer than stepping a small one. So each step only asks the plan's
`Watch` whether anything has changed. If so, the parameters that did are checked, and the launches
are rebuilt.

A plan holds no tensor, so whatever the user frees or offloads is really gone.
"""

import array
import collections
import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kernels_pallas.elementwise.body import Operands, Step, dtypes_of
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor
from torch_bridge._routes import offload, selection
from torch_bridge._routes.devices import refuse_in_capture
from torch_bridge._routes.route import Launch, Member, StepValues, Tensors, Work
from torch_bridge._state.layout import Group, State, is_device_count, kept_names
from torch_bridge._step import checks, overlap
from torch_bridge._step.norm import Norm
from torch_bridge._step.settings import Settings
from torch_bridge._step.watch import UNUSUAL, Gathered, Watch, every_fact, gather

_STAGED_ELEMENTS = 2**24  # in one launch of tensors that go through copies

_PARAMS, _STEP = operator.itemgetter("params"), operator.itemgetter("step")
_GRAD = operator.attrgetter("grad")
_STRUCTURE = operator.attrgetter("structure")
_PLAIN = {torch.Tensor}


class _Checked(NamedTuple):
    """What is known of one parameter, for as long as `facts` hold."""

    facts: Any
    launch: tuple[str, bool, Work]  # the `backend`, `offload` and the work
    size: int
    place: dtensor.Place
    odd: tuple[bool, bool]  # whether the gradient and the weight need addressable copies


def with_copies(tensors: Tensors, indices: Sequence[int]) -> Tensors:
    """The same tensors, with addressable copies of some."""
    if not indices:
        return tensors
    flat, addresses = list(tensors.flat), tensors.addresses.copy()
    for index in indices:
        flat[index] = _tensors.fresh_copy(flat[index])
        addresses[index] = flat[index].data_ptr()
    return Tensors(flat, addresses)


def _through_copies(launch: Launch, members: Sequence[Member], odd: Sequence[Any]) -> Launch:
    """Noise follows the row-major index, so tensors of other layouts are stepped as copies."""
    grads = [x.operands.source for x in members if odd[x.row][0]]
    weights = {x.row: x.operands.weight for x in members if odd[x.row][1]}

    def staged(step: StepValues, tensors: Tensors) -> None:
        copies = with_copies(tensors, [*grads, *weights.values()])
        try:
            launch(step, copies)
        finally:
            for row, index in weights.items():
                if step.written[row]:
                    tensors.flat[index].copy_(copies.flat[index])

    return staged


def _launches(
    members: Sequence[Member], checked: Sequence[_Checked], weights: Sequence[torch.Tensor]
) -> tuple[list[Launch], set[torch.device]]:
    """The launches and, if they all read values on their devices, those devices."""
    turns = overlap.turns(weights)
    alike, staged = collections.defaultdict(list), 0
    for member, turn in zip(members, turns, strict=True):
        known, stage = checked[member.row], None
        if any(known.odd):
            stage, staged = staged // _STAGED_ELEMENTS, staged + member.size
        alike[turn, known.launch, stage].append(member)
    devices: set[Any] = set()
    launches, odd = [], [known.odd for known in checked]
    for (_, (backend, offloads, work), stage), same in sorted(
        alike.items(), key=lambda item: item[0][0]
    ):
        if offloads:
            launch, reads_device_values = offload.prepare(backend, work, same), False
        else:
            route = selection.route_for(backend, work, same)
            launch, reads_device_values = route.prepare(work, same), route.reads_device_values
        devices.add(work.device if reads_device_values else None)
        launches.append(launch if stage is None else _through_copies(launch, same, odd))
    return launches, set() if None in devices else devices


class _Outline(NamedTuple):
    positions: list[int]  # of the parameters that take this step, among all
    group_sizes: list[int]
    structures: list[Any]  # of each group's settings
    sharded: bool
    capturable: bool


@dataclasses.dataclass
class Plan:
    """For one set of parameters with gradients, which are its rows."""

    outline: _Outline
    names: list[list[str]]  # of each row's moments
    watch: Watch
    launches: list[Launch]
    distinct_rows: list[int]  # a parameter that is listed twice takes one step
    odd_grads: list[int]
    meshes: list[Any]
    # If every launch reads values on its device: the distinct rows on each. Otherwise empty.
    rows_by_device: dict[torch.device, np.ndarray]
    counts_on_device: bool
    norm: Norm | None = None

    def counts(self, states: list[State]) -> np.ndarray:
        """Each row's count of steps or, if that is on its device, the count's address."""
        if self.counts_on_device:
            return self.watch.addresses[-len(states) :]
        # Negative numbers and floats, which only an edit can put there, are refused here.
        return np.frombuffer(array.array("Q", map(_STEP, states)), np.int64)


class Rows(NamedTuple):
    """The parameters of one step, with the plan that fits them."""

    plan: Plan
    params: list[torch.Tensor]
    grads: list[torch.Tensor]
    states: list[State]
    counts: np.ndarray
    tensors: Tensors


class Checker(NamedTuple):
    """What a planner asks of its optimizer when the facts have changed."""

    follow_swaps: Callable[[], None]
    check_entry: Callable[[int, int, torch.Tensor], State]
    capturable: bool


def _place_counts(params: list[torch.Tensor], states: list[State], on_device: bool) -> None:
    for param, state in zip(params, states, strict=True):
        if torch.is_tensor(state["step"]) != on_device:
            refuse_in_capture("move its counts of steps")
            count = int(state["step"])
            state["step"] = torch.full((), count, device=param.device) if on_device else count


class Planner:
    def __init__(self) -> None:
        # For each subset that was asked for, and under None for all that have gradients.
        self._plans: dict[tuple[int, ...] | None, Plan] = {}
        self._checked: dict[int, _Checked] = {}  # by position

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh: a plan is of addresses in this process."""
        return Planner, ()

    def rows(
        self,
        groups: Sequence[Group],
        settings: Sequence[Settings],
        state: dict[Any, State],
        checker: Checker,
        positions: list[int] | None = None,
        sources: list[Any] | None = None,
    ) -> Rows:
        """The parameters at `positions` or, by default, all that have gradients. `sources` has a
        tensor for every parameter, to be read in place of its gradient."""
        lists = list(map(_PARAMS, groups))
        params = list(itertools.chain.from_iterable(lists))
        if (subset := None if positions is None else tuple(positions)) is not None:
            if len(self._plans) > len(params):  # as when each pass uses other parameters
                self._plans.clear()
            params = [params[position] for position in subset]
        grads = list(map(_GRAD, params)) if sources is None else sources
        if positions is None:
            positions = [position for position, grad in enumerate(grads) if grad is not None]
            if len(positions) < len(params):
                params, grads = ([each[i] for i in positions] for each in (params, grads))
        if sharded := not set(map(type, grads)) <= _PLAIN:
            grads = list(map(checks.settled, grads, params))

        plan = self._plans.get(subset)
        outline = _Outline(
            positions,
            list(map(len, lists)),
            list(map(_STRUCTURE, settings)),
            sharded,
            checker.capturable,
        )
        if plan is not None and plan.outline == outline:
            try:
                states: list[Any] = list(map(state.get, params))
                seen = gather(grads, params, states, plan.names, sharded, plan.counts_on_device)
                if plan.watch.sees_no_change(seen):
                    tensors = Tensors(seen.flat, plan.watch.addresses)
                    return Rows(plan, params, grads, states, plan.counts(states), tensors)
            except UNUSUAL:
                pass
        self._plans.pop(subset, None)
        rows = self._replan(outline, groups, settings, state, checker, params, grads)
        self._plans[subset] = rows.plan
        return rows

    def _check(
        self,
        position: int,
        setting: Settings,
        grad: torch.Tensor,
        param: torch.Tensor,
        states: dict[Any, State],
        check_entry: Callable[[], State],
    ) -> _Checked:
        names = [kept_names(setting.rule, param, setting.options.state_dtype)]

        def look(state: Any) -> tuple[Gathered, Any]:
            seen = gather([grad], [param], [state], names, type(grad) is not torch.Tensor)
            return seen, (setting.structure, every_fact(seen))

        with contextlib.suppress(*UNUSUAL):
            step, known = (state := states.get(param, {}))["step"], self._checked[position]
            is_count = step >= 0 if type(step) is int else is_device_count(step, param)
            if is_count and known.facts == look(state)[1]:
                return known
        seen, facts = look(check_entry())
        (shard, weight, *kept), count = seen.flat, len(setting.rule.buffers)
        dtypes = dtypes_of(Operands(shard, weight, tuple(kept[:count]), tuple(kept[count:])))
        self._checked[position] = known = _Checked(
            facts,
            (setting.backend, setting.offload, Work(Step(setting.rule), weight.device, dtypes)),
            weight.numel(),
            dtensor.locate(param),
            (not _tensors.is_addressable(shard), not _tensors.is_addressable(weight)),
        )
        return known

    def _replan(
        self,
        outline: _Outline,
        groups: Sequence[Group],
        settings: Sequence[Settings],
        state: dict[Any, State],
        checker: Checker,
        params: list[torch.Tensor],
        grads: list[torch.Tensor],
    ) -> Rows:
        checker.follow_swaps()
        places = [(g, index) for g, size in enumerate(outline.group_sizes) for index in range(size)]
        checked, names, members = [], [], []
        distinct: dict[int, int] = {}
        moments_at = 2 * len(params)
        for row, (position, param, grad) in enumerate(
            zip(outline.positions, params, grads, strict=True)
        ):
            group, index = places[position]
            check_entry = functools.partial(checker.check_entry, group, index, grad)
            known = self._check(position, settings[group], grad, param, state, check_entry)
            checked.append(known)
            names.append(
                kept_names(settings[group].rule, param, settings[group].options.state_dtype)
            )
            kept = range(moments_at, moments_at := moments_at + len(names[-1]))
            if distinct.setdefault(id(param), row) == row and known.size:
                operands = known.launch[-1].dtypes.like([row, len(params) + row, *kept])
                members.append(Member(row, position, group, known.size, known.place, operands))

        states = [state[param] for param in params]
        weights = [dtensor.local(params[member.row]) for member in members]
        launches, devices = _launches(members, checked, weights)
        rows_by_device = collections.defaultdict(list)
        for row in distinct.values():
            rows_by_device[params[row].device].append(row)
        if not rows_by_device.keys() <= devices:
            rows_by_device.clear()
        counts_on_device = outline.capturable and bool(rows_by_device)
        _place_counts(params, states, counts_on_device)
        seen = gather(grads, params, states, names, outline.sharded, counts_on_device)
        plan = Plan(
            outline,
            names,
            watch := Watch(seen),
            launches,
            list(distinct.values()),
            [row for row, known in enumerate(checked) if known.odd[0]],
            dtensor.meshes_of(param for group in groups for param in group["params"]),
            {device: np.array(rows) for device, rows in rows_by_device.items()},
            counts_on_device,
        )
        return Rows(
            plan, params, grads, states, plan.counts(states), Tensors(seen.flat, watch.addresses)
        )
