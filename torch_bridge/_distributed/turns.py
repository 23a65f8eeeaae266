"""PSGD on DTensors. It needs whole tensors, so the ranks take one each and share the results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_bridge._distributed import dtensor


def disputed_gradient(params: Sequence[torch.Tensor]) -> int | None:
    """The position of a DTensor that has a gradient on only some ranks. All ranks get the same."""
    for mesh in dtensor.meshes_of(params):
        positions = [i for i, p in enumerate(params) if getattr(p, "device_mesh", None) == mesh]
        ours = torch.tensor([int(params[i].grad is not None) for i in positions], device="cpu")
        for position, ranks in zip(positions, dtensor.sum_over(mesh, ours).tolist(), strict=True):
            if 0 < ranks < mesh.size():
                return position
    return None


def _gather(entry: Any) -> Any:
    def whole(value: Any) -> Any:
        return dtensor.whole(value).contiguous() if dtensor.is_sharded(value) else value

    state = {key: whole(value) for key, value in entry.state.items()}
    return entry._replace(param=whole(entry.param), grad=whole(entry.grad), state=state)


def step_in_turns(
    mesh: Any,
    entries: Sequence[Any],
    step: Callable[[list[Any]], None],
    changed_buffers: Callable[[Any], list[str]],
) -> None:
    """`step` takes a list of whole entries, and `changed_buffers` names what it writes of one.

    Every rank keeps all the buffers that are not sharded, so a checkpoint may take them from any.
    """
    coordinates = [list(at) for at in np.ndindex(*mesh.shape)]
    mine = coordinates.index(list(mesh.get_coordinate()))
    # Sorted, each turn's tensors take about equally long.
    entries = sorted(entries, key=lambda entry: entry.param.numel())
    for start in range(0, len(entries), len(coordinates)):
        turn = entries[start : start + len(coordinates)]
        gathered = list(map(_gather, turn))
        step(gathered[mine : mine + 1])
        for owner, entry, result in zip(coordinates, turn, gathered, strict=False):
            pairs = [(entry.state[key], result.state[key]) for key in changed_buffers(entry)]
            pairs.append((entry.param, result.param))
            for _, new in pairs:
                dtensor.broadcast(mesh, owner, new)
            box = dtensor.locate(entry.param).box
            for kept, new in pairs:
                if dtensor.is_sharded(kept):
                    dtensor.local(kept).copy_(new[box])
            entry.state["step"] += 1
