"""Takes a second moment to its factors, and back."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from kernels_pallas.rules.factored import KEYS, Factors, Matrices, factored
from kernels_pallas.rules.rule import Rule
from torch_bridge._distributed import dtensor
from torch_bridge._routes import factors, packing, selection
from torch_bridge._routes.route import Number, Tensors
from torch_bridge._state import layout, recoding
from torch_bridge._state.layout import Layout, State


def _places(tensor: Any, matrices: Matrices) -> torch.Tensor:
    """Where the sums of this rank's shard stand among those of the whole tensor."""
    lengths, box = matrices.factor_lengths(), dtensor.locate(tensor).box
    numbers = torch.arange(sum(lengths), device="cpu")
    if not dtensor.local(tensor).numel():
        return numbers[:0]
    wholes = map(torch.reshape, numbers.split(list(lengths)), matrices.factor_shapes())
    own = (
        whole[
            tuple(span if n > 1 else slice(None) for span, n in zip(box, whole.shape, strict=True))
        ]
        for whole in wholes
    )
    return torch.cat([x.flatten() for x in own])


class WholeSums:
    """A `SumLines` for tensors that may be sharded. These have one mesh, or none, and as many
    replicas. Every rank must call it."""

    def __init__(self, backend: str, tensors: Sequence[Any], by_row: dict[int, Matrices]) -> None:
        shards, first = list(map(dtensor.local, tensors)), tensors[next(iter(by_row))]
        self._device, self._of_shards = first.device, None
        if rows := [row for row in by_row if shards[row].numel()]:
            stored = packing.described(shards, rows, packing.scale_rows(shards))
            local = [Matrices(tuple(shards[row].shape), by_row[row].row_axis) for row in rows]
            self._of_shards = selection.prepare_lines(backend, stored, local)
        self._mesh, self._replicas = getattr(first, "device_mesh", None), dtensor.replicas(first)
        if self._mesh is not None:
            lengths = (sum(each.factor_lengths()) for each in by_row.values())
            *starts, self._length = itertools.accumulate(lengths, initial=0)
            places = (_places(tensors[row], each) for row, each in by_row.items())
            self._places = torch.cat(list(map(torch.add, places, starts))).to(self._device)

    def __call__(self, unit: Number, tensors: Tensors) -> torch.Tensor:
        if self._of_shards:
            sums = self._of_shards(unit, tensors)
        else:
            sums = torch.empty(0, dtype=factors.sum_dtype(self._device), device=self._device)
        if self._mesh is None:
            return sums
        whole = sums.new_zeros(self._length).index_copy_(0, self._places, sums / self._replicas)
        return dtensor.sum_over(self._mesh, whole)


def _factors_of_root(matrices: Matrices, root: torch.Tensor) -> Factors:
    sums = WholeSums("torch", [root], {0: matrices})(1.0, Tensors.located([dtensor.local(root)]))
    stack, whole = factors.split_sums(matrices, sums)
    dtype = torch.promote_types(root.dtype, torch.float32)
    return Factors(*(x[0] for x in factors.factors_of(stack, whole, dtype)))


def with_full_moments(name: str, rule: Rule, state: State) -> State:
    """If the state is factored, the same with plain moments for every element."""
    if KEYS.rows not in state:
        return state
    state, (mean, rms) = recoding.decoded(name, factored(rule), state, torch.float32), rule.buffers
    like = state[mean.torch_name]
    rows, columns = (state[key].to(like.device) for key in KEYS)
    full = dtensor.placed_like((rows * columns).to(like.dtype), like)
    return {key: x for key, x in state.items() if key not in KEYS} | {rms.torch_name: full}


def in_layout(name: str, rule: Rule, state: State, wanted: Layout, param: torch.Tensor) -> State:
    """The same state, factored if `wanted` is, and otherwise not."""
    if KEYS.rows not in wanted:
        return with_full_moments(name, rule, state)
    if KEYS.rows in state:
        return state
    state, key = (
        dict(recoding.decoded(name, rule, state, torch.float32)),
        rule.buffers[1].torch_name,
    )
    layout.check_buffer(
        name, key, state.get(key), layout.plain_layout(rule.buffers, param, None)[key]
    )
    matrices = Matrices.of(tuple(param.shape))
    assert matrices is not None
    found = _factors_of_root(matrices, state.pop(key).detach())
    return state | dict(zip(KEYS, found, strict=True))
