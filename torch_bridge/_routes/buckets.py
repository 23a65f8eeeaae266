"""Cuts and packs tensors into buckets of bounded size.

Whatever steps copies of the user's tensors takes them a bucket at a time. Cutting large tensors
bounds the memory of the copies, and packing small ones bounds the number of calls.
"""

from collections.abc import Iterable
from typing import NamedTuple

from kernels_pallas.elementwise.operands import Operands
from torch_bridge._routes.route import LaunchedParam, Tensors


class Chunk(NamedTuple):
    """Consecutive elements of one parameter's shard, and their place in a bucket."""

    member: LaunchedParam
    start: int
    size: int
    offset: int

    def of(self, tensors: Tensors) -> Operands:
        """Flat views of these elements in the parameter's tensors."""
        flat = tensors.of(self.member).map(lambda x: x.view(-1))
        return (
            flat if self.size == self.member.size else flat.part(self.start, self.start + self.size)
        )


def fill(
    members: Iterable[LaunchedParam], limit: int, alignment: int = 1, cuts: str = "anywhere"
) -> list[list[Chunk]]:
    """Packs the members, in order, into buckets of at most `limit` elements. Each chunk starts at
    a multiple of `alignment` in its bucket.

    `cuts` is "anywhere"; "between runs", so that each chunk of a shard has the shard's own gaps;
    or "nowhere". A chunk that cannot be cut short enough has a bucket to itself.
    """
    buckets: list[list[Chunk]] = []
    filled = 0
    for member in members:
        run = member.place.gaps[0][0] if member.place.gaps else 1
        unit = {"anywhere": 1, "between runs": run, "nowhere": member.size}[cuts]
        length = max(limit // unit, 1) * unit
        for start in range(0, member.size, length):
            size = min(length, member.size - start)
            if not buckets or filled + size > limit:
                buckets.append([])
                filled = 0
            buckets[-1].append(Chunk(member, start, size, filled))
            filled += size + -size % alignment
    return buckets
