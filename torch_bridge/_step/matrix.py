"""A step of PSGD or Muon, a piece at a time.

For each piece an in-place kernel updates the momenta, the method works out directions, and another
kernel moves the weights along them.
"""

import collections
import contextlib
import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch.profiler import record_function

from jax_opt._for_torch import matrix
from kernels_pallas.rules.move import Move
from torch_bridge._distributed import dtensor, owners
from torch_bridge._routes import selection
from torch_bridge._state.settings import Settings, setting
from torch_bridge._step.changes import UNUSUAL, ChangeDetector, TensorListing
from torch_bridge._step.elementwise import run_pass, with_rule
from torch_bridge._step.pieces import (
    Buffers,
    CheckedParam,
    PiecesByRank,
    find_local,
    find_sharded,
    find_whole,
    inputs_of,
    waves,
)
from torch_bridge._step.plan import Planner
from torch_bridge._step.whole import ActiveParam, GroupStep, WholeStep, active_params


def _decay_method(step: GroupStep) -> str:
    return step.group.get("weight_decay_method", "decoupled")


def _buffers(optimizer: Any, active: ActiveParam) -> Buffers:
    group, param = optimizer.param_groups[active.group], active.param
    settings = optimizer._settings_for(group, param)
    if optimizer._is_companions(group, param):
        return Buffers(None, settings.moment_names(param), [], False)
    selection.route_for_directions(settings.backend, param.device)  # which refuses some devices
    plan = optimizer._plan(group, param)
    own = [x.torch_name for x in plan.buffers()] if optimizer._is_ours(group, param) else []
    return Buffers(plan, settings.moment_names(param), own, optimizer._has_owner(group, param))


