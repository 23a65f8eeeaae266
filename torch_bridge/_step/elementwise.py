"""The optimizers that are a rule, and their step."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from jax_opt._for_torch import arguments
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.rules.rule import Rule
from torch_bridge._routes.route import ALL_ON_HOST, DeviceValues, StepValues, Tensors
from torch_bridge._routes.triton.route import count_steps
from torch_bridge._state import quantised
from torch_bridge._state.layout import Group, Layout, State, rule_layout
from torch_bridge._step.counterpart import HasCounterpart
from torch_bridge._step.norm import Norm
from torch_bridge._step.plan import Planner, Rows, with_copies
from torch_bridge._step.settings import Algorithm, Rates, Settings, SettingsReader
from torch_bridge._tensors import jax_dtype

_BETAS = {"b1": "betas[0]", "b2": "betas[1]"}


class PlannedStep:
    def __init__(self, rows: Rows, settings: Sequence[Settings]) -> None:
        plan, self.params, self._grads, self._states, self._counts, self._tensors = rows
        self._plan, self._settings, self.meshes = plan, settings, plan.meshes
        self.devices: Collection[torch.device] = plan.rows_by_device
        self.counts_on_device = plan.counts_on_device

    def norm(self) -> Norm:
        plan = self._plan
        if plan.norm is None:
            grads = {row: self._grads[row] for row in plan.distinct_rows}
            # With offload, `backend` says how the host steps, and the gradients are not there.
            backend = "auto" if self._settings[0].offload else self._settings[0].backend
            plan.norm = Norm(backend, grads, plan.meshes)
        return plan.norm

    def gradients(self) -> Tensors:
        return with_copies(self._tensors, self._plan.odd_grads)

    def run(self, rates: Rates, verdict: Verdict) -> None:
        factor, active = verdict
        live = ALL_ON_HOST
        if (
            rates.on_device
            or type(factor) is not float
            or active is not True
            or self.counts_on_device
        ):
            live = DeviceValues(
                rates.on_device,
                factor if torch.is_tensor(factor) else None,
                active if torch.is_tensor(active) else None,
                self.counts_on_device,
            )
            factor = factor if live.factor is None else 1.0
        groups = []
        for group, each in enumerate(self._settings):
            groups.append(
                (*each.seed, rates.numbers[group], *each.hyper.values(), each.sign * factor)
            )
        step = StepValues(groups, self._counts, set(), live)
        try:
            for launch in self._plan.launches:
                launch(step, self._tensors)
            step.written.update(self._plan.distinct_rows)  # also those with no element on this rank
        finally:
            self._count(step)

    def _count(self, step: StepValues) -> None:
        """Counts a step for each row that was written."""
        states, counts = self._states, step.counts
        if not self.counts_on_device:
            for row in step.written:
                states[row]["step"] = counts[row] + 1
            return
        for device, rows in self._plan.rows_by_device.items():
            if addresses := [counts[row] for row in rows if row in step.written]:
                count_steps(addresses, step.on_device.active, device)


class ElementwiseOptimizer(HasCounterpart):
    """A subclass names its settings, and makes a rule of them."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in (self.defaults, *self.param_groups):  # older pickles lack them
            group.setdefault("capturable", False)
            group.setdefault("offload", False)

    @staticmethod
    def _rule(group: Group) -> Rule:
        """From the plain values of `_setting_names`."""
        raise NotImplementedError

    @classmethod
    def _parse(cls, group: Group) -> Algorithm:
        if "betas" in group:
            if not isinstance(betas := group["betas"], tuple) or len(betas) != len(_BETAS):
                raise ValueError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}")
            group = {**group, **dict(zip(_BETAS, betas, strict=True))}
        rule = cls._rule(group)
        hyper = {
            name: group[name] for name in Step(rule).hyperparameters if name != "learning_rate"
        }
        arguments.check_number("weight_decay", hyper["weight_decay"])  # here it is no schedule
        arguments.check_hyper(rule, hyper, _BETAS)
        arguments.check_flag("offload", offload := group["offload"])
        return Algorithm(hyper, rule, ("triton", "torch"), offload, bool(group["capturable"]))

    @functools.cached_property
    def _settings_reader(self) -> SettingsReader:
        return SettingsReader((*self._setting_names, "offload", "capturable"), self._parse)

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        settings = self._settings_reader.read(group)
        return rule_layout(
            settings.rule, param, name, settings.options.state_dtype, settings.offload
        )

    def _in_format(self, group: Group, param: torch.Tensor, name: str, state: State) -> State:
        rule, layout = self._settings_reader.read(group).rule, self._layout(group, param, name)
        return quantised.in_layout(name, rule, state, layout, param)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group and creates its state."""
        if self.param_groups and isinstance(param_group, dict):
            wanted = param_group.get("capturable", self.defaults["capturable"])
            if bool(wanted) != self._is_capturable():
                raise ValueError(
                    "capturable applies to all groups at once; give them all one value"
                )
        super().add_param_group(param_group)
        settings = self._settings_reader.read(group := self.param_groups[-1])
        dtypes = {jax_dtype(param.dtype) for param in group["params"]}
        arguments.warn_of_formats(settings.rule, settings.hyper, settings.options, dtypes)

    @functools.cached_property
    def _planner(self) -> Planner:
        return Planner()

    def _prepare(self, settings: list[Settings], positions: list[int] | None = None) -> PlannedStep:
        rows = self._planner.rows(self.param_groups, settings, self.state, self, positions)
        return PlannedStep(rows, settings)
