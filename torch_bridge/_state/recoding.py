"""Takes a parameter's moments from one format to another, outside of a step.

This runs the format's own arithmetic on the host, a piece at a time, so it gives the same bits on
any device and needs next to no memory there.
"""

from collections.abc import Sequence
from typing import Any

import torch

from kernels_pallas.formats import coded
from kernels_pallas.formats.coded import Format
from kernels_pallas.rules.rule import Rule
from torch_bridge._distributed import dtensor
from torch_bridge._routes.torch_ops import program
from torch_bridge._routes.torch_ops.graph import HOST
from torch_bridge._state import layout
from torch_bridge._state.layout import Layout, State

_GROUPS_AT_ONCE = 1024


def _decode(format: Format, *arrays: Any) -> Any:
    return format.decode(arrays[: len(format.codecs)], arrays[len(format.codecs) :])


def _encode(format: Format, *values: Any) -> Any:
    codes, scales = format.encode_nearest([x.astype("float32") for x in values])
    return *codes, *scales


def _run(convert: Any, format: Format, sources: Sequence[Any], targets: Sequence[Any]) -> None:
    """Runs a conversion over whole groups. Every tensor has either a group of elements or a single
    scale for each group of the first source."""
    groups = dtensor.local(sources[0]).numel() // coded.GROUP
    if not groups:
        return
    inputs = [dtensor.local(x).detach().reshape(groups, -1) for x in sources]
    outputs = [dtensor.local(x).view(groups, -1) for x in targets]
    for start in range(0, groups, _GROUPS_AT_ONCE):
        rows = slice(start, start + _GROUPS_AT_ONCE)
        results = program.run(convert, format, HOST, *(x[rows].cpu() for x in inputs))
        for output, result in zip(outputs, results, strict=True):
            output[rows] = result


def decoded(name: str, rule: Rule, state: State, dtype: torch.dtype) -> State:
    """The state with plain moments, sharded as its codes are."""
    if not (format := layout.format_in(state, rule.buffers)):
        return state
    names = layout.names_of(rule.buffers, format)
    shape = next(getattr(state[key], "shape", (0,)) for key in names if key in state)
    for key, stored in layout.coded_layout(rule.buffers, format, shape).items():
        layout.check_buffer(name, key, state.get(key), stored)
    like: Any = {"dtype": dtype, "memory_format": torch.contiguous_format}
    moments = {x.torch_name: torch.empty_like(state[names[0]], **like) for x in rule.buffers}
    _run(_decode, format, [state[key] for key in names], [*moments.values()])
    return {key: x for key, x in state.items() if key not in names} | moments


def in_layout(name: str, rule: Rule, state: State, wanted: Layout, param: torch.Tensor) -> State:
    """The same state, with its moments in the format that `wanted` has."""
    if (format := layout.format_in(wanted, rule.buffers)) == layout.format_in(state, rule.buffers):
        return state
    if not format:
        return decoded(name, rule, state, wanted[rule.buffers[0].torch_name].dtype)
    state = decoded(name, rule, state, torch.float32)
    plain = layout.plain_layout(rule.buffers, param, "float32")
    for key, stored in plain.items():
        layout.check_buffer(name, key, state.get(key), stored)
    names = layout.names_of(rule.buffers, format)
    result = layout.zeros({key: wanted[key] for key in names}, param)
    moments = [dtensor.placed_like(state[key], param) for key in plain]
    _run(_encode, format, moments, [result[key] for key in names])
    return result | {key: x for key, x in state.items() if key not in plain}
