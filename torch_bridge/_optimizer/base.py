"""The base class of all the optimizers, which adds the step to `GroupsAndState` and
`Checkpoints`."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from kernels_pallas.elementwise.scaling import GradScaling
from torch_bridge._distributed import dtensor
from torch_bridge._optimizer import scaling
from torch_bridge._optimizer.checkpoints import Checkpoints
from torch_bridge._routes.devices import is_capturing
from torch_bridge._routes.route import Number, Tensors
from torch_bridge._state import layout
from torch_bridge._state.layout import Group, param_name
from torch_bridge._state.settings import (
    Rates,
    Settings,
    learning_rates,
)
from torch_bridge._step import checks
from torch_bridge._step.changes import CHANGED, Active, ChangeDetector, PlainGuards
from torch_bridge._step.interrupts import DeferredInterrupt
from torch_bridge._step.jobs import Job, rule_job
from torch_bridge._step.plan import Plan, PlannedStep, active_params

_IS_FACTORED = operator.attrgetter("factored")
_UNSCALED = GradScaling(1.0, True)


class _Cache(dict[Any, tuple[Any, ...]]):
    """Each entry starts with the `_outline` for which it was made."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, as these hold addresses in this process."""
        return _Cache, ()


class HalfstepOptimizer(Checkpoints):
    """A subclass says what its step consists of (`_job`, `_run`)."""

    _step_supports_amp_scaling = property(scaling.unscales_in_step)
    _in_backward: Any = None  # the handle of `step_in_backward`
    # The ranks that share a method's work. It is of this process, so no checkpoint or copy has it.
    _process_group: Any = None
    _norm: Callable[[], Number] | None = None

    @functools.cached_property
    def _plans(self) -> _Cache:
        """For each subset of positions that was asked for, and under None for all."""
        return _Cache()

    @functools.cached_property
    def _jobs(self) -> _Cache:
        return _Cache()

    # The plan

    def _outline(self, group: Group, settings: Settings) -> Any:
        """Those of a group's settings on which a plan depends."""
        return len(group["params"]), settings.structure

    def _job(self, position: int, group_index: int, index: int, grad: torch.Tensor) -> Job:
        """Checks all about a parameter and its gradient."""
        group = self.param_groups[group_index]
        param, name = group["params"][index], param_name(group, group_index, index)
        checks.check_param(param, name)
        checks.check_gradient(grad, param, name)
        state, settings = self._ready_state(group, param, name), self._settings_for(group, param)
        if not settings.rule:
            return Job()
        return rule_job(settings, group_index, position, param, grad, state)

    def _known_job(self, one: Active, place: tuple[int, int], outline: Any) -> Job:
        """Checks the parameter only if it is new or has changed."""
        (position,), (grad,), (param,), (state,) = one
        with contextlib.suppress(*CHANGED):
            known, detector, job = self._jobs[position]
            if known == (place, outline) and layout.is_count(state["step"], param):
                detector.tensors(one)
                return job
        job = self._job(position, *place, grad)
        one = one._replace(states=[self.state[param]])
        detector = ChangeDetector(one, [job.keys], guards=PlainGuards)
        self._jobs[position] = (place, outline), detector, job
        return job

    def _prepare(self, settings: list[Settings], subset: list[int] | None = None) -> PlannedStep:
        """The step of the parameters at the positions in `subset`, or of all. Every rank must call
        this."""
        groups, key = self.param_groups, None if subset is None else tuple(subset)
        needs_whole = self._needs_shapes or any(map(_IS_FACTORED, settings))
        active = active_params(groups, self.state, subset, needs_whole)
        outlines = list(map(self._outline, groups, settings))
        try:
            known, plan = self._plans[key]
            if known == (active.positions, outlines):
                return plan.step(active, plan.detector.tensors(active))
        except CHANGED:
            pass
        self._follow_swaps()
        places, jobs = layout.places_of(groups), []
        for position, grad, param in zip(*active[:3], strict=True):
            one = Active([position], [grad], [param], [self.state.get(param)])
            jobs.append(self._known_job(one, places[position], outlines[places[position][0]]))
        active = active._replace(states=[self.state[param] for param in active.params])
        meshes = dtensor.meshes_of(param for group in groups for param in group["params"])
        if len(self._plans) > len(places):  # as when each pass uses other parameters
            self._plans.clear()
        plan = Plan(jobs, active, settings, meshes, self._process_group)
        self._plans[key] = (active.positions, outlines), plan
        return plan.step(active, Tensors.located(plan.detector.gather(active)[0]))

    # The step

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, after calling `closure`, if given, for the loss that it returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(False):
            if self._in_backward is None:
                self._take_step()
            else:
                self._in_backward._finish_step()
        self._sums.end_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch.optim."""
        if self._in_backward is not None:
            self._in_backward._drop_step()
        super().zero_grad(set_to_none)

    def _take_step(self, subset: list[int] | None = None) -> None:
        capturing = is_capturing()
        if capturing and not self._is_capturable():
            raise RuntimeError(
                "a CUDA graph is being captured, and its replays would all repeat one step; step "
                "outside the graph, or pass capturable=True to halfstep's SGD, Adam or Lion"
            )
        settings = self._settings_reader.read_all(self.param_groups)
        step = self._prepare(settings, subset)
        plan, params = step.plan, step.active.params
        if not (params or plan.meshes):
            return
        if capturing and not plan.counts_on_device:
            raise RuntimeError(
                "only backend='triton' can be captured in a CUDA graph, and it does not step all "
                "these tensors; keep them on the GPU in bfloat16, float16 or float32, and see "
                "`python -m jax_opt.info`"
            )
        rates = learning_rates([group["lr"] for group in self.param_groups], plan.rate_devices)
        options, decision = settings[0].options, _UNSCALED
        is_scaled = hasattr(self, "grad_scale") or hasattr(self, "found_inf")  # by a GradScaler
        if is_scaled or options.skip_nonfinite or options.max_grad_norm is not None:
            decision = scaling.decide(self, options, step)
        if decision.active is not False:
            # Autograd cannot see a write through a pointer.
            if self._in_backward is None:
                torch.autograd.graph.increment_version(params)
            else:
                self._in_backward._mark_changed(params)
            with DeferredInterrupt():
                self._run(step, settings, rates, decision)

    def _run(
        self, step: PlannedStep, settings: list[Settings], rates: Rates, how: GradScaling
    ) -> None:
        step.run_rules(settings, rates, how)

    @torch.no_grad()
    def _gradient_norm(self, loss_scale: float | torch.Tensor) -> torch.Tensor:
        """The norm of the unscaled gradients. Every rank must call this."""
        step = self._prepare(self._settings_reader.read_all(self.param_groups))
        return torch.as_tensor(step.squares(1 / loss_scale)).sqrt()

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The unscaled gradients' norm before clipping, as a float32 scalar, at the last step that
        had a `max_grad_norm`. None if there has been no such step."""
        return None if self._norm is None else torch.as_tensor(self._norm(), dtype=torch.float32)

    def _is_capturable(self) -> bool:
        return all(group.get("capturable") for group in self.param_groups)
