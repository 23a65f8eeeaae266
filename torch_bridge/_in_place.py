"""Runs the Mosaic GPU kernel on the tensors' own memory, with no copy and no wait."""

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from jax_opt._backends import _trial
from jax_opt._backends._choice import Choice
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


def _is_addressable(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0 and not tensor.is_neg()


def _flat(leaf: Tensors, size: int) -> Tensors:
    """The first `size` elements of each of a leaf's tensors."""
    grad, *written = leaf
    if not _is_addressable(grad):  # as when DDP or FSDP2 made it a view of a larger buffer
        grad = grad.resolve_neg().clone(memory_format=torch.contiguous_format)
    return tuple(x.as_strided((size,), (1,)) for x in (grad, *written))


def _step_blocks(
    launch: Launch,
    body: Step,
    gaps: Gaps,
    scalars: np.ndarray,
    keys: np.ndarray,
    leaves: Sequence[Tensors],
    sizes: Sequence[int],
) -> None:
    """Steps the first `sizes[i]` elements of `leaves[i]`, all in whole blocks, with `keys[i]`."""
    by_size = collections.defaultdict(list)
    for row, size in enumerate(sizes):
        if size:
            by_size[size].append(row)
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
    device = leaves[0][0].device
    packed, numbers, *lines = torch.from_numpy(table).to(device, non_blocking=True)
    packed, kernel = packed[: len(scalars)].view(torch.float32), _kernel(launch, body, gaps, device)
    for line, rows in zip(lines, launches, strict=True):
        flat = tuple(_flat(leaves[row], sizes[row]) for row in rows)
        with on_default_stream(device):
            kernel(packed, line.view(torch.uint32), numbers, flat)


@functools.cache
def _passes_trial(launch: Launch, device: torch.device) -> bool:
    def run(body: Step, scalars: np.ndarray, keys: np.ndarray, arrays: list[Any]) -> np.ndarray:
        values = torch.tensor(np.array(arrays, np.float32), device=device).bfloat16()
        leaves = list(map(tuple, values))
        _step_blocks(launch, body, (), scalars, keys, leaves, [values.shape[-1]] * len(leaves))
        return values[:, 1:].float().cpu().numpy()

    try:
        _trial.check(launch, run)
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
    launch, nothing = choice.engine, [0] * len(leaves)
    if not (isinstance(launch, Launch) and _runs_on_torchs_memory(launch)):
        return nothing
    least = MIN_SIZE if choice.automatic else launch.block

    def whole_blocks(leaf: Tensors) -> int:
        size = leaf[0].numel()
        suits = least <= size <= SIZE_LIMIT and all(map(_is_addressable, leaf[1:]))
        return size - size % launch.block if suits else 0

    sizes = list(map(whole_blocks, leaves))
    if not (any(sizes) and _passes_trial(launch, leaves[0][0].device)):
        return nothing
    _step_blocks(launch, body, gaps, scalars, keys, leaves, sizes)
    return sizes
