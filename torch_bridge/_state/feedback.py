"""The state of `error_feedback`, and its conversion from one setting to another."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from kernels_pallas.formats import error_byte, rounding
from kernels_pallas.rules.factored import KEYS
from kernels_pallas.rules.feedback import without_errors
from kernels_pallas.rules.rule import Rule
from torch_bridge._distributed import dtensor
from torch_bridge._routes.packing import elements_at_once
from torch_bridge._routes.torch_ops import program
from torch_bridge._state import layout, recoding
from torch_bridge._state.layout import RECENT_RATE, WEIGHT_ERROR, Layout, State
from torch_bridge._tensors import jax_dtype


def setting_of(state: State) -> str | None:
    return "int8" if WEIGHT_ERROR in state else "momentum" if RECENT_RATE in state else None


def safe_at_any_rate(name: str, rule: Rule, state: State) -> State:
    """The same state with no errors in its momentum, which is then decoded. `rule` is the one that
    steps the parameter."""
    if RECENT_RATE not in state:
        return state
    state = dict(recoding.decoded(name, rule, state, torch.float32))
    mean, *roots = (state[buffer.torch_name] for buffer in rule.buffers)
    if rule.reads_factors:
        rows, columns = (state[key].to(mean.device) for key in KEYS)
        roots = [dtensor.placed_like(rows * columns, mean)]
    root = dtensor.local(roots[0]).float() if roots else None
    safe = without_errors(dtensor.local(mean).float(), root, layout.step_count(name, state), torch)
    state[rule.buffers[0].torch_name] = dtensor.with_local(mean, safe.to(mean.dtype))
    del state[RECENT_RATE]
    return state


def with_setting(
    name: str, rule: Rule, state: State, setting: str | None, wanted: Layout, param: torch.Tensor
) -> State:
    """The state that this setting needs. An error that can no longer be kept is dropped."""
    if setting == "momentum":
        state = {**state, RECENT_RATE: layout.recent_rate(name, state)}
    else:
        state = recoding.in_layout(name, rule, safe_at_any_rate(name, rule, state), wanted, param)
    if setting != "int8":
        return {key: x for key, x in state.items() if key != WEIGHT_ERROR}
    if WEIGHT_ERROR in state:
        return state
    return layout.zeros({WEIGHT_ERROR: wanted[WEIGHT_ERROR]}, param) | state


def _joined(_: None, weight: Any, byte: Any, index: Any) -> Any:
    return error_byte.joined(weight, byte, index.astype(np.uint32))


def _split(dtype: np.dtype, master: Any, index: Any) -> Any:
    master = rounding.quiet_nans(master)
    return error_byte.split(master, rounding.HALFWAY, index.astype(np.uint32), dtype)


def _parts(param: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """Parts of this rank's flattened shard, with the low word of each element's index."""
    place, size, most = (
        dtensor.locate(param),
        dtensor.local(param).numel(),
        elements_at_once(param.device),
    )
    for start in range(0, size, most):
        positions = torch.arange(start, min(start + most, size), device=param.device)
        yield slice(start, start + most), place.index_at(positions).int()


def master_weight(param: torch.Tensor, error: torch.Tensor) -> torch.Tensor:
    master = torch.empty_like(param, dtype=torch.float32, memory_format=torch.contiguous_format)
    values, weight, byte = (dtensor.local(x).reshape(-1) for x in (master, param, error))
    for part, index in _parts(param):
        stored = weight[part], byte[part].to(param.device)
        values[part] = program.run(_joined, None, param.device, *stored, index)
    return master


def set_master_weight(param: torch.Tensor, error: torch.Tensor, master: torch.Tensor) -> None:
    """`master` is sharded as the parameter is."""
    shard = dtensor.local(param)
    weight = shard.new_empty(shard.numel())
    values, byte = dtensor.local(master).reshape(-1), dtensor.local(error).view(-1)
    for part, index in _parts(param):
        wide = values[part].to(param.device, torch.float32)
        weight[part], byte[part] = program.run(
            _split, jax_dtype(param.dtype), param.device, wide, index
        )
    shard.copy_(weight.view(shard.shape))
