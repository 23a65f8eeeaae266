"""What a parameter's state holds: "step", and a tensor for each buffer.

"step" is an int or, where a CUDA graph has to count its own steps, an int64 on the device. With
error_feedback="momentum" there is also "recent_lr": a float or, likewise, a float32 on the device.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from jax_opt._for_torch import arguments
from kernels_pallas.formats import coded
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.coded import Format
from kernels_pallas.rules.rule import Rule
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor

Group = dict[str, Any]
State = dict[str, Any]

_HOST = torch.device("cpu")
WEIGHT_ERROR, RECENT_RATE = "weight_error", "recent_lr"


class BufferLayout(NamedTuple):
    """One buffer of one parameter."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # when it is new; a checkpoint may bring another trainable one
    follows_parameter: bool  # in its sharding
    on_host: bool = False
    is_coded: bool = False  # codes, scales or an error's bytes, whose dtype is fixed
    is_minimum: bool = False  # whether a narrower dtype is widened to `dtype` at the next step
    is_exact: bool = False  # whether any other dtype is cast to `dtype`, which kernels assume
    by_layer: bool = False  # whether its first axis is the parameter's, and is sharded as that is


Layout = dict[str, BufferLayout]


def plain_layout(
    buffers: Iterable[Buffer], param: torch.Tensor, dtype: Any, on_host: bool = False
) -> Layout:
    """The layout of floating-point buffers, in `dtype` or, if that is None, in their defaults."""
    weight = _tensors.jax_dtype(param.dtype)
    return {
        x.torch_name: BufferLayout(
            x.shape(tuple(param.shape)),
            _tensors.torch_dtype(x.dtype(weight, dtype)),
            x.follows_parameter,
            on_host,
            is_minimum=x.wants_float32 and dtype is None,
            is_exact=not x.follows_parameter,
        )
        for x in buffers
    }


def names_of(buffers: Sequence[Buffer], format: Format | type[Format] | None) -> list[str]:
    """The keys of some moments, in the order of a kernel's operands. Each format has its own:
    under the same keys, torch.distributed.checkpoint would cast one into another."""
    suffixes = [f"_{field}" for field in format.Arrays._fields] if format else [""]
    return [buffer.torch_name + suffix for suffix in suffixes for buffer in buffers]


def format_in(state: State, buffers: Sequence[Buffer]) -> Format | None:
    """The format of the moments in a state or a layout. None if they are plain."""
    found = (x for x in coded.FORMATS.values() if not state.keys().isdisjoint(names_of(buffers, x)))
    return next((each.of(buffers) for each in found), None)


def coded_layout(
    buffers: Sequence[Buffer], format: Format, shape: Sequence[int], on_host: bool = False
) -> Layout:
    forms = [(tuple(shape), codec.dtype) for codec in format.codecs]
    forms += [(coded.scales_shape(shape), coded.SCALE_DTYPE)] * len(forms)
    return {
        name: BufferLayout(its_shape, _tensors.torch_dtype(dtype), True, on_host, is_coded=True)
        for name, (its_shape, dtype) in zip(names_of(buffers, format), forms, strict=True)
    }


def format_for(
    options: arguments.SharedOptions, buffers: Sequence[Buffer], param: torch.Tensor
) -> Format | None:
    """The format of a parameter's moments. The groups of a convolution's kernel run through all its
    axes but the first, so it is not coded if it is sharded along one of those."""
    format = options.format_for(buffers, param.shape)
    is_kernel = format and param.shape[-1] % coded.GROUP
    return None if is_kernel and dtensor.cuts_later_axes(param) else format


def keeps_groups_whole(param: torch.Tensor) -> bool:
    if param.shape[-1] % coded.GROUP:
        return not dtensor.cuts_later_axes(param)
    return dtensor.cuts_rows_at_multiples(param, coded.GROUP)


def rule_layout(
    rule: Rule, param: torch.Tensor, name: str, options: arguments.SharedOptions, on_host: bool
) -> Layout:
    if not (format := format_for(options, rule.buffers, param)):
        return plain_layout(rule.buffers, param, options.plain_state_dtype, on_host)
    if not keeps_groups_whole(param):
        raise ValueError(
            f"the rows of {name}, {param.shape[-1]} wide, are sharded in a way that splits "
            f"{format.name}'s groups of {coded.GROUP}; shard it by rows, or put it in a group with "
            "state_dtype=torch.bfloat16"
        )
    return coded_layout(rule.buffers, format, param.shape, on_host)


def places_of(groups: Sequence[Group]) -> list[tuple[int, int]]:
    """For each position among all the parameters: its group, and its index there."""
    return [(g, i) for g, group in enumerate(groups) for i in range(len(group["params"]))]


def param_name(group: Group, group_index: int, index: int) -> str:
    if index < len(group.get("param_names", ())):
        return f"parameter {group['param_names'][index]!r}"
    return f"parameter {index} of group {group_index}"


