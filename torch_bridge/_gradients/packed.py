"""A gradient that is held in 8 bits, and looks to torch like a tensor of its parameter's dtype.

Adding runs a kernel on the codes, the norm reads them, and scaling touches only the scales. Any
other operation runs on a decoded copy, which is encoded again if the operation wrote to it.
"""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torch_bridge._gradients.stand_in import GradientStandIn, is_alias
from torch_bridge._routes.packing import Packed

aten = torch.ops.aten

_ADD = aten.add_.Tensor  # which autograd calls for each micro-batch
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default


class PackedGradient(GradientStandIn):
    """A whole gradient, or a view of one. A view has no values of its own: it remembers the `steps`
    that lead to it from the whole, so that a write through it is not lost."""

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
        self.packed = None if steps else whole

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

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch._has_compatible_shallow_copy_type:
            return False  # so that `Module.to` replaces the gradient, and does not assign its data
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    @torch.compiler.disable  # which would otherwise compile these frames, and drop the launches
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is _ADD and type(grad := args[0]) is cls and _is_like(grad, args[1]):
            grad._whole.add(args[1], float(kwargs.get("alpha", 1)) if kwargs else 1.0)
            return grad
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name.startswith("_foreach_") or function is _UNSCALE:
            return _one_by_one(function, name, args, kwargs)
        if (result := _shortcut(name, args, kwargs)) is not NotImplemented:
            return result
        # In inference mode, operations such as `to` and `reshape` arrive whole.
        if torch.is_inference_mode_enabled() and function.namespace == "aten":
            result = function.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if function.is_view and isinstance(args[0], cls):
            return args[0]._views(function, args[1:], kwargs)
        if torch.Tag.inplace_view in function.tags:
            raise RuntimeError(
                f"{name} cannot reshape a gradient that is held in 8 bits; clone() it"
            )
        return _on_decoded(function, args, kwargs)


def _is_one_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) or (type(x) is torch.Tensor and x.numel() == 1)


def _is_like(grad: PackedGradient, addend: Any) -> bool:
    """Each attribute of the gradient itself would be read through `__torch_function__`."""
    codes = grad._whole.codes
    return (
        grad.packed is not None
        and type(addend) is torch.Tensor
        and (addend.shape, addend.device) == (codes.shape, codes.device)
        and (addend.dtype, addend.layout) == (grad._whole_dtype, torch.strided)
    )


def _shortcut(name: str, args: Any, kwargs: Any) -> Any:
    """The result of an operation that needs no decoding. Otherwise NotImplemented."""
    grad, *others = args
    if not (isinstance(grad, PackedGradient) and (packed := grad.packed)):
        return NotImplemented
    if name in ("linalg_vector_norm", "linalg__powsum"):  # DTensor sums the latter over the ranks
        defaults: list[Any] = [2, None, False]
        order, axes, keeps_axes = others + defaults[len(others) :]
        if order != 2 or keeps_axes or len(axes or grad.shape) < grad.ndim or "out" in kwargs:
            return NotImplemented
        total = packed.squares() if name == "linalg__powsum" else packed.squares().sqrt()
        return total.to(kwargs.get("dtype") or grad.dtype)
    if name == "add_" and _is_like(grad, others[0]):  # as a part of `_foreach_add_`
        packed.add(others[0], float(kwargs.get("alpha", 1)))
    elif name in ("mul_", "div_") and _is_one_number(factor := others[0]) and not kwargs:
        # In float32, since a factor such as 2 ** -16 may not fit the gradient's own dtype.
        factor = factor.reshape(()).float() if torch.is_tensor(factor) else factor
        packed.scales.copy_(getattr(packed.scales.float(), name)(factor))
    elif name == "zero_":
        packed.scales.zero_()
    elif name == "record_stream":
        packed.codes.record_stream(*others)
        packed.scales.record_stream(*others)
        return None
    elif name == "_amp_foreach_non_finite_check_and_unscale_":
        found_inf, inverse_scale = others
        found_inf.masked_fill_(~packed.scales.isfinite().all(), 1)
        return _shortcut("mul_", (grad, inverse_scale), {})
    else:
        return NotImplemented
    return grad


def _one_by_one(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Runs an operation on lists for one entry at a time, so that at most one is decoded."""
    single = name.removeprefix("_foreach_")
    single = {"norm": "linalg_vector_norm", "powsum": "linalg__powsum"}.get(single, single)
    results = []
    for i in range(len(args[0])):
        own, options = [x[i] if isinstance(x, list | tuple) else x for x in args], kwargs
        if single.startswith("linalg") and len(own) > 2:
            own, options = own[:2], {"dtype": own[2]}
        if (result := _shortcut(single, own, options)) is NotImplemented:
            lists = [x[i : i + 1] if isinstance(x, list | tuple) else x for x in args]
            result = (_on_decoded(function, lists, kwargs) or [None])[0]
        results.append(result)
    return results if function._schema.returns else None


def _written(function: Any, args: Any, kwargs: Any) -> list[Any]:
    if function.namespace == "c10d":  # whose schemas do not say
        return tree_leaves((args, kwargs))
    schema = function._schema.arguments
    given = dict(zip((x.name for x in schema), args, strict=False)) | kwargs
    return tree_leaves(
        [given.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]
    )


def _on_decoded(function: Any, args: Any, kwargs: Any) -> Any:
    wholes: dict[int, torch.Tensor] = {}  # by the id of each `Packed`, so that views share values
    stand_ins: dict[int, PackedGradient] = {}  # by the id of each decoded argument

    def decoded(grad: PackedGradient) -> torch.Tensor:
        if id(grad._whole) not in wholes:
            wholes[id(grad._whole)] = grad._whole.decoded(grad._whole_dtype)
        stand_ins[id(part := grad._part_of(wholes[id(grad._whole)]))] = grad
        return part

    plain, options = tree_map_only(PackedGradient, decoded, (args, kwargs))
    result = function(*plain, **options)
    written = [x for x in _written(function, args, kwargs) if isinstance(x, PackedGradient)]
    # A collective has only been started.
    for each in tree_leaves(result) if written and "c10d" in function.namespace else ():
        if isinstance(each, torch.ScriptObject):
            each.wait()  # type: ignore[attr-defined]
        elif function.namespace != "c10d":
            torch.ops._c10d_functional.wait_tensor(each)
    for key, whole in {id(x._whole): x._whole for x in written}.items():
        whole.assign(wholes[key])
    return tree_map(lambda x: stand_ins.get(id(x), x), result) if written else result
