"""Runs the Mosaic GPU kernel on the tensors' own memory. DLPack takes what that cannot."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

from jax_opt._for_torch import Pallas, Unsuited
from kernels_pallas.elementwise.block import Kernel
from kernels_pallas.elementwise.body import Operands
from kernels_pallas.elementwise.launch import SIZE_LIMIT, Launcher
from kernels_pallas.elementwise.printer import fits_a_kernel
from torch_bridge import _tensors
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import exchange, trial
from torch_bridge._routes.buckets import Piece, key_words
from torch_bridge._routes.devices import kind_of, on_default_stream, selection_for
from torch_bridge._routes.dlpack import DLPack
from torch_bridge._routes.route import Work

MIN_SIZE = 2**20
"""Smaller tensors cost the host less when they are packed into a bucket."""

_ALIGNMENT = 256  # bytes; what Mosaic assumes of every operand
_WORDS = _ALIGNMENT // 4


@functools.cache
def _compiled(launcher: Launcher, kernel: Kernel, device: torch.device) -> Callable[..., Any]:
    """One for each `device`, because it is loaded on the one that is current at its first call."""
    from kernels_pallas.elementwise.mosaic import plgpu

    def whole_blocks(scalars: Any, keys: Any, rows: Any, leaves: Any) -> Any:
        return launcher.run_blocks(kernel, scalars, keys, rows, leaves)

    return plgpu.as_torch_kernel(whole_blocks)


def _is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % _ALIGNMENT == 0


def _first(flat: Operands, size: int) -> Operands:
    if not _is_aligned(flat.source):  # as when DDP or FSDP2 made it a view of a larger buffer
        flat = flat._replace(source=_tensors.fresh_copy(flat.source))
    return flat.map(lambda x: x.as_strided((size,), (1,)))


def _step_blocks(
    launcher: Launcher,
    kernel: Kernel,
    scalars: np.ndarray,
    by_size: dict[int, list[Piece]],
    written: set[int],
) -> None:
    """Steps the first `size` elements, all in whole blocks, of each piece under that size."""
    launches = [
        (size, pieces)
        for size, members in by_size.items()
        for pieces in exchange.batches(members, launcher.most_leaves(size))
    ]
    # One transfer brings the scalars, the row numbers and each launch's keys, all aligned.
    table = np.zeros((2 + len(launches), _WORDS), np.int32)
    table[0, : len(scalars)], table[1] = scalars.view(np.int32), np.arange(_WORDS)
    for line, (_, pieces) in zip(table[2:], launches, strict=True):
        keys = key_words(np.array([x.key for x in pieces]), np.array([x.origin for x in pieces]))
        line[: keys.size] = keys.ravel().view(np.int32)
    device = launches[0][1][0].flat.source.device
    packed, numbers, *lines = torch.from_numpy(table).to(device, non_blocking=True)
    packed, run = packed[: len(scalars)].view(torch.float32), _compiled(launcher, kernel, device)
    for line, (size, pieces) in zip(lines, launches, strict=True):
        leaves = tuple(_first(piece.flat, size) for piece in pieces)
        with on_default_stream(device):
            run(packed, line.view(torch.uint32), numbers, leaves)
            written.update(piece.row for piece in pieces)


def _runs_on_torchs_memory(launcher: Launcher) -> bool:
    return launcher.compiler == "mosaic" and not launcher.interpret


@dataclasses.dataclass(frozen=True)
class InPlacePallas(DLPack):
    backend: str
    launcher: Launcher
    least: int  # the smallest tensor that it steps in place

    name = "pallas"
    backends = ("pallas",)
    purpose = "Mosaic steps large tensors in place, and the rest go through DLPack"

    @classmethod
    def open(cls, backend: str, device: torch.device) -> Self | None:
        automatic = backend == "auto"
        try:
            launcher = Pallas.launcher_for(kind_of(device), automatic)
        except Unsuited:
            return None
        if not _runs_on_torchs_memory(launcher):
            return None
        selection = selection_for("xla" if automatic else backend, device)
        return cls(selection, backend, launcher, MIN_SIZE if automatic else launcher.block)

    def supports(self, work: Work, places: Sequence[Place]) -> bool:
        if torch.float64 in work.dtypes.flat or work.dtypes.scales or not fits_a_kernel(work.body):
            return False
        for_any_size = dataclasses.replace(self, least=self.launcher.block)
        return trial.steps_right(for_any_size, self.backend, work, places)

    def _whole_blocks(self, flat: Operands) -> int:
        size = flat.source.numel()
        aligned = all(map(_is_aligned, (flat.weight, *flat.moments)))
        return (
            size - size % self.launcher.block if aligned and self.least <= size <= SIZE_LIMIT else 0
        )

    def step_pieces(
        self, kernel: Kernel, scalars: np.ndarray, pieces: list[Piece], written: set[int]
    ) -> None:
        by_size: dict[int, list[Piece]] = collections.defaultdict(list)
        rest = []
        for piece in pieces:
            if size := self._whole_blocks(piece.flat):
                by_size[size].append(piece)
            rest.append(piece.part(size) if size else piece)
        if by_size:
            _step_blocks(self.launcher, kernel, scalars, by_size, written)
        super().step_pieces(kernel, scalars, rest, written)
