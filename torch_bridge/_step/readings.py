"""What PSGD and Muon know of their parameters between steps, for as long as nothing changes.

Checking a parameter and planning it take longer than a GPU takes to step it.
"""

import contextlib
from typing import Any, NamedTuple

from torch_bridge._distributed import dtensor
from torch_bridge._state.layout import State
from torch_bridge._step.watch import UNUSUAL, Listing, Watch
from torch_bridge._step.whole import Taker


class Reading(NamedTuple):
    """A parameter's plan, and the keys of the state that this rank keeps for it."""

    plan: Any
    momentum: list[str]  # or its codes and scales
    own: list[str]


def _tensors_of(takers: list[Taker]) -> tuple[list[Any], list[Any]]:
    return [x.grad for x in takers], [x.param for x in takers]


class Readings:
    """It keeps no tensor alive."""

    def __init__(self) -> None:
        self.by_position: dict[int, Reading] = {}
        self._outline: Any = None
        self._watch: Watch | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh: a watch is of addresses in this process."""
        return Readings, ()

    def remember(
        self, outline: Any, takers: list[Taker], states: list[State], readings: list[Reading]
    ) -> None:
        """For tensors that have just been checked. `outline` is all else that the checks read."""
        self._watch, self._outline = None, outline
        self.by_position = {x.position: each for x, each in zip(takers, readings, strict=True)}
        if takers:
            grads, params = _tensors_of(takers)
            names = [each.momentum + each.own for each in readings]
            listing = Listing(names, any(map(dtensor.is_sharded, params)))
            self._watch = Watch(listing, grads, params, states)

    def still_hold(self, outline: Any, takers: list[Taker], states: list[Any]) -> bool:
        if self._watch is not None and outline == self._outline:
            with contextlib.suppress(*UNUSUAL):
                are_counts = all(type(x["step"]) is int and x["step"] >= 0 for x in states)
                return are_counts and bool(self._watch.if_unchanged(*_tensors_of(takers), states))
        return False
