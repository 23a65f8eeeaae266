"""Takes a second moment to its factors, and back."""

from collections.abc import Sequence
from typing import Any

import torch

from kernels_pallas.rules.factored import KEYS, Factors, Matrices, factored
from kernels_pallas.rules.rule import Rule
from torch_bridge._distributed import dtensor
from torch_bridge._routes import packing
from torch_bridge._routes.route import Number
from torch_bridge._state import layout, recoding
from torch_bridge._state.layout import Layout, State

_LARGEST_SUM = 2.0**100  # far enough below float32's limit that sums of such sums stay finite


def _add_sums(sums: Factors, row_axis: int, tensor: torch.Tensor, factor: Number) -> None:
    """Adds the sums of this rank's shard to their places among those of the whole tensor."""
    shard, box = dtensor.local(tensor), dtensor.locate(tensor).box
    if not shard.numel():
        return
    own = Matrices(tuple(shard.shape), row_axis)
    count, height, width = sizes = own.sizes()
    rows, columns = (sums.rows.new_zeros(count, n) for n in (height, width))
    for (some, their_rows), values in packing.in_rows(shard, sizes):
        squares = (
            values.mul_(factor) if torch.is_tensor(factor) or factor != 1 else values
        ).square_()
        torch.sum(squares, 2, out=rows[some, their_rows])
        columns[some] += squares.sum(1)
    share = 1 / dtensor.replicas(tensor)
    for whole, part, shape in zip(sums, (rows, columns), own.factor_shapes(), strict=True):
        place = tuple(
            span if n > 1 else slice(None) for span, n in zip(box, whole.shape, strict=False)
        )
        whole[place].add_(part.view(shape), alpha=share)


def sums_of_squares(matrices: Matrices, tensors: Sequence[Any], factor: Number = 1.0) -> Factors:
    """The sums of (tensor * factor) ** 2 along rows and columns, with a first axis for the tensors.
    These have one shape, device and mesh, and every rank of that must call this."""
    first = tensors[0]
    like: Any = {"dtype": torch.promote_types(first.dtype, torch.float32), "device": first.device}
    sums = Factors(*(torch.zeros(len(tensors), *x, **like) for x in matrices.factor_shapes()))
    factor = factor.to(first.device) if isinstance(factor, torch.Tensor) else factor
    for number, tensor in enumerate(tensors):
        _add_sums(Factors(*(x[number] for x in sums)), matrices.row_axis, tensor, factor)
    if dtensor.is_sharded(first):
        sums = Factors(*(dtensor.sum_over(first.device_mesh, x) for x in sums))
    return Factors(*(x.clamp_(max=_LARGEST_SUM) for x in sums))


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
    sums = Factors(*(x[0] for x in sums_of_squares(matrices, [state.pop(key).detach()])))
    return state | dict(zip(KEYS, matrices.factors(sums, torch), strict=True))
