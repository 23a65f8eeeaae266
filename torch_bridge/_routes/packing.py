"""A gradient that is held as codes and scales, and the launches that add to it and read it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Stored, values_of
from kernels_pallas.formats.coded import GROUP, SCALE_DTYPE, Format
from kernels_pallas.rules.sum import SUM_RULE
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor
from torch_bridge._routes import selection
from torch_bridge._routes.devices import is_capturing, refuse_in_capture
from torch_bridge._routes.launch import Request, launcher, prepare
from torch_bridge._routes.route import (
    ALL_ON_HOST,
    DeviceValues,
    Gradients,
    Launch,
    Number,
    StepValues,
    SumSquares,
    Tensors,
)

_ELEMENTS_AT_ONCE = {"cpu": 2**18, "other": 2**24}
_SCALES = _tensors.torch_dtype(SCALE_DTYPE)


def elements_at_once(device: torch.device) -> int:
    """How many values to hold in float32 while reading a gradient. On a CPU they fit the cache."""
    return _ELEMENTS_AT_ONCE.get(device.type, _ELEMENTS_AT_ONCE["other"])


class Packer:
    """The launches for one parameter's gradients, which have one size and device. It keeps them
    itself, since every micro-batch needs them and a `Launcher` would look at the tensors anew."""

    def __init__(self, format: Format, backend: str, position: int, param: torch.Tensor) -> None:
        refuse_in_capture("start to pack a gradient")
        self.format, self.backend = format, backend
        self._position, self._place = position, dtensor.locate(param)
        self._additions: dict[torch.dtype, list[Launch]] = {}
        self._squares: SumSquares | None = None
        self._captured_additions = torch.zeros((), dtype=torch.int64, device=param.device)

    def zeros(self, like: torch.Tensor, seed: int) -> "Packed":
        """`seed` is that of the noise with which this gradient will be rounded."""
        codes = like.new_empty(like.shape, dtype=_tensors.torch_dtype(self.format.codecs[0].dtype))
        scales = like.new_zeros(like.numel() // GROUP, dtype=_SCALES)
        return Packed(self, codes, scales, like.dtype, seed, [0])

    def add(self, packed: "Packed", addend: torch.Tensor, alpha: float = 1.0) -> None:
        (_, codes, scales, _, seed, counts), addend = packed, _tensors.addressable(addend)
        # The addend also stands in for the weight, which the rule does not read.
        if (launches := self._additions.get(addend.dtype)) is None:
            body = Step(SUM_RULE, decays=False, format=self.format)
            operands = Operands(addend, addend, (Stored(codes, scales),))
            request = Request.of(body, operands, self._position, self._place, self.backend)
            launches = self._additions[addend.dtype] = prepare([request], [0]).each
        rate, decay, kept, live = 0.0, 0.0, 1.0, ALL_ON_HOST
        if is_capturing():  # with a count of the host's, every replay would have the same noise
            counts = [self._captured_additions.add_(1).data_ptr()]
            live = DeviceValues(counts_are_addresses=True)
        numbers = seed % 2**32, seed >> 32, rate, decay, kept, alpha
        at = addend.data_ptr()
        tensors = Tensors(
            [addend, addend, codes, scales], (at, at, codes.data_ptr(), scales.data_ptr())
        )
        for launch in launches:
            launch(StepValues([numbers], counts, set(), live), tensors)
        packed.additions[0] += 1

    def squares(self, codes: torch.Tensor, scales: torch.Tensor) -> Number:
        if self._squares is None:
            grads = Gradients([0], [codes.numel()], [codes.dtype], codes.device, self.format, [1])
            self._squares = selection.prepare_squares(self.backend, grads, np.dtype(np.float32))
        return self._squares(1.0, Tensors.located([codes, scales]))


class Packed(NamedTuple):
    """This rank's part of one gradient."""

    packer: Packer
    codes: torch.Tensor  # of the gradient's shape
    scales: torch.Tensor  # flat
    dtype: torch.dtype  # of the values that they stand for
    seed: int
    additions: list[int]  # one number, which gives each addition its own noise

    @property
    def format(self) -> Format:
        return self.packer.format

    def assign(self, values: torch.Tensor) -> None:
        self.scales.zero_()
        self.packer.add(self, values)

    def squares(self) -> Number:
        return self.packer.squares(self.codes, self.scales)

    def decoded(self) -> torch.Tensor:
        values, packer = torch.empty_like(self.codes, dtype=self.dtype), self.packer
        length = elements_at_once(values.device)
        flat = values.view(-1).split(length), self.codes.view(-1).split(length)
        for part, codes, scales in zip(*flat, self.scales.split(length // GROUP), strict=True):
            wide = torch.empty_like(codes, dtype=torch.float32)
            launcher().copy(
                packer.backend, Stored(codes, scales), wide, source_format=packer.format
            )
            part.copy_(wide)
        return values


def packed_form(shard: Any) -> Any:
    """The codes and scales behind a packed gradient or a quantized weight. None for any other
    tensor."""
    return None if type(shard) in dtensor.PLAIN else getattr(shard, "packed", None)


def is_quantized(param: torch.Tensor) -> bool:
    return type(param) not in dtensor.PLAIN and packed_form(dtensor.local(param)) is not None


def in_slot(shard: Any) -> tuple[Any, Format | None]:
    """A gradient or a weight as an operand, and its format."""
    packed = packed_form(shard)
    return (Stored(packed.codes, packed.scales), packed.format) if packed else (shard, None)


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor in which this rank holds its elements."""
    return values_of(in_slot(dtensor.local(tensor))[0])


def scale_rows(shards: Sequence[Any]) -> dict[int, int]:
    """For each coded one among the first tensors of a step, where `with_codes` puts its scales."""
    rows = [row for row, shard in enumerate(shards) if packed_form(shard)]
    return {row: -1 - number for number, row in enumerate(rows)}


def with_codes(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """The same tensors, with each coded one's codes in its place. The scales come at the end, with
    the first tensor's last."""
    forms = list(map(packed_form, tensors))
    flat = [form.codes if form else x for x, form in zip(tensors, forms, strict=True)]
    return flat + [form.scales for form in reversed(forms) if form]


def described(shards: Sequence[Any], rows: Sequence[int], scales_at: dict[int, int]) -> Gradients:
    """The gradients at these rows, which have one device and format."""
    arrays, format = (
        [values_of(in_slot(shards[row])[0]) for row in rows],
        in_slot(shards[rows[0]])[1],
    )
    sizes, dtypes = [x.numel() for x in arrays], [x.dtype for x in arrays]
    scales = [scales_at[row] for row in rows if format]
    return Gradients(rows, sizes, dtypes, arrays[0].device, format, scales)
