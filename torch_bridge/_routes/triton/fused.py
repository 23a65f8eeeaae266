"""Prints and launches one kernel of `fusion`: some elementwise calls, and at most one reduction.

A program takes one tile of the last two long axes. Sizes and strides are arguments, so one kernel
serves many shapes, and reads broadcast and transposed tensors where they lie.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torch_bridge._routes.triton import launching, source

TYPES = {
    torch.float32: "tl.float32",
    torch.bfloat16: "tl.bfloat16",
    torch.float16: "tl.float16",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.int8: "tl.int8",
    torch.bool: "tl.int1",
}
ELEMENTWISE: dict[Any, str] = {
    torch.add: "{0} + {1}",
    torch.sub: "{0} - {1}",
    torch.mul: "{0} * {1}",
    torch.div: "{0} / {1}",  # within 2 ulp; an exact quotient would make a card compute-bound
    torch.neg: "{0} * -1",  # Triton's own minus subtracts from zero, which never gives -0.0
    torch.abs: "tl.abs({0})",
    torch.square: "{0} * {0}",
    torch.sqrt: "tl.sqrt_rn({0})",
    torch.erfinv: "libdevice.erfinv({0})",
    torch.maximum: "larger({0}, {1})",
    torch.minimum: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    torch.bitwise_and: "{0} & {1}",
    torch.bitwise_or: "{0} | {1}",
    torch.bitwise_xor: "{0} ^ {1}",
    torch.bitwise_left_shift: "{0} << {1}",
    torch.bitwise_right_shift: "{0} >> {1}",
    torch.eq: "{0} == {1}",
    torch.ne: "{0} != {1}",
    torch.lt: "{0} < {1}",
    torch.le: "{0} <= {1}",
    torch.gt: "{0} > {1}",
    torch.ge: "{0} >= {1}",
    torch.where: "tl.where({0}, {1}, {2})",
    torch.Tensor.to: "{0}",
}
REDUCTIONS: dict[Any, tuple[str, str]] = {
    torch.sum: ("tl.sum({0}, {1}, keep_dims=True)", "0"),
    torch.amax: ("tl.reduce({0}, {1}, larger, keep_dims=True)", 'float("-inf")'),
}
"""Each has a template, and the value that stands in for what lies outside the tensor."""

_TILE_SIDE = 64  # of 16-bit values, a whole line of the cache, whichever way a tensor lies
_TILE = _TILE_SIDE**2
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}

Axes = tuple[int | None, ...]
"""For each axis of a tensor, the kernel's axis that runs along it, or None if its length is 1."""


class Expression(NamedTuple):
    """A call on earlier expressions or, without a function, the kernel's next input."""

    dtype: torch.dtype
    function: Callable[..., Any] | None = None
    operands: tuple[int, ...] = ()
    axes: Axes | None = None  # of an input, unless it is a number of the host


def _tile(shape: tuple[int, ...], reduced_axes: tuple[int, ...]) -> dict[int, int]:
    """A tile's length along each of the last two long axes. It is near a square, unless rows are
    reduced: a tile with whole rows needs no second launch for that."""
    long = [axis for axis, length in enumerate(shape) if length > 1][-2:]
    reduces_rows = [axis for axis in long if axis in reduced_axes] == long[1:] != []
    tile: dict[int, int] = {}
    for axis in reversed(long) if reduces_rows else sorted(long, key=shape.__getitem__):
        takes_the_rest = reduces_rows or len(tile) == len(long) - 1
        most = _TILE // math.prod(tile.values()) if takes_the_rest else _TILE_SIDE
        tile[axis] = min(1 << (shape[axis] - 1).bit_length(), most)
    return dict(sorted(tile.items()))


def _computed(dtype: torch.dtype, text: str) -> str:
    """As in torch, 16-bit floats are computed in float32, and each result is rounded."""
    widened = ".to(tl.float32)" if dtype.is_floating_point and dtype.itemsize == 2 else ""
    return f"tl.cast({text}, {TYPES[dtype]}){widened}"


