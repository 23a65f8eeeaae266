"""The loops of a factored step's first pass. `source` prints the arithmetic that they are given.

Sums are float64, so that their order all but never shows in a float32 result.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from torch_bridge._routes.triton import layout
from torch_bridge._routes.triton.kernels import (
    BLOCK,
    GROUP,
    find_chunk,
    is_active,
    load_unit,
    pointer,
)

TILE_HEIGHT, TILE_WIDTH = map(tl.constexpr, layout.SUM_TILE)
FIELDS = tl.constexpr(len(layout.SumFields._fields))  # `layout.FactorFields` has as many


@triton.jit
def _find_fields(table):
    """The fields of this program's tensor, and its number among that tensor's programs."""
    first, count, number = find_chunk(table, 1)
    fields = ()
    for i in tl.static_range(FIELDS):
        fields += (tl.load(first + i * count),)
    return fields, number


@triton.jit
def _find_tile(number, height, width):
    """The program's matrix, and its tile's place in that."""
    tiles_down, tiles_across = tl.cdiv(height, TILE_HEIGHT), tl.cdiv(width, TILE_WIDTH)
    across, rest = number % tiles_across, number // tiles_across
    return rest // tiles_down, rest % tiles_down, across


@triton.jit
def _sum_tile(square: tl.constexpr, inputs, sizes, corner, targets, TYPE, ALIGNED: tl.constexpr):
    address, of_scales, unit = inputs
    height, width = sizes
    first_row, top, left = corner
    of_rows, of_columns = targets
    # Each unaligned element has an address and a mask of its own, and more would spill.
    ROWS_AT_ONCE: tl.constexpr = 8 if ALIGNED else 4
    if ALIGNED:
        width = width // 16 * 16  # which tells the compiler that rows are aligned
    # The last axis is one group of codes.
    starts = left + tl.arange(0, TILE_WIDTH // GROUP)[None, :, None] * GROUP
    columns = starts + tl.arange(0, GROUP)[None, None, :]
    sums = tl.zeros((ROWS_AT_ONCE, TILE_WIDTH // GROUP, GROUP), tl.float64)
    for at in range(top, tl.minimum(top + TILE_HEIGHT, height), ROWS_AT_ONCE):
        rows = at + tl.arange(0, ROWS_AT_ONCE)[:, None, None]
        begins, exists = (first_row + rows) * width, rows < height
        values = pointer(address, TYPE, ALIGNED) + begins + columns
        stored = tl.load(values, exists & (columns < width), 0)
        if stored.dtype == tl.int8:
            scales = pointer(of_scales, tl.uint16, False) + (begins + starts) // GROUP
            (squares,) = square(unit, stored, tl.load(scales, exists & (starts < width), 0))
        else:
            (squares,) = square(unit, stored)
        wide = squares.to(tl.float64)
        sums += wide
        tl.store(of_rows + rows, tl.sum(tl.sum(wide, 2, True), 1, True), exists)
    tl.store(of_columns + columns, tl.sum(sums, 0, True), columns < width)


@triton.jit
def sum_tiles(square: tl.constexpr, table, partial, TYPE: tl.constexpr):
    """Each program sums one tile's rows and columns. `partial` has, for each gradient, the sums of
    all rows in each column of tiles, and then those of all columns in each row of tiles."""
    fields, number = _find_fields(table)
    address, of_scales, matrices, height, width, partial_start, _ = fields
    matrix, down, across = _find_tile(number, height, width)
    first = partial + partial_start
    of_rows = first + (across * matrices + matrix) * height
    first += tl.cdiv(width, TILE_WIDTH) * matrices * height
    targets = of_rows, first + (down * matrices + matrix) * width
    inputs = address, of_scales, load_unit(table, 1 + FIELDS)
    corner = matrix * height, down * TILE_HEIGHT, across * TILE_WIDTH
    if (address | width) % 16 == 0:
        _sum_tile(square, inputs, (height, width), corner, targets, TYPE, True)
    else:
        _sum_tile(square, inputs, (height, width), corner, targets, TYPE, False)


@triton.jit
def _add_up(sums, partial, start, length, tiles, stride, LANES: tl.constexpr):
    lanes, total = start + tl.arange(0, LANES), tl.zeros((LANES,), tl.float64)
    for tile in range(tiles):
        total += tl.load(partial + tile * stride + lanes, lanes < length, 0)
    tl.store(sums + lanes, total, lanes < length)


@triton.jit
def halfstep_join_tiles(table, partial, sums):
    """It has the programs of `sum_tiles`. Those at a matrix's left edge add up their rows' sums,
    and those at its top their columns'."""
    fields, number = _find_fields(table)
    _, _, matrices, height, width, partial_start, sums_start = fields
    matrix, down, across = _find_tile(number, height, width)
    tiles_down, tiles_across = tl.cdiv(height, TILE_HEIGHT), tl.cdiv(width, TILE_WIDTH)
    partial += partial_start
    sums += sums_start
    if across == 0:
        own, stride = matrix * height, matrices * height
        top = down * TILE_HEIGHT
        _add_up(sums + own, partial + own, top, height, tiles_across, stride, TILE_HEIGHT)
    if down == 0:
        of_columns = sums + matrices * height + matrix * width
        partial += tiles_across * matrices * height + matrix * width
        left = across * TILE_WIDTH
        _add_up(of_columns, partial, left, width, tiles_down, matrices * width, TILE_WIDTH)


@triton.jit
def _lines(averaged: tl.constexpr, context, at, means):
    """A block of a matrix's rows and one of its columns go through `averaged` side by side."""
    rows, columns, of_rows, of_columns, height, width, b2 = context
    lanes = at + tl.arange(0, BLOCK)
    in_rows, in_columns = lanes < height, lanes < width
    return averaged(
        tl.load(of_rows + lanes, in_rows, 0).to(tl.float32),
        tl.load(of_columns + lanes, in_columns, 0).to(tl.float32),
        ((1 - b2) / width).to(tl.float32),
        ((1 - b2) / height).to(tl.float32),
        tl.load(rows + lanes, in_rows, 0),
        tl.load(columns + lanes, in_columns, 0),
        b2.to(tl.float32),
        means[0],
        means[1],
    )


@triton.jit
def _mean(averaged: tl.constexpr, context, means, length, RESULT: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float64)
    for at in range(0, length, BLOCK):
        total += _lines(averaged, context, at, means)[RESULT].to(tl.float64)
    return (tl.sum(total) / length).to(tl.float32)


@triton.jit
def update_factors(averaged: tl.constexpr, table, sums):
    """Each program takes one matrix's sums into its factors."""
    fields, matrix = _find_fields(table)
    rows_address, columns_address, b2_bits, matrices, height, width, sums_start = fields
    rows = pointer(rows_address, tl.float32, False) + matrix * height
    columns = pointer(columns_address, tl.float32, False) + matrix * width
    b2, first = b2_bits.to(tl.float64, bitcast=True), sums + sums_start
    of_rows, of_columns = first + matrix * height, first + matrices * height + matrix * width
    context = rows, columns, of_rows, of_columns, height, width, b2
    if is_active(table):
        unknown = tl.zeros((), tl.float32)
        of_old_columns = _mean(averaged, context, (unknown, unknown), width, 0)
        means = of_old_columns, _mean(averaged, context, (of_old_columns, unknown), height, 1)
        for at in range(0, tl.maximum(height, width), BLOCK):
            new, lanes = _lines(averaged, context, at, means), at + tl.arange(0, BLOCK)
            tl.store(rows + lanes, new[2], lanes < height)
            tl.store(columns + lanes, new[3], lanes < width)
