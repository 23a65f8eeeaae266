"""From a `backend=` argument and a device to the route that takes a piece of work."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from jax_opt._for_torch import ONLY_XLA
from kernels_pallas.rules.factored import Matrices
from torch_bridge._routes import trial
from torch_bridge._routes.cpu import Cpu
from torch_bridge._routes.route import (
    FactoredParam,
    Gradients,
    LaunchedParam,
    Route,
    SumLines,
    SumSquares,
    UpdateFactors,
    Work,
)
from torch_bridge._routes.traced import DLPack, TorchOperations, TracedRoute
from torch_bridge._routes.triton import fusion
from torch_bridge._routes.triton.route import Triton

ROUTES: tuple[type[Route], ...] = (Triton, Cpu, TorchOperations, DLPack)
"""The routes, in the order in which `auto` prefers them."""


@functools.cache
def _opened(route: type[Route], backend: str, device: torch.device) -> Route | None:
    return route.open(backend, device) if backend in ("auto", *route.backends) else None


def routes(backend: str, device: torch.device) -> Iterator[Route]:
    """Opens each only when it is reached, as the later ones start JAX."""
    return filter(None, (_opened(route, backend, device) for route in ROUTES))


def route_for(backend: str, work: Work, members: Sequence[LaunchedParam]) -> Route:
    places = [member.place for member in members]
    kind = work, any(x.huge for x in places), max((len(x.gaps) for x in places), default=0)
    # Every route copies to the same bits, so ranks need not agree on one.
    how = {"alone": work.body.rule.copies}
    return next(
        route
        for route in routes(backend, work.device)
        if route.supports(work)
        and trial.passes(route.name, backend, trial.check_step, route, work.device, *kind, **how)
    )


def likely_route(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """The name of the route that a step will try first. Unlike `route_for`, it runs no kernel and
    waits for no other rank."""
    if backend in DLPack.backends:
        return backend
    if dtype != torch.float64 and backend != "torch":
        may_pass = backend in ("auto", "triton") and (Triton.name, device) not in trial.faults
        if may_pass and Triton.open(backend, device, alone=True):
            return Triton.name
        if _opened(Cpu, backend, device):
            return Cpu.name
    return TorchOperations.name


def route_for_directions(backend: str, device: torch.device) -> TracedRoute:
    route = _opened(DLPack if backend in DLPack.backends else TorchOperations, backend, device)
    if isinstance(route, TorchOperations) and _opened(Triton, backend, device):
        fused = TorchOperations(device, ONLY_XLA, fusion.fuse)
        if trial.passes("fused triton", backend, trial.check_fusion, fused, device):
            return fused
    assert isinstance(route, TracedRoute)
    return route


def _first_offer(
    backend: str,
    device: torch.device,
    ask: Callable[[Route], Any],
    name: str,
    check: Any,
    *kind: Any,
) -> Any:
    """What the first route gives that offers the work and passes its check for it."""
    for route in routes(backend, device):
        offer = ask(route)
        if offer and trial.passes(route.name + name, backend, check, route, device, *kind):
            return offer


def prepare_squares(backend: str, grads: Gradients, dtype: np.dtype) -> SumSquares:
    ask = operator.methodcaller("prepare_squares", grads, dtype)
    kind = frozenset(grads.dtypes), grads.format, False
    return _first_offer(backend, grads.device, ask, "", trial.check_sums, *kind)


def prepare_lines(backend: str, grads: Gradients, matrices: Sequence[Matrices]) -> SumLines:
    ask = operator.methodcaller("prepare_lines", grads, matrices)
    kind = frozenset(grads.dtypes), grads.format, True
    return _first_offer(backend, grads.device, ask, " row sums", trial.check_sums, *kind)


def prepare_factors(
    backend: str, params: Sequence[FactoredParam], like: torch.Tensor
) -> UpdateFactors:
    ask = operator.methodcaller("prepare_factors", params, like)
    return _first_offer(backend, like.device, ask, " factors", trial.check_factors)
