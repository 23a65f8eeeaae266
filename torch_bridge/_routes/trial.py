"""Compares a GPU's kernel with torch's operations on the host, while the next route can still be
chosen. Each check takes the route and its device first, and raises if the two differ."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jax_opt._for_torch import ONLY_XLA
from kernels_pallas.elementwise import trial
from kernels_pallas.elementwise.body import COPY
from kernels_pallas.elementwise.indexing import WORD
from kernels_pallas.elementwise.operands import Operands, Stored
from kernels_pallas.formats.coded import GROUP, SCALE_DTYPE, Format
from kernels_pallas.rules.factored import Factors, Matrices
from torch_bridge._distributed import agreement
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import factors
from torch_bridge._routes.devices import refuse_in_capture
from torch_bridge._routes.route import (
    DeviceValues,
    FactoredParam,
    Gradients,
    LaunchedParam,
    Route,
    StepValues,
    Tensors,
    Work,
)
from torch_bridge._routes.torch_ops import program
from torch_bridge._routes.torch_ops.graph import HOST
from torch_bridge._routes.traced import TorchOperations
from torch_bridge._tensors import jax_dtype, torch_dtype

_REFERENCE = TorchOperations(HOST, ONLY_XLA)
_MATRICES = Matrices((2, 515, 320), 1)  # each of several tiles, with ragged ones at its edges
_SEED, _COUNTS, _GRAD_FACTOR = (1, 2), (0, 7), 0.25
_RECENT_RATES = 0.0, 1e-4

faults: dict[tuple[str, torch.device], str] = {}
"""Why a route was passed over on a device."""


def _placed(values: np.ndarray, device: torch.device, past: int = 0) -> torch.Tensor:
    """A copy `past` elements after a multiple of 256 bytes, where a GPU's allocator puts things."""
    room = torch.empty(len(values) + 256 + past, dtype=torch_dtype(values.dtype), device=device)
    start = -room.data_ptr() % 256 // room.itemsize + past
    return room[start : start + len(values)].copy_(torch.from_numpy(values.astype(np.float32)))


def _on_device(leaves: list[Operands], device: torch.device) -> Tensors:
    """Every second plain source is unaligned, as a view of DDP's bucket may be."""
    arrays = [(x, i % 2 * (x is leaf.source)) for i, leaf in enumerate(leaves) for x in leaf.flat]
    return Tensors.located([_placed(x, device, past) for x, past in arrays])


