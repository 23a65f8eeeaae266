"""What PSGD and Muon share in torch: their state, and the course of a step."""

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
from torch_bridge._state import layout, quantised
from torch_bridge._state.layout import Group, Layout, State
from torch_bridge._step.pieces import PieceStepper
from torch_bridge._step.readings import Reading, Readings
from torch_bridge._step.settings import Settings, plain
from torch_bridge._step.whole import GroupStep, Taker, WholeTensorOptimizer


def arithmetic_dtype(param: torch.Tensor) -> np.dtype:
    return compute_dtype(_tensors.jax_dtype(param.dtype))


class MatrixOptimizer(WholeTensorOptimizer):
    """The rule of its settings is that of the momentum."""

    _plan_names: ClassVar[tuple[str, ...]]  # the settings that `_plan` reads
    _reads_device_values = True
    # It describes this process, so neither a checkpoint nor a copy has it.
    _process_group: Any = None
    _has_met_replicas = False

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

    def _is_due(self, hyper: dict[str, Any], count: int) -> bool:
        return True

    # State

    @functools.cached_property
    def _owners(self) -> WeakIdKeyDictionary:
        return WeakIdKeyDictionary()

    def _owner(self, param: torch.Tensor) -> int:
        """Of a DTensor. It follows from the shapes, and adding a group moves no earlier one's."""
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
        return layout.layout_of(self._plan(group, param, name).buffers(), param, None)

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        settings, own = self._settings_reader.read(group), self._own_layout(group, param, name)
        momentum = layout.rule_layout(
            settings.rule, param, name, settings.options.state_dtype, False
        )
        return momentum | (own if self._is_ours(param) else {})

    def _in_format(self, group: Group, param: torch.Tensor, name: str, state: State) -> State:
        state = dict(state)
        for key, stored in self._own_layout(group, param, name).items():
            if key in state:
                layout.check_buffer(name, key, state[key], stored)
                whole = dtensor.whole(state.pop(key))
                state |= {key: whole} if self._is_ours(param) else {}
        rule = self._settings_reader.read(group).rule
        return quantised.in_layout(name, rule, state, self._layout(group, param, name), param)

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
    def _stepper(self) -> PieceStepper:
        return PieceStepper()

    def _prepare(self, settings: list[Settings]) -> Any:
        step = super()._prepare(settings)
        if self._process_group is not None and not self._has_met_replicas:
            params = [param for group in self.param_groups for param in group["params"]]
            owners.check_replicas(self._process_group, params)
            self._has_met_replicas = True
        return step

    @functools.cached_property
    def _readings(self) -> Readings:
        return Readings()

    def _reading(self, settings: Settings, taker: Taker) -> Reading:
        plan = self._plan(self.param_groups[taker.group], taker.param)
        momentum = layout.kept_names(settings.rule, taker.param, settings.options.state_dtype)
        own = [buffer.torch_name for buffer in plan.buffers()]
        return Reading(plan, momentum, own if self._is_ours(taker.param) else [])

    def _checked_states(self, settings: list[Settings], takers: list[Taker]) -> list[State]:
        outline = (
            [(x.position, x.group) for x in takers],
            [each.structure for each in settings],
            # As text, since stacked=True and stacked=1 are equal, and mean different axes.
            repr([plain(group[name]) for group in self.param_groups for name in self._plan_names]),
        )
        states: list[Any] = [self.state.get(x.param) for x in takers]
        if not self._readings.still_hold(outline, takers, states):
            states = super()._checked_states(settings, takers)
            readings = [self._reading(settings[x.group], x) for x in takers]
            self._readings.remember(outline, takers, states, readings)
        return states

    def _step_groups(self, steps: list[GroupStep]) -> None:
        self._stepper.step(self, steps)
