"""The course of every optimizer's step: check, judge the gradients, then run or skip."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

import torch

from jax_opt._for_torch import arguments
from kernels_pallas.elementwise.verdict import Limits, Verdict
from torch_bridge._routes.devices import is_capturing, refuse_in_capture
from torch_bridge._routes.route import Tensors
from torch_bridge._step import scaling
from torch_bridge._step.interrupts import DeferredInterrupt
from torch_bridge._step.norm import Norm, reach_verdict
from torch_bridge._step.settings import (
    Rates,
    Settings,
    learning_rates,
)
from torch_bridge._step.stateful import StatefulOptimizer

_UNJUDGED = Verdict(1.0, True)


class PreparedStep(Protocol):
    """A step whose every input has been checked, and that has written nothing yet."""

    params: list[torch.Tensor]  # those with gradients
    meshes: list[Any]  # of all the optimizer's parameters
    devices: Collection[torch.device]  # where every launch can read a rate or a verdict
    counts_on_device: bool

    def norm(self) -> Norm: ...

    def gradients(self) -> Tensors:
        """Addressable, at the rows that the norm expects."""

    def run(self, rates: Rates, verdict: Verdict) -> None:
        """Steps and counts. If it raises, each parameter's count agrees with its weights."""


class HalfstepOptimizer(StatefulOptimizer):
    """Subclasses say how to prepare a step."""

    _step_supports_amp_scaling = property(scaling.unscales_in_step)
    _in_backward: Any = None  # the handle of `step_in_backward`

    def _prepare(self, settings: list[Settings]) -> PreparedStep:
        raise NotImplementedError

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
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch.optim."""
        if self._in_backward is not None:
            self._in_backward._drop_step()
        super().zero_grad(set_to_none)

    def _take_step(self, *subset: list[int]) -> None:
        """Those that can step some of their parameters take the positions of those."""
        capturing = is_capturing()
        if capturing and not self._is_capturable():
            raise RuntimeError(
                "a CUDA graph is being captured, and its replays would all repeat one step; step "
                "outside the graph, or pass capturable=True to halfstep's SGD, Adam or Lion"
            )
        settings = self._settings_reader.read_all(self.param_groups)
        prepared = self._prepare(settings, *subset)
        if not (prepared.params or prepared.meshes):
            return
        if capturing and not prepared.counts_on_device:
            raise RuntimeError(
                "only backend='triton' can be captured in a CUDA graph, and it does not step all "
                "these tensors; keep them on the GPU in bfloat16, float16 or float32, and see "
                "`python -m jax_opt.info`"
            )
        rates = learning_rates(self.param_groups, prepared.devices)
        options, verdict = settings[0].options, _UNJUDGED
        is_scaled = hasattr(self, "grad_scale") or hasattr(self, "found_inf")  # by a GradScaler
        if is_scaled or options.skip_nonfinite or options.max_grad_norm is not None:
            verdict = self._heed(self._verdict(options, prepared), prepared)
        if verdict.active is not False:
            # Autograd cannot see a write through a pointer.
            torch.autograd.graph.increment_version(prepared.params)
            with DeferredInterrupt():
                prepared.run(rates, verdict)

    def _heed(self, verdict: Verdict, step: PreparedStep) -> Verdict:
        """Counts a skip, and brings to the host whatever the launches cannot read on a device."""
        factor, active = verdict
        scaling.tell_accelerate(self, active)
        if torch.is_tensor(active) and step.counts_on_device:
            self._skipped_on_device(active.device).add_(~active)
        elif not (active := bool(active)):  # a skippable step's one wait
            for group in self.param_groups:
                group["skipped_steps"] = int(group["skipped_steps"]) + 1
        if torch.is_tensor(factor):
            factor = factor.float() if factor.device in step.devices else float(factor)
        return Verdict(factor, active)

    @torch.no_grad()
    def _gradient_norm(self, loss_scale: float | torch.Tensor) -> torch.Tensor:
        """That of the unscaled gradients. Every rank must call this."""
        prepared = self._prepare(self._settings_reader.read_all(self.param_groups))
        squares = prepared.norm().squares(1 / loss_scale, prepared.gradients())
        return torch.as_tensor(squares).sqrt()

    def _is_capturable(self) -> bool:
        return all(group.get("capturable") for group in self.param_groups)

    def _skipped_on_device(self, device: torch.device) -> torch.Tensor:
        """The count of skipped steps, as one tensor that all groups share."""
        skipped = self.param_groups[0]["skipped_steps"]
        if not (torch.is_tensor(skipped) and skipped.device == device):
            refuse_in_capture("start counting skipped steps")
            skipped = torch.full((), int(skipped), device=device)
        for group in self.param_groups:
            group["skipped_steps"] = skipped
        return skipped

    def _verdict(self, options: arguments.SharedOptions, step: PreparedStep) -> Verdict:
        # GradScaler sets these two.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        skips = bool(options.skip_nonfinite)
        if found_inf is not None and step.meshes:  # it may have seen only this rank's shards
            skips, found_inf = True, None
        needs_norm = skips or options.max_grad_norm is not None
        factor, active = 1.0, True
        if needs_norm or scale is not None:
            limits = Limits(1.0 if scale is None else scale, options.max_grad_norm)
            grads = step.gradients() if needs_norm else None
            factor, active = reach_verdict(limits, skips, step.norm(), grads)
        if found_inf is not None:
            is_finite = found_inf == 0
            if isinstance(is_finite, torch.Tensor) and isinstance(active, torch.Tensor):
                is_finite = is_finite.to(active.device)  # it is on the loss's, of perhaps several
            active = is_finite & active
        return Verdict(factor, active.reshape(()) if isinstance(active, torch.Tensor) else active)
