"""Runs one rule over any tensors with the in-place kernels, outside of an optimizer's own plan."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.rules.rule import Rule
from torch_bridge._routes.route import Number
from torch_bridge._state.layout import Group, State
from torch_bridge._step.elementwise import PlannedStep
from torch_bridge._step.plan import Planner
from torch_bridge._step.settings import Settings, learning_rates


def with_rule(settings: Settings, rule: Rule, hyper: dict[str, float]) -> Settings:
    """`hyper` has the weight decay, and then the rule's own."""
    structure = rule, *settings.structure[1:]
    return dataclasses.replace(settings, rule=rule, hyper=hyper, sign=1, structure=structure)


@dataclasses.dataclass
class _Checker:
    groups: Sequence[Group]
    states: dict[torch.Tensor, State]
    check: Callable[[torch.Tensor, torch.Tensor], None]

    def _is_capturable(self) -> bool:
        return False

    def _follow_swaps(self) -> None:
        """The states are made for each pass, under the parameters as they are now."""

    def _check_entry(self, group: int, index: int, source: torch.Tensor) -> State:
        self.check(param := self.groups[group]["params"][index], source)
        return self.states[param]


def run_pass(
    planner: Planner,
    groups: Sequence[Group],
    settings: Settings,
    positions: list[int],
    sources: list[Any],
    states: dict[torch.Tensor, State],
    rate: Number,
    factor: Number,
    check: Callable[[torch.Tensor, torch.Tensor], None] = lambda *_: None,
) -> None:
    """Steps the parameters at `positions` along `sources` times `factor`, and counts that in
    `states`. `check` is given each parameter and its source if they are new."""
    all_alike, checker = [settings] * len(groups), _Checker(groups, states, check)
    rows = planner.rows(groups, all_alike, states, checker, positions, sources)
    step = PlannedStep(rows, all_alike)
    if torch.is_tensor(factor) and factor.device not in step.devices:
        factor = float(factor)
    step.run(learning_rates([{"lr": rate}] * len(groups), step.devices), Verdict(factor, True))
