"""The optimizers that are a method: PSGD and Muon."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT
from torch.utils.weak import WeakIdKeyDictionary

from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.formats.plain import compute_dtype
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor, owners
from torch_bridge._optimizer import role_groups, roles
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._routes import directions
from torch_bridge._state import checkpoint, layout
from torch_bridge._state.layout import Group, Layout, State
from torch_bridge._state.settings import Rates, Settings, setting
from torch_bridge._step.jobs import Job
from torch_bridge._step.plan import PlannedStep


def planned_shape(group: Group, param: torch.Tensor, name: str) -> tuple[int, ...]:
    """The parameter's shape, with an axis cut in two if its group has "unflatten"."""
    if (how := setting(group, "unflatten")) is None:
        return tuple(param.shape)
    try:
        return tuple(torch.empty(param.shape, device="meta").unflatten(*how).shape)
    except (TypeError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"unflatten is {how!r} for {name}, of shape {tuple(param.shape)}; give an axis and "
            "the sizes to cut it into, as for torch.unflatten"
        ) from error


def arithmetic_dtype(param: torch.Tensor) -> np.dtype:
    return compute_dtype(_tensors.jax_dtype(param.dtype))


class MatrixOptimizer(HalfstepOptimizer):
    """A subclass gives its settings a method, and has a plan for each parameter. It may leave some
    parameters to AdamW."""

    _needs_shapes = True
    _plan_names: ClassVar[tuple[str, ...]]  # the settings that `_plan` reads
    _settings_of_vectors: ClassVar[Group] = {}  # of a whole model's
    _has_met_replicas = False
    _sorting: role_groups.Sorting | None = None
    # The frozen parameters, with their names, for which a loaded checkpoint had no group.
    _left_out: Mapping[torch.Tensor, str] = {}
    # By the id of its parameter: each gradient that a failed step has used, and its version then.
    _used: Mapping[int, tuple[weakref.ref[Any], int]] = {}

    def __init__(self, params: ParamsT | torch.nn.Module, defaults: Group) -> None:
        group = defaults.pop("process_group")
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "process_group must be None, or the group of the ranks that hold these same "
                f"parameters and gradients, such as a DDP model's process_group; got {group!r}"
            )
        sorting = None
        if isinstance(params, torch.nn.Module) or role_groups.trainers_model() is not None:
            of_vectors = self._settings_of_vectors
            params, sorting = role_groups.sort(params, self._settings_of_role, of_vectors, defaults)
        if defaults.pop("overrides", None) is not None and not sorting:
            raise TypeError("overrides goes by parameters' names; pass the model itself as params")
        super().__init__(cast(ParamsT, params), defaults)
        self._process_group, self._sorting = group, sorting

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_sorting": self._sorting, "_left_out": self._left_out}

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group and creates its state. If the optimizer was given a model, the group may
        have parameters of it that have taken no step, such as those that were frozen."""
        if not (self._sorting and isinstance(param_group, dict)):
            super().add_param_group(param_group)
            return
        with self._regrouped(role_groups.without(self, param_group)):
            super().add_param_group(param_group)
        self._sorting.unguessed.append(param_group.get("param_names", []))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in the other optimizers. If this one was given a model, each parameter takes the role
        with which it was saved."""
        groups = self.param_groups
        if self._sorting and {"state", "param_groups"} <= state_dict.keys():
            groups = role_groups.as_saved(self, checkpoint.checked(state_dict)["param_groups"])
        left_out = role_groups.names_of(self.param_groups)
        with self._regrouped(groups):
            super().load_state_dict(state_dict)
        for param in role_groups.names_of(self.param_groups):
            left_out.pop(param, None)
        self._left_out = {**self._left_out, **left_out}

    @contextlib.contextmanager
    def _regrouped(self, groups: list[Group]) -> Iterator[None]:
        """Takes these groups, unless the block fails."""
        before, self.param_groups = (self.param_groups, dict(self.state)), groups
        try:
            yield
        except BaseException:
            self.param_groups = before[0]
            self.state.update(before[1])
            raise
        finally:
            self._plans.clear()
            self._jobs.clear()
            self._sums.follow()

    def _plan(self, group: Group, param: torch.Tensor, name: str = "a parameter") -> Any:
        raise NotImplementedError

    @staticmethod
    def _settings_of_role(role: roles.Role) -> Group:
        return {}

    def _takes_adamw(self, group: Group, param: torch.Tensor) -> bool:
        return False

    def _adamw_settings(self, group: Group) -> tuple[Settings, float]:
        """AdamW's settings, and its rate as a multiple of the group's."""
        return self._settings_reader.read(group), 1.0  # for no parameter, unless a subclass says so

    def _settings_for(self, group: Group, param: torch.Tensor) -> Settings:
        if self._takes_adamw(group, param):
            return self._adamw_settings(group)[0]
        return super()._settings_for(group, param)

    # State

    def _has_owner(self, group: Group, param: torch.Tensor) -> bool:
        """Whether one rank must gather the parameter. None need if each has whole experts."""
        if not dtensor.is_sharded(param) or self._takes_adamw(group, param):
            return False
        layering = self._plan(group, param).layering
        is_stack = 0 in layering.layer_axes and layering.shape == param.shape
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
                    ranks = owners.assign([p.shape for p in params], its_loads)
                    for each, owner in zip(params, ranks, strict=True):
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
            plan, settings = self._plan(group, param, name), self._settings_reader.read(group)
            if dtensor.is_sharded(param) and not self._has_owner(group, param):
                plan = directions.with_shape(plan, tuple(dtensor.local(param).shape))
            directions.initialise(settings.method, plan, settings.hyper, own)
        # From a flattened checkpoint torch.distributed.checkpoint hands each rank only the keys
        # that its state already has, and every rank holds a shard of what the owner needs.
        state.update(dict.fromkeys(keys.keys() - state.keys()))
        return state

    def _in_format(self, group: Group, param: torch.Tensor, name: str, state: State) -> State:
        state = dict(state)
        for key, stored in self._own_layout(group, param, name).items():
            if state.get(key) is not None and not stored.by_layer:
                layout.check_buffer(name, key, state[key], stored)
                whole = dtensor.whole(state[key])
                state[key] = whole if self._keeps_factors(group, param) else None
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

    def _outline(self, group: Group, settings: Settings) -> Any:
        # As text, since stacked=True and stacked=1 are equal, and mean different axes.
        return super()._outline(group, settings), repr(list(map(group.get, self._plan_names)))

    def _job(self, position: int, group_index: int, index: int, grad: torch.Tensor) -> Job:
        job, group = (
            super()._job(position, group_index, index, grad),
            self.param_groups[group_index],
        )
        if self._takes_adamw(group, param := group["params"][index]):
            return job
        plan, has_owner = self._plan(group, param), self._has_owner(group, param)
        own = tuple(x.torch_name for x in plan.buffers() if self._keeps_factors(group, param))
        return job._replace(plan=plan, own=own, owner=self._owner(param) if has_owner else None)

    def _prepare(self, settings: list[Settings], subset: list[int] | None = None) -> PlannedStep:
        if self._left_out:
            role_groups.check_none_is_trained(self._left_out, self.param_groups)
        step = super()._prepare(settings, subset)
        if self._process_group is not None and not self._has_met_replicas:
            params = [param for group in self.param_groups for param in group["params"]]
            owners.check_replicas(self._process_group, params)
            self._has_met_replicas = True
        return step

    def _is_used(self, param: Any) -> bool:
        """Whether a step that failed has already moved the parameter by this very gradient."""
        if id(param) not in self._used:
            return False
        used, version = self._used[id(param)]
        return param.grad._version == version and used() is param.grad

    def _run(
        self, step: PlannedStep, settings: list[Settings], rates: Rates, how: GradScaling
    ) -> None:
        """If a step that has failed is tried again on the same gradients, it takes up where it
        stopped."""
        if self._used:
            pairs = zip(step.active.positions, step.active.params, strict=True)
            step = self._prepare(settings, [i for i, param in pairs if not self._is_used(param)])
        of_adamw, ratios = zip(*map(self._adamw_settings, self.param_groups), strict=True)
        numbers = list(map(operator.mul, rates.numbers, ratios))
        tensors = [x if x is None else x * n for x, n in zip(rates.on_device, ratios, strict=False)]
        try:
            step.run_rules(of_adamw, Rates(numbers, tensors), how)
            step.run_methods(settings, rates, how)
        except BaseException:
            pairs = zip(step.counts, step.active.params, strict=True)
            moved = (param for count, param in pairs if self.state[param]["step"] > count)
            used = {id(x): (weakref.ref(x.grad), x.grad._version) for x in moved}
            self._used = {**self._used, **used}
            raise
        self._used = {}
