"""Converts a parameter's state from and to the form in which torch.optim keeps it."""

from collections.abc import Sequence

import torch

from kernels_pallas.formats.buffer import Buffer
from torch_bridge._state.layout import Layout, State, check_buffer, zeros


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def from_torch_optim(
    name: str, theirs: State, buffers: Sequence[Buffer], layout: Layout, param: torch.Tensor
) -> State:
    keys = [buffer.torch_optim_name or buffer.torch_name for buffer in buffers]
    if "step" not in theirs and all(theirs.get(key) is None for key in keys):
        return zeros(layout, param)
    # torch's SGD counts no steps; all that matters is that the first is past.
    state = {"step": theirs.get("step", 1)}
    for key, buffer in zip(keys, buffers, strict=True):
        stored = layout[buffer.torch_name]
        check_buffer(name, key, theirs.get(key), stored)
        value = _wide(theirs[key]).sqrt() if buffer.is_root else theirs[key]
        state[buffer.torch_name] = value.to(stored.dtype)
    return state


def to_torch_optim(ours: State, buffers: Sequence[Buffer], counts_steps: bool) -> State:
    state = {"step": torch.tensor(float(ours["step"]))} if counts_steps else {}
    for buffer in buffers:
        if (value := ours.get(buffer.torch_name)) is not None:
            key = buffer.torch_optim_name or buffer.torch_name
            state[key] = _wide(value).square() if buffer.is_root else value.clone()
    return state
