"""Steps one bucket with a traced function.

The bucket is laid out as a grid of rows, each from one tensor and with its own key, so that a few
traced shapes serve any model and any set of missing gradients.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from jax_opt._for_torch import Selection, dispatch
from kernels_pallas.elementwise import xla
from kernels_pallas.elementwise.block import Kernel
from kernels_pallas.elementwise.indexing import factor_places
from kernels_pallas.elementwise.noise import Key
from kernels_pallas.elementwise.operands import Operands, Results
from torch_bridge._routes.buckets import Chunk
from torch_bridge._routes.route import Tensors

ROW = 256
_FEWEST_ROWS = 16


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
    key, lanes = Key.from_array(keys[:, None]), lax.iota(jnp.uint32, ROW)
    index = kernel.indices(key, positions[:, None] + lanes if kernel.gaps else lanes)
    grid = operands.map(lambda x: x.reshape(len(keys), -1))
    return xla.run_at(kernel.body, scalars, key, index, grid).map(jnp.ravel)


def _locate_rows(
    kernel: Kernel, keys: np.ndarray, chunks: list[Chunk], counts: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each grid row's key, and its position after that key's origin."""
    starts = np.repeat([chunk.start - chunk.offset for chunk in chunks], counts)
    starts += np.arange(len(starts)) * ROW
    # Counted from the start of the longest run, a position fits 32 bits however large the shard.
    positions = starts % (kernel.gaps[0][0] if kernel.gaps else 1)
    before = starts - positions
    origins = np.repeat([chunk.member.place.origin for chunk in chunks], counts) + before
    origins += sum(before // run * gap for run, gap in kernel.gaps)
    hashes = keys[np.repeat([chunk.member.position for chunk in chunks], counts)]
    keys = np.column_stack([hashes, origins % 2**32, origins >> 32])
    return keys.astype(np.uint32), positions.astype(np.uint32)


def _with_own_factors(chunk: Chunk, operands: Operands) -> Operands:
    """Looks up each element's two factors, if the rule reads them."""
    if not operands.factors:
        return operands
    member, start, size, _ = chunk
    index = member.place.index_at(torch.arange(start, start + size, device=operands.model.device))
    places = factor_places(index, *member.matrix[1:])
    return operands._replace(factors=tuple(map(torch.take, operands.factors, places)))


def step(
    route: Any,
    kernel: Kernel,
    scalars: np.ndarray,
    keys: np.ndarray,
    chunks: list[Chunk],
    tensors: Tensors,
    written: set[int],
) -> None:
    """Runs on a `TracedRoute`. `keys` has the two words of each position's key."""
    counts = [-(-chunk.size // ROW) for chunk in chunks]
    used = sum(counts)
    counts[-1] += max(1 << (used - 1).bit_length(), _FEWEST_ROWS) - used
    pads = [n * ROW - chunk.size for n, chunk in zip(counts, chunks, strict=True)]

    def with_padding(span: int, column: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        zeros = column[0].new_zeros(max(pads))
        fillers = {pad: zeros[: pad // (span or 1)] for pad in set(pads)}
        parts = []
        for tensor, pad in zip(column, pads, strict=True):
            parts += [tensor, fillers[pad]] if pad else [tensor]
        return parts

    like, *_ = flat = [_with_own_factors(x, x.of(tensors)) for x in chunks]
    by_operand = zip(*(each.flat for each in flat), strict=True)
    columns = like.like(map(with_padding, like.spans, by_operand))
    operands = columns.map(lambda parts: parts[0] if len(parts) == 1 else torch.cat(parts))
    static, where = (route.selection, kernel), _locate_rows(kernel, keys, chunks, counts)
    results = route.run(_step_grid, static, scalars, *where, operands, elementwise=True)
    written.update(chunk.member.row for chunk in chunks)
    pairs = list(zip(results.flat, columns.kept.flat, strict=True))
    for result, parts in pairs if kernel.body.writes_value else pairs[1:]:
        if len(parts) == 1:
            parts[0].copy_(result)
        else:
            torch.split_with_sizes_copy(result, [part.numel() for part in parts], out=parts)
    route.finish()
