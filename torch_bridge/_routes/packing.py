"""A gradient that is held as codes and scales, and the launches that add to it and read it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Stored
from kernels_pallas.formats.coded import GROUP, SCALE_DTYPE, Format
from kernels_pallas.rules.move import Move
from torch_bridge import _tensors
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import selection
from torch_bridge._routes.launch import Job, Launcher, Request, prepare
from torch_bridge._routes.route import (
    Gradients,
    Launch,
    LaunchedParam,
    StepValues,
    SumSquares,
    Tensors,
    adding,
)

_ELEMENTS_AT_ONCE = {"cpu": 2**18, "other": 2**24}
_SCALES = _tensors.torch_dtype(SCALE_DTYPE)


def elements_at_once(device: torch.device) -> int:
    """How many values to hold in float32 while reading a gradient. On a CPU they fit the cache."""
    return _ELEMENTS_AT_ONCE.get(device.type, _ELEMENTS_AT_ONCE["other"])


class Packer:
    """The launches for one parameter's gradients, which have one size and device. It keeps them
    from step to step."""

    def __init__(self, format: Format, backend: str, position: int, place: Place) -> None:
        self.format, self.backend, self._position, self._place = format, backend, position, place
        self.launcher = Launcher()
        self._code_dtype = _tensors.torch_dtype(format.codecs[0].dtype)
        self._additions: dict[torch.dtype, list[Launch]] = {}
        self._squares: SumSquares | None = None

    def zeros(self, like: torch.Tensor, seed: tuple[int, int]) -> "Packed":
        """`seed` is that of the noise with which this gradient will be rounded."""
        codes = like.new_empty(like.shape, dtype=self._code_dtype)
        return Packed(self, codes, like.new_zeros(like.numel() // GROUP, dtype=_SCALES), seed, [0])

    def addition(self, addend: torch.Tensor) -> list[Launch]:
        """Every micro-batch needs it, and a `Launcher` would look at the tensors each time."""
        if (known := self._additions.get(addend.dtype)) is None:
            work = adding(self.format, addend.device, addend.dtype)
            places = Operands(0, 0, (Stored(1, 2),))
            member = LaunchedParam(0, self._position, 0, addend.numel(), self._place, places)
            requests = [Request(member, work, self.backend, False, (False, False), 0)]
            known = self._additions[addend.dtype] = prepare(requests if member.size else []).each
        return known

    def squares(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        if self._squares is None:
            grads = Gradients([0], [codes], self.format, [1])
            self._squares = selection.prepare_squares(self.backend, grads, np.dtype(np.float32))
        total = self._squares(1.0, Tensors.located([codes, scales]))
        return torch.as_tensor(total, dtype=torch.float32, device=codes.device)


class Packed(NamedTuple):
    """This rank's part of one gradient."""

    packer: Packer
    codes: torch.Tensor  # of the gradient's shape
    scales: torch.Tensor  # flat
    seed: tuple[int, int]
    additions: list[int]  # one number, which gives each addition its own noise

    def add(self, addend: torch.Tensor, alpha: float = 1.0) -> None:
        addend = _tensors.addressable(addend)
        rate, decay, kept = 0.0, 0.0, 1.0
        step = StepValues([(*self.seed, rate, decay, kept, alpha)], self.additions, set())
        for launch in self.packer.addition(addend):
            launch(step, Tensors.located([addend, self.codes, self.scales]))
        self.additions[0] += 1

    def assign(self, values: torch.Tensor) -> None:
        self.scales.zero_()
        self.add(values)

    def squares(self) -> torch.Tensor:
        return self.packer.squares(self.codes, self.scales)

    def stretch(self, start: int, stop: int) -> torch.Tensor:
        """Some whole groups of the flattened gradient, in float32."""
        codes, scales = self.codes.view(-1)[start:stop], self.scales[start // GROUP : stop // GROUP]
        values = torch.zeros_like(codes, dtype=torch.float32)
        # Decoding is a step of plain descent from zero, at a rate of -1.
        operands = Operands(Stored(codes, scales), values)
        body = Step(Move("decoupled"), decays=False, source_format=self.packer.format)
        job = Job(body, operands, 0, 0, Place(()))
        self.packer.launcher(self.packer.backend, [job], (0, 0), -1.0, [0.0])
        return values

    def decoded(self, dtype: torch.dtype) -> torch.Tensor:
        values = torch.empty_like(self.codes, dtype=dtype)
        length = elements_at_once(values.device)
        for start in range(0, values.numel(), length):
            values.view(-1)[start : start + length] = self.stretch(start, start + length)
        return values


def packed_form(shard: Any) -> Packed | None:
    """What stands behind a `PackedGradient`. None for any other tensor."""
    return None if type(shard) is torch.Tensor else getattr(shard, "packed", None)


def in_slot(shard: Any) -> tuple[Any, Format | None]:
    """A gradient as an operand, and its format."""
    packed = packed_form(shard)
    return (Stored(packed.codes, packed.scales), packed.packer.format) if packed else (shard, None)


def scale_rows(shards: Sequence[Any]) -> dict[int, int]:
    """For each packed one of these gradients, where `with_codes` puts its scales."""
    rows = [row for row, shard in enumerate(shards) if packed_form(shard)]
    return {row: number - len(rows) for number, row in enumerate(rows)}


def with_codes(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """The same tensors, with each packed gradient's codes in its place and its scales at the
    end."""
    forms = list(map(packed_form, tensors))
    flat = [form.codes if form else x for x, form in zip(tensors, forms, strict=True)]
    return flat + [form.scales for form in forms if form]
