"""A plan: which tensors go by which route in which launch.

Checking a parameter fully takes longer than stepping a small one. So each step only asks the plan's
`ChangeDetector` whether anything has changed. If so, the parameters that did are checked, and the
launches are rebuilt.

A plan holds no tensor, so whatever the user frees or offloads is really gone.
"""

import array
import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Stored, dtypes_of
from kernels_pallas.rules.factored import KEYS, Factors
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor
from torch_bridge._routes import launch, overlap
from torch_bridge._routes.devices import refuse_in_capture
from torch_bridge._routes.packing import in_slot, scale_rows
from torch_bridge._routes.route import (
    FactoredParam,
    Launch,
    LaunchedParam,
    Tensors,
    Work,
)
from torch_bridge._state.layout import Group, State, is_device_count, places_of
from torch_bridge._state.settings import Settings
from torch_bridge._step import checks
from torch_bridge._step.changes import UNUSUAL, ChangeDetector, TensorListing, every_fact
from torch_bridge._step.factors import FactorPass
from torch_bridge._step.norm import Norm

_STEP = operator.itemgetter("step")
_GRAD = operator.attrgetter("grad")
_PLAIN = {torch.Tensor}


class _Checked(NamedTuple):
    """The result of one parameter's full check. It holds until `facts` change."""

    facts: Any
    work: Work
    size: int
    place: dtensor.Place
    needs_copy: tuple[bool, bool]  # whether the gradient and the weight need addressable copies


class _PlanKey(NamedTuple):
    positions: Sequence[int] | None  # of the parameters that take this step, unless all do
    layout: list[tuple[int, Any]]  # where each group ends, and the structure of its settings
    wrapped: bool  # whether some gradients are DTensors or packed


@dataclasses.dataclass
class LaunchPlan:
    """The launches for one set of parameters with gradients. A parameter's number in that set is
    its row."""

    key: _PlanKey
    detector: ChangeDetector
    launches: list[Launch]
    distinct_rows: list[int]  # a parameter that is listed twice takes one step
    copied_grads: list[int]
    meshes: list[Any]
    # If every launch reads values on its device: the distinct rows on each. Otherwise empty.
    rows_by_device: dict[torch.device, list[int]]
    counts_on_device: bool
    factor_pass: FactorPass | None
    norm: Norm | None = None

    def counts(self, states: list[State]) -> Sequence[int]:
        """Each row's count of steps or, if that is on its device, the count's address."""
        if self.counts_on_device:
            return [state["step"].data_ptr() for state in states]
        # Negative numbers and floats, which only an edit can put there, are refused here.
        return array.array("Q", map(_STEP, states))


Rows = tuple[
    LaunchPlan, list[torch.Tensor], list[torch.Tensor], list[State], Sequence[int], Tensors
]
"""A plan, with the parameters of one step and their gradients, states, counts and tensors."""


class Checker(Protocol):
    """The methods through which a planner has an optimizer check a parameter that is new or has
    changed."""

    def _is_capturable(self) -> bool: ...

    def _follow_swaps(self) -> None: ...

    def _checked_state(self, group: int, index: int, grad: torch.Tensor, /) -> State: ...


def _place_counts(params: list[torch.Tensor], states: list[State], on_device: bool) -> None:
    for param, state in zip(params, states, strict=True):
        if torch.is_tensor(state["step"]) != on_device:
            refuse_in_capture("move its counts of steps")
            count = int(state["step"])
            state["step"] = torch.full((), count, device=param.device) if on_device else count


