"""Runs an elementwise step through DLPack, on buckets of bounded size.

An import costs as much as stepping 100,000 elements, so tensors are cut or packed into
buckets. A bucket is a grid of rows, each from one tensor and with its own key, so that a few
compiled shapes serve any model and any set of missing gradients.
"""

import functools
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
from torch_bridge._routes import exchange
from torch_bridge._routes.devices import finish_copies

_ROW = 256
_FEWEST_ROWS = 64
BUCKET_ELEMENTS = {"cpu": 2**20, "cuda": 2**25}

# Scratch memory on a CPU, by size and dtypes: where to pack a bucket, and results to overwrite.
# Fresh pages cost more than the step itself.
_scratch: dict[Any, tuple[list[torch.Tensor], Results | None]] = {}


class Piece(NamedTuple):
    """A stretch of one parameter's elements."""

    row: int  # in the step
    key: np.ndarray  # the two words of its hash
    origin: int  # of the whole shard
    start: int  # its position in the shard
    flat: Operands

    @property
    def grid_rows(self) -> int:
        return -(-self.flat.source.numel() // _ROW)

    def part(self, begin: int, end: int | None = None) -> "Piece":
        return self._replace(start=self.start + begin, flat=self.flat.part(begin, end))


def key_words(hashes: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """An array of keys, from the two words of each one's hash and its 64-bit origin."""
    return np.column_stack([hashes, origins % 2**32, origins >> 32]).astype(np.uint32)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="spare", keep_unused=True)
def _run(
    selection: Selection,
    kernel: Kernel,
    scalars: jax.Array,
    keys: jax.Array,
    positions: jax.Array,
    spare: Results | None,
    operands: Operands,
) -> Results:
    if selection.name == "pallas" and not (kernel.gaps or kernel.huge):
        return dispatch.run(selection, [kernel.body], scalars, keys[:1], [operands])[0]
    scalars, keys = lax.optimization_barrier((scalars, keys))
    key, lanes = Key.from_array(keys[:, None]), lax.iota(jnp.uint32, _ROW)
    index = kernel.indices(key, positions[:, None] + lanes if kernel.gaps else lanes)
    grid = operands.map(lambda x: x.reshape(len(keys), -1))
    return xla.run_at(kernel.body, scalars, key, index, grid).map(jnp.ravel)


def _locate_rows(
    kernel: Kernel, pieces: list[Piece], counts: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each grid row's key, and its position after that key's origin."""
    firsts = np.cumsum([0, *counts[:-1]]) * _ROW
    starts = np.repeat([piece.start for piece in pieces] - firsts, counts)
    starts += np.arange(len(starts)) * _ROW
    # Counted from the start of the longest run, a position fits 32 bits however large the shard.
    positions = starts % (kernel.gaps[0][0] if kernel.gaps else 1)
    before = starts - positions
    origins = np.repeat([piece.origin for piece in pieces], counts) + before
    origins += sum(before // run * gap for run, gap in kernel.gaps)
    hashes = np.repeat([piece.key for piece in pieces], counts, axis=0)
    return key_words(hashes, origins), positions.astype(np.uint32)


def _step_bucket(
    selection: Selection,
    kernel: Kernel,
    scalars: np.ndarray,
    pieces: list[Piece],
    written: set[int],
) -> None:
    counts = [piece.grid_rows for piece in pieces]
    used = sum(counts)
    rows = max(1 << (used - 1).bit_length(), _FEWEST_ROWS)
    counts[-1] += rows - used
    pads = [n * _ROW - piece.flat.source.numel() for n, piece in zip(counts, pieces, strict=True)]

    def with_padding(span: int, column: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        zeros = column[0].new_zeros(max(pads))
        fillers = {pad: zeros[: pad // span] for pad in set(pads)}
        parts = []
        for tensor, pad in zip(column, pads, strict=True):
            parts += [tensor, fillers[pad]] if pad else [tensor]
        return parts

    like = pieces[0].flat
    by_operand = zip(*(piece.flat.flat for piece in pieces), strict=True)
    columns = like.like(map(with_padding, like.spans, by_operand))
    kind = rows, like.source.device, *(x.dtype for x in like.flat)
    packed, spare = _scratch.pop(kind, ([], None))
    packed = packed or [
        x.new_empty(rows * _ROW // span) for x, span in zip(like.flat, like.spans, strict=True)
    ]
    operands = like.like(
        parts[0] if len(parts) == 1 else torch.cat(parts, out=out)
        for parts, out in zip(columns.flat, packed, strict=True)
    )
    where = _locate_rows(kernel, pieces, counts)
    results = exchange.call(
        functools.partial(_run, selection, kernel, scalars, *where, spare), operands
    )
    borrowed = results.map(exchange.borrow)
    written.update(piece.row for piece in pieces)
    for result, parts in zip(borrowed.flat, columns.kept.flat, strict=True):
        if len(parts) == 1:
            parts[0].copy_(result)
        else:
            torch.split_with_sizes_copy(result, [part.numel() for part in parts], out=parts)
    finish_copies(like.source.device)
    if like.source.is_cpu:
        _scratch[kind] = packed, results


def _cut(piece: Piece, limit: int) -> Iterator[Piece]:
    size = piece.flat.source.numel()
    for begin in range(0, size, limit):
        yield piece if size <= limit else piece.part(begin, begin + limit)


def step(
    selection: Selection,
    kernel: Kernel,
    scalars: np.ndarray,
    pieces: Sequence[Piece],
    written: set[int],
) -> None:
    """Steps pieces of any length that have the same dtypes and device."""
    bucket: list[Piece] = []
    filled = 0
    for whole in pieces:
        limit = BUCKET_ELEMENTS[whole.flat.source.device.type]
        for piece in _cut(whole, limit):
            # A Pallas kernel takes one key, and so one piece.
            if bucket and (filled + piece.grid_rows * _ROW > limit or selection.name == "pallas"):
                _step_bucket(selection, kernel, scalars, bucket, written)
                bucket, filled = [], 0
            bucket.append(piece)
            filled += piece.grid_rows * _ROW
    if bucket:
        _step_bucket(selection, kernel, scalars, bucket, written)
