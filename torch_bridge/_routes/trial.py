"""Tries a GPU route on a small step, while there is still time to choose the next."""

import warnings
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
import torch

from kernels_pallas.elementwise import printer
from kernels_pallas.elementwise.body import Operands, Step
from kernels_pallas.elementwise.evaluator import evaluate
from kernels_pallas.rules.adam import Adam
from torch_bridge._distributed import agreement
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes.devices import refuse_in_capture
from torch_bridge._routes.route import Member, Route, StepValues, Tensors, Work

_BODY = Step(Adam("decoupled"))
_DTYPES = Operands(*(jnp.dtype(jnp.bfloat16),) * 2, (jnp.dtype(jnp.bfloat16),) * 2)
_SIZES, _COUNTS = (2048, 1101), (0, 7)
_NUMBERS, _SEED = (0.01, 0.1, 0.9, 0.99, 1e-8, 0.5), (1, 2)
_LEAST_SHARE = 0.99  # a GPU's approximate root and division move a few roundings

_Route = TypeVar("_Route", bound=Route)

faults: dict[tuple[str, torch.device], str] = {}
"""Why a route was passed over on a device."""


def _aligned(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """At a multiple of 256 bytes, which a GPU's allocator gives unasked and a CPU's does not."""
    room = torch.empty(len(values) + 128, dtype=torch.bfloat16, device=device)
    start = -room.data_ptr() % 256 // room.itemsize
    return room[start : start + len(values)].copy_(torch.from_numpy(values.astype(np.float32)))


def _on_device(route: Route, device: torch.device, leaves: list[np.ndarray]) -> np.ndarray:
    flat = [_aligned(values, device) for leaf in leaves for values in leaf]
    numbers = iter(range(len(flat)))
    members = [
        Member(row, row, 0, size, Place(()), _DTYPES.map(lambda _: next(numbers)))
        for row, size in enumerate(_SIZES)
    ]
    step = StepValues(
        np.array([_NUMBERS]), np.array([_SEED], np.uint32), np.array(_COUNTS), np.zeros(2, bool)
    )
    tensors = Tensors(flat, np.array([x.data_ptr() for x in flat]))
    route.prepare(Work(_BODY, device, _DTYPES.map(lambda _: torch.bfloat16)), members)(
        step, tensors
    )
    return (
        torch.cat([x for member in members for x in tensors.of(member).flat[1:]])
        .float()
        .cpu()
        .numpy()
    )


def _on_host(leaves: list[np.ndarray]) -> np.ndarray:
    preparation, element = printer.trace_preparation(_BODY), printer.trace_element(_BODY, _DTYPES)
    results = []
    for position, (count, leaf) in enumerate(zip(_COUNTS, leaves, strict=True)):
        derived = evaluate(preparation, *_NUMBERS, *_SEED, count, 0, position)
        results += evaluate(element, *derived, 0, 0, np.arange(leaf.shape[1]), *leaf)
    return np.concatenate(results).astype(np.float32)


def _fault_of(route: Route, device: torch.device) -> str | None:
    random = np.random.default_rng(0)
    leaves = [random.random((len(_DTYPES.flat), size)).astype(jnp.bfloat16) for size in _SIZES]
    try:
        with torch.no_grad():
            share = np.mean(_on_device(route, device, leaves) == _on_host(leaves))
    except Exception as error:  # the compilers raise many types
        return f"its kernel failed its check: {type(error).__name__}: {error}"
    if share < _LEAST_SHARE:
        return f"its kernel failed its check: it matches the CPU in only {share:.0%} of elements"
    return None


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
    fault = known_fault or _fault_of(route, device)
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
