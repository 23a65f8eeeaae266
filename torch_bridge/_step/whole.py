"""The optimizers that need whole tensors: PSGD, Muon and `OptaxOptimizer`."""

from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

import torch

from kernels_pallas.elementwise.verdict import Verdict
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor, owners
from torch_bridge._routes import selection
from torch_bridge._routes.route import Number, Tensors
from torch_bridge._state.layout import Entry, Group, State, param_name
from torch_bridge._step import checks
from torch_bridge._step.norm import Norm
from torch_bridge._step.optimizer import HalfstepOptimizer
from torch_bridge._step.settings import Rates, Settings


class Taker(NamedTuple):
    """A parameter that has a gradient, before its checks."""

    position: int
    group: int
    number: int  # within its group
    param: torch.Tensor
    grad: torch.Tensor


class GroupStep(NamedTuple):
    """All that one group's step needs."""

    group: Group
    settings: Settings
    rate: Number
    grad_factor: Number
    entries: list[Entry]


class WholeTensorOptimizer(HalfstepOptimizer):
    _reads_device_values: ClassVar[bool] = False  # whether a rate or a factor may be a tensor

    def _step_groups(self, steps: list[GroupStep]) -> None:
        """Counts each parameter's step as it is written."""
        raise NotImplementedError

    def _checked_states(self, settings: list[Settings], takers: list[Taker]) -> list[State]:
        states = [self._check_entry(x.group, x.number, x.grad) for x in takers]
        for backend, device in {(settings[x.group].backend, x.param.device) for x in takers}:
            selection.route_for_directions(backend, device)
        return states

    def _prepare(self, settings: list[Settings]) -> "_WholeStep":
        self._follow_swaps()
        members = [
            (group_index, index, param)
            for group_index, group in enumerate(self.param_groups)
            for index, param in enumerate(group["params"])
        ]
        params = [param for _, _, param in members]
        if (position := owners.disputed_gradient(params)) is not None:
            group_index, index, _ = members[position]
            raise ValueError(
                f"{param_name(self.param_groups[group_index], group_index, index)} has a gradient "
                "on some ranks and none on others, but this optimizer needs whole tensors; give it "
                "a gradient of zeros where it has none"
            )
        distinct: dict[int, Taker] = {}
        for position, (group_index, index, param) in enumerate(members):
            if param.grad is not None and id(param) not in distinct:
                grad = checks.settled(param.grad, param)
                distinct[id(param)] = Taker(position, group_index, index, param, grad)
        takers = list(distinct.values())
        entries: list[list[Entry]] = [[] for _ in self.param_groups]
        for x, state in zip(takers, self._checked_states(settings, takers), strict=True):
            entries[x.group].append(Entry(x.position, x.param, x.grad, state))
        return _WholeStep(self, settings, entries, dtensor.meshes_of(params))


class _WholeStep:
    counts_on_device = False

    def __init__(
        self,
        optimizer: WholeTensorOptimizer,
        settings: list[Settings],
        entries: list[list[Entry]],
        meshes: list[Any],
    ) -> None:
        self._optimizer, self._settings, self._entries = optimizer, settings, entries
        self._grads = [entry.grad for group in entries for entry in group]
        self.params, self.meshes = [entry.param for group in entries for entry in group], meshes
        self.devices: Collection[torch.device] = (
            {param.device for param in self.params} if optimizer._reads_device_values else ()
        )

    def norm(self) -> Norm:
        return Norm(self._settings[0].backend, dict(enumerate(self._grads)), self.meshes)

    def gradients(self) -> Tensors:
        flat = [_tensors.addressable(dtensor.local(grad)) for grad in self._grads]
        return Tensors.located(flat)

    def run(self, rates: Rates, verdict: Verdict) -> None:
        steps = []
        for i, (settings, entries) in enumerate(zip(self._settings, self._entries, strict=True)):
            on_device = rates.on_device[i] if rates.on_device else None
            rate = rates.numbers[i] if on_device is None else on_device
            group, factor = self._optimizer.param_groups[i], settings.sign * verdict.grad_factor
            steps += [GroupStep(group, settings, rate, factor, entries)] if entries else []
        self._optimizer._step_groups(steps)
