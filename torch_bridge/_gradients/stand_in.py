"""What the two tensors that can stand in `.grad` share: a packed gradient, and a spent one."""

from typing import Any, NoReturn

import torch

aten = torch.ops.aten

_ALIASES = (aten.detach.default, aten.alias.default, aten.view.default)


class GradientStandIn(torch.Tensor):
    """A tensor with a gradient's shape and dtype and no memory, all of whose operations come to
    `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: torch.Tensor, *_: Any, device: Any = None) -> Any:
        return torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device or like.device
        )

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(f"a {type(self).__name__} has no address of its own; use its clone()")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BufferError(f"a {type(self).__name__} has no memory to share; export its clone()")


def is_alias(function: Any, args: Any) -> bool:
    """Whether the operation returns its argument as it is. DTensor and `.data` use these."""
    return function in _ALIASES and (len(args) == 1 or tuple(args[1]) == args[0].shape)
