"""The first pass of a factored step in torch's own operations, which any device has."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernels_pallas.formats.coded import GROUP
from kernels_pallas.rules.factored import Factors, Matrices, counted_square
from torch_bridge._routes import squares
from torch_bridge._routes.route import FactoredParam, Gradients, Number, Tensors


def sum_dtype(device: torch.device) -> torch.dtype:
    """In float64 the order of a sum all but never shows, so every route gives the same factors."""
    return torch.float32 if device.type == "mps" else torch.float64


def _in_rows(sizes: tuple[int, int, int], most: int) -> Iterator[tuple[slice, slice]]:
    """Cuts a stack of matrices into consecutive parts, each some matrices or some rows of one."""
    count, height, width = sizes
    matrices, rows = max(most // (height * width), 1), max(most // width, 1)
    for first, top in itertools.product(range(0, count, matrices), range(0, height, rows)):
        yield slice(first, first + matrices), slice(top, top + rows)


def sum_lines(
    route: Any, grads: Gradients, matrices: Sequence[Matrices], factor: Number, tensors: Tensors
) -> torch.Tensor:
    """A `SumLines` that holds a bounded part of a gradient in float32. `route` is a
    `TracedRoute`."""
    device, lengths = route.device, [n for each in matrices for n in each.factor_lengths()]
    sums = torch.zeros(sum(lengths), dtype=sum_dtype(device), device=device)
    parts = iter(sums.split(lengths))
    factor = factor.to(device) if isinstance(factor, torch.Tensor) else factor
    for number, (row, each) in enumerate(zip(grads.rows, matrices, strict=True)):
        count, height, width = sizes = each.sizes()
        rows, columns = next(parts).view(count, height), next(parts).view(count, width)
        stored = tensors.flat[row].reshape(sizes)
        for box in _in_rows(sizes, route.bucket_elements):
            values = stored[box]
            if grads.format:
                scales = tensors.flat[grads.scale_rows[number]].view(count, height, width // GROUP)
                coded = values.view(-1), scales[box].view(-1)
                flat = route.run(squares.decode, grads.format, *coded, elementwise=True)
                values = flat.view(values.shape)
            values = values.to(torch.promote_types(values.dtype, torch.float32))
            wide = counted_square(values * factor, torch).to(sums.dtype)
            rows[box] = wide.sum(2)
            columns[box[0]] += wide.sum(1)
            route.finish()
    return sums


def split_sums(matrices: Matrices, sums: torch.Tensor) -> tuple[Matrices, Factors]:
    """The flat sums of some parameters of one shape, as those of one stack of them."""
    lengths = matrices.factor_lengths()
    parts = sums.view(-1, sum(lengths)).split(list(lengths), 1)
    stack = Matrices((len(parts[0]), *matrices.shape), matrices.row_axis + 1)
    return stack, Factors(*map(torch.reshape, parts, stack.factor_shapes()))


def factors_of(
    stack: Matrices, sums: Factors, dtype: torch.dtype, old: Any = None, b2: float = 0
) -> Factors:
    def mean(x: torch.Tensor, axis: Any, keepdims: bool) -> torch.Tensor:
        return x.mean(axis, keepdims, dtype=sum_dtype(x.device)).to(dtype)

    return stack.factors(Factors(*(x.to(dtype) for x in sums)), old, b2, torch, mean)


def update(
    params: Sequence[FactoredParam],
    sums: torch.Tensor,
    b2_by_group: Sequence[float],
    active: torch.Tensor | None,
    tensors: Tensors,
) -> None:
    """An `UpdateFactors`. Neighbours of one shape and b2 are worked on together."""
    targets, values, start = [], [], 0
    alike = itertools.groupby(params, lambda x: (x.matrices, b2_by_group[x.group]))
    for (matrices, b2), same in alike:
        places = zip(*(x.factors for x in same), strict=True)
        own = Factors(*([tensors.flat[i] for i in each] for each in places))
        length = len(own.rows) * sum(matrices.factor_lengths())
        stack, its_sums = split_sums(matrices, sums[start : (start := start + length)])
        old = Factors(*map(torch.stack, own))
        new = factors_of(stack, its_sums, old.rows.dtype, old, b2)
        for each, before, after in zip(own, old, new, strict=True):
            targets += each
            values += (after if active is None else after.where(active, before)).unbind()
    torch._foreach_copy_(targets, values)  # The public `copy_` would be a launch for each.
