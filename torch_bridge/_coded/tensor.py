"""A tensor that is held as codes and scales.

A view has no values of its own. It has the same codes, and its shape, strides and offset say which
part of them it stands for. So a write through it is not lost, and autograd can save it at no cost.
An operation that the subclass's table lacks runs on a decoded copy, which is encoded again if the
operation wrote to it.
"""

from typing import Any, Protocol

import jax
import torch

from kernels_pallas.formats.coded import Format
from torch_bridge._coded.stand_in import StandIn, is_alias, written_by


class Codes(Protocol):
    """What holds the values of a whole tensor."""

    @property
    def codes(self) -> torch.Tensor: ...

    @property
    def scales(self) -> torch.Tensor: ...

    @property
    def format(self) -> Format: ...

    def decoded(self) -> torch.Tensor:
        """A contiguous copy of the values."""

    def assign(self, values: torch.Tensor) -> None: ...


class CodedTensor(StandIn):
    """`packed` has the `Codes` of just this tensor, or None if it is a view that has none."""

    packed: Any

    def __init__(self, like: torch.Tensor, whole: Any, *, device: Any = None) -> None:
        """`like` has the shape, strides, offset and dtype."""
        self._whole = whole

    def _part_of(self, whole: torch.Tensor, start: int = 0) -> torch.Tensor:
        """`whole` has the decoded values from element `start` on."""
        values = whole.view(-1).view(self.dtype) if whole.dtype != self.dtype else whole
        return values.as_strided(self.shape, self.stride(), self.storage_offset() - start)

    def decoded(self) -> torch.Tensor:
        return self._part_of(self._whole.decoded())

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self._replace_data(values)

    def _replace_data(self, values: torch.Tensor) -> None:
        self.copy_(values)

    # These methods do not go through the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy(force=force)

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def _views(self, function: Any, args: Any, kwargs: Any) -> Any:
        def view(like: torch.Tensor) -> CodedTensor:
            return type(self)(like, self._whole, device=self.device)

        if is_alias(function, (self, *args)):
            return view(self)
        room = self._whole.codes.numel() * torch.float64.itemsize  # enough for any dtype
        like = torch.empty(room, dtype=self.dtype, device="meta")
        like = like.as_strided(self.shape, self.stride(), self.storage_offset())
        found = function(like, *args, **kwargs)
        return view(found) if torch.is_tensor(found) else list(map(view, found))

    @classmethod
    def otherwise(cls, function: Any, args: Any, kwargs: Any) -> Any:
        # In inference mode, and inside a dispatch mode, `to`, `reshape` and the like arrive whole.
        if function.namespace == "aten":
            result = function.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if function.is_view and isinstance(args[0], CodedTensor):
            # A view must be of its base's kind, whatever the mode in which it is taken.
            with torch.inference_mode(args[0].is_inference()):
                return args[0]._views(function, args[1:], kwargs)
        if torch.Tag.inplace_view in function.tags:
            name = function.overloadpacket.__name__
            raise RuntimeError(f"{name} cannot reshape a tensor that is held in 8 bits; clone() it")
        # The schemas of collectives do not say what they write.
        is_collective = function.namespace == "c10d"
        targets = (args, kwargs) if is_collective else written_by(function, args, kwargs)
        if written := [x for x in jax.tree.leaves(targets) if isinstance(x, CodedTensor)]:
            return _write(function, args, kwargs, written)
        args, kwargs = jax.tree.map(
            lambda x: x.decoded() if isinstance(x, CodedTensor) else x, (args, kwargs)
        )
        return function(*args, **kwargs)


def _write(function: Any, args: Any, kwargs: Any, written: list[CodedTensor]) -> Any:
    wholes: dict[int, torch.Tensor] = {}  # by the id of each `Codes`, so that views share values
    stand_ins: dict[int, CodedTensor] = {}  # by the id of each decoded argument

    def decoded(x: Any) -> Any:
        if not isinstance(x, CodedTensor):
            return x
        if id(x._whole) not in wholes:
            wholes[id(x._whole)] = x._whole.decoded()
        stand_ins[id(part := x._part_of(wholes[id(x._whole)]))] = x
        return part

    plain, options = jax.tree.map(decoded, (args, kwargs))
    result = function(*plain, **options)
    # A collective has only been started.
    for each in jax.tree.leaves(result) if "c10d" in function.namespace else ():
        if isinstance(each, torch.ScriptObject):
            each.wait()  # type: ignore[attr-defined]
        elif function.namespace != "c10d":
            torch.ops._c10d_functional.wait_tensor(each)
    for key, whole in {id(x._whole): x._whole for x in written}.items():
        whole.assign(wholes[key])
    return jax.tree.map(lambda x: stand_ins.get(id(x), x), result)
