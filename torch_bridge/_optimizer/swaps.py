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

from kernels_pallas.formats.coded import FORMATS
from torch_bridge._gradients.hooks import when_freed
from torch_bridge._state.layout import Group, is_unused
from torch_bridge._state.settings import FOR_ALL_GROUPS

DEEPSPEED_FLAGS = ("bf16_master_weights_and_grads", "bf16_optimizer_states")
DEEPSPEED_CURE = "set {} and {} in the 'bf16' section of its configuration".format(*DEEPSPEED_FLAGS)


def _follow(reference: weakref.ref[Any]) -> None:
    """A group has other parameters now, whose gradients must be watched."""
    if (optimizer := reference()) is not None:
        optimizer._sums.follow()


class ParameterList(list[torch.Tensor]):
    """A group's "params". A replaced parameter that never took a step loses its state at once."""

    def __init__(
        self, params: Iterable[torch.Tensor], optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        super().__init__(params)
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)
        if self._optimizer:
            when_freed(self, _follow, self._optimizer)

    def __setitem__(self, index: Any, new: Any) -> None:
        old = self[index]
        super().__setitem__(index, new)
        optimizer = self._optimizer() if self._optimizer else None
        if optimizer is None or isinstance(index, slice) or new is old:
            return
        optimizer._sums.follow()  # type: ignore[attr-defined]
        if old in optimizer.state and is_unused(optimizer.state[old]):
            del optimizer.state[old]
            # Given no state at all, torch.distributed.checkpoint would make it by taking a step.
            optimizer.state.setdefault(new, {"step": 0})

    def append(self, param: torch.Tensor) -> None:
        self.extend([param])

    def extend(self, params: Iterable[torch.Tensor]) -> None:
        super().extend(params)
        if self._optimizer:
            _follow(self._optimizer)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


def are_flattened(replaced: list[torch.Tensor], groups: list[Group]) -> bool:
    """Whether each group now holds one flat partition in their place, as under DeepSpeed's ZeRO."""
    is_flat = ([param.ndim for param in group["params"]] in ([], [1]) for group in groups)
    return any(old.ndim > 1 for old in replaced) and all(is_flat)


def warn_if_widened(replaced: list[torch.Tensor], groups: list[Group]) -> None:
    trained = (param for group in groups for param in group["params"] if param.requires_grad)
    if any(old.itemsize == 2 for old in replaced) and {p.itemsize for p in trained} == {4}:
        cause = "Accelerate does that for FSDP2 with mixed precision: pass mixed_precision='no'"
        if are_flattened(replaced, groups):
            cause = f"DeepSpeed does that unless you {DEEPSPEED_CURE}"
        warnings.warn(
            "halfstep's 16-bit parameters were replaced by float32 ones, so no memory is saved. "
            f"{cause}.",
            stacklevel=2,
        )


def refuse_what_needs_shapes(settings: Group, whole_matrices: str | None) -> None:
    """Raises if a flat partition of the parameters cannot honour these settings. `whole_matrices`
    names the optimizer, if its algorithm needs them."""
    names = ["grad_dtype", "factored", *FOR_ALL_GROUPS]
    names += ["state_dtype"] * (settings.get("state_dtype") in FORMATS)
    needs = [f"{name}={settings[name]!r}" for name in names if settings.get(name)]
    if fault := whole_matrices or ", ".join(needs):
        raise ValueError(
            f"{fault} cannot work on DeepSpeed's flat partitions, which hide each weight's shape "
            "and the other ranks' gradients; leave it out, and clip with DeepSpeed's "
            "gradient_clipping, or shard the model with FSDP2"
        )


# To JAX a subclass of list would be a leaf.
_node: Any = ParameterList
jax.tree_util.register_pytree_node(_node, lambda x: (list(x), None), lambda _, x: list(x))