class Planner:
    def __init__(self) -> None:
        # For each subset that was asked for, and under None for all that have gradients.
        self._plans: dict[tuple[int, ...] | None, LaunchPlan] = {}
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
    ) -> Rows:
        """The parameters at `positions` or, by default, all that have gradients."""
        params: list[torch.Tensor] = []
        layout = []
        for index, group in enumerate(groups):
            params += group["params"]
            layout.append((len(params), settings[index].structure))
        if (subset := None if positions is None else tuple(positions)) is not None:
            if len(self._plans) > len(params):  # as when each pass uses other parameters
                self._plans.clear()
            params = [params[position] for position in subset]
        grads = list(map(_GRAD, params))
        taken: Sequence[int] | None = positions
        wrapped = False
        if not _PLAIN.issuperset(map(type, grads)):  # some are missing, sharded or packed
            if positions is None:
                taken = [position for position, grad in enumerate(grads) if grad is not None]
                params, grads = ([each[i] for i in taken] for each in (params, grads))
            if wrapped := not _PLAIN.issuperset(map(type, grads)):
                grads = list(map(checks.settled, grads, params))

        plan, key = self._plans.get(subset), (taken, layout, wrapped)
        if plan is not None and plan.key == key:
            try:
                states: list[Any] = list(map(state.get, params))
                if tensors := plan.detector.if_unchanged(grads, params, states):
                    return plan, params, grads, states, plan.counts(states), tensors
            except UNUSUAL:
                pass
        self._plans.pop(subset, None)
        rows = self._replan(_PlanKey(*key), groups, settings, state, checker, params, grads)
        self._plans[subset] = rows[0]
        return rows

    def _check(
        self,
        position: int,
        setting: Settings,
        grad: torch.Tensor,
        param: torch.Tensor,
        states: dict[Any, State],
        checked_state: Callable[[], State],
    ) -> _Checked:
        names = [setting.moment_names(param)]

        def look(state: Any) -> tuple[list[torch.Tensor], Any]:
            listing = TensorListing(names, type(grad) is not torch.Tensor)
            flat, distributions = listing.gather([grad], [param], [state])
            return flat, (setting.structure, len(state), every_fact(flat, distributions))

        with contextlib.suppress(*UNUSUAL):
            step, known = (state := states.get(param, {}))["step"], self._checked[position]
            is_count = step >= 0 if type(step) is int else is_device_count(step, param)
            if is_count and known.facts == look(state)[1]:
                return known
        (shard, weight, *kept), facts = look(state := checked_state())
        rule, format = setting.rule_for(param), setting.format_for(param)
        source, source_format = in_slot(dtensor.local(grad))
        count, factors = len(rule.buffers), tuple(state[key] for key in KEYS if rule.reads_factors)
        moments = map(Stored, kept[:count], kept[count:]) if format else kept[:count]
        dtypes = dtypes_of(Operands(source, weight, tuple(moments), factors))
        body = Step(rule, format=format, source_format=source_format)
        self._checked[position] = known = _Checked(
            facts,
            Work(body, weight.device, dtypes),
            weight.numel(),
            dtensor.locate(param),
            (not _tensors.is_addressable(shard), not _tensors.is_addressable(weight)),
        )
        return known

    def _replan(
        self,
        key: _PlanKey,
        groups: Sequence[Group],
        settings: Sequence[Settings],
        state: dict[Any, State],
        checker: Checker,
        params: list[torch.Tensor],
        grads: list[torch.Tensor],
    ) -> Rows:
        checker._follow_swaps()
        places = places_of(groups)
        positions = range(len(params)) if key.positions is None else key.positions
        checked, names, members = [], [], []
        distinct: dict[int, int] = {}
        moments_at, scales_at = 2 * len(params), scale_rows(list(map(dtensor.local, grads)))
        factored = []
        for row, (position, param, grad) in enumerate(zip(positions, params, grads, strict=True)):
            group, index = places[position]
            checked_state = functools.partial(checker._checked_state, group, index, grad)
            known = self._check(position, settings[group], grad, param, state, checked_state)
            checked.append(known)
            names.append(settings[group].moment_names(param))
            kept = list(range(moments_at, moments_at := moments_at + len(names[-1])))
            if distinct.setdefault(id(param), row) != row:
                continue
            if matrices := settings[group].matrices(param):
                factored.append(FactoredParam(row, group, matrices, Factors(*kept[-2:])))
            dtypes, sizes = known.work.dtypes, matrices.sizes() if matrices else ()
            if row in scales_at:
                kept.insert(len(kept) - len(dtypes.factors), scales_at[row])
            if known.size:
                operands = dtypes.like([row, len(params) + row, *kept])
                members.append(
                    LaunchedParam(row, position, group, known.size, known.place, operands, sizes)
                )

        states = [state[param] for param in params]
        weights = [dtensor.local(params[member.row]) for member in members]
        requests = []
        for member, turn in zip(members, overlap.turns(weights), strict=True):
            known, own = checked[member.row], settings[member.group]
            how = own.backend, own.offload, known.needs_copy, turn
            requests.append(launch.Request(member, known.work, *how))
        launches, devices = launch.prepare(requests)
        rows_by_device = collections.defaultdict(list)
        for row in distinct.values():
            rows_by_device[params[row].device].append(row)
        if not rows_by_device.keys() <= devices:
            rows_by_device.clear()
        counts_on_device = checker._is_capturable() and bool(rows_by_device)
        _place_counts(params, states, counts_on_device)
        listing = TensorListing(names, key.wrapped, counts_on_device)
        tensors = Tensors.located(listing.gather(grads, params, states)[0])
        copied_grads = [row for row, known in enumerate(checked) if known.needs_copy[0]]
        plan = LaunchPlan(
            key,
            ChangeDetector(listing, grads, params, states),
            launches,
            list(distinct.values()),
            copied_grads,
            dtensor.meshes_of(param for group in groups for param in group["params"]),
            dict(rows_by_device),
            counts_on_device,
            FactorPass(factored, settings, grads, tensors, set(copied_grads)) if factored else None,
        )
        return plan, params, grads, states, plan.counts(states), tensors
