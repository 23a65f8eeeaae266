"""Parameters that share memory cannot be stepped at once. They take turns, as in torch.optim."""

from collections.abc import Sequence

import torch

from torch_bridge._tensors import span


def turns(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Numbers the tensors that may share memory 0, 1, 2 and so on. All others get 0."""
    clusters: list[list[int]] = []
    reach = 0
    for start, row in sorted((x.data_ptr(), row) for row, x in enumerate(tensors) if x.numel()):
        if start >= reach:
            clusters.append([])
        clusters[-1].append(row)
        reach = max(reach, start + span(tensors[row]))
    result = [0] * len(tensors)
    for cluster in clusters:
        for turn, row in enumerate(sorted(cluster)):
            result[row] = turn
    return result
