"""The optimizers that are a method: PSGD and Muon."""

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT
from torch.utils.weak import WeakIdKeyDictionary

from jax_opt._for_torch import matrix
from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.formats.plain import compute_dtype
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor, owners
from torch_bridge._optimizer import roles
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._routes import directions, selection
from torch_bridge._routes.launch import Launcher
from torch_bridge._state import layout
from torch_bridge._state.layout import Group, Layout, State
from torch_bridge._state.settings import Settings, learning_rates, setting
from torch_bridge._step.changes import CheckCache
from torch_bridge._step.elementwise import PlannedStep
from torch_bridge._step.matrix import MatrixGroup, step_matrices
from torch_bridge._step.pieces import MatrixFacts, MatrixJob
from torch_bridge._step.whole import ActiveParam, GroupStep, WholeStep, active_params


def arithmetic_dtype(param: torch.Tensor) -> np.dtype:
    return compute_dtype(_tensors.jax_dtype(param.dtype))


class MatrixOptimizer(HalfstepOptimizer):
    """A subclass gives its method, and its plan for a parameter. The rule of its settings is that
    of the momentum. It may leave some parameters to AdamW."""

    _needs_shapes = True
    _plan_names: ClassVar[tuple[str, ...]]  # the settings that `_plan` reads
    # It describes this process, so neither a checkpoint nor a copy has it.
    _process_group: Any = None
    _has_met_replicas = False
    # By position: each gradient that a failed step has used, and its version then.
    _used: Mapping[int, tuple[weakref.ref[Any], int]] = {}

    def __init__(self, params: ParamsT | torch.nn.Module, defaults: Group) -> None:
        group = defaults.pop("process_group")
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "process_group must be None, or the group of the ranks that hold these same "
                f"parameters and gradients, such as a DDP model's process_group; got {group!r}"
            )
        super().__init__(roles.sorted_params(params, self._settings_of_role), defaults)
        self._process_group = group

    def _plan(self, group: Group, param: torch.Tensor, name: str = "a parameter") -> Any:
        raise NotImplementedError

    def _method(self, group: Group) -> matrix.Method:
        raise NotImplementedError

    @staticmethod
    def _settings_of_role(role: roles.Role) -> Group:
        return {}

    def _takes_adamw(self, group: Group, param: torch.Tensor) -> bool:
        return False

    def _adamw_settings(self, group: Group) -> tuple[Settings, float]:
        """AdamW's settings, and its rate as a multiple of the group's."""
        raise NotImplementedError

    def _settings_for(self, group: Group, param: torch.Tensor) -> Settings:
        if self._takes_adamw(group, param):
            return self._adamw_settings(group)[0]
        return super()._settings_for(group, param)

    # State

    def _has_owner(self, group: Group, param: torch.Tensor) -> bool:
        """Whether one rank must gather the parameter. None need if each has whole experts."""
        if not dtensor.is_sharded(param) or self._takes_adamw(group, param):
            return False
        is_stack = 0 in self._plan(group, param).layering.layer_axes
        return not (is_stack and dtensor.cuts_only_first_axis(param))

    @functools.cached_property
    def _owners(self) -> WeakIdKeyDictionary:
        return WeakIdKeyDictionary()

    def _owner(self, param: torch.Tensor) -> int:
        """The rank that works out a DTensor's direction. Owners follow from the shapes alone, and
        adding a group changes no earlier one."""
        if param not in self._owners:
            loads: dict[Any, dict[int, int]] = {}
            for group in self.param_groups:
                owned = [p for p in group["params"] if self._has_owner(group, p)]
                for mesh in dtensor.meshes_of(owned):
                    params = [p for p in owned if p.device_mesh == mesh]
                    its_loads = loads.setdefault(mesh, dict.fromkeys(owners.ranks_of(mesh), 0))
                    dealt = owners.deal_out([p.shape for p in params], its_loads)
                    for each, owner in zip(params, dealt, strict=True):
                        self._owners.setdefault(each, owner)
        return self._owners[param]

    def _keeps_factors(self, group: Group, param: torch.Tensor) -> bool:
        return not self._has_owner(group, param) or self._owner(param) == dist.get_rank()

    def _own_layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        if self._takes_adamw(group, param):
            return {}
        own = layout.plain_layout(self._plan(group, param, name).buffers(), param, None)
        by_layer = dtensor.is_sharded(param) and not self._has_owner(group, param)
        return {key: stored._replace(by_layer=by_layer) for key, stored in own.items()}

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        own = self._own_layout(group, param, name) if self._keeps_factors(group, param) else {}
        return super()._layout(group, param, name) | own

    def _new_state(self, group: Group, param: torch.Tensor, name: str) -> State:
        state = super()._new_state(group, param, name)
        keys = self._own_layout(group, param, name)
        if own := [dtensor.local(state[key]) for key in keys if key in state]:
            plan, hyper = self._plan(group, param, name), self._settings_reader.read(group).hyper
            if not self._has_owner(group, param):
                plan = directions.with_shape(plan, tuple(dtensor.local(param).shape))
            directions.initialise(self._method(group), plan, hyper, own)
        return state

    def _in_format(self, group: Group, param: torch.Tensor, name: str, state: State) -> State:
        state = dict(state)
        for key, stored in self._own_layout(group, param, name).items():
            if key in state and not stored.by_layer:
                layout.check_buffer(name, key, state[key], stored)
                whole = dtensor.whole(state.pop(key))
                state |= {key: whole} if self._keeps_factors(group, param) else {}
        return super()._in_format(group, param, name, state)

    def state_dict(self) -> dict[str, Any]:
        """As in torch.optim. With DTensors every rank must call it: each gets a shard of every
        factor, so that a checkpoint does not depend on which rank kept it."""
        saved = super().state_dict()
        for group, keys in zip(self.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], keys["params"], strict=True):
                if self._has_owner(group, param) and (state := saved["state"].get(key)):
                    shards = {
                        name: dtensor.empty_by_rows(param, stored.shape, stored.dtype)
                        for name, stored in self._own_layout(group, param, "a parameter").items()
                    }
                    if shards:
                        wholes = [state.get(name) for name in shards]
                        owners.scatter(wholes, [(self._owner(param), x) for x in shards.values()])
                        saved["state"][key] = state | shards
        return saved

    # The step

    @functools.cached_property
    def _checks(self) -> CheckCache:
        return CheckCache()

    @functools.cached_property
    def _launcher(self) -> Launcher:
        return Launcher()

    def _check_matrix(self, each: ActiveParam) -> tuple[State, MatrixFacts]:
        state = self._checked_state(each.group, each.number, each.grad)
        group, param = self.param_groups[each.group], each.param
        settings, plan = self._settings_for(group, param), self._plan(group, param)
        selection.route_for_directions(settings.backend, param.device)  # which refuses some devices
        own = [x.torch_name for x in plan.buffers()] if self._keeps_factors(group, param) else []
        owner = self._owner(param) if self._has_owner(group, param) else None
        momentum = settings.format_for(param), settings.moment_names(param)
        return state, MatrixFacts(plan, *momentum, own, owner, dtensor.locate(param))

    def _jobs(self, settings: list[Settings], active: list[ActiveParam]) -> dict[int, MatrixJob]:
        """By position. Checks cost more than a GPU's step, so they are made only after a change."""
        key, groups = tuple(x.position for x in active), self.param_groups
        outline = (
            [x.group for x in active],
            [each.structure for each in settings],
            # As text, since stacked=True and stacked=1 are equal, and mean different axes.
            repr([setting(group, name) for group in groups for name in self._plan_names]),
        )
        grads, params = [x.grad for x in active], [x.param for x in active]
        states: Any = list(map(self.state.get, params))
        if (facts := self._checks.get(key, outline, grads, params, states)) is None and active:
            self._follow_swaps()
            states, facts = map(list, zip(*map(self._check_matrix, active), strict=True))
            names = [x.momentum + x.own for x in facts]
            self._checks.put(key, outline, grads, params, states, names, facts)
        return dict(zip(key, map(MatrixJob, key, params, grads, states, facts or ()), strict=True))

    def _is_used(self, each: ActiveParam) -> bool:
        """Whether a step that failed has already moved the parameter by this very gradient."""
        if each.position not in self._used:
            return False
        used, version = self._used[each.position]
        return used() is (grad := each.param.grad) and grad._version == version  # type: ignore[union-attr]

    def _prepare(self, settings: list[Settings], positions: list[int] | None = None) -> WholeStep:
        groups = self.param_groups
        by_adamw: list[ActiveParam] = []
        matrices: list[ActiveParam] = []
        active = active_params(groups, positions)
        for each in itertools.filterfalse(self._is_used, active):
            (by_adamw if self._takes_adamw(groups[each.group], each.param) else matrices).append(
                each
            )
        jobs, adamw = self._jobs(settings, matrices), None
        if by_adamw:
            own, ratios = zip(*map(self._adamw_settings, groups), strict=True)
            rows = self._planner.rows(groups, own, self.state, self, [x.position for x in by_adamw])
            adamw = PlannedStep(rows, own), ratios
        if self._process_group is not None and not self._has_met_replicas:
            owners.check_replicas(self._process_group, [p for x in groups for p in x["params"]])
            self._has_met_replicas = True
        run = functools.partial(self._step_groups, active, jobs, adamw)
        return WholeStep(groups, settings, active, run, {x.param.device for x in active})

    def _step_groups(
        self,
        active: list[ActiveParam],
        jobs: dict[int, MatrixJob],
        adamw: tuple[PlannedStep, Sequence[float]] | None,
        steps: list[GroupStep],
    ) -> None:
        """If a step that has failed is tried again on the same gradients, it takes up where it
        stopped."""
        counts = [self.state[x.param]["step"] for x in active]
        try:
            if adamw:
                planned, ratios = adamw
                rates = [step.rate * ratio for step, ratio in zip(steps, ratios, strict=True)]
                factor = steps[0].settings.sign * steps[0].grad_factor  # without that group's sign
                if torch.is_tensor(factor) and factor.device not in planned.devices:
                    factor = float(factor)
                planned.run(learning_rates(rates, planned.devices), Verdict(factor, True))
            for step in steps:
                if own := [jobs[x.position] for x in step.active if x.position in jobs]:
                    group = MatrixGroup(step, self._method(step.group), own, self._process_group)
                    step_matrices(group, self._launcher)
        except BaseException:
            pairs = zip(active, counts, strict=True)
            used: Any = {
                x.position: x.param.grad for x, n in pairs if self.state[x.param]["step"] > n
            }
            self._used = {
                **self._used,
                **{k: (weakref.ref(x), x._version) for k, x in used.items()},
            }
            raise
        self._used = {}
