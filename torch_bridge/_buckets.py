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

from jax_opt._backends import _dispatch
from jax_opt._backends._choice import Choice
from kernels_pallas import _xla
from kernels_pallas._bodies import Arrays, Step
from kernels_pallas._indexing import Gaps, spread
from kernels_pallas._noise import advance_key
from torch_bridge import _dlpack
from torch_bridge._devices import finish_copies

_ROW = 256
_FEWEST_ROWS = 64
BUCKET_ELEMENTS = {"cpu": 2**20, "cuda": 2**25}

# Scratch memory on a CPU, by size and dtypes: where to pack a bucket, and results to overwrite.
# Fresh pages cost more than the step itself.
_scratch: dict[Any, tuple[list[torch.Tensor], Arrays]] = {}


class _Piece(NamedTuple):
    key: np.ndarray
    offset: int
    flat: Sequence[torch.Tensor]  # this stretch of the gradient, weight and moments

    @property
    def rows(self) -> int:
        return -(-self.flat[0].numel() // _ROW)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="spare", keep_unused=True)
def _run(
    choice: Choice,
    body: Step,
    gaps: Gaps,
    scalars: jax.Array,
    keys: jax.Array,
    offsets: jax.Array,
    inputs: Arrays,
    spare: Arrays,
) -> Arrays:
    index = lax.iota(jnp.uint32, _ROW)
    if gaps:
        index = spread(offsets[:, None] + index, gaps)
    else:
        keys = advance_key(keys, offsets)
        if choice.name == "pallas":
            return _dispatch.run(choice, [body], scalars, keys[:1], [inputs])[0]
    scalars, keys = lax.optimization_barrier((scalars, keys))
    grid = tuple(x.reshape(-1, _ROW) for x in inputs)
    results = _xla.run_at(body, scalars, keys[:, None], index, grid)
    return tuple(x.reshape(-1) for x in results)


def _step_bucket(
    choice: Choice, body: Step, gaps: Gaps, scalars: np.ndarray, pieces: list[_Piece]
) -> None:
    counts = [piece.rows for piece in pieces]
    used = sum(counts)
    rows = max(1 << (used - 1).bit_length(), _FEWEST_ROWS)
    counts[-1] += rows - used
    starts = np.cumsum([0, *counts[:-1]])
    keys = np.repeat([piece.key for piece in pieces], counts, axis=0)
    offsets = np.repeat([piece.offset for piece in pieces] - starts * _ROW, counts)
    offsets = (offsets + np.arange(rows) * _ROW).astype(np.uint32)
    pads = [
        count * _ROW - piece.flat[0].numel() for count, piece in zip(counts, pieces, strict=True)
    ]

    def with_padding(column: int) -> list[torch.Tensor]:
        zeros = pieces[0].flat[column].new_zeros(max(pads))
        fillers = {pad: zeros[:pad] for pad in set(pads)}
        parts = []
        for piece, pad in zip(pieces, pads, strict=True):
            parts += [piece.flat[column], fillers[pad]] if pad else [piece.flat[column]]
        return parts

    columns = [with_padding(column) for column in range(len(pieces[0].flat))]
    like = pieces[0].flat
    kind = rows, like[0].device, *(x.dtype for x in like)
    packed, spare = _scratch.pop(kind, ([], ()))
    packed = packed or [x.new_empty(rows * _ROW) for x in like]
    inputs = tuple(
        _dlpack.to_jax(parts[0] if len(parts) == 1 else torch.cat(parts, out=out))
        for parts, out in zip(columns, packed, strict=True)
    )
    results = _run(choice, body, gaps, scalars, keys, offsets, inputs, spare)
    sizes = [part.numel() for part in columns[0]]
    for result, parts in zip(jax.block_until_ready(results), columns[1:], strict=True):
        if len(parts) == 1:
            parts[0].copy_(_dlpack.borrow(result))
        else:
            torch.split_with_sizes_copy(_dlpack.borrow(result), sizes, out=parts)
    finish_copies(like[0].device)
    if like[0].is_cpu:
        _scratch[kind] = packed, results


def _cut(key: np.ndarray, leaf: Sequence[torch.Tensor], start: int, limit: int) -> Iterator[_Piece]:
    size = leaf[0].numel()
    flat = leaf if leaf[0].ndim == 1 else [x.view(size) for x in leaf]
    whole = start == 0 and size <= limit
    for offset in range(start, size, limit):
        yield _Piece(key, offset, flat if whole else [x[offset : offset + limit] for x in flat])


def step(
    choice: Choice,
    body: Step,
    gaps: Gaps,
    scalars: np.ndarray,
    keys: np.ndarray,
    leaves: Sequence[Sequence[torch.Tensor]],
    starts: Sequence[int],
) -> None:
    """Steps leaves of (gradient, weight, *moments) with the same dtypes, device and gaps, each
    from the element at its start."""
    if choice.automatic:
        # Results need new memory here anyway, which leaves the in-place kernels no advantage.
        choice = Choice("xla", False)
    limit = BUCKET_ELEMENTS[leaves[0][0].device.type]
    pieces: list[_Piece] = []
    write_backs: list[tuple[torch.Tensor, torch.Tensor]] = []
    filled = 0

    def flush() -> None:
        if pieces:
            _step_bucket(choice, body, gaps, scalars, pieces)
        for tensor, copy in write_backs:
            tensor.copy_(copy)
        pieces.clear()
        write_backs.clear()

    for key, leaf, start in zip(keys, leaves, starts, strict=True):
        if start == leaf[0].numel():
            continue
        copies = [x.contiguous() for x in leaf]  # noise follows the row-major index
        for piece in _cut(key, copies, start, limit):
            # A Pallas kernel takes one key, and so one piece.
            if filled + piece.rows * _ROW > limit or choice.name == "pallas":
                flush()
                filled = 0
            pieces.append(piece)
            filled += piece.rows * _ROW
        write_backs += [
            (x, copy) for x, copy in zip(leaf[1:], copies[1:], strict=True) if copy is not x
        ]
    flush()
