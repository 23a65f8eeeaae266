"""The optimizers that are a method: PSGD and Muon."""

import functools
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT
from torch.utils.weak import WeakIdKeyDictionary

from jax_opt._for_torch import matrix
from kernels_pallas.formats.plain import compute_dtype
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor, owners
from torch_bridge._optimizer import roles
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._routes import directions
from torch_bridge._state import layout
from torch_bridge._state.layout import Group, Layout, State
from torch_bridge._state.settings import Settings
from torch_bridge._step.matrix import MatrixStepper
from torch_bridge._step.whole import WholeStep


def arithmetic_dtype(param: torch.Tensor) -> np.dtype:
    return compute_dtype(_tensors.jax_dtype(param.dtype))


class MatrixOptimizer(HalfstepOptimizer):
    """A subclass gives its method, and its plan for a parameter. The rule of its settings is that
    of the momentum. It may leave some parameters to a *companion*, which is an elementwise rule."""

    _needs_shapes = True
    _plan_names: ClassVar[tuple[str, ...]]  # the settings that `_plan` reads
    # It describes this process, so neither a checkpoint nor a copy has it.
    _process_group: Any = None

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

    def _is_companions(self, group: Group, param: torch.Tensor) -> bool:
        return False

    def _companion(self, group: Group) -> tuple[Settings, float]:
        """The companion's settings, and its rate as a multiple of the group's."""
        raise NotImplementedError

    def _settings_for(self, group: Group, param: torch.Tensor) -> Settings:
        if self._is_companions(group, param):
            return self._companion(group)[0]
        return super()._settings_for(group, param)

    # State

    def _has_owner(self, group: Group, param: torch.Tensor) -> bool:
        """Whether one rank must gather the parameter. None need if each has whole experts."""
        if not dtensor.is_sharded(param) or self._is_companions(group, param):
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

    def _is_ours(self, group: Group, param: torch.Tensor) -> bool:
        return not self._has_owner(group, param) or self._owner(param) == dist.get_rank()

    def _own_layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        if self._is_companions(group, param):
            return {}
        own = layout.plain_layout(self._plan(group, param, name).buffers(), param, None)
        by_layer = dtensor.is_sharded(param) and not self._has_owner(group, param)
        return {key: stored._replace(by_layer=by_layer) for key, stored in own.items()}

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        own = self._own_layout(group, param, name) if self._is_ours(group, param) else {}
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
                state |= {key: whole} if self._is_ours(group, param) else {}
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
    def _stepper(self) -> MatrixStepper:
        return MatrixStepper()

    def _prepare(self, settings: list[Settings], positions: list[int] | None = None) -> WholeStep:
        return self._stepper.prepare(self, settings, positions)
