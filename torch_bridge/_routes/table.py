"""The table of tensors that the CPU kernel and the Triton kernel read.

It has a column for each tensor: its `Fields`, its operands' addresses, the sizes of its matrices if
it has factors, and the gaps in its shard.
"""

import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from torch_bridge._routes.route import LaunchedParam, StepValues, Tensors

_NO_GAP = (2**31, 0)


class Fields(NamedTuple):
    size: int
    origin: int
    position: int
    group: int
    steps: int
    recent_rate: int = 0  # the bits of a float64


_STEPS, _ADDRESSES = Fields._fields.index("steps"), len(Fields._fields)


def copier(
    indices: Sequence[int], room: np.ndarray, code: str = "Q"
) -> Callable[[Sequence[Any]], None]:
    """A function that fills the 64-bit `room` with the items at `indices` of its argument."""
    pack, view = struct.Struct(f"{len(indices)}{code}").pack_into, room.data
    pick = operator.itemgetter(*indices)
    if len(indices) == 1:
        return lambda items: pack(view, 0, pick(items))
    return lambda items: pack(view, 0, *pick(items))


class Table:
    def __init__(self, members: Sequence[LaunchedParam]) -> None:
        self.gap_count = max(len(member.place.gaps) for member in members)
        self.rows = [member.row for member in members]
        self._operands = np.array([member.operands.flat for member in members]).T

        def entries(member: LaunchedParam) -> list[int]:
            gaps = member.place.gaps + (_NO_GAP,) * (self.gap_count - len(member.place.gaps))
            fields = Fields(member.size, member.place.origin, member.position, member.group, 0)
            return [*fields, *member.operands.flat, *member.matrix, *itertools.chain(*gaps)]

        self.values = np.array(list(map(entries, members)), np.int64).T.copy()
        self.moved_to(self.values)

    def moved_to(self, room: np.ndarray) -> Self:
        """Keeps the values in `room`, a part of a larger array that already has them."""
        self.values = room.reshape(self.values.shape)
        self._copy_counts = copier(self.rows, self.values[_STEPS])
        self._copy_rates = [copier(self.rows, self.values[_STEPS + 1], code) for code in "dQ"]
        self._copy_addresses = copier(self._operands.ravel().tolist(), self.values[_ADDRESSES:])
        self._copy_sources = copier(self._operands[0].tolist(), self.values[_ADDRESSES])
        self._addresses: tuple[int, ...] = ()
        return self

    def refresh(self, step: StepValues, tensors: Tensors) -> None:
        self._copy_counts(step.counts)
        if step.recent_rates:
            self._copy_rates[step.on_device.counts_are_addresses](step.recent_rates)
        if tensors.addresses is not self._addresses:
            knows_others = tensors.only_sources_move and self._addresses
            (self._copy_sources if knows_others else self._copy_addresses)(tensors.addresses)
            self._addresses = tensors.addresses
