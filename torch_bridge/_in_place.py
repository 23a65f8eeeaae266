"""Runs the Mosaic GPU kernel on the tensors' own memory, with no copy and no wait."""

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from jax_opt._backends._choice import Choice, trial_step
from kernels_pallas import _xla
from kernels_pallas._bodies import Step
from kernels_pallas._indexing import Gaps
from kernels_pallas._launch import SIZE_LIMIT, Launch
from torch_bridge import _dlpack
from torch_bridge._devices import on_default_stream

Tensors = Sequence[torch.Tensor]

MIN_SIZE = 2**20
"""Smaller tensors cost the host less when they are packed into a bucket."""

_ALIGNMENT = 256  # bytes; what Mosaic assumes of every operand
_WORDS = _ALIGNMENT // 4


@functools.cache
def _kernel(launch: Launch, body: Step, gaps: Gaps, device: torch.device) -> Callable[..., Any]:
    """One for each `device`, because it is loaded on the one that is current at its first call."""
    from kernels_pallas._mosaic import plgpu

    def whole_blocks(scalars: Any, keys: Any, rows: Any, leaves: Any) -> Any:
        return launch.run_blocks(body, gaps, scalars, keys, rows, leaves)

    return plgpu.as_torch_kernel(whole_blocks)


def _step_blocks(
    launch: Launch,
    body: Step,
    gaps: Gaps,
    scalars: np.ndarray,
    keys: np.ndarray,
    leaves: dict[int, Tensors],
) -> None:
    """Steps flat leaves of whole blocks, each with its row of `keys`."""
    by_size = collections.defaultdict(list)
    for row, leaf in leaves.items():
        by_size[leaf[0].numel()].append(row)
    launches = [
        rows
        for size, members in by_size.items()
        for rows in _dlpack.batches(members, launch.most_leaves(size))
    ]
    # One transfer brings the scalars, the row numbers and each launch's keys, all aligned.
    table = np.zeros((2 + len(launches), _WORDS), np.int32)
    table[0, : len(scalars)], table[1] = scalars.view(np.int32), np.arange(_WORDS)
    for line, rows in zip(table[2:], launches, strict=True):
        line[: 2 * len(rows)] = keys[rows].ravel().view(np.int32)
    device = leaves[launches[0][0]][0].device
    packed, numbers, *lines = torch.from_numpy(table).to(device, non_blocking=True)
    packed, kernel = packed[: len(scalars)].view(torch.float32), _kernel(launch, body, gaps, device)
    with on_default_stream(device):
        for line, rows in zip(lines, launches, strict=True):
            kernel(packed, line.view(torch.uint32), numbers, tuple(leaves[row] for row in rows))


@functools.cache
def _passes_check(launch: Launch, device: torch.device) -> bool:
    body, scalars, keys, arrays = trial_step(launch)
    leaves = [
        tuple(torch.tensor(x.view(np.int16), device=device).view(torch.bfloat16) for x in leaf)
        for leaf in arrays
    ]
    try:
        _step_blocks(launch, body, (), scalars, keys, dict(enumerate(leaves)))
        got = torch.stack([x for leaf in leaves for x in leaf[1:]]).float().cpu().numpy()
        expected = [_xla.run(body, scalars, *pair) for pair in zip(keys, arrays, strict=True)]
        if (share := np.mean(got == np.concatenate(expected).astype(np.float32))) < 0.99:
            raise RuntimeError(f"it matches XLA in only {share:.0%} of elements")
    except Exception as error:  # the compiler raises many types
        warnings.warn(
            "halfstep is using the slower route through DLPack (pass backend='xla' to silence "
            f"this): the in-place kernel failed its check: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _runs_on_torchs_memory(launch: Launch) -> bool:
    return launch.compiler == "mosaic" and not launch.interpret


def _is_addressable(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0 and not tensor.is_neg()


def step(
    choice: Choice,
    body: Step,
    gaps: Gaps,
    scalars: np.ndarray,
    keys: np.ndarray,
    leaves: Sequence[Tensors],
) -> list[int]:
    """Steps what it can of leaves with the same dtypes, none float64, and the same device and
    gaps. Returns how many of each leaf's first elements it stepped."""
    launch, done = choice.engine, [0] * len(leaves)
    if not (isinstance(launch, Launch) and _runs_on_torchs_memory(launch)):
        return done
    least = MIN_SIZE if choice.automatic else launch.block
    taken: dict[int, Tensors] = {}
    for row, leaf in enumerate(leaves):
        size = leaf[0].numel()
        if least <= size <= SIZE_LIMIT and all(map(_is_addressable, leaf)):
            done[row] = covered = size - size % launch.block
            taken[row] = tuple(x.as_strided((covered,), (1,)) for x in leaf)
    if not (taken and _passes_check(launch, leaves[0][0].device)):
        return [0] * len(leaves)
    _step_blocks(launch, body, gaps, scalars, keys, taken)
    return done
