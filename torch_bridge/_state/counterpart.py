"""Converts a parameter's state from and to the form in which torch.optim keeps it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.rule import Rule
from torch_bridge._state import factoring, feedback, recoding
from torch_bridge._state.checkpoint import STAMP_KEYS
from torch_bridge._state.layout import (
    BufferLayout,
    Layout,
    State,
    check_buffer,
    format_in,
    plain_layout,
    zeros,
)
from torch_bridge._state.settings import SHARED_OPTIONS, SettingsReader

_NOT_IN_TORCH = (
    *STAMP_KEYS,
    *SHARED_OPTIONS,
    "skipped_steps",
    "offload",
    "factored",
    "grad_dtype",
    "error_feedback",
)


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _plain(name: str, rule: Rule, state: State) -> State:
    """The state with a floating-point value of each moment for every element."""
    full = factoring.with_full_moments(name, rule, state)
    return recoding.decoded(name, rule, full, torch.float32)


def _as_ours(name: str, buffer: Buffer, theirs: State, stored: BufferLayout) -> torch.Tensor:
    check_buffer(name, key := buffer.torch_optim_name or buffer.torch_name, theirs.get(key), stored)
    return (_wide(theirs[key]).sqrt() if buffer.is_root else theirs[key]).to(stored.dtype)


def from_torch_optim(
    name: str, theirs: State, buffers: Sequence[Buffer], layout: Layout, param: torch.Tensor
) -> State:
    # Moments that the layout has in another form are encoded or factored afterwards.
    layout = {k: layout.get(k, x) for k, x in plain_layout(buffers, param, "float32").items()}
    theirs = dict(theirs)
    if "step" not in theirs and all(theirs.get(x.torch_optim_name or "") is None for x in buffers):
        return zeros(layout, param)
    moments = {x.torch_name: _as_ours(name, x, theirs, layout[x.torch_name]) for x in buffers}
    # torch's SGD counts no steps; all that matters is that the first is past.
    return {"step": theirs.get("step", 1), **moments}


def with_writes_taken_up(name: str, rule: Rule, state: State, layout: Layout) -> State:
    """Code that is written for torch.optim may put a moment under torch's key, as a ReLoRA restart
    does. Such a moment replaces ours. With none, this returns `state` itself."""
    is_coded = format_in(state, rule.buffers) is not None
    written = {
        x: key
        for x in rule.buffers
        if (key := x.torch_optim_name) and key in state and (is_coded or key != x.torch_name)
    }
    if not written:
        return state
    ours = {key: x for key, x in state.items() if key not in written.values()}
    ours = _plain(name, rule, ours)
    for buffer in written:
        shape = next(x.shape for x in layout.values() if x.follows_parameter)
        stored = layout.get(buffer.torch_name, BufferLayout(shape, torch.float32, True))
        ours[buffer.torch_name] = _as_ours(name, buffer, state, stored)
    return ours


def _to_torch_optim(ours: State, buffers: Sequence[Buffer], counts_steps: bool) -> State:
    state = {"step": torch.tensor(float(ours["step"]))} if counts_steps else {}
    for buffer in buffers:
        if (value := ours.get(buffer.torch_name)) is not None:
            key = buffer.torch_optim_name or buffer.torch_name
            state[key] = _wide(value).square() if buffer.is_root else value.clone()
    return state


def torch_state_dict(
    saved: dict[str, Any], reader: SettingsReader, counts_steps: bool
) -> dict[str, Any]:
    """A copy of a `state_dict` in the counterpart's form, which may have no counts of steps."""
    groups, states = [], {}
    for group in saved["param_groups"]:
        groups.append({k: v for k, v in group.items() if k not in _NOT_IN_TORCH})
        rule = reader.read({"offload": False, "capturable": False} | group).rule
        for key in group["params"]:
            # torch.optim has no state for a parameter before its first step.
            if (state := saved["state"].get(key)) and state["step"]:
                name = f"parameter {key}"
                state = feedback.safe_at_any_rate(name, rule, _plain(name, rule, state))
                states[key] = _to_torch_optim(state, rule.buffers, counts_steps)
    return {
        "state": {key: state for key, state in states.items() if state},
        "param_groups": copy.deepcopy(groups),
    }