class FusedKernel:
    """Called with its inputs, it returns the last expression. With a `reduction`, it returns that
    of each tile along `reduced_axes`."""

    def __init__(
        self,
        expressions: tuple[Expression, ...],
        shape: tuple[int, ...],
        device: torch.device,
        reduction: Callable[..., Any] | None,
        reduced_axes: tuple[int, ...],
    ) -> None:
        self._expressions, self._reduction = expressions, reduction
        self._tile = _tile(shape, reduced_axes)
        self._inputs, self._device = [x for x in expressions if x.function is None], device
        self._axes = [axis for axis, length in enumerate(shape) if length > 1]
        self._sizes = [shape[axis] for axis in self._axes]
        self._reduced = [axis for axis in self._tile if axis in reduced_axes]
        tiles = [-(-length // self._tile.get(axis, 1)) for axis, length in enumerate(shape)]
        self._programs = math.prod(tiles)
        self.result_shape = tuple(
            tiles[axis] if axis in self._reduced else length for axis, length in enumerate(shape)
        )

    def _positions(self) -> Iterator[str]:
        """`at2` is where the program's elements lie along axis 2, and `inside2` which of them
        exist."""
        yield "rest = tl.program_id(0)"
        for axis in reversed(self._axes):
            length = self._tile.get(axis, 1)
            yield f"tiles = tl.cdiv(size{axis}, {length})"
            yield f"tile{axis}, rest = (rest % tiles).to(tl.int64), rest // tiles"
            if axis not in self._tile:
                yield f"at{axis} = tile{axis}"
                continue
            lanes = ", ".join(":" if other == axis else "None" for other in self._tile)
            yield f"at{axis} = tile{axis} * {length} + tl.arange(0, {length})[{lanes}]"
            yield f"inside{axis} = at{axis} < size{axis}"

    def _mask(self, axes: Any) -> str:
        return " & ".join(f"inside{axis}" for axis in axes if axis in self._tile) or "None"

    def _values(self) -> Iterator[str]:
        for number, (dtype, function, operands, axes) in enumerate(self._expressions):
            if function is not None:
                text = ELEMENTWISE[function].format(*(f"v{i}" for i in operands))
            elif axes is None:
                text = f"x{number}"
            else:
                offset = "".join(f" + at{i} * x{number}_stride{i}" for i in axes if i is not None)
                text = f"tl.load(x{number}{offset}, {self._mask(axes)})"
            yield f"v{number} = {_computed(dtype, text)}"

    def _store(self) -> Iterator[str]:
        value = f"v{len(self._expressions) - 1}"
        if self._reduced:
            template, neutral = REDUCTIONS[self._reduction]
            value = f"tl.where({self._mask(self._tile)}, {value}, {neutral})"
            for axis in reversed(self._reduced):
                value = template.format(value, list(self._tile).index(axis))
                yield f"at{axis} = tile{axis} + tl.zeros({(1,) * len(self._tile)}, tl.int64)"
        offset = "".join(f" + at{axis} * result_stride{axis}" for axis in self._axes)
        kept = (axis for axis in self._axes if axis not in self._reduced)
        yield f"tl.store(result{offset}, {value}, {self._mask(kept)})"

    @functools.cached_property
    def _jitted(self) -> Any:
        names = ["result", *(f"{x}{i}" for x in ("result_stride", "size") for i in self._axes)]
        numbers = [f"size{axis}" for axis in self._axes if axis not in self._tile]
        for number, (_, function, _, axes) in enumerate(self._expressions):
            if function is None and axes is None:
                names.append(f"x{number}")
                numbers.append(f"x{number}")
            elif axes is not None:
                names += f"x{number}", *(f"x{number}_stride{i}" for i in axes if i is not None)
        statements = "\n    ".join([*self._positions(), *self._values(), *self._store()])
        # Triton would compile the kernel anew whenever a number happened to be a multiple of 16.
        return source.load(
            f"{source.IMPORTS}\n@triton.jit(do_not_specialize={numbers})\n"
            f"def halfstep_kernel({', '.join(names)}):\n    {statements}\n"
        )

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        dtype, device = self._expressions[-1].dtype, self._device
        result = torch.empty(self.result_shape, dtype=dtype, device=device)
        arguments: list[Any] = [result, *map(result.stride, self._axes), *self._sizes]
        for x, expression in zip(inputs, self._inputs, strict=True):
            if expression.axes is None:
                arguments += x.view(1).tolist()
            else:
                strides = zip(x.stride(), expression.axes, strict=True)
                arguments += [x, *(stride for stride, axis in strides if axis is not None)]
        launching.start(self._jitted, self._programs, device, arguments, _OPTIONS)
        return result
