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
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._routes import directions
from torch_bridge._state import layout, recoding
from torch_bridge._state.layout import Group, Layout, State
from torch_bridge._state.settings import Settings
from torch_bridge._step.matrix import MatrixStepper
from torch_bridge._step.whole import WholeStep


def arithmetic_dtype(param: torch.Tensor) -> np.dtype:
    return compute_dtype(_tensors.jax_dtype(param.dtype))


class MatrixOptimizer(HalfstepOptimizer):
    """A subclass gives its method, and its plan for a parameter. The rule of its settings is that
    of the momentum."""

    _plan_names: ClassVar[tuple[str, ...]]  # the settings that `_plan` reads
    # It describes this process, so neither a checkpoint nor a copy has it.
    _process_group: Any = None

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        group = defaults.pop("process_group")
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "process_group must be None, or the group of the ranks that hold these same "
                f"parameters and gradients, such as a DDP model's process_group; got {group!r}"
            )
        super().__init__(params, defaults)
        self._process_group = group

    def _plan(self, group: Group, param: torch.Tensor, name: str = "a parameter") -> Any:
        raise NotImplementedError

    def _method(self, group: Group) -> matrix.Method:
        raise NotImplementedError

    # State

    @functools.cached_property
    def _owners(self) -> WeakIdKeyDictionary:
        return WeakIdKeyDictionary()

    def _owner(self, param: torch.Tensor) -> int:
        """The rank that works out a DTensor's direction. Owners follow from the shapes alone, and
        adding a group changes no earlier one."""
        if param not in self._owners:
            loads: dict[Any, dict[int, int]] = {}
            for group in self.param_groups:
                for mesh in dtensor.meshes_of(group["params"]):
                    params = [p for p in group["params"] if getattr(p, "device_mesh", None) == mesh]
                    its_loads = loads.setdefault(mesh, dict.fromkeys(owners.ranks_of(mesh), 0))
                    dealt = owners.deal_out([p.shape for p in params], its_loads)
                    for each, owner in zip(params, dealt, strict=True):
                        self._owners.setdefault(each, owner)
        return self._owners[param]

    def _is_ours(self, param: torch.Tensor) -> bool:
        return not dtensor.is_sharded(param) or self._owner(param) == dist.get_rank()

    def _own_layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        return layout.plain_layout(self._plan(group, param, name).buffers(), param, None)

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        settings, own = self._settings_reader.read(group), self._own_layout(group, param, name)
        momentum = layout.rule_layout(settings.rule, param, name, settings.options, False)
        return momentum | (own if self._is_ours(param) else {})

    def _new_state(self, group: Group, param: torch.Tensor, name: str) -> State:
        state, plan = super()._new_state(group, param, name), self._plan(group, param, name)
        if self._is_ours(param) and (own := [state[x.torch_name] for x in plan.buffers()]):
            directions.initialise(
                self._method(group), plan, self._settings_reader.read(group).hyper, own
            )
        return state

    def _in_format(self, group: Group, param: torch.Tensor, name: str, state: State) -> State:
        state = dict(state)
        for key, stored in self._own_layout(group, param, name).items():
            if key in state:
                layout.check_buffer(name, key, state[key], stored)
                whole = dtensor.whole(state.pop(key))
                state |= {key: whole} if self._is_ours(param) else {}
        rule = self._settings_reader.read(group).rule
        return recoding.in_layout(name, rule, state, self._layout(group, param, name), param)

    def state_dict(self) -> dict[str, Any]:
        """As in torch.optim. With DTensors every rank must call it: each gets a shard of every
        factor, so that a checkpoint does not depend on which rank kept it."""
        saved = super().state_dict()
        for group, keys in zip(self.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], keys["params"], strict=True):
                if dtensor.is_sharded(param) and (state := saved["state"].get(key)):
                    shards = {
                        name: dtensor.empty_by_rows(param, stored.shape, stored.dtype)
                        for name, stored in self._own_layout(group, param, "a parameter").items()
                    }
                    if shards:
                        wholes = [state[name] if self._is_ours(param) else None for name in shards]
                        owners.scatter(wholes, [(self._owner(param), x) for x in shards.values()])
                        saved["state"][key] = state | shards
        return saved

    # The step

    @functools.cached_property
    def _stepper(self) -> MatrixStepper:
        return MatrixStepper()

    def _prepare(self, settings: list[Settings], positions: list[int] | None = None) -> WholeStep:
        return self._stepper.prepare(self, settings, positions)
