"""Tells cheaply whether the tensors of a step are still those that were checked.

Each fact is read over all tensors in one `map`, and as few are read as safety allows. A weight or
moment that has its old address, in a storage that has not been freed since, still owns all the
memory that a launch will touch. Gradients are new at every step, so more is read of them.
"""

import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_bridge import _tensors
from torch_bridge._distributed import dtensor
from torch_bridge._state.layout import State

_DTYPE, _STEP = operator.attrgetter("dtype"), operator.itemgetter("step")
_Tensor = torch.Tensor


class Gathered(NamedTuple):
    """Some parameters' tensors, as this rank holds them."""

    flat: list[torch.Tensor]  # the gradients, the weights, each one's moments, and any counts
    rows: int
    buffer_ids: list[int]
    spreads: list[Any]  # of every tensor, if some are DTensors


def gather(
    grads: list[Any],
    params: list[Any],
    states: list[State],
    names: Sequence[Sequence[str]],
    sharded: bool,
    with_counts: bool = False,
) -> Gathered:
    buffers = [state[name] for state, keys in zip(states, names, strict=True) for name in keys]
    if with_counts:
        buffers += map(_STEP, states)
    flat, ids = grads + params + buffers, list(map(id, buffers))
    if sharded:
        return Gathered(
            list(map(dtensor.local, flat)), len(grads), ids, list(map(dtensor.spread, flat))
        )
    return Gathered(flat, len(grads), ids, [])


def every_fact(seen: Gathered) -> list[Any]:
    """All that a full check rests on, but where the gradients lie."""
    return [
        seen.spreads,
        list(map(_Tensor.data_ptr, seen.flat[seen.rows :])),
        *(
            (x.dtype, x.shape, x.device, _tensors.is_addressable(x), _tensors.fits_its_storage(x))
            for x in seen.flat
        ),
    ]


def _at_each_step(seen: Gathered) -> list[Any]:
    flat, rows = seen.flat, seen.rows
    grads = flat[:rows]
    return [
        seen.buffer_ids,
        seen.spreads,
        list(map(_Tensor.data_ptr, flat[rows:])),
        list(map(_Tensor.is_contiguous, flat)),
        list(map(_DTYPE, grads)),
        list(map(_Tensor.numel, flat[: 2 * rows])),
        list(map(_Tensor.is_neg, grads)),
    ]


class Watch:
    """For tensors that have just been checked. It keeps none of them alive."""

    def __init__(self, seen: Gathered) -> None:
        grads, kept = seen.flat[: seen.rows], seen.flat[seen.rows :]
        self.addresses = np.array(list(map(_Tensor.data_ptr, seen.flat)), np.int64)
        self._facts = _at_each_step(seen)
        self._grad_addresses = self.addresses[: seen.rows].tolist()
        self._grad_devices = list(map(_Tensor.get_device, grads))
        self._grad_bytes = [grad.nbytes for grad in grads]
        self._is_dense = all(map(_tensors.is_addressable, grads))
        self._freed: list[Any] = []
        self._storages = [weakref.ref(x.untyped_storage(), self._freed.append) for x in kept]

    def _have_their_memory(self, grads: list[torch.Tensor], addresses: list[int]) -> bool:
        if list(map(_Tensor.get_device, grads)) != self._grad_devices or list(
            map(bool, addresses)
        ) != list(map(bool, self._grad_addresses)):
            return False
        if not self._is_dense or any(map(_Tensor.storage_offset, grads)):
            return all(map(_tensors.fits_its_storage, grads))
        room = map(torch.UntypedStorage.nbytes, map(_Tensor.untyped_storage, grads))
        return all(map(operator.le, self._grad_bytes, room))

    def sees_no_change(self, seen: Gathered) -> bool:
        """If so, `addresses` has also taken up where the gradients now lie."""
        if self._freed or _at_each_step(seen) != self._facts:
            return False
        grads = seen.flat[: seen.rows]
        if (addresses := list(map(_Tensor.data_ptr, grads))) != self._grad_addresses:
            if not self._have_their_memory(grads, addresses):
                return False
            self.addresses[: seen.rows] = self._grad_addresses = addresses
        return True