def check_step(route: Route, device: torch.device, work: Work, huge: bool, gap_count: int) -> None:
    leaves = [trial.sample(work.body, work.dtypes.map(jax_dtype), seed) for seed in range(2)]
    gaps = tuple((GROUP * 3**level, GROUP * 7**level) for level in range(gap_count, 0, -1))
    # A row of a factored matrix may begin anywhere in a block, but not inside a group of codes.
    height, width = (70_001, 70_003) if huge else (101, 150)
    width += -width % GROUP * bool(work.dtypes.scales)
    matrix = (trial.FACTORS // width, height, width) if work.dtypes.factors else ()
    indices, members = itertools.count(), []
    for row, origin in enumerate([0, WORD - 99 * GROUP if huge else 99 * GROUP]):
        place, operands = Place((), origin, gaps, huge), work.dtypes.map(lambda _: next(indices))
        members.append(LaunchedParam(row, row, 0, leaves[0].model.size, place, operands, matrix))

    def results(route: Route, device: torch.device, step: StepValues) -> Iterator[Any]:
        route.prepare(work._replace(device=device), members)(
            step, own := _on_device(leaves, device)
        )
        for member, leaf in zip(members, leaves, strict=True):
            arrays = (x.double().cpu().numpy() for x in own.of(member).kept.flat)
            yield leaf.kept.like(
                x.astype(y.dtype) for x, y in zip(arrays, leaf.kept.flat, strict=True)
            )

    rate, *hyper = trial.numbers(len(work.body.hyperparameters))
    steps = [
        StepValues(
            [(*_SEED, rate, *hyper, _GRAD_FACTOR)], _COUNTS, set(), recent_rates=_RECENT_RATES
        )
    ]
    if route.reads_device_values:  # as in a step that is clipped, or captured
        on_device = functools.partial(torch.tensor, device=device)
        live_rate, factor = (on_device(x, dtype=torch.float32) for x in (rate, _GRAD_FACTOR))
        counts = Tensors.located(list(map(on_device, _COUNTS)))
        recent = Tensors.located([on_device(x, dtype=torch.float32) for x in _RECENT_RATES])
        live = DeviceValues([live_rate], factor, on_device(True), counts_are_addresses=True)
        steps.append(
            StepValues([(*_SEED, 0, *hyper, 1)], counts.addresses, set(), live, recent.addresses)
        )
    wanted = list(results(_REFERENCE, HOST, steps[0]))
    for step in steps:
        for each in zip(leaves, results(route, device, step), wanted, strict=True):
            trial.check(work.body, *each)


def _compare(route: Route, device: torch.device, run: Callable[[Any, torch.device], Any]) -> None:
    """The tolerance is less than one element's share of any sum here."""
    loosely: Any = {"rtol": 2e-6, "atol": 0, "check_device": False, "check_dtype": False}
    torch.testing.assert_close(run(route, device), run(_REFERENCE, HOST), **loosely)


def check_sums(
    route: Route, device: torch.device, dtypes: frozenset[Any], format: Format | None, lines: bool
) -> None:
    """Of the squares of such gradients: along rows and columns with `lines`, or else in all."""
    size, kinds = math.prod(_MATRICES.shape) if lines else 4 * trial.LENGTH, 2 * list(dtypes)
    stored = (Stored(x, SCALE_DTYPE) if format else x for x in map(jax_dtype, kinds))
    leaves = [trial.sample(COPY, Operands(x, x), seed, size) for seed, x in enumerate(stored)]
    rows = range(0, len(leaves) * len(leaves[0].flat), len(leaves[0].flat))
    sizes, scales = [x.model.size for x in leaves], [row + 3 for row in rows if format]

    def run(route: Route, device: torch.device) -> list[torch.Tensor]:
        grads = Gradients(rows, sizes, kinds, device, format, scales)
        if lines:
            add_up: Any = route.prepare_lines(grads, [_MATRICES] * len(rows))
        else:
            add_up = route.prepare_squares(grads, np.dtype(np.float32))
        units = [0.5, torch.tensor(0.5, dtype=torch.float32, device=device)][: 2 - lines]
        return [torch.as_tensor(add_up(unit, _on_device(leaves, device))) for unit in units]

    _compare(route, device, run)


def check_factors(route: Route, device: torch.device) -> None:
    random = np.random.default_rng(0)
    sums = torch.from_numpy(random.uniform(1, 99, sum(_MATRICES.factor_lengths()))).float()
    old = [random.uniform(1, 2, shape).astype(np.float32) for shape in _MATRICES.factor_shapes()]

    def run(route: Any, device: torch.device) -> list[torch.Tensor]:
        own = Tensors.located([torch.tensor(x, device=device) for x in old])
        update = route.prepare_factors([FactoredParam(0, 0, _MATRICES, Factors(0, 1))], own.flat[0])
        update(sums.to(device, factors.sum_dtype(device)), [0.9], None, own)
        return own.flat

    _compare(route, device, run)


def _mixed_operations(_: None, x: jax.Array, words: jax.Array, number: jax.Array) -> list[Any]:
    """One of each kind of thing that Muon and PSGD do between their products."""
    words = words.astype(jnp.uint32)
    bits = ((words * np.uint32(0x9E3779B1)) ^ (words >> 15)) >> 9
    noise = jax.lax.erf_inv((bits.astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-22 - 1)
    y = x.astype(jnp.float32) * number + noise
    peak = jnp.abs(y).max((1, 2), keepdims=True)
    lengths = jnp.sqrt(jnp.square(y / peak).sum(2, keepdims=True))
    return [lengths, jnp.where(x > 0, y / lengths, -peak).mT.astype(jnp.bfloat16)]


def check_fusion(route: TorchOperations, device: torch.device) -> None:
    random = np.random.default_rng(0)
    x = torch.from_numpy(random.normal(size=(2, 80, 208))).to(torch.bfloat16).to(device)
    words = torch.from_numpy(random.integers(-(2**31), 2**31, x.shape, np.int32)).to(device)
    run = functools.partial(program.run, _mixed_operations, None, device, x, words, np.float32(3))
    torch.testing.assert_close(run(rewrite=route.rewrite), run())


def accepted(
    name: str, backend: str, device: torch.device, fault: str | None, alone: bool = False
) -> bool:
    """Whether the route may run. With a fault `auto` warns, and a named route raises.

    Unless this rank is `alone` in needing it, `auto` decides alike on all ranks.
    """
    if backend == "auto" and not alone:
        fault = agreement.shared_fault(name, fault)
    if fault is None:
        return True
    if backend != "auto":
        raise RuntimeError(f"backend={backend!r} cannot run on {device}: {fault}; use 'auto'")
    if (name, device) not in faults:
        faults[name, device] = fault
        cure = "" if alone else " (name one, such as backend='torch', to silence this)"
        warnings.warn(
            f"halfstep is using a slower back end than {name!r} on {device}{cure}: {fault}",
            RuntimeWarning,
            stacklevel=2,
        )
    return False


@functools.cache
def passes(
    name: str,
    backend: str,
    check: Callable[..., None],
    route: Route,
    device: torch.device,
    *kind: Hashable,
    alone: bool = False,
) -> bool:
    """Whether the route's kernel for this kind of work may run. Warnings call it by `name`. It is
    `alone` if replicas stay alike whichever routes their ranks take."""
    if not route.needs_trial:
        return True
    refuse_in_capture("check its kernel")
    try:
        with torch.no_grad():
            check(route, device, *kind)
        fault = None
    except torch.OutOfMemoryError:  # which says nothing of the kernel
        raise
    except Exception as error:  # the compilers raise many types
        fault = f"its kernel failed its check: {type(error).__name__}: {error}"
    return accepted(name, backend, device, fault, alone)
