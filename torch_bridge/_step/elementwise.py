"""A rule's step, by the launches of a plan."""

from collections.abc import Collection, Sequence

import torch

from kernels_pallas.elementwise.verdict import Verdict
from torch_bridge._routes.launch import with_copies
from torch_bridge._routes.route import ALL_ON_HOST, DeviceValues, StepValues, Tensors
from torch_bridge._routes.triton.route import count_steps
from torch_bridge._state.settings import Rates, Settings
from torch_bridge._step.norm import Norm
from torch_bridge._step.plan import Rows


class PlannedStep:
    def __init__(self, rows: Rows, settings: Sequence[Settings]) -> None:
        plan, self.params, self._grads, self._states, self._counts, self._tensors = rows
        self._plan, self._settings, self.meshes = plan, settings, plan.meshes
        self.devices: Collection[torch.device] = plan.rows_by_device
        self.counts_on_device = plan.counts_on_device

    def norm(self) -> Norm:
        plan = self._plan
        if plan.norm is None:
            # With offload, `backend` says how the host steps, and the gradients are not there.
            backend = "auto" if self._settings[0].offload else self._settings[0].backend
            plan.norm = Norm(backend, self._grads, plan.distinct_rows, plan.meshes)
        return plan.norm

    def gradients(self) -> Tensors:
        return with_copies(self._tensors, self._plan.copied_grads)

    def run(self, rates: Rates, verdict: Verdict) -> None:
        if self._plan.factor_pass:
            self._plan.factor_pass.run(self._settings, verdict, self._tensors)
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
