"""Runs an elementwise step as a traced function, on buckets of bounded size.

A call costs as much as stepping 100,000 elements, so tensors are cut or packed into buckets. A
bucket is a grid of rows, each from one tensor and with its own key, so that a few traced shapes
serve any model and any set of missing gradients.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from jax_opt._for_torch import Selection, dispatch
from kernels_pallas.elementwise import xla
from kernels_pallas.elementwise.block import Kernel
from kernels_pallas.elementwise.body import Operands, Results
from kernels_pallas.elementwise.noise import Key

_ROW = 256
_FEWEST_ROWS = 16

# torch writes out each intermediate value, and on a CPU those should stay in the cache.
ELEMENTS = {"torch on a CPU": 2**17, "torch": 2**22, "JAX on a CPU": 2**20, "JAX": 2**25}


class Stretch(NamedTuple):
    """Consecutive elements of one parameter."""

    row: int  # in the step
    key: np.ndarray  # the two words of its hash
    origin: int  # of the whole shard
    start: int  # its position in the shard
    flat: Operands

    @property
    def grid_rows(self) -> int:
        return -(-self.flat.source.numel() // _ROW)

    def part(self, begin: int, end: int | None = None) -> "Stretch":
        return self._replace(start=self.start + begin, flat=self.flat.part(begin, end))


def _step_grid(
    static: tuple[Selection, Kernel],
    scalars: jax.Array,
    keys: jax.Array,
    positions: jax.Array,
    operands: Operands,
) -> Results:
    selection, kernel = static
    if selection.name == "pallas" and not (kernel.gaps or kernel.huge):
        return dispatch.run(selection, [kernel.body], scalars, keys[:1], [operands])[0]
    scalars, keys = lax.optimization_barrier((scalars, keys))
    key, lanes = Key.from_array(keys[:, None]), lax.iota(jnp.uint32, _ROW)
    index = kernel.indices(key, positions[:, None] + lanes if kernel.gaps else lanes)
    grid = operands.map(lambda x: x.reshape(len(keys), -1))
    return xla.run_at(kernel.body, scalars, key, index, grid).map(jnp.ravel)


def _locate_rows(
    kernel: Kernel, stretches: list[Stretch], counts: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each grid row's key, and its position after that key's origin."""
    firsts = np.cumsum([0, *counts[:-1]]) * _ROW
    starts = np.repeat([stretch.start for stretch in stretches] - firsts, counts)
    starts += np.arange(len(starts)) * _ROW
    # Counted from the start of the longest run, a position fits 32 bits however large the shard.
    positions = starts % (kernel.gaps[0][0] if kernel.gaps else 1)
    before = starts - positions
    origins = np.repeat([stretch.origin for stretch in stretches], counts) + before
    origins += sum(before // run * gap for run, gap in kernel.gaps)
    hashes = np.repeat([stretch.key for stretch in stretches], counts, axis=0)
    keys = np.column_stack([hashes, origins % 2**32, origins >> 32])
    return keys.astype(np.uint32), positions.astype(np.uint32)


def _step_bucket(
    route: Any,
    kernel: Kernel,
    scalars: np.ndarray,
    stretches: list[Stretch],
    written: set[int],
) -> None:
    counts = [stretch.grid_rows for stretch in stretches]
    used = sum(counts)
    rows = max(1 << (used - 1).bit_length(), _FEWEST_ROWS)
    counts[-1] += rows - used
    pads = [
        n * _ROW - stretch.flat.source.numel() for n, stretch in zip(counts, stretches, strict=True)
    ]

    def with_padding(span: int, column: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        zeros = column[0].new_zeros(max(pads))
        fillers = {pad: zeros[: pad // span] for pad in set(pads)}
        parts = []
        for tensor, pad in zip(column, pads, strict=True):
            parts += [tensor, fillers[pad]] if pad else [tensor]
        return parts

    like = stretches[0].flat
    by_operand = zip(*(stretch.flat.flat for stretch in stretches), strict=True)
    columns = like.like(map(with_padding, like.spans, by_operand))
    operands = columns.map(lambda parts: parts[0] if len(parts) == 1 else torch.cat(parts))
    static, where = (route.selection, kernel), _locate_rows(kernel, stretches, counts)
    results = route.run(_step_grid, static, scalars, *where, operands, elementwise=True)
    written.update(stretch.row for stretch in stretches)
    for result, parts in zip(results.flat, columns.kept.flat, strict=True):
        if len(parts) == 1:
            parts[0].copy_(result)
        else:
            torch.split_with_sizes_copy(result, [part.numel() for part in parts], out=parts)
    route.finish()


def _cut(stretch: Stretch, limit: int) -> Iterator[Stretch]:
    size = stretch.flat.source.numel()
    for begin in range(0, size, limit):
        yield stretch if size <= limit else stretch.part(begin, begin + limit)


def step(
    route: Any,
    kernel: Kernel,
    scalars: np.ndarray,
    stretches: Sequence[Stretch],
    written: set[int],
) -> None:
    """Steps stretches of any length that have the same dtypes, on a `TracedRoute`."""
    bucket: list[Stretch] = []
    filled, limit = 0, route.bucket_elements
    for whole in stretches:
        for stretch in _cut(whole, limit):
            # A Pallas kernel takes one key, and so one stretch.
            if bucket and (
                filled + stretch.grid_rows * _ROW > limit or route.selection.name == "pallas"
            ):
                _step_bucket(route, kernel, scalars, bucket, written)
                bucket, filled = [], 0
            bucket.append(stretch)
            filled += stretch.grid_rows * _ROW
    if bucket:
        _step_bucket(route, kernel, scalars, bucket, written)
