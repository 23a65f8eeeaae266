"""A gradient that looks like any other to torch, but that halfstep does the adding for."""

from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

_ALIASES = (aten.detach.default, aten.alias.default, aten.view.default)
_READS_OF_DDP = {aten.mul.out: 0, aten.copy_.default: 1}  # with the place of the gradient


class Owner(Protocol):
    """The sum that a stored gradient holds."""

    def add(self, values: torch.Tensor, addend: torch.Tensor, alpha: float) -> None: ...

    def note_reduction(self, values: torch.Tensor) -> None:
        """DDP may be copying the sum into its bucket, to average it over the ranks."""

    def restart(self) -> None: ...


class GradientStandIn(torch.Tensor):
    """A tensor with a gradient's shape and dtype and no memory, all of whose operations come to
    `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: torch.Tensor, *_: Any, device: Any = None) -> Any:
        return torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device or like.device
        )


def is_alias(function: Any, args: Any) -> bool:
    """Whether the operation returns its argument as it is. DTensor and `.data` use these."""
    return function in _ALIASES and (len(args) == 1 or tuple(args[1]) == args[0].shape)


class ReadableStandIn(GradientStandIn):
    """Gives the methods that do not go through the dispatcher an ordinary tensor to work on."""

    held: torch.Tensor

    def numpy(self, *, force: bool = False) -> Any:
        return self.held.numpy(force=force)

    def tolist(self) -> Any:
        return self.held.tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.held)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.held.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.held.clone()


class StoredGradient(ReadableStandIn):
    """Autograd and FSDP2 add a micro-batch with `add_`, which goes to the owner. Every other
    operation runs on `held`, the ordinary tensor that holds the sum."""

    def __init__(self, values: torch.Tensor, owner: Owner) -> None:
        self.held, self.owner = values, owner

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if isinstance(args[0], cls) else None
        if first is not None and is_alias(function, args):
            return cls(first.held, first.owner)
        plain, options = tree_map_only(cls, lambda x: x.held, (args, kwargs or {}))
        if function is aten.add_.Tensor and first is not None and is_like(*plain):
            first.owner.add(plain[0], plain[1], options.get("alpha", 1))
            return first
        if function is aten.zero_.default and first is not None:
            first.owner.restart()
        if function in _READS_OF_DDP and isinstance(read := args[_READS_OF_DDP[function]], cls):
            read.owner.note_reduction(read.held)
        return function(*plain, **options)

    def data_ptr(self) -> int:
        return self.held.data_ptr()


def is_like(values: torch.Tensor, addend: Any) -> bool:
    return (
        type(addend) is torch.Tensor
        and (addend.shape, addend.device) == (values.shape, values.device)
        and (addend.dtype, addend.layout) == (values.dtype, torch.strided)
    )
