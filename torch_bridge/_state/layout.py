"""What a parameter's state holds: "step", and a tensor for each buffer.

"step" is an int or, where a CUDA graph has to count its own steps, an int64 on the device.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from kernels_pallas.formats.buffer import Buffer
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor

Group = dict[str, Any]
State = dict[str, Any]


class Entry(NamedTuple):
    """A parameter that has a gradient."""

    position: int  # among all the optimizer's parameters
    param: torch.Tensor
    grad: torch.Tensor
    state: State


class Stored(NamedTuple):
    """One buffer of one parameter."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # when it is new; a checkpoint may bring another trainable one
    follows_parameter: bool


Layout = dict[str, Stored]


def layout_of(buffers: Iterable[Buffer], param: torch.Tensor, state_dtype: Any) -> Layout:
    weight_dtype = _tensors.jax_dtype(param.dtype)
    return {
        buffer.torch_name: Stored(
            buffer.shape(param.shape),
            _tensors.torch_dtype(buffer.format(weight_dtype, state_dtype).dtype),
            buffer.follows_parameter,
        )
        for buffer in buffers
    }


def param_name(group: Group, group_index: int, index: int) -> str:
    if index < len(group.get("param_names", ())):
        return f"parameter {group['param_names'][index]!r}"
    return f"parameter {index} of group {group_index}"


def zeros(layout: Layout, param: torch.Tensor) -> State:
    buffers = {
        key: torch.zeros_like(param, dtype=dtype, memory_format=torch.contiguous_format)
        if follows_parameter
        else torch.zeros(shape, dtype=dtype, device=param.device)
        for key, (shape, dtype, follows_parameter) in layout.items()
    }
    return {"step": 0, **buffers}


def is_device_count(step: Any, param: torch.Tensor) -> bool:
    return (
        type(step) is torch.Tensor
        and (step.dtype, step.shape, step.device) == (torch.int64, (), param.device)
        and _tensors.fits_its_storage(step)
    )


def is_unused(state: State) -> bool:
    """Whether no step has been taken. A count on a device is not read, and is taken to be used."""
    return not (torch.is_tensor(step := state.get("step")) or step)


def step_count(name: str, state: State) -> int:
    step = state.get("step")
    try:
        step = step.item() if isinstance(step, torch.Tensor) else step
        if step is not None and 0 <= step < 2**63 and not math.fmod(step, 1):
            return int(step)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"the state 'step' of {name} is {step!r}; set it to the steps taken so far")


def check_buffer(name: str, key: str, found: Any, stored: Stored) -> None:
    label = f"the state {key!r} of {name}"
    if not isinstance(found, torch.Tensor) or found.shape != stored.shape:
        is_tensor = isinstance(found, torch.Tensor)
        fault = f"has shape {tuple(found.shape)}" if is_tensor else "is missing"
        raise ValueError(
            f"{label} {fault}, where shape {stored.shape} is needed; use the model, order of "
            "parameters and settings that the state was made with"
        )
    if found.dtype != stored.dtype and not {found.dtype, stored.dtype} <= _tensors.TRAINABLE:
        raise ValueError(
            f"{label} is {found.dtype}, which this optimizer does not store; decode it to "
            f"{stored.dtype} with the library that quantised it"
        )
    _tensors.check_plain(label, dtensor.local(found))
    _tensors.check_memory(label, dtensor.local(found))


def is_ready(state: State, count: int, layout: Layout, param: torch.Tensor) -> bool:
    """Whether a kernel can step these buffers as they are, after `count` steps."""

    def fits(found: Any, stored: Stored) -> bool:
        if not isinstance(found, torch.Tensor) or found.layout != torch.strided:
            return False
        local = dtensor.local(found)
        # Until the first step, buffers follow a cast of the model or a change of `state_dtype`.
        kept = count and {found.dtype, stored.dtype} <= _tensors.TRAINABLE
        return (
            found.shape == stored.shape
            and (kept or found.dtype == stored.dtype)
            and found.device == param.device
            and dtensor.spread(found)
            == (dtensor.spread(param) if stored.follows_parameter else None)
            and (not stored.follows_parameter or local.shape == dtensor.local(param).shape)
            and _tensors.is_addressable(local)
            and _tensors.fits_its_storage(local)
        )

    return all(fits(state.get(key), stored) for key, stored in layout.items())


def own_copy(name: str, state: State, layout: Layout, param: torch.Tensor) -> State:
    """A copy on the parameter's device, with the buffers that follow it sharded as it is."""
    result = {**state, "step": step_count(name, state)}
    for key, value in result.items():
        if isinstance(value, torch.Tensor):
            if key in layout:
                follows = layout[key].follows_parameter
                value = dtensor.placed_like(value, param) if follows else dtensor.whole(value)
            result[key] = value.detach().to(
                param.device, copy=True, memory_format=torch.contiguous_format
            )
    return result
