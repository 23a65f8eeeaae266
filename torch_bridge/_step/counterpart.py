"""Exchange of checkpoints with an optimizer's counterpart in torch.optim."""

import copy
from typing import Any, ClassVar

import torch

from torch_bridge._state import counterpart, quantised
from torch_bridge._state.checkpoint import STAMP_KEYS
from torch_bridge._state.layout import Group, State, layout_of
from torch_bridge._step.optimizer import HalfstepOptimizer
from torch_bridge._step.settings import SHARED_OPTIONS

_NOT_IN_TORCH = (*STAMP_KEYS, *SHARED_OPTIONS, "skipped_steps", "offload")


class HasCounterpart(HalfstepOptimizer):
    """For an optimizer whose state is just the buffers of its rule."""

    _counterpart_counts_steps: ClassVar[bool] = True

    def _is_counterpart(self, group: Group, saved: Group) -> bool:
        return set(self._setting_names) <= saved.keys()

    def _read_state(
        self, group: Group, param: torch.Tensor, name: str, saved: State, is_foreign: bool
    ) -> State | None:
        if saved and is_foreign:
            buffers, layout = (
                self._settings_reader.read(group).rule.buffers,
                self._layout(group, param, name),
            )
            if any(stored.is_coded for stored in layout.values()):
                layout = layout_of(buffers, param, "float32")
            saved = counterpart.from_torch_optim(name, saved, buffers, layout, param)
        return super()._read_state(group, param, name, saved, is_foreign)

    def torch_state_dict(self) -> dict[str, Any]:
        """A copy of the state that this optimizer's counterpart in torch.optim can load."""
        saved, groups, states = self.state_dict(), [], {}
        for group in saved["param_groups"]:
            groups.append({k: v for k, v in group.items() if k not in _NOT_IN_TORCH})
            rule = self._settings_reader.read(group).rule
            for key in group["params"]:
                # torch.optim has no state for a parameter before its first step.
                if (state := saved["state"].get(key)) and state["step"]:
                    state = quantised.decoded(f"parameter {key}", rule, state, torch.float32)
                    states[key] = counterpart.to_torch_optim(
                        state, rule.buffers, self._counterpart_counts_steps
                    )
        return {
            "state": {key: state for key, state in states.items() if state},
            "param_groups": copy.deepcopy(groups),
        }
