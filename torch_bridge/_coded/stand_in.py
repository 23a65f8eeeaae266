"""A tensor with no memory of its own, all of whose operations come to Python."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch

from torch_bridge._uncompiled import uncompiled

_SINGLE_FORMS = {"norm": "linalg_vector_norm", "powsum": "linalg__powsum"}


def is_alias(function: Any, args: Any) -> bool:
    """Whether the operation returns its argument as it is. DTensor and `.data` use these."""
    aliases = (
        torch.ops.aten.detach.default,
        torch.ops.aten.alias.default,
        torch.ops.aten.view.default,
    )
    return function in aliases and (len(args) == 1 or tuple(args[1]) == args[0].shape)


@functools.cache
def _written(func: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that it writes."""
    pairs = enumerate(func._schema.arguments)
    return tuple((i, x.name) for i, x in pairs if x.alias_info and x.alias_info.is_write)


def written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in _written(func)]


def _sum_of_squares(
    finish: Any, grad: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    is_euclidean = ord == 2 and not keepdim and len(dim or grad.shape) == grad.ndim
    if not is_euclidean or "out" in options or (squares := grad.squares()) is None:
        return NotImplemented
    wide = torch.promote_types(grad.dtype, torch.float32)
    squares = torch.as_tensor(squares, dtype=wide, device=grad.device)
    return finish(squares).to(options.get("dtype") or grad.dtype)


NORMS: dict[str, Callable[..., Any]] = {
    "linalg_vector_norm": functools.partial(_sum_of_squares, torch.sqrt),
    "linalg__powsum": functools.partial(_sum_of_squares, torch.clone),  # DTensor's
}
"""For a stand-in whose method `squares` gives the sum of its squares, or else None."""


class StandIn(torch.Tensor):
    """A subclass has a table of the operations that it implements."""

    # By name. Each takes the stand-in first, and may return NotImplemented.
    operations: ClassVar[dict[str, Callable[..., Any]]]

    def __new__(cls, like: torch.Tensor, *_: Any, device: Any = None) -> Any:
        layout = like.shape, like.stride(), like.storage_offset()
        return torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=like.dtype, device=device or like.device
        )

    @classmethod
    def otherwise(cls, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operation that the table does not take."""
        raise NotImplementedError

    @classmethod
    def _from_table(cls, name: str, args: Any, kwargs: Any) -> Any:
        operation = cls.operations.get(name) if type(args[0]) is cls else None
        return operation(*args, **kwargs) if operation else NotImplemented

    @classmethod
    def _one_by_one(cls, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Runs an operation on lists for one entry at a time, so that at most one is decoded."""
        single = _SINGLE_FORMS.get(name := name.removeprefix("_foreach_"), name)
        results = []
        for i in range(len(args[0])):
            own, options = [x[i] if isinstance(x, list | tuple) else x for x in args], kwargs
            if name in _SINGLE_FORMS and len(own) > 2:
                own, options = own[:2], {"dtype": own[2]}
            if (result := cls._from_table(single, own, options)) is NotImplemented:
                lists = [x[i : i + 1] if isinstance(x, list | tuple) else x for x in args]
                result = (cls.otherwise(function, lists, kwargs) or [None])[0]
            results.append(result)
        return results if function._schema.returns else None

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch._has_compatible_shallow_copy_type:
            return False  # so that `Module.to` replaces the gradient, and does not assign its data
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    @uncompiled  # since compiling these frames would drop the launches
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if "_foreach_" in name:
            return cls._one_by_one(function, name, args, kwargs)
        result = cls._from_table(name, args, kwargs)
        return cls.otherwise(function, args, kwargs) if result is NotImplemented else result

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(f"a {type(self).__name__} has no address of its own; use its clone()")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BufferError(f"a {type(self).__name__} has no memory to share; export its clone()")
