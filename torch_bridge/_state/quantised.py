"""Takes a parameter's moments into and out of int8, outside of a step.

This runs the format's own arithmetic in NumPy, a piece at a time, so it gives the same bits on any
device and needs next to no memory there.
"""

from collections.abc import Sequence

import numpy as np
import torch

from kernels_pallas.elementwise import printer
from kernels_pallas.elementwise.evaluator import evaluate
from kernels_pallas.formats import int8
from kernels_pallas.rules.rule import Rule
from torch_bridge._distributed import dtensor
from torch_bridge._state import layout
from torch_bridge._state.layout import Layout, State

_GROUPS_AT_ONCE = 1024


def _run(
    program: printer.Program, sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
) -> None:
    """Each tensor has one element, or one group of them, for each group of the first."""
    groups = dtensor.local(sources[0]).numel() // int8.GROUP
    if not groups:
        return
    inputs = [dtensor.local(x).detach().reshape(groups, -1) for x in sources]
    outputs = [dtensor.local(x).view(groups, -1) for x in targets]
    for start in range(0, groups, _GROUPS_AT_ONCE):
        rows = slice(start, start + _GROUPS_AT_ONCE)
        results = evaluate(program, *(x[rows].float().cpu().numpy() for x in inputs))
        for output, result in zip(outputs, results, strict=True):
            output[rows] = torch.from_numpy(result.astype(np.float32))


def is_quantised(rule: Rule, state: State) -> bool:
    return any(name in state for name in layout.int8_names(rule.buffers))


def decoded(name: str, rule: Rule, state: State, dtype: torch.dtype) -> State:
    """The state with plain moments, sharded as its codes are."""
    if not is_quantised(rule, state):
        return state
    names = layout.int8_names(rule.buffers)
    shape = next(state[key].shape for key in names if key in state)
    for key, stored in layout.int8_layout(rule, shape, on_host=False).items():
        layout.check_buffer(name, key, state.get(key), stored)
    moments = {
        buffer.torch_name: torch.empty_like(
            state[names[0]], dtype=dtype, memory_format=torch.contiguous_format
        )
        for buffer in rule.buffers
    }
    decoding, _ = printer.trace_conversions(rule.int8)
    _run(decoding, [state[key] for key in names], [*moments.values()])
    return {key: x for key, x in state.items() if key not in names} | moments


def in_layout(name: str, rule: Rule, state: State, wanted: Layout, param: torch.Tensor) -> State:
    """The same state, quantised if `wanted` is and otherwise not."""
    if not is_quantised(rule, wanted):
        dtype = next((stored.dtype for stored in wanted.values()), torch.float32)
        return decoded(name, rule, state, dtype)
    if is_quantised(rule, state):
        return state
    plain = layout.layout_of(rule.buffers, param, "float32")
    for key, stored in plain.items():
        layout.check_buffer(name, key, state.get(key), stored)
    coded = {key: wanted[key] for key in layout.int8_names(rule.buffers)}
    result, (_, encoding) = layout.zeros(coded, param), printer.trace_conversions(rule.int8)
    moments = [dtensor.placed_like(state[key], param) for key in plain]
    _run(encoding, moments, [result[key] for key in coded])
    return result | {key: x for key, x in state.items() if key not in plain}
