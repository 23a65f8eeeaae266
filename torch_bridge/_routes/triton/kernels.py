"""The hand-written part of the Triton kernels. `layout` describes their tables.

16-bit values travel as their bits, since the printed arithmetic decodes and rounds them itself.
Triton's compiler reads annotations, and knows only its own: those here are `tl.constexpr` or none.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from torch_bridge._routes.triton import layout

BLOCK = tl.constexpr(layout.BLOCK)
MASKED_BLOCK = tl.constexpr(layout.MASKED_BLOCK)
STEP_STRETCH = tl.constexpr(layout.STEP_STRETCH)
NORM_STRETCH = tl.constexpr(layout.NORM_STRETCH)
HEADER = tl.constexpr(len(layout.Header._fields))
TENSORS, FACTOR, ACTIVE, COUNTS_ARE_ADDRESSES = (
    tl.constexpr(layout.Header._fields.index(name))
    for name in ("tensors", "factor", "active", "counts_are_addresses")
)


@triton.jit
def load_or(address, fallback):
    """The value at `address`, of the type of `fallback`; or that, if the address is 0."""
    value = fallback
    if address != 0:
        value = tl.load(address.to(tl.pointer_type(fallback.dtype)))
    return value


@triton.jit
def is_active(table):
    return load_or(tl.load(table + ACTIVE), tl.full((), 1, tl.uint8)) != 0


@triton.jit
def find_stretch(table, STRETCH: tl.constexpr):
    """This program's tensor, as a pointer to its second field and the stride between its fields;
    and the position at which the program starts in it."""
    count = tl.load(table + TENSORS).to(tl.int32)
    ends, program = table + HEADER, tl.program_id(0)
    low, high, first = tl.full((), 0, tl.int32), count - 1, tl.full((), 0, tl.int32)
    while low < high:
        middle = (low + high) >> 1
        end = tl.load(ends + middle).to(tl.int32)
        is_later = end <= program
        first = tl.where(is_later, end, first)
        low = tl.where(is_later, middle + 1, low)
        high = tl.where(is_later, high, middle)
    return ends + count + low, count, (program - first).to(tl.int64) * STRETCH


@triton.jit
def pointers(address, at, TYPE: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr):
    first = address.to(tl.pointer_type(TYPE)) + at
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, LANES)


@triton.jit
def load(where, left, SPAN: tl.constexpr):
    """`left` elements remain, or None for a whole block. Each value stands for `SPAN` of them."""
    if left is None:
        values = tl.load(where)
    else:
        values = tl.load(where, tl.arange(0, where.shape[0]) * SPAN < left)
    return values


@triton.jit
def store(where, values, left, SPAN: tl.constexpr):
    if left is None:
        tl.store(where, values)
    else:
        tl.store(where, values, tl.arange(0, where.shape[0]) * SPAN < left)


@triton.jit
def walk(run_block: tl.constexpr, context, size, source_address, kept_addresses):
    """Calls `run_block(context, at, left, LANES, SOURCE_ALIGNED, ALIGNED)` over `size` elements.

    `kept_addresses` is all the other addresses, or-ed together. A gradient that DDP or FSDP2 made
    a view of a larger buffer may be unaligned alone, and then narrows only its own loads.
    """
    at = tl.full((), 0, tl.int32)
    if kept_addresses % 16 == 0:
        if source_address % 16 == 0:
            while at + BLOCK <= size:
                run_block(context, at, None, BLOCK, True, True)
                at += BLOCK
        else:
            while at + BLOCK <= size:
                run_block(context, at, None, BLOCK, False, True)
                at += BLOCK
    while at < size:
        run_block(context, at, size - at, MASKED_BLOCK, False, False)
        at += MASKED_BLOCK


@triton.jit
def _add_squares(sums, address, size, unit, TYPE: tl.constexpr):
    at = tl.full((), 0, tl.int32)
    while at < size:
        if (address % 16 == 0) & (at + BLOCK <= size):
            stored = tl.load(pointers(address, at, TYPE, BLOCK, True))
        else:
            mask = tl.arange(0, BLOCK) < size - at
            stored = tl.load(pointers(address, at, TYPE, BLOCK, False), mask, other=0)
        if tl.uint16 == TYPE:  # bfloat16
            scaled = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True) * unit
        else:
            scaled = stored.to(tl.float32) * unit
        sums += scaled * scaled
        at += BLOCK
    return sums


@triton.jit
def halfstep_squares(table, totals):
    """Each program's sum of (gradient * unit) ** 2. The fields are each gradient's size, its
    address, and its dtype: 0 for bfloat16, 1 for float16 and 2 for float32. The unit is the
    header's factor or, failing that, the float32 that follows the fields."""
    fields, count, start = find_stretch(table, NORM_STRETCH)
    size = tl.minimum(tl.load(fields) - start, NORM_STRETCH).to(tl.int32)
    address, dtype = tl.load(fields + count), tl.load(fields + 2 * count)
    unit = tl.load((table + HEADER + 4 * count).to(tl.pointer_type(tl.float32)))
    unit = load_or(tl.load(table + FACTOR), unit)
    sums = tl.zeros((BLOCK,), tl.float32)
    if dtype == 0:
        sums = _add_squares(sums, address + 2 * start, size, unit, tl.uint16)
    elif dtype == 1:
        sums = _add_squares(sums, address + 2 * start, size, unit, tl.float16)
    else:
        sums = _add_squares(sums, address + 4 * start, size, unit, tl.float32)
    tl.store(totals + tl.program_id(0), tl.sum(sums.to(tl.float64)))


@triton.jit
def halfstep_count(table):
    """Counts a step that was taken. After the header comes the address of each int64 count."""
    lanes = tl.program_id(0) * MASKED_BLOCK + tl.arange(0, MASKED_BLOCK)
    mask = lanes < tl.load(table + TENSORS)
    if is_active(table):
        counts = tl.load(table + HEADER + lanes, mask, other=0).to(tl.pointer_type(tl.int64))
        old = tl.load(counts, mask, other=0)
        tl.debug_barrier()  # with fewer counts than threads, several threads may hold one
        tl.store(counts, old + 1, mask)
