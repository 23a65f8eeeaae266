"""A gradient that is held in 8 bits, and looks to torch like a tensor of its parameter's dtype.

Adding runs a kernel on the codes, the norm reads them, and scaling touches only the scales. Any
other operation runs on a decoded copy, which is encoded again if the operation wrote to it.
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import torch

from torch_bridge._gradients.stand_in import GradientStandIn, is_alias, written_by
from torch_bridge._routes.packing import Packed


def _add(grad: Any, addend: Any, alpha: Any = 1) -> Any:
    """Autograd calls this for each micro-batch. It reads no attribute of the gradient itself, which
    would go through `__torch_function__`."""
    if not (grad.packed and type(addend) is torch.Tensor and addend.layout == torch.strided):
        return NotImplemented
    if (addend.shape, addend.device, addend.dtype) != grad._facts:
        return NotImplemented
    grad.packed.packer.add(grad.packed, addend, float(alpha))
    return grad


def _scale(operation: Any, grad: Any, factor: Any, **options: Any) -> Any:
    is_tensor = type(factor) is torch.Tensor and factor.numel() == 1
    if options or not (grad.packed and (is_tensor or isinstance(factor, numbers.Real))):
        return NotImplemented
    # In float32, since a factor such as 2 ** -16 may not fit the gradient's own dtype.
    factor = factor.reshape(()).float() if is_tensor else factor
    grad.packed.scales.copy_(operation(grad.packed.scales.float(), factor))
    return grad


def _zero(grad: Any) -> Any:
    if not grad.packed:
        return NotImplemented
    grad.packed.scales.zero_()
    return grad


def _record_stream(grad: Any, stream: Any) -> None:
    grad._whole.codes.record_stream(stream)
    grad._whole.scales.record_stream(stream)


def _unscale(grad: Any, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> Any:
    found_inf.masked_fill_(~grad._whole.scales.isfinite().all(), 1)
    return _scale(torch.mul, grad, inverse_scale)


class PackedGradient(GradientStandIn):
    """A whole gradient, or a view of one. A view has no values of its own: it remembers the `steps`
    that lead to it from the whole, so that a write through it is not lost."""

    operations = GradientStandIn.operations | {
        "add_": _add,
        "mul_": functools.partial(_scale, torch.mul),
        "div_": functools.partial(_scale, torch.div),
        "zero_": _zero,
        "record_stream": _record_stream,
        "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    }

    def __init__(
        self,
        like: torch.Tensor,
        whole: Packed,
        whole_dtype: torch.dtype,
        steps: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = (),
        *,
        device: torch.device,
    ) -> None:
        self._whole, self._whole_dtype, self._steps = whole, whole_dtype, steps
        self.packed, self._facts = None if steps else whole, (like.shape, device, like.dtype)

    @classmethod
    def of(cls, whole: Packed, like: torch.Tensor) -> "PackedGradient":
        """`like` is a contiguous tensor of the gradient's shape, dtype and device."""
        return cls(like, whole, like.dtype, device=like.device)

    def _part_of(self, whole: torch.Tensor) -> torch.Tensor:
        for step in self._steps:
            whole = step(whole)
        return whole

    def decoded(self) -> torch.Tensor:
        return self._part_of(self._whole.decoded(self._whole_dtype))

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.copy_(values)

    # These methods do not go through the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy(force=force)

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.decoded())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.decoded().clone()

    def _views(self, function: Any, args: Any, kwargs: Any) -> Any:
        def view(like: torch.Tensor, *steps: Any) -> "PackedGradient":
            steps = (*self._steps, *steps)
            return PackedGradient(like, self._whole, self._whole_dtype, steps, device=self.device)

        def step(x: torch.Tensor) -> Any:
            return function(x, *args, **kwargs)

        if is_alias(function, (self, *args)):
            return view(self)
        whole = torch.empty(self._whole.codes.shape, dtype=self._whole_dtype, device="meta")
        if torch.is_tensor(found := step(self._part_of(whole))):
            return view(found, step)
        return [view(x, step, lambda parts, i=i: parts[i]) for i, x in enumerate(found)]

    def squares(self) -> float | torch.Tensor | None:
        return self.packed.squares() if self.packed else None

    @classmethod
    def otherwise(cls, function: Any, args: Any, kwargs: Any) -> Any:
        # In inference mode, operations such as `to` and `reshape` arrive whole.
        may_be_whole = torch.is_inference_mode_enabled() and function.namespace == "aten"
        if may_be_whole and (result := function.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if function.is_view and isinstance(args[0], cls):
            return args[0]._views(function, args[1:], kwargs)
        if torch.Tag.inplace_view in function.tags:
            name = function.overloadpacket.__name__
            raise RuntimeError(
                f"{name} cannot reshape a gradient that is held in 8 bits; clone() it"
            )
        return _on_decoded(function, args, kwargs)


def _on_decoded(function: Any, args: Any, kwargs: Any) -> Any:
    wholes: dict[int, torch.Tensor] = {}  # by the id of each `Packed`, so that views share values
    stand_ins: dict[int, PackedGradient] = {}  # by the id of each decoded argument

    def decoded(grad: Any) -> Any:
        if not isinstance(grad, PackedGradient):
            return grad
        if id(grad._whole) not in wholes:
            wholes[id(grad._whole)] = grad._whole.decoded(grad._whole_dtype)
        stand_ins[id(part := grad._part_of(wholes[id(grad._whole)]))] = grad
        return part

    plain, options = jax.tree.map(decoded, (args, kwargs))
    result = function(*plain, **options)
    # The schemas of collectives do not say what they write.
    targets = (args, kwargs) if function.namespace == "c10d" else written_by(function, args, kwargs)
    written = [x for x in jax.tree.leaves(targets) if isinstance(x, PackedGradient)]
    # A collective has only been started.
    for each in jax.tree.leaves(result) if written and "c10d" in function.namespace else ():
        if isinstance(each, torch.ScriptObject):
            each.wait()  # type: ignore[attr-defined]
        elif function.namespace != "c10d":
            torch.ops._c10d_functional.wait_tensor(each)
    for key, whole in {id(x._whole): x._whole for x in written}.items():
        whole.assign(wholes[key])
    return jax.tree.map(lambda x: stand_ins.get(id(x), x), result) if written else result
