"""The base class of all the optimizers: their groups, state and checkpoints, and the course of a
step."""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch.optim.optimizer import ParamsT

from jax_opt._for_torch import arguments
from kernels_pallas.elementwise.scaling import GradScaling
from torch_bridge._distributed import dtensor
from torch_bridge._gradients.sums import GradientSums
from torch_bridge._optimizer import scaling, swaps
from torch_bridge._optimizer.swaps import ParameterList
from torch_bridge._routes.devices import is_capturing, refuse_in_capture
from torch_bridge._routes.route import Number, Tensors
from torch_bridge._state import checkpoint, counterpart, factoring, feedback, layout, recoding
from torch_bridge._state.layout import Group, Layout, State, param_name
from torch_bridge._state.settings import (
    OMITTED_AT_DEFAULT,
    Rates,
    Settings,
    SettingsReader,
    for_checkpoint,
    learning_rates,
    plain,
)
from torch_bridge._step import checks
from torch_bridge._step.changes import CHANGED, Active, ChangeDetector, PlainGuards
from torch_bridge._step.interrupts import DeferredInterrupt
from torch_bridge._step.jobs import Job, rule_job
from torch_bridge._step.plan import Plan, PlannedStep, active_params
from torch_bridge._tensors import dtype_name

_IS_FACTORED = operator.attrgetter("factored")
_UNSCALED = GradScaling(1.0, True)
_DEFERS_STATE = contextvars.ContextVar("defers_state", default=False)


@contextlib.contextmanager
def deferring_state() -> Iterator[None]:
    """Optimizers that are built in this block create their state when it is first needed."""
    token = _DEFERS_STATE.set(True)
    try:
        yield
    finally:
        _DEFERS_STATE.reset(token)


class _Cache(dict[Any, tuple[Any, ...]]):
    """Each entry starts with the `_outline` for which it was made."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, as these hold addresses in this process."""
        return _Cache, ()


