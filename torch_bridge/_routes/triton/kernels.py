"""The hand-written part of the Triton kernels. `layout` describes their tables.

16-bit values travel as their bits, since the printed arithmetic decodes and rounds them itself.
Triton's compiler reads annotations, and knows only its own: those here are `tl.constexpr` or none.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language.extra import libdevice

from kernels_pallas.formats import coded
from torch_bridge._routes.triton import layout

BLOCK = tl.constexpr(layout.BLOCK)
MASKED_BLOCK = tl.constexpr(layout.MASKED_BLOCK)
STEP_CHUNK = tl.constexpr(layout.STEP_CHUNK)
NORM_CHUNK = tl.constexpr(layout.NORM_CHUNK)
NORM_UNROLLED = tl.constexpr(layout.NORM_UNROLLED)
GROUP = tl.constexpr(coded.GROUP)
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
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
def find_chunk(table, CHUNK: tl.constexpr):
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
    return ends + count + low, count, (program - first).to(tl.int64) * CHUNK


@triton.jit
def low(x):
    return x.to(tl.uint32)


@triton.jit
def high(x):
    return (x >> 32).to(tl.uint32)


@triton.jit
def divide(x, y):
    """Divides to within 2 ulp, for a divisor between 2⁻¹²⁶ and 2¹²⁶. Triton's `/` spends five more
    instructions on divisors outside that range, which no rule has. The interpreter has no
    libdevice."""
    return x / y if IS_INTERPRETED else libdevice.fast_dividef(x, y)


@triton.jit
def larger(x, y):
    """Unlike Triton's own maximum, it keeps a NaN."""
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def widen_bfloat16(bits):
    if IS_INTERPRETED:  # the interpreter's own conversion is wrong for subnormals
        wide = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = bits.to(tl.bfloat16, bitcast=True).to(tl.float32)
    return wide


@triton.jit
def run_divider(start, run):
    """What `runs_ended` needs, for the chunk that begins at `start` in a shard.

    At most one run that is longer than a chunk ends in it, so such a run is treated as having the
    chunk's length. The numbers are then so small that a product with a reciprocal is exact.
    """
    length = tl.minimum(run, STEP_CHUNK)
    behind = length - tl.minimum(run - start % run, length)
    return low(behind), low(2**31 - 1 + length) // low(length)


@triton.jit
def runs_ended(positions, divider):
    """How many runs end between the start of the chunk and each of its `positions`."""
    behind, reciprocal = divider
    return tl.umulhi(2 * (behind + positions), reciprocal)


@triton.jit
def offsets(at, LANES: tl.constexpr, SPAN: tl.constexpr):
    """The offsets of the values in the block that starts at element `at` of the chunk. Each value
    stands for `SPAN` elements, and a row is one group of codes."""
    WIDTH: tl.constexpr = GROUP // SPAN
    rows = low(at) // GROUP + tl.arange(0, LANES // GROUP)
    return rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def pointer(address, TYPE: tl.constexpr, ALIGNED: tl.constexpr):
    first = address.to(tl.pointer_type(TYPE))
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first


@triton.jit
def load(first, at, end, LANES: tl.constexpr, SPAN: tl.constexpr):
    """The chunk has `end` elements, or None if that need not be heeded."""
    lanes = offsets(at, LANES, SPAN)
    return tl.load(first + lanes, None if end is None else lanes * SPAN < low(end))


@triton.jit
def store(first, values, at, end, LANES: tl.constexpr, SPAN: tl.constexpr):
    lanes = offsets(at, LANES, SPAN)
    tl.store(first + lanes, values, None if end is None else lanes * SPAN < low(end))


