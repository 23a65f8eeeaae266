"""Notices a parameter being replaced in its group.

Accelerate does that before it shards a model, so that the whole weights can be freed. An
optimizer's state would keep them alive, and their whole moments too, into the first backward pass.
"""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import torch

from torch_bridge._state.layout import Group, is_unused


class ParameterList(list[torch.Tensor]):
    """A group's "params". A replaced parameter that never took a step loses its state at once."""

    def __init__(
        self, params: Iterable[torch.Tensor], optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        super().__init__(params)
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)

    def __setitem__(self, index: Any, new: Any) -> None:
        old = self[index]
        super().__setitem__(index, new)
        optimizer = self._optimizer() if self._optimizer else None
        if optimizer is None or isinstance(index, slice) or new is old:
            return
        optimizer._sums.follow_at_next_forward()  # type: ignore[attr-defined]
        if old in optimizer.state and is_unused(optimizer.state[old]):
            del optimizer.state[old]
            # Given no state at all, torch.distributed.checkpoint would make it by taking a step.
            optimizer.state.setdefault(new, {"step": 0})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


def warn_if_widened(replaced: list[torch.Tensor], groups: list[Group]) -> None:
    trained = (param for group in groups for param in group["params"] if param.requires_grad)
    if any(old.itemsize == 2 for old in replaced) and {p.itemsize for p in trained} == {4}:
        warnings.warn(
            "halfstep's 16-bit parameters were replaced by float32 ones, so no memory is saved. "
            "Accelerate does that for FSDP2 with mixed precision: pass mixed_precision='no'.",
            stacklevel=2,
        )


# To JAX a subclass of list would be a leaf.
_node: Any = ParameterList
jax.tree_util.register_pytree_node(_node, lambda x: (list(x), None), lambda _, x: list(x))
