"""The tables that the kernels read. Each is one array of int64, and so one upload.

A table starts with a `Header`. Then come fields, each for all tensors. The first has the number of
programs up to the tensor's last, which is how a program finds its tensor. In a step's table the
others are those of `_routes/table.py`, and after them each group has a record of `GroupWords`
followed by its numbers, as float32.
"""

from typing import Any, NamedTuple

THREAD_SHARE = 8
"""The elements that a thread takes at once, which are one 128-bit access of 16-bit floats."""

BLOCK = 128 * THREAD_SHARE
"""The elements that a program takes at once."""

MASKED_BLOCK = 256
"""The block size for ragged or unaligned chunks. A whole block of masked accesses would take
twice the registers."""

STEP_CHUNK = 8 * BLOCK
"""The elements of one program, enough that deriving its scalars is a small part of its work."""

NORM_CHUNK = 32 * BLOCK
"""The elements that one program of the norm sums. It must match the CPU kernel's squares.h, to give
the same bits."""

NORM_UNROLLED = 4
"""The blocks that the norm loads at once, so that enough loads are under way to fill the bus."""

SUM_TILE = 512, 256
"""The rows and columns that one program sums for a factored step. Until the tiles' sums are joined,
they take 0.05 bytes a parameter."""


class Header(NamedTuple):
    tensors: int
    factor: int = 0  # the address of a float32 that multiplies every gradient, or 0
    active: int = 0  # the address of a bool that is false on a skipped step, or 0
    counts_are_addresses: int = 0


class SumFields(NamedTuple):
    """Of the table for the sums along rows and columns. The sizes are of this rank's shard."""

    address: Any
    scales_address: Any  # if the gradient is codes
    matrices: Any
    height: Any
    width: Any
    partial_start: Any  # of its tiles' sums, among those of all gradients
    sums_start: Any


class FactorFields(NamedTuple):
    """Of the table for the update of factors."""

    rows_address: Any
    columns_address: Any
    b2: Any  # the bits of a float64
    matrices: Any
    height: Any
    width: Any
    sums_start: Any


class GroupWords(NamedTuple):
    """Where each part of a group's record starts, in units of 32 bits."""

    rate_address: int = 0  # of a float32 that replaces the group's rate, or 0; two words
    seed: int = 2
    numbers: int = 4


def group_words(number_count: int) -> int:
    return GroupWords().numbers + number_count + number_count % 2