@triton.jit
def load_factors(rows, columns, index, height, width, positions, end, SPAN: tl.constexpr):
    """Each element's two factors, from the places that `indexing.factor_places` gives. The
    `positions` and `index` are those of every `SPAN`th element, and no span crosses a row's end."""
    row, mask = index // width, None if end is None else positions < low(end)
    column = row // height * width + (index - row * width)
    if SPAN > 1:
        columns += tl.multiple_of(column, (SPAN, SPAN)) + tl.arange(0, SPAN)[None, :]
    else:
        columns += column
    return tl.load(rows + row, mask), tl.load(columns, mask)


@triton.jit
def walk(run_block: tl.constexpr, context, size, source_address, kept_addresses):
    """Calls `run_block(context, at, end, LANES, SOURCE_ALIGNED, ALIGNED)` over `size` elements.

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
        run_block(context, at, size, MASKED_BLOCK, False, False)
        at += MASKED_BLOCK


@triton.jit
def _squares(stored, unit):
    if stored.dtype == tl.uint16:
        stored = widen_bfloat16(stored)
    scaled = stored.to(tl.float32) * unit
    return scaled * scaled


@triton.jit
def _add_squares(sums, address, size, unit, TYPE: tl.constexpr):
    at, lanes = tl.full((), 0, tl.int32), tl.arange(0, BLOCK)
    if address % 16 == 0:
        while at + NORM_UNROLLED * BLOCK <= size:
            for _ in tl.static_range(NORM_UNROLLED):
                sums += _squares(tl.load(pointer(address, TYPE, True) + at + lanes), unit)
                at += BLOCK
    while at < size:
        first = pointer(address, TYPE, False) + at
        sums += _squares(tl.load(first + lanes, lanes < size - at, 0), unit)
        at += BLOCK
    return sums


@triton.jit
def load_unit(table, FIELDS: tl.constexpr):
    """The factor of the gradients: the header's or, failing that, the float32 that follows the
    fields."""
    words = FIELDS * tl.load(table + TENSORS)
    unit = tl.load((table + HEADER + words).to(tl.pointer_type(tl.float32)))
    return load_or(tl.load(table + FACTOR), unit)


@triton.jit
def _chunk_of_norm(table):
    """Where this program starts in its gradient, how many elements it takes, the gradient's two
    fields after its size, and the unit."""
    fields, count, start = find_chunk(table, NORM_CHUNK)
    size = tl.minimum(tl.load(fields) - start, NORM_CHUNK).to(tl.int32)
    unit = load_unit(table, 4)
    return start, size, tl.load(fields + count), tl.load(fields + 2 * count), unit


@triton.jit
def sum_coded_squares(decode: tl.constexpr, table, totals, TYPE: tl.constexpr):
    """As `halfstep_squares`, for codes. The last field is the address of a gradient's scales. Codes
    have memory of their own, which is aligned."""
    start, size, address, of_scales, unit = _chunk_of_norm(table)
    codes = pointer(address + start, TYPE, True)
    scales = pointer(of_scales + start // GROUP * 2, tl.uint16, False)
    at, sums = tl.full((), 0, tl.int32), tl.zeros((BLOCK // GROUP, GROUP), tl.float32)
    while at + NORM_UNROLLED * BLOCK <= size:
        for _ in tl.static_range(NORM_UNROLLED):
            whole = decode(load(codes, at, None, BLOCK, 1), load(scales, at, None, BLOCK, GROUP))
            sums += _squares(whole[0], unit)
            at += BLOCK
    while at < size:
        ragged = decode(load(codes, at, size, BLOCK, 1), load(scales, at, size, BLOCK, GROUP))
        sums += tl.where(offsets(at, BLOCK, 1) < low(size), _squares(ragged[0], unit), 0.0)
        at += BLOCK
    tl.store(totals + tl.program_id(0), tl.sum(sums.to(tl.float64)))


@triton.jit
def halfstep_squares(table, totals):
    """Each program's sum of (gradient * unit) ** 2. The fields are each gradient's size, its
    address, and its dtype: 0 for bfloat16, 1 for float16 and 2 for float32."""
    start, size, address, dtype, unit = _chunk_of_norm(table)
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
