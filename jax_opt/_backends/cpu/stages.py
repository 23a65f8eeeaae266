"""Shares a traced body's operations out among several short loops over a tile of elements.

One long chain from a load through a root and a quotient to a store is more than a CPU can overlap
with the next element's. So a new stage begins after each such slow operation. One also begins after
a group's largest value is taken, which needs the whole group.
"""

import enum
from typing import NamedTuple

from kernels_pallas.elementwise.printer import LARGEST_OF_GROUP, Operation


class Scope(enum.IntEnum):
    """The elements for which a value is the same."""

    ALL = 0
    GROUP = 1
    ELEMENT = 2

    @staticmethod
    def of(span: int) -> "Scope":
        return Scope.ELEMENT if span == 1 else Scope.GROUP


class Access(NamedTuple):
    """A load or a store."""

    text: str
    scope: Scope


class Loop(NamedTuple):
    """In each stage, a loop over the groups comes before a loop over the elements."""

    stage: int
    scope: Scope


def schedule(operations: list[Operation], scopes: dict[str, Scope]) -> dict[str, Loop]:
    """The loop that makes each value that a store needs. `scopes` has those of the accesses.

    Every operation runs as late as it can, so that few values are kept from one loop to the next.
    """
    scopes, earliest, made = {"": Scope.ALL, **scopes}, {"": 0}, {}
    for each in operations:
        name, operands = each.result.name, [x.name for x in each.operands]
        own = max(map(scopes.__getitem__, operands), default=Scope.ALL)
        scopes.setdefault(name, Scope.GROUP if each.primitive == LARGEST_OF_GROUP else own)
        made[name] = each.primitive

    def wait(operand: str, user: Operation) -> int:
        is_slow = made.get(operand) in ("sqrt", "div") and scopes[operand] is Scope.ELEMENT
        return int(is_slow or user.primitive == LARGEST_OF_GROUP)

    for each in operations:
        ready = (earliest[x.name] + wait(x.name, each) for x in each.operands)
        earliest[each.result.name] = max(ready, default=0)
    stages = {name: earliest[name] for name, primitive in made.items() if primitive == "store"}
    for each in (x for x in reversed(operations) if x.result.name in stages):
        for name in (x.name for x in each.operands if x.name):
            latest = stages[each.result.name] - wait(name, each)
            stages[name] = min(stages.get(name, latest), latest)
    return {name: Loop(stage * bool(scopes[name]), scopes[name]) for name, stage in stages.items()}