class HalfstepOptimizer(torch.optim.Optimizer):
    """A subclass says what its settings mean (`_parse`), what state a parameter has (`_layout`),
    and what its step consists of (`_job`, `_run`)."""

    _kind: str  # names the optimizer in checkpoints
    _setting_names: ClassVar[tuple[str, ...]] = ()  # those that `_parse` reads
    _has_counterpart: ClassVar[bool] = False  # in torch.optim, whose checkpoints it then loads
    _needs_shapes: ClassVar[bool] = False  # whether its algorithm works on whole matrices
    _step_supports_amp_scaling = property(scaling.unscales_in_step)
    _is_partition = False  # of a ZeroRedundancyOptimizer's parameters
    _in_backward: Any = None  # the handle of `step_in_backward`
    # The ranks that share a method's work. It is of this process, so no checkpoint or copy has it.
    _process_group: Any = None

    # Those of `checkpoint.REQUESTS` that the constructor or a group was given.
    _passed: frozenset[str] = frozenset()
    _norm: Callable[[], Number] | None = None

    def __new__(cls, *_: Any, **options: Any) -> Self:
        """Only here can an option that was passed as off be told from one that was left out."""
        optimizer = super().__new__(cls)
        optimizer._passed = frozenset(options.keys() & checkpoint.REQUESTS)
        return optimizer

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        defaults = {**defaults, **checkpoint.stamp(self._kind), "skipped_steps": 0}
        self._is_partition = scaling.is_built_by_zero()
        self._check_group(defaults)
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_passed": self._passed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["params"] = ParameterList(group["params"], self)
            self._reconcile(group, [self.state.get(param, {}) for param in group["params"]])
        self._sums.follow()

    @classmethod
    def _parse(cls, group: Group) -> Settings:
        return Settings(group, {})

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        return self._settings_for(group, param).layout(param, name)

    @classmethod
    def _new_reader(cls) -> SettingsReader:
        return SettingsReader(cls._setting_names, cls._parse)

    @functools.cached_property
    def _settings_reader(self) -> SettingsReader:
        return self._new_reader()

    def _settings_for(self, group: Group, param: torch.Tensor) -> Settings:
        return self._settings_reader.read(group)

    @functools.cached_property
    def _sums(self) -> GradientSums:
        return GradientSums(self)

    @functools.cached_property
    def _plans(self) -> _Cache:
        """For each subset of positions that was asked for, and under None for all."""
        return _Cache()

    @functools.cached_property
    def _jobs(self) -> _Cache:
        return _Cache()

    # Groups

    def _check_group(self, group: Group) -> None:
        if group.get("differentiable"):
            raise ValueError(
                "differentiable=True is not supported, as the step runs outside torch; leave it out"
            )
        if group.get("capturable") and group["backend"] not in ("auto", "triton"):
            raise ValueError(
                f"capturable=True is not supported with backend={group['backend']!r}; use 'auto'"
            )
        if group.get("capturable") and group.get("offload"):
            raise ValueError("a CUDA graph cannot run offload's steps on the CPU; omit capturable")
        # As a name, so that a state_dict holds only plain values.
        group["state_dtype"] = arguments.parse_state_dtype(dtype_name(group["state_dtype"]))
        if (grad_dtype := group.get("grad_dtype")) is not None:
            group["grad_dtype"] = arguments.dtype_name(
                "grad_dtype", dtype_name(grad_dtype), ["int8"]
            )
        arguments.check_number("lr", plain(group["lr"]))
        scaling.check_sees_every_gradient(self, self._settings_reader.read(group).options)

    def _check_new_param(self, group: Group, param: torch.Tensor, name: str) -> None:
        checks.check_param(param, name)

    def _named(self, group_index: int) -> Iterator[tuple[torch.Tensor, str]]:
        group = self.param_groups[group_index]
        for index, param in enumerate(group["params"]):
            yield param, param_name(group, group_index, index)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group and creates its state."""
        passed = param_group.keys() & checkpoint.REQUESTS if isinstance(param_group, dict) else ()
        super().add_param_group(param_group)
        group, group_index = self.param_groups[-1], len(self.param_groups) - 1
        try:
            self._check_group(group)
            self._settings_reader.read_all([self.param_groups[0], group])
            for param, name in self._named(group_index):
                self._check_new_param(group, param, name)
            # Given no state, torch.distributed.checkpoint would make it by taking a real step.
            self.state.update({} if _DEFERS_STATE.get() else self._new_states(group_index))
        except BaseException:
            self.param_groups.pop()
            raise
        # No checkpoint needs to have `grad_dtype` either, so it stays in the defaults.
        implied = OMITTED_AT_DEFAULT | {"grad_dtype": self.defaults.get("grad_dtype")}
        for name in implied.keys() & self.defaults.keys():
            if repr(group[name]) == repr(implied[name]):
                del group[name]
        group["params"] = ParameterList(group["params"], self)
        self._passed = self._passed.union(passed)
        self._sums.follow(group_index)
        self._sums.avoid_used_noise(group)

    # State

    def _new_state(self, group: Group, param: torch.Tensor, name: str) -> State:
        refuse_in_capture("create state")
        state = layout.zeros(self._layout(group, param, name), param)
        if self._settings_for(group, param).feedback_for(param) == "momentum":
            state[layout.LAST_RATE] = 0.0
        return state

    def _new_states(self, group_index: int) -> dict[torch.Tensor, State]:
        """New state for those of the group's trained parameters that have taken no step and lack
        their buffers."""
        return {
            param: self._new_state(self.param_groups[group_index], param, name)
            for param, name in self._named(group_index)
            if param.requires_grad
            and len(state := self.state.get(param, {})) <= 1
            and layout.is_unused(state)
            and (not state or self._layout(self.param_groups[group_index], param, name))
        }

    def _strays(self) -> list[Any]:
        """The parameters that have state, and are no longer in any group."""
        members = {id(param) for group in self.param_groups for param in group["params"]}
        return [key for key in self.state if torch.is_tensor(key) and id(key) not in members]

    def _follow_swaps(self) -> None:
        """Gives state to parameters that took others' places, and drops what was never used.

        Used state stays: some trainers take parameters out of a group and put them back.
        """
        if swaps.are_flattened(strays := self._strays(), self.param_groups):
            for group in self.param_groups:
                swaps.refuse_what_needs_shapes(
                    self.defaults | group, self._kind if self._needs_shapes else None
                )
        swaps.warn_if_widened(strays, self.param_groups)
        for param in strays:
            # A wrapper may keep entries of its own here, which have no "step".
            if "step" in (state := self.state[param]) and layout.is_unused(state):
                del self.state[param]
        for group_index in range(len(self.param_groups)):
            self.state.update(self._new_states(group_index))
        self._sums.follow()

    def _ready_state(self, group: Group, param: torch.Tensor, name: str) -> State:
        """Follows a parameter that was unfrozen, moved or cast, or a setting that was changed."""
        old, expected = self.state.get(param) or {"step": 0}, self._layout(group, param, name)
        refuse_in_capture(f"check {name}, which is new or has changed,")
        count = layout.step_count(name, old)
        rule = (settings := self._settings_for(group, param)).rule
        old = counterpart.with_writes_taken_up(name, rule, old, expected)
        has_setting = feedback.setting_of(old) == settings.feedback_for(param)
        is_untouched = has_setting and old is self.state.get(param)
        if is_untouched and layout.is_ready(old, count, expected, param):
            if not layout.is_count(old["step"], param):
                old["step"] = count
            return old
        new = self._new_state(group, param, name)
        # Before the first step the buffers follow the settings, but what was put in them stays.
        if count or layout.holds_values(old, rule, param):
            old = self._in_format(group, param, name, old)
            old = old if count else {k: x for k, x in old.items() if layout.is_moment(k, expected)}
            for key in expected.keys() & old.keys():
                layout.check_buffer(name, key, old[key], expected[key])
            new |= layout.own_copy(
                name, old | {"step": count}, expected, param, not count, widens=True
            )
        elif layout.WEIGHT_ERROR in expected.keys() & old.keys():  # from `set_master_weights`
            error: State = {"step": 0, layout.WEIGHT_ERROR: old[layout.WEIGHT_ERROR]}
            if (kept := error[layout.WEIGHT_ERROR]).shape == param.shape and not kept.is_meta:
                new |= layout.own_copy(name, error, expected, param)
        self.state[param] = new
        return new

    def _in_format(self, group: Group, param: torch.Tensor, name: str, state: State) -> State:
        """The state with the buffers of its layout, if it has them in another format."""
        settings, wanted = self._settings_for(group, param), self._layout(group, param, name)
        if not settings.rule:
            return state
        state = factoring.in_layout(name, settings.rule, state, wanted, param)
        state = recoding.in_layout(name, rule := settings.rule_for(param), state, wanted, param)
        return feedback.with_setting(name, rule, state, settings.feedback_for(param), wanted, param)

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

    # Master weights

    def _all_named(self) -> Iterator[tuple[Group, Any, str]]:
        for number, group in enumerate(self.param_groups):
            yield from ((group, param, name) for param, name in self._named(number))

    def _error_of(self, group: Group, param: torch.Tensor, name: str) -> torch.Tensor | None:
        is_trained = param.requires_grad or self.state.get(param)
        if not is_trained or self._settings_for(group, param).feedback_for(param) != "int8":
            return None
        return self._ready_state(group, param, name)[layout.WEIGHT_ERROR]

    @torch.no_grad()
    def master_weights(self) -> list[torch.Tensor]:
        """A float32 copy of each parameter, in the order of the groups: its weight plus the error
        that `error_feedback="int8"` holds. A DTensor's is sharded as that is."""
        return [
            param.to(torch.promote_types(param.dtype, torch.float32), copy=True)
            if (error := self._error_of(group, param, name)) is None
            else feedback.master_weight(param, error)
            for group, param, name in self._all_named()
        ]

    @torch.no_grad()
    def set_master_weights(self, tensors: Iterable[torch.Tensor]) -> None:
        """The inverse of `master_weights`. With `error_feedback="int8"`, a weight keeps 8 more bits
        than its dtype has. Any other is rounded to nearest. The tensors may be on any device, and
        whole where the parameters are sharded."""
        named, given = list(self._all_named()), list(tensors)
        if len(given) != len(named):
            raise ValueError(
                f"tensors has {len(given)} entries for {len(named)} parameters; give one for each, "
                "in the order of the groups"
            )
        for (_, param, name), master in zip(named, given, strict=True):
            is_float = torch.is_tensor(master) and master.is_floating_point() and not master.is_meta
            if not is_float or master.shape != param.shape:
                raise ValueError(
                    f"tensors must have floating-point values of shape {tuple(param.shape)} for "
                    f"{name}; give them in the order of the groups"
                )
        errors = [self._error_of(*each) for each in named]
        for (_, param, _), master, error in zip(named, given, errors, strict=True):
            if error is None:
                dtensor.local(param).copy_(dtensor.local(dtensor.placed_like(master, param)))
            else:
                feedback.set_master_weight(param, error, dtensor.placed_like(master, param))

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The state, as in torch.optim, with only tensors and plain values in it."""
        self._follow_swaps()
        strays = {param: self.state.pop(param) for param in self._strays()}
        try:
            saved = super().state_dict()
        finally:
            self.state.update(strays)
        for key, state in saved["state"].items():
            if isinstance(state, dict) and (type(state), type(state.get("step", 0))) != (dict, int):
                saved["state"][key] = {**state, "step": int(state["step"])}
                if layout.LAST_RATE in state:
                    saved["state"][key][layout.LAST_RATE] = float(state[layout.LAST_RATE])
        for group in saved["param_groups"]:
            group["skipped_steps"] = int(group["skipped_steps"])
            for name, value in group.items():
                group[name] = for_checkpoint(value, is_setting=name in self.defaults)
        return saved

    def _is_counterpart(self, group: Group, saved: Group) -> bool:
        return self._has_counterpart and set(self._setting_names) <= {*saved, *OMITTED_AT_DEFAULT}

    def _reconcile(self, group: Group, states: list[State]) -> None:
        """Changes a loaded group's settings where its parameters' states say otherwise."""

    def _read_group(self, live: Group, saved: Group, states: list[State]) -> Group:
        is_counterpart = self._is_counterpart(live, saved)
        group = checkpoint.merged_group(self._kind, live, saved, is_counterpart, self._passed)
        self._reconcile(group, states)
        arguments.check_number("lr", rate := plain(group["lr"]), signed=True)
        self._check_group({**group, "lr": abs(rate)})
        return group

    def _read_state(
        self, group: Group, param: torch.Tensor, name: str, saved: State, is_foreign: bool
    ) -> State | None:
        if not saved:
            return self._new_state(group, param, name) if param in self.state else None
        expected = self._layout(group, param, name)
        rule = self._settings_for(group, param).rule
        if is_foreign:
            saved = counterpart.from_torch_optim(name, saved, rule.buffers, expected, param)
        elif rule:
            saved = counterpart.with_writes_taken_up(name, rule, saved, expected)
        saved = self._in_format(group, param, name, saved)
        for key, stored in expected.items():
            layout.check_buffer(name, key, saved.get(key), stored)
        # Accelerate loads an optimizer's own state back into it. A copy would double the memory.
        live = self.state.get(param, {})
        if all(saved[key] is live.get(key) for key in expected) and saved.keys() == live.keys():
            return type(live)(saved, step=layout.step_count(name, saved))
        return layout.own_copy(name, saved, expected, param, group["state_dtype"] is not None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of a checkpoint, or raises and changes nothing. Its format is kept, unless
        this optimizer was given a `state_dtype`."""
        states: dict[torch.Tensor, State] = {}

        # torch would cast every buffer to its parameter's dtype, so it gets only the groups.
        def take_states(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            saved, groups = checkpoint.checked(saved), []
            checkpoint.check_counts(self.param_groups, saved)
            for number, theirs in enumerate(saved["param_groups"]):
                own = [saved["state"].get(key) or {} for key in theirs["params"]]
                group = self._read_group(self.param_groups[number], theirs, own)
                is_foreign = checkpoint.STAMP_KEYS[0] not in theirs
                for (param, name), state in zip(self._named(number), own, strict=True):
                    if copy := self._read_state(group, param, name, state, is_foreign):
                        states[param] = copy
                groups.append({**group, "params": theirs["params"]})
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(states), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
