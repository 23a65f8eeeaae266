"""Tells cheaply whether the tensors of a step are still those that were checked.

Reading a tensor's attribute from Python is slow beside the launch that it guards.
So types, dtypes, devices, shapes and strides go to the guards of `torch.compile`, which check many
tensors in one call, and only addresses are read here. A weight or moment that has its old address,
in a storage that has not been freed since, still owns all the memory that a launch will touch.
"""

import contextlib
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge import _tensors
from torch_bridge._distributed import dtensor
from torch_bridge._routes.packing import scale_rows, with_codes
from torch_bridge._routes.route import Tensors
from torch_bridge._state.layout import State

_Tensor = torch.Tensor
_ADDRESS = _Tensor.data_ptr
_MOST_KEPT = 1024

UNUSUAL = (AttributeError, KeyError, TypeError, ValueError, RuntimeError, OverflowError)
"""The exceptions that a quick look raises when a state or tensor is not of the usual kind. The full
check then gives a proper error."""


class _SlowGuards:
    """Takes the place of torch's private `TensorGuards`, should a release of torch lack those."""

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
    TensorGuards = _SlowGuards  # type: ignore[assignment, misc]


class TensorListing:
    """Which tensors of some parameters a step touches. `names` are those of each one's moments.
    `wrapped` says whether some are DTensors or packed gradients."""

    def __init__(
        self, names: Sequence[Sequence[str]], wrapped: bool, with_counts: bool = False
    ) -> None:
        entries = [(row, name) for row, keys in enumerate(names) for name in keys]
        entries += [(row, "step") for row in range(len(names)) if with_counts]
        self._rows, self._names = [row for row, _ in entries], [name for _, name in entries]
        self._wrapped = wrapped

    def gather(
        self, grads: list[Any], params: list[Any], states: list[Any]
    ) -> tuple[list[torch.Tensor], list[Any]]:
        """This rank's part of the gradients, the weights, each one's moments, any counts and the
        scales of packed gradients; and how each is spread, if some are DTensors."""
        owners = map(states.__getitem__, self._rows)
        flat = [*grads, *params, *map(operator.getitem, owners, self._names)]
        if self._wrapped:
            return with_codes(list(map(dtensor.local, flat))), list(map(dtensor.distribution, flat))
        return flat, []


def every_fact(flat: list[torch.Tensor], distributions: list[Any]) -> list[Any]:
    """The properties that one parameter's full check depends on, except its gradient's address."""
    return [
        distributions,
        list(map(_ADDRESS, flat[1:])),
        *(
            (x.dtype, x.shape, x.device, _tensors.is_addressable(x), _tensors.fits_its_storage(x))
            for x in flat
        ),
    ]


class ChangeDetector:
    """Notices changes in tensors that have just been checked, without keeping any of them alive."""

    def __init__(
        self, listing: TensorListing, grads: list[Any], params: list[Any], states: list[State]
    ) -> None:
        self._listing, self._rows = listing, len(grads)
        flat, self._distributions = listing.gather(grads, params, states)
        scales = len(scale_rows(list(map(dtensor.local, grads))))
        self._kept, self._has_no_scales = slice(self._rows, len(flat) - scales), not scales
        grads, kept = flat[: self._rows], flat[self._kept]
        self._addresses = tuple(map(_ADDRESS, flat))
        self._kept_addresses = self._addresses[self._kept]
        guards: Any = TensorGuards  # its stub lacks the arguments
        self._guards = guards(*flat, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._grad_bytes = [grad.nbytes for grad in grads]
        self._is_dense = all(map(_tensors.is_addressable, grads))
        self._state_keys = sum(map(len, states))  # a new key may be a moment in torch's form
        self._freed: list[Any] = []
        self._storages = [weakref.ref(x.untyped_storage(), self._freed.append) for x in kept]

    def _have_their_memory(self, grads: list[torch.Tensor]) -> bool:
        if not self._is_dense or any(map(_Tensor.storage_offset, grads)):
            return all(map(_tensors.fits_its_storage, grads))
        room = map(torch.UntypedStorage.nbytes, map(_Tensor.untyped_storage, grads))
        return all(map(operator.le, self._grad_bytes, room))

    def if_unchanged(
        self, grads: list[Any], params: list[Any], states: list[Any]
    ) -> Tensors | None:
        """The step's tensors, or None if anything has changed but the gradients' addresses."""
        flat, distributions = self._listing.gather(grads, params, states)
        if self._freed or distributions != self._distributions or not self._guards.check(*flat):
            return None
        if sum(map(len, states)) != self._state_keys:
            return None
        if (addresses := tuple(map(_ADDRESS, flat))) != self._addresses:
            has_moved = addresses[self._kept] != self._kept_addresses
            if has_moved or not self._have_their_memory(flat[: self._rows]):
                return None
            self._addresses = addresses
        return Tensors(flat, self._addresses, self._has_no_scales)


class CheckCache:
    """Keeps what the check of some parameters has found, until an `outline` of their settings or
    one of their tensors changes."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[Any, ChangeDetector, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckCache, ()

    def get(self, key: Any, outline: Any, grads: Any, params: Any, states: Any) -> Any:
        if (known := self._known.get(key)) and known[0] == outline:
            with contextlib.suppress(*UNUSUAL):
                are_counts = all(type(x["step"]) is int and x["step"] >= 0 for x in states)
                if are_counts and known[1].if_unchanged(grads, params, states):
                    return known[2]
        return None

    def put(
        self, key: Any, outline: Any, grads: Any, params: Any, states: Any, names: Any, found: Any
    ) -> None:
        if len(self._known) >= _MOST_KEPT:  # as when each pass uses other parameters
            self._known.clear()
        listing = TensorListing(names, any(type(grad) is not _Tensor for grad in grads))
        self._known[key] = outline, ChangeDetector(listing, grads, params, states), found
