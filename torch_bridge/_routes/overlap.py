"""Parameters that share memory cannot be stepped at once. They take turns, as in torch.optim."""

from collections.abc import Sequence

import torch

from torch_bridge._tensors import span


def clusters(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """The numbers of plain tensors, in lists of those that may share memory."""
    found: list[list[int]] = []
    reach = 0
    for start, row in sorted((x.data_ptr(), row) for row, x in enumerate(tensors) if x.numel()):
        if start >= reach:
            found.append([])
        found[-1].append(row)
        reach = max(reach, start + span(tensors[row]))
    return found


def turns(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Numbers the tensors that may share memory 0, 1, 2 and so on. All others get 0."""
    numbers = {row: turn for rows in clusters(tensors) for turn, row in enumerate(sorted(rows))}
    return [numbers.get(row, 0) for row in range(len(tensors))]