@functools.lru_cache(maxsize=4096)
def _without_memory(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _model_of(stored: BufferLayout, param: torch.Tensor) -> torch.Tensor:
    """A tensor with the buffer's shape and sharding, which may have no memory."""
    if stored.by_layer:
        return dtensor.with_same_first_axis(param, stored.shape)
    if not stored.follows_parameter:
        return _without_memory(stored.shape)
    return param if stored.shape == param.shape else dtensor.with_shorter_rows(param, stored.shape)


def _allocate(stored: BufferLayout, param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_like(
        _model_of(stored, param),
        dtype=dtype,
        device=_HOST if stored.on_host else param.device,
        memory_format=torch.contiguous_format,
    )


class _OffloadedState(State):
    """Lightning moves each tensor of a loaded state to the GPU, where they need not all fit."""

    def __setitem__(self, key: str, value: Any) -> None:
        is_buffer = key != "step" and isinstance(value, torch.Tensor)
        super().__setitem__(key, value.to(_HOST) if is_buffer else value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _held(state: State, layout: Layout) -> State:
    return _OffloadedState(state) if any(x.on_host for x in layout.values()) else state


def zeros(layout: Layout, param: torch.Tensor) -> State:
    buffers = {key: _allocate(x, param, x.dtype).zero_() for key, x in layout.items()}
    return _held({"step": 0, **buffers}, layout)


def is_count(step: Any, param: torch.Tensor) -> bool:
    """Whether a launch can take this "step" as it is."""
    if type(step) is int:
        return step >= 0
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


def recent_rate(name: str, state: State) -> float:
    rate = state.get(RECENT_RATE, 0.0)
    rate = rate.item() if torch.is_tensor(rate) and rate.numel() == 1 else rate
    arguments.check_number(f"the state {RECENT_RATE!r} of {name}", rate)
    return float(rate)


def _may_differ(found: torch.Tensor, stored: BufferLayout) -> bool:
    return not stored.is_coded and {found.dtype, stored.dtype} <= _tensors.TRAINABLE


def _kept_dtype(found: torch.Tensor, stored: BufferLayout) -> torch.dtype:
    """A buffer that has taken steps keeps its dtype, unless that is known to spoil them."""
    is_too_narrow = stored.is_minimum and found.itemsize < stored.dtype.itemsize
    is_kept = _may_differ(found, stored) and not (is_too_narrow or stored.is_exact)
    return found.dtype if is_kept else stored.dtype


def is_moment(key: str, layout: Layout) -> bool:
    return key in layout and layout[key].follows_parameter


def holds_values(state: State, rule: Rule, param: torch.Tensor) -> bool:
    """Whether someone has written values into the moments of a parameter that has taken no step."""
    moments = [state.get(buffer.torch_name) for buffer in rule.buffers]

    def is_usable(x: Any) -> bool:
        fits = torch.is_tensor(x) and x.shape == param.shape and not x.is_meta
        return fits and _tensors.fits_its_storage(dtensor.local(x))

    return all(map(is_usable, moments)) and any(bool(x.any()) for x in moments)  # type: ignore[union-attr]


def check_buffer(name: str, key: str, found: Any, stored: BufferLayout) -> None:
    label = f"the state {key!r} of {name}"
    if not isinstance(found, torch.Tensor) or found.shape != stored.shape:
        is_tensor = isinstance(found, torch.Tensor)
        fault = f"has shape {tuple(found.shape)}" if is_tensor else "is missing"
        raise ValueError(
            f"{label} {fault}, where shape {stored.shape} is needed; use the model, order of "
            "parameters and settings that the state was made with"
        )
    if found.dtype != stored.dtype and not _may_differ(found, stored):
        raise ValueError(
            f"{label} is {found.dtype}, which this optimizer does not store; decode it to "
            f"{stored.dtype} with the library that quantised it"
        )
    _tensors.check_plain(label, dtensor.local(found))
    _tensors.check_memory(label, dtensor.local(found))


def is_ready(state: State, count: int, layout: Layout, param: torch.Tensor) -> bool:
    """Whether a kernel can step these buffers as they are, after `count` steps."""

    def fits(found: Any, stored: BufferLayout) -> bool:
        if not isinstance(found, torch.Tensor) or found.layout != torch.strided:
            return False
        local = dtensor.local(found)
        # Until the first step, buffers follow a cast of the model or a change of `state_dtype`.
        dtype = _kept_dtype(found, stored) if count else stored.dtype
        like = _model_of(stored, param)
        return (
            found.shape == stored.shape
            and found.dtype == dtype
            and found.device == (_HOST if stored.on_host else param.device)
            and dtensor.distribution(found) == dtensor.distribution(like)
            and local.shape == dtensor.local(like).shape
            and _tensors.is_addressable(local)
            and _tensors.fits_its_storage(local)
        )

    return all(fits(state.get(key), stored) for key, stored in layout.items())


def own_copy(
    name: str,
    state: State,
    layout: Layout,
    param: torch.Tensor,
    casts: bool = False,
    widens: bool = False,
) -> State:
    """A copy where the layout has it, with the buffers that follow the parameter sharded as it is.
    They keep their dtypes, unless it `casts` them, or `widens` those below their minimum."""
    result = {**state, "step": step_count(name, state)}
    for key, value in result.items():
        if not isinstance(value, torch.Tensor):
            continue
        if (stored := layout.get(key)) is None:
            result[key] = value.detach().to(param.device, copy=True)
            continue
        is_cast = stored.is_exact or (casts and stored.follows_parameter)
        dtype = stored.dtype if is_cast else value.dtype
        dtype = _kept_dtype(value, stored) if widens and not casts else dtype
        result[key] = _allocate(stored, param, dtype)
        placed = dtensor.placed_like(value.detach(), result[key])
        with torch.no_grad():
            dtensor.local(result[key]).copy_(dtensor.local(placed))
    return _held(result, layout)