class MatrixStepper:
    """A step that fails, as when memory runs out, leaves each parameter wholly stepped or not at
    all. If it is tried again on the same gradients, it takes up where it stopped."""

    def __init__(self) -> None:
        self._for_momenta, self._for_weights = Planner(), Planner()
        self._for_companion = Planner()
        # For each subset that was stepped: what the checks read, and their result.
        self._checked: dict[Any, tuple[Any, ChangeDetector, list[Buffers]]] = {}
        self._has_met_replicas = False
        # By position: each gradient that a failed step has used, and its version then.
        self._used: dict[int, tuple[weakref.ref[Any], int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MatrixStepper, ()

    def _is_used(self, entry: CheckedParam) -> bool:
        if entry.position not in self._used:
            return False
        used, version = self._used[entry.position]
        grad: Any = entry.param.grad
        return grad._version == version and used() is grad

    def _entries(
        self, optimizer: Any, settings: list[Settings], active: list[ActiveParam], subset: Any
    ) -> list[CheckedParam]:
        """Checks cost more than a GPU's step, so they are made only after a change."""
        groups, grads, params = (
            optimizer.param_groups,
            [x.grad for x in active],
            [x.param for x in active],
        )
        outline = (
            [(x.position, x.group) for x in active],
            [each.structure for each in settings],
            # As text, since stacked=True and stacked=1 are equal, and mean different axes.
            repr([setting(group, name) for group in groups for name in optimizer._plan_names]),
            any(type(grad) is not torch.Tensor for grad in grads),
        )
        states, buffers = [optimizer.state.get(param) for param in params], None
        if (checked := self._checked.get(subset)) and checked[0] == outline:
            with contextlib.suppress(*UNUSUAL):
                are_counts = all(type(x["step"]) is int and x["step"] >= 0 for x in states)
                if are_counts and checked[1].if_unchanged(grads, params, states):
                    buffers = checked[2]
        if buffers is None and active:
            states = [optimizer._checked_state(x.group, x.number, x.grad) for x in active]
            buffers = [_buffers(optimizer, x) for x in active]
            listing = TensorListing([x.momentum + x.own for x in buffers], outline[-1])
            if len(self._checked) > len(optimizer.state):  # as when each pass uses other parameters
                self._checked.clear()
            self._checked[subset] = outline, ChangeDetector(listing, grads, params, states), buffers
        return list(
            map(CheckedParam, (x.position for x in active), params, grads, states, buffers or ())
        )

    def prepare(
        self, optimizer: Any, settings: list[Settings], positions: list[int] | None
    ) -> WholeStep:
        if positions is None:
            optimizer._follow_swaps()
        groups, subset = optimizer.param_groups, positions and tuple(positions)
        active = active_params(groups, positions)
        entries = {x.position: x for x in self._entries(optimizer, settings, active, subset)}
        # Reading the companion's settings checks them, which must come before any write.
        served = {x.group for x in active if entries[x.position].buffers.plan is None}
        companions = {id(groups[i]): optimizer._companion(groups[i]) for i in served}
        if optimizer._process_group is not None and not self._has_met_replicas:
            params = [param for group in groups for param in group["params"]]
            owners.check_replicas(optimizer._process_group, params)
            self._has_met_replicas = True
        step_groups = functools.partial(self._step, optimizer, entries, companions)
        return WholeStep(groups, settings, active, step_groups, {x.param.device for x in active})

    def _step(
        self,
        optimizer: Any,
        entries: dict[int, CheckedParam],
        companions: dict[int, tuple[Settings, float]],
        steps: list[GroupStep],
    ) -> None:
        counts = [(entry, entry.state["step"]) for entry in entries.values()]
        try:
            for step in steps:
                stepped = [y for x in step.active if not self._is_used(y := entries[x.position])]
                if others := [x for x in stepped if x.buffers.plan is None]:
                    self._step_companion(optimizer, step, others, *companions[id(step.group)])
                stepped = [x for x in stepped if x.buffers.plan is not None]
                for entry in stepped:
                    entry.state["step"] += not entry.param.numel()
                for by_rank in waves(optimizer, step, [x for x in stepped if x.param.numel()]):
                    self._step_wave(optimizer, step, by_rank)
        except BaseException:
            grads: Any = {x.position: x.param.grad for x, n in counts if x.state["step"] > n}
            self._used |= {k: (weakref.ref(x), x._version) for k, x in grads.items()}
            raise
        self._used = {}

    def _step_companion(
        self,
        optimizer: Any,
        step: GroupStep,
        entries: list[CheckedParam],
        settings: Settings,
        rate_ratio: float,
    ) -> None:
        run_pass(
            self._for_companion,
            optimizer.param_groups,
            with_rule(settings, settings.rule, settings.hyper),  # the factor has the sign already
            [entry.position for entry in entries],
            [entry.grad for entry in entries],
            {entry.param: entry.state for entry in entries},
            step.rate * rate_ratio,
            step.grad_factor,
        )

    def _step_wave(self, optimizer: Any, step: GroupStep, by_rank: PiecesByRank) -> None:
        entries = [entry for _, piece in by_rank.values() for entry in piece]
        inputs = {k: [inputs_of(call, x) for x in own] for k, (call, own) in by_rank.items()}
        momenta = [list(map(dtensor.local, x.momentum)) for piece in inputs.values() for x in piece]
        counts = [entry.state["step"] for entry in entries]
        before = _Backup(momenta)
        try:
            self._average(optimizer, step, entries)
            if entries[0].buffers.has_owner:
                found, changes = find_sharded(by_rank, inputs)
            elif dtensor.is_sharded(entries[0].param):
                found, changes = find_local(by_rank[None], inputs[None])
            else:
                found, changes = find_whole(by_rank, inputs, optimizer._process_group)
            self._move(optimizer, step, entries, found)
        except BaseException:
            before.restore([x.state["step"] == n for x, n in zip(entries, counts, strict=True)])
            raise
        for buffers, new in changes:
            torch._foreach_copy_(buffers, new.unbind())
        for call, _ in by_rank.values():
            call.route.finish()

    @record_function("halfstep_momentum")
    def _average(self, optimizer: Any, step: GroupStep, entries: list[CheckedParam]) -> None:
        hyper, is_l2 = step.settings.hyper, _decay_method(step) == "l2"
        own = {"weight_decay": hyper["weight_decay"] * is_l2, "momentum": hyper["momentum"]}
        # Only L2 decay makes this pass read the weights.
        rule = dataclasses.replace(step.settings.rule, decay="l2" if is_l2 else "decoupled")
        run_pass(
            self._for_momenta,
            optimizer.param_groups,
            with_rule(step.settings, rule, own),
            [entry.position for entry in entries],
            [entry.grad for entry in entries],
            {entry.param: dict(entry.state) for entry in entries},  # the move counts the step
            0.0,
            step.grad_factor,
        )

    @record_function("halfstep_weights")
    def _move(
        self,
        optimizer: Any,
        step: GroupStep,
        entries: list[CheckedParam],
        along: list[torch.Tensor],
    ) -> None:
        method = _decay_method(step)
        decay = step.settings.hyper["weight_decay"] * (method != "l2")
        rule = Move("decoupled", matrix.DECAY_METHODS[method])
        run_pass(
            self._for_weights,
            optimizer.param_groups,
            with_rule(step.settings, rule, {"weight_decay": decay}),
            [entry.position for entry in entries],
            along,
            {entry.param: entry.state for entry in entries},
            step.rate,
            1.0,
        )


class _Backup:
    """A copy of each parameter's tensors, made with one operation for each shape."""

    def __init__(self, tensors: list[list[torch.Tensor]]) -> None:
        alike = collections.defaultdict(list)
        for row, of_param in enumerate(tensors):
            for x in of_param:
                alike[x.shape, x.dtype, x.device].append((row, x))
        self._copies = [(same, torch.stack([x for _, x in same])) for same in alike.values()]

    def restore(self, wanted: list[bool]) -> None:
        for same, copies in self._copies:
            for (row, tensor), copy in zip(same, copies, strict=True):
                if wanted[row]:
                    tensor.copy_(copy)
