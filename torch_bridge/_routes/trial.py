"""Tries a GPU route on a small step, while there is still time to choose the next."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
import torch

from kernels_pallas.elementwise import printer
from kernels_pallas.elementwise.body import Operands, Step, dtypes_of
from kernels_pallas.elementwise.evaluator import evaluate
from kernels_pallas.formats.int8 import GROUP
from kernels_pallas.rules.adam import Adam
from torch_bridge._distributed import agreement
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes.devices import refuse_in_capture
from torch_bridge._routes.route import Launch, Member, Route, StepValues, Tensors, Work
from torch_bridge._tensors import torch_dtype

_BODY = Step(Adam("decoupled"))
_CODECS = _BODY.rule.int8.codecs
_SIZES, _COUNTS = (2048, 1101), (0, 7)
_NUMBERS, _SEED = (0.01, 0.1, 0.9, 0.99, 1e-8, 0.5), (1, 2)
_LEAST_SHARE = 0.99  # a GPU's approximate root and division move a few roundings

Prepare = Callable[[Work, Sequence[Member]], Launch]
_Route = TypeVar("_Route", bound=Route)

faults: dict[tuple[str, torch.device], str] = {}
"""Why a route was passed over on a device."""


def _aligned(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """At a multiple of 256 bytes, which a GPU's allocator gives unasked and a CPU's does not."""
    room = torch.empty(len(values) + 256, dtype=torch_dtype(values.dtype), device=device)
    start = -room.data_ptr() % 256 // room.itemsize
    return room[start : start + len(values)].copy_(torch.from_numpy(values.astype(np.float32)))


def _on_device(prepare: Prepare, device: torch.device, leaves: list[Operands]) -> np.ndarray:
    flat = [_aligned(values, device) for leaf in leaves for values in leaf.flat]
    numbers = iter(range(len(flat)))
    members = [
        Member(row, row, 0, leaf.source.size, Place(()), leaf.map(lambda _: next(numbers)))
        for row, leaf in enumerate(leaves)
    ]
    step = StepValues(
        np.array([_NUMBERS]), np.array([_SEED], np.uint32), np.array(_COUNTS), np.zeros(2, bool)
    )
    tensors = Tensors(flat, np.array([x.data_ptr() for x in flat]))
    prepare(Work(_BODY, device, dtypes_of(leaves[0]).map(torch_dtype)), members)(step, tensors)
    results = [x.float() for member in members for x in tensors.of(member).kept.flat]
    return torch.cat(results).cpu().numpy()


def _on_host(leaves: list[Operands]) -> np.ndarray:
    preparation = printer.trace_preparation(_BODY)
    element = printer.trace_element(_BODY, dtypes_of(leaves[0]))
    results: list[np.ndarray] = []
    for position, (count, leaf) in enumerate(zip(_COUNTS, leaves, strict=True)):
        derived = evaluate(preparation, *_NUMBERS, *_SEED, count, 0, position)
        rows = len(leaf.scales[0]) if leaf.scales else 1
        arrays = (x.reshape(rows, -1) for x in (np.arange(leaf.source.size), *leaf.flat))
        results += map(np.ravel, evaluate(element, *derived, 0, 0, *arrays))
    return np.concatenate(results, dtype=np.float32)


def _leaf(size: int, int8: bool) -> Operands:
    grad, weight, *moments = np.random.default_rng(size).random((4, size)).astype(jnp.bfloat16)
    if not int8:
        return Operands(grad, weight, tuple(moments))
    codes = (np.array(100 * x, codec.dtype) for x, codec in zip(moments, _CODECS, strict=True))
    return Operands(grad, weight, tuple(codes), (grad[::GROUP], weight[::GROUP]))


def _fault_of(prepare: Prepare, device: torch.device, int8: bool = False) -> str | None:
    leaves = [_leaf(size - size % GROUP * int8, int8) for size in _SIZES]
    try:
        with torch.no_grad():
            share = np.mean(_on_device(prepare, device, leaves) == _on_host(leaves))
    except Exception as error:  # the compilers raise many types
        return f"its kernel failed its check: {type(error).__name__}: {error}"
    if share < _LEAST_SHARE:
        return f"its kernel failed its check: it matches the CPU in only {share:.0%} of elements"
    return None


@functools.cache
def check_int8(prepare: Prepare, device: torch.device) -> None:
    """That kernel is checked only for those who use it, after the ranks have agreed on a route."""
    refuse_in_capture("check its kernel")
    if fault := _fault_of(prepare, device, int8=True):
        raise RuntimeError(f"int8 state cannot run on {device}: {fault}; use backend='xla'")


def vetted(
    route: _Route,
    backend: str,
    device: torch.device,
    known_fault: str | None = None,
    alone: bool = False,
) -> _Route | None:
    """The route, if it gives the CPU's result. If not, `auto` warns, and a named one raises.

    Unless this rank is `alone` in needing it, `auto` decides alike on all ranks.
    """
    refuse_in_capture("check its kernel")
    fault = known_fault or _fault_of(route.prepare, device)
    if backend == "auto" and not alone:
        fault = agreement.shared_fault(route.name, fault)
    if fault is None:
        return route
    faults[route.name, device] = fault
    if backend != "auto":
        raise RuntimeError(f"backend={backend!r} cannot run on {device}: {fault}; use 'auto'")
    warnings.warn(
        f"halfstep is using a slower back end than {route.name!r} on {device} (name one, such as "
        f"backend='xla', to silence this): {fault}",
        RuntimeWarning,
        stacklevel=2,
    )
    return None
