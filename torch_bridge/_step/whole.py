"""What the steps that need whole tensors share: those of PSGD, Muon and `OptaxOptimizer`."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from kernels_pallas.elementwise.verdict import Verdict
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor, owners
from torch_bridge._routes.packing import with_codes
from torch_bridge._routes.route import Number, Tensors
from torch_bridge._state.layout import Group, param_name, places_of
from torch_bridge._state.settings import Rates, Settings
from torch_bridge._step import checks
from torch_bridge._step.norm import Norm


class ActiveParam(NamedTuple):
    """A parameter that has a gradient."""

    position: int  # among all the optimizer's parameters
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
    active: list[ActiveParam]


def check_ranks_agree(groups: list[Group]) -> None:
    """Raises if only some ranks have a parameter's gradient. Every rank must call this."""
    params = [param for group in groups for param in group["params"]]
    if (position := owners.disputed_gradient(params)) is not None:
        group, number = places_of(groups)[position]
        raise ValueError(
            f"{param_name(groups[group], group, number)} has a gradient on some ranks and none on "
            "others, but this optimizer needs whole tensors; give it a gradient of zeros where it "
            "has none"
        )


def active_params(groups: list[Group], positions: list[int] | None = None) -> list[ActiveParam]:
    """The parameters at `positions`, or anywhere, that have gradients. Each is listed once, with
    its gradient sharded as the parameter is. Every rank must call this."""
    if positions is None:
        check_ranks_agree(groups)
    places, params = places_of(groups), [param for group in groups for param in group["params"]]
    distinct: dict[int, ActiveParam] = {}
    for position in range(len(params)) if positions is None else positions:
        param = params[position]
        if param.grad is not None and id(param) not in distinct:
            grad = checks.settled(param.grad, param)
            distinct[id(param)] = ActiveParam(position, *places[position], param, grad)
    return list(distinct.values())


class WholeStep:
    """A `PreparedStep` for parameters that have been checked. `step_groups` counts each one's step
    as it writes it, and takes a rate or a factor as a tensor if it is on one of `devices`."""

    counts_on_device = False

    def __init__(
        self,
        groups: list[Group],
        settings: list[Settings],
        active: list[ActiveParam],
        step_groups: Callable[[list[GroupStep]], None],
        devices: Collection[torch.device] = (),
    ) -> None:
        self._groups, self._settings, self._active = groups, settings, active
        self._step_groups, self.devices = step_groups, devices
        self.params = [x.param for x in active]
        self.meshes: list[Any] = dtensor.meshes_of(p for group in groups for p in group["params"])

    def norm(self) -> Norm:
        grads = [x.grad for x in self._active]
        return Norm(self._settings[0].backend, grads, range(len(grads)), self.meshes)

    def gradients(self) -> Tensors:
        flat = with_codes([dtensor.local(x.grad) for x in self._active])
        return Tensors.located(list(map(_tensors.addressable, flat)))

    def run(self, rates: Rates, verdict: Verdict) -> None:
        steps = []
        for i, (group, settings) in enumerate(zip(self._groups, self._settings, strict=True)):
            on_device = rates.on_device[i] if rates.on_device else None
            rate = rates.numbers[i] if on_device is None else on_device
            steps.append(GroupStep(group, settings, rate, settings.sign * verdict.grad_factor, []))
        for each in self._active:
            steps[each.group].active.append(each)
        self._step_groups(steps)
