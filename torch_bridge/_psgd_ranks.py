"""PSGD on DTensors. It needs whole tensors, so the ranks take one each and share the results."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_bridge import _dtensor
from torch_bridge._checkpoint import is_moment
from torch_bridge._optimizer import Entry


def _gather(entry: Entry) -> Entry:
    def whole(tensor: torch.Tensor) -> torch.Tensor:
        return _dtensor.whole(tensor).contiguous()

    state = {key: whole(x) if is_moment(key) else x for key, x in entry.state.items()}
    return Entry(entry.position, whole(entry.param), whole(entry.grad), state)


def step_in_turns(
    mesh: Any,
    entries: list[Entry],
    step: Callable[[list[Entry]], None],
    fits_at: Callable[[int], bool],
) -> None:
    """Every rank keeps all the factors, so that a checkpoint may take them from any."""
    coordinates = [list(at) for at in np.ndindex(*mesh.shape)]
    mine = coordinates.index(list(mesh.get_coordinate()))
    # Sorted, each turn's tensors take about equally long.
    entries = sorted((e for e in entries if e.param.numel()), key=lambda e: e.param.numel())
    for start in range(0, len(entries), len(coordinates)):
        turn = entries[start : start + len(coordinates)]
        gathered = list(map(_gather, turn))
        step(gathered[mine : mine + 1])
        for owner, entry, result in zip(coordinates, turn, gathered, strict=False):
            box = _dtensor.locate(entry.param).box
            pairs = [(entry.param, result.param), (entry.state["exp_avg"], result.state["exp_avg"])]
            for sharded, new in pairs:
                _dtensor.broadcast(mesh, owner, new)
                _dtensor.local(sharded).copy_(new[box])
            if fits_at(entry.state["step"]):
                for key in sorted(entry.state.keys() - {"step", "exp_avg"}):
                    _dtensor.broadcast(mesh, owner, entry.state[key])
