"""A launch's tensors as a table of integers, for kernels that walk over addresses.

The table has one field after another, each for all tensors: those of `Fields`, the addresses of the
gradient, the weight and each moment, and a run and a gap for each of `gap_count`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from torch_bridge._routes.route import Member, StepValues, Tensors

_NO_GAP = (2**31, 0)


class Fields(NamedTuple):
    size: int
    origin: int
    position: int
    group: int
    steps: int


_STEPS, _ADDRESSES = Fields._fields.index("steps"), len(Fields._fields)


class Table:
    def __init__(self, members: Sequence[Member]) -> None:
        self.gap_count = max(len(member.place.gaps) for member in members)
        self.rows = np.array([member.row for member in members])
        self._operands = np.array([member.operands.flat for member in members]).T.copy()

        def entries(member: Member) -> list[int]:
            gaps = member.place.gaps + (_NO_GAP,) * (self.gap_count - len(member.place.gaps))
            fields = Fields(member.size, member.place.origin, member.position, member.group, 0)
            return [*fields, *member.operands.flat, *(n for pair in gaps for n in pair)]

        self.values = np.array(list(map(entries, members)), np.int64).T.copy()

    def moved_to(self, room: np.ndarray) -> Self:
        """Keeps the values in `room`, a part of a larger array that already has them."""
        self.values = room.reshape(self.values.shape)
        return self

    def refresh(self, step: StepValues, tensors: Tensors) -> None:
        self.values[_STEPS] = step.counts[self.rows]
        self.values[_ADDRESSES : _ADDRESSES + len(self._operands)] = tensors.addresses[
            self._operands
        ]
