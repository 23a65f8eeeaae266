"""The second layer of every optimizer: checkpoints, and master weights."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch

from jax_opt._for_torch import arguments
from torch_bridge._coded.weight import QuantizedWeight
from torch_bridge._distributed import dtensor
from torch_bridge._optimizer.groups import GroupsAndState
from torch_bridge._routes.packing import is_quantized
from torch_bridge._state import checkpoint, counterpart, feedback, layout
from torch_bridge._state.layout import Group, State
from torch_bridge._state.settings import (
    OMITTED_AT_DEFAULT,
    for_checkpoint,
    plain,
)


class Checkpoints(GroupsAndState):
    _has_counterpart: ClassVar[bool] = False  # in torch.optim, whose checkpoints it then loads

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
                if layout.RECENT_RATE in state:
                    saved["state"][key][layout.RECENT_RATE] = float(state[layout.RECENT_RATE])
        for group in saved["param_groups"]:
            group["skipped_steps"] = int(group["skipped_steps"])
            for name, value in group.items():
                group[name] = for_checkpoint(value, is_setting=name in self.defaults)
        return saved

    def _is_counterpart(self, group: Group, saved: Group) -> bool:
        return self._has_counterpart and set(self._setting_names) <= {*saved, *OMITTED_AT_DEFAULT}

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
            master = dtensor.placed_like(master, param)
            if error is not None:
                feedback.set_master_weight(param, error, master)
            elif is_quantized(param):
                dtensor.local(param).copy_(QuantizedWeight.nearest_to(dtensor.local(master)))
            else:
                dtensor.local(param).copy_(dtensor.local(master))
