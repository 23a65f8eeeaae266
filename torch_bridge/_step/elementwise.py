"""The optimizers that are a rule, and their step."""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from jax_opt._for_torch import arguments
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.rules.rule import Rule
from torch_bridge._routes.route import DeviceValues, StepValues, Tensors
from torch_bridge._routes.triton.route import count_steps
from torch_bridge._state import quantised
from torch_bridge._state.layout import Group, Layout, State, rule_layout
from torch_bridge._step.counterpart import HasCounterpart
from torch_bridge._step.norm import Norm
from torch_bridge._step.plan import Checker, Planner, Rows, with_copies
from torch_bridge._step.settings import Algorithm, Rates, Settings, SettingsReader
from torch_bridge._tensors import jax_dtype

_BETAS = {"b1": "betas[0]", "b2": "betas[1]"}


class PlannedStep:
    def __init__(self, rows: Rows, settings: Sequence[Settings]) -> None:
        self._rows, self._settings = rows, settings
        self.params, self.meshes = rows.params, rows.plan.meshes
        self.devices: Collection[torch.device] = rows.plan.rows_by_device
        self.counts_on_device = rows.plan.counts_on_device

    def norm(self) -> Norm:
        plan = self._rows.plan
        if plan.norm is None:
            grads = {row: self._rows.grads[row] for row in plan.distinct_rows}
            # With offload, `backend` says how the host steps, and the gradients are not there.
            backend = "auto" if self._settings[0].offload else self._settings[0].backend
            plan.norm = Norm(backend, grads, plan.meshes)
        return plan.norm

    def gradients(self) -> Tensors:
        return with_copies(self._rows.tensors, self._rows.plan.odd_grads)

    def run(self, rates: Rates, verdict: Verdict) -> None:
        rows, (factor, active) = self._rows, verdict
        live = DeviceValues(
            rates.on_device,
            factor if torch.is_tensor(factor) else None,
            active if torch.is_tensor(active) else None,
            self.counts_on_device,
        )
        factor = factor if live.factor is None else 1.0
        pairs = zip(rates.numbers, self._settings, strict=True)
        step = StepValues(
            np.array([(rate, *each.hyper.values(), each.sign * factor) for rate, each in pairs]),
            np.array([each.seed for each in self._settings], np.uint32),
            rows.counts,
            np.zeros(len(rows.counts), bool),
            live,
        )
        try:
            for launch in rows.plan.launches:
                launch(step, rows.tensors)
            step.written[:] = True  # also those with no element on this rank
        finally:
            self._count(step)

    def _count(self, step: StepValues) -> None:
        """Counts a step for each row that was written."""
        rows = self._rows
        if not self.counts_on_device:
            counts = zip(rows.states, (rows.counts + 1).tolist(), strict=True)
            for state, count in itertools.compress(counts, step.written.tolist()):
                state["step"] = count
            return
        for device, its_rows in rows.plan.rows_by_device.items():
            if len(addresses := rows.counts[its_rows[step.written[its_rows]]]):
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
        return Algorithm(hyper, rule, ("triton",), offload)

    @functools.cached_property
    def _settings_reader(self) -> SettingsReader:
        return SettingsReader((*self._setting_names, "offload"), self._parse)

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
        checker = Checker(self._follow_swaps, self._check_entry, self._is_capturable())
        rows = self._planner.rows(self.param_groups, settings, self.state, checker, positions)
        return PlannedStep(rows, settings)
