"""The first layer of every optimizer: its groups, and the state of each parameter."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import torch
from torch.optim.optimizer import ParamsT

from jax_opt._for_torch import arguments
from torch_bridge._gradients.sums import GradientSums
from torch_bridge._optimizer import scaling, swaps
from torch_bridge._optimizer.swaps import ParameterList
from torch_bridge._routes.devices import refuse_in_capture
from torch_bridge._state import checkpoint, counterpart, factoring, feedback, layout, recoding
from torch_bridge._state.layout import Group, Layout, State, param_name
from torch_bridge._state.settings import (
    OMITTED_AT_DEFAULT,
    Settings,
    SettingsReader,
    plain,
)
from torch_bridge._step import checks
from torch_bridge._tensors import dtype_name

_DEFERS_STATE = contextvars.ContextVar("defers_state", default=False)


@contextlib.contextmanager
def deferring_state() -> Iterator[None]:
    """Optimizers that are built in this block create their state when it is first needed."""
    token = _DEFERS_STATE.set(True)
    try:
        yield
    finally:
        _DEFERS_STATE.reset(token)


class GroupsAndState(torch.optim.Optimizer):
    """A subclass says what its settings mean (`_parse`), and what state a parameter has
    (`_layout`)."""

    _kind: str  # names the optimizer in checkpoints
    _setting_names: ClassVar[tuple[str, ...]] = ()  # those that `_parse` reads
    _needs_shapes: ClassVar[bool] = False  # whether its algorithm works on whole matrices
    _is_partition = False  # of a ZeroRedundancyOptimizer's parameters

    # Those of `checkpoint.REQUESTS` that the constructor or a group was given.
    _passed: frozenset[str] = frozenset()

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

    def _reconcile(self, group: Group, states: list[State]) -> None:
        """Changes a loaded group's settings where its parameters' states say otherwise."""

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
            state[layout.RECENT_RATE] = 0.0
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
