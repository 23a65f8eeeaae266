"""Tells cheaply whether the tensors of a step are still those that were checked.

Reading a tensor's attribute from Python is slow beside the launch that it guards.
So types, dtypes, devices, shapes and strides go to the guards of `torch.compile`, which check many
tensors in one call, and only addresses are read here. A weight or moment that has its old address,
in a storage that has not been freed since, still owns all the memory that a launch will touch.
"""

import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_bridge import _tensors
from torch_bridge._distributed import dtensor
from torch_bridge._routes.packing import scale_rows, with_codes
from torch_bridge._routes.route import Tensors

_Tensor = torch.Tensor
_ADDRESS = _Tensor.data_ptr

CHANGED = (AttributeError, KeyError, TypeError, ValueError, RuntimeError, OverflowError)
"""What a quick look raises at a state or tensor that is not as it was. The full check then takes up
the change, or gives a proper error."""


class PlainGuards:
    """Slower than torch's private `TensorGuards`, which a release may lack. Unlike those, these do
    not take a change of mode, such as autocast, for a change of the tensors."""

    def __init__(self, *tensors: torch.Tensor, **_: Any) -> None:
        self._facts = self._facts_of(tensors)

    @staticmethod
    def _facts_of(tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [
            (type(x), x.dtype, x.device, x.shape, x.stride(), _tensors.is_addressable(x))
            for x in tensors
        ]

    def check(self, *tensors: torch.Tensor) -> bool:
        return self._facts_of(tensors) == self._facts


try:
    from torch._C._dynamo.guards import TensorGuards
except ImportError:
    TensorGuards = PlainGuards  # type: ignore[assignment, misc]


class Active(NamedTuple):
    """The parameters that take a step. A parameter's number among them is its row."""

    positions: Sequence[int]  # among all of the optimizer's
    grads: list[Any]
    params: list[Any]
    states: list[Any]


class ChangeDetector:
    """Notices changes in tensors that have just been checked, without keeping any of them alive."""

    def __init__(
        self,
        active: Active,
        names: Sequence[Sequence[str]],
        counts: bool = False,
        guards: Any = TensorGuards,
    ) -> None:
        """`names` has, for each parameter, the keys in its state of the tensors to watch. With
        `counts`, "step" is such a tensor too."""
        entries = [(row, key) for row, keys in enumerate(names) for key in keys]
        entries += [(row, "step") for row in range(len(names)) if counts]
        self._owners, self._names = [row for row, _ in entries], [key for _, key in entries]
        self._rows = len(names)
        self._is_wrapped = not dtensor.PLAIN.issuperset(map(type, (*active.grads, *active.params)))
        self._is_sharded = any(map(dtensor.is_sharded, active.grads))
        flat, self._distributions = self.gather(active)
        scales = len(scale_rows(list(map(dtensor.local, active.grads))))
        self._kept, self._has_no_scales = slice(self._rows, len(flat) - scales), not scales
        grads, kept = flat[: self._rows], flat[self._kept]
        self._addresses = tuple(map(_ADDRESS, flat))
        self._kept_addresses = self._addresses[self._kept]
        self._guards = guards(*flat, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._grad_bytes = [grad.nbytes for grad in grads]
        self._is_dense = all(map(_tensors.is_addressable, grads))
        self._state_keys = sum(map(len, active.states))  # a new key may be a moment in torch's form
        self._freed: list[Any] = []
        self._storages = [weakref.ref(x.untyped_storage(), self._freed.append) for x in kept]

    def gather(self, active: Active) -> tuple[list[torch.Tensor], list[Any]]:
        """This rank's part of the gradients, the weights, the named tensors and the scales of
        coded ones; and how each is sharded, if some are DTensors."""
        _, grads, params, states = active
        owners = map(states.__getitem__, self._owners)
        flat = [*grads, *params, *map(operator.getitem, owners, self._names)]
        if self._is_sharded:
            return with_codes(list(map(dtensor.local, flat))), list(map(dtensor.distribution, flat))
        return with_codes(flat) if self._is_wrapped else flat, []

    def _have_their_memory(self, grads: list[torch.Tensor]) -> bool:
        if not self._is_dense or any(map(_Tensor.storage_offset, grads)):
            return all(map(_tensors.fits_its_storage, grads))
        room = map(torch.UntypedStorage.nbytes, map(_Tensor.untyped_storage, grads))
        return all(map(operator.le, self._grad_bytes, room))

    def tensors(self, active: Active) -> Tensors:
        """The step's tensors. Raises one of `CHANGED` if anything has changed but the gradients'
        addresses."""
        flat, distributions = self.gather(active)
        if self._freed or distributions != self._distributions or not self._guards.check(*flat):
            raise ValueError("a tensor has changed")
        if sum(map(len, active.states)) != self._state_keys:
            raise ValueError("a state has other keys")
        if (addresses := tuple(map(_ADDRESS, flat))) != self._addresses:
            has_moved = addresses[self._kept] != self._kept_addresses
            if has_moved or not self._have_their_memory(flat[: self._rows]):
                raise ValueError("a tensor has other memory")
            self._addresses = addresses
        return Tensors(flat, self._addresses, self._has_no_scales)
