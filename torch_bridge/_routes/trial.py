"""Runs a route's kernel on the sample of `elementwise/trial.py`, while the next route can still be
chosen."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from kernels_pallas.elementwise import trial
from kernels_pallas.elementwise.body import Round
from kernels_pallas.elementwise.operands import Operands, Results
from kernels_pallas.formats.coded import Format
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
from torch_bridge._tensors import jax_dtype, torch_dtype

_MATRICES = Matrices((2, 515, 320), 1)  # each of several tiles, with ragged ones at its edges

faults: dict[tuple[str, torch.device], str] = {}
"""Why a route was passed over on a device."""


def _placed(values: np.ndarray, device: torch.device, past: int = 0) -> torch.Tensor:
    """A copy `past` elements after a multiple of 256 bytes, where a GPU's allocator puts things."""
    room = torch.empty(len(values) + 256 + past, dtype=torch_dtype(values.dtype), device=device)
    start = -room.data_ptr() % 256 // room.itemsize + past
    return room[start : start + len(values)].copy_(torch.from_numpy(values.astype(np.float32)))


def _leaves(sample: trial.Sample, device: torch.device) -> list[Operands]:
    """The second leaf's source is unaligned, as a view of DDP's bucket may be."""
    return [
        leaf.like(_placed(x, device, past if x is leaf.flat[0] else 0) for x in leaf.flat)
        for past, leaf in enumerate(sample.leaves)
    ]


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()


def _check_step(route: Route, work: Work, huge: bool, gap_count: int) -> None:
    sample = trial.sample(work.body, work.dtypes.map(jax_dtype), huge, gap_count)
    size, numbers = sample.leaves[0].source.size, itertools.count()
    places = (Place((), origin, sample.gaps, huge) for origin in sample.origins)
    members = [
        LaunchedParam(
            row, row, 0, size, place, work.dtypes.map(lambda _: next(numbers)), sample.matrix
        )
        for row, place in enumerate(places)
    ]
    plain = StepValues(
        [(*trial.SEED, *sample.hyperparameters, trial.GRAD_FACTOR)], sample.counts, set()
    )
    # A clipped or captured step has its rate, factor, verdict and counts on the device.
    on_device = functools.partial(torch.tensor, device=work.device)
    rate, factor = (on_device(x, dtype=torch.float32) for x in (trial.RATE, trial.GRAD_FACTOR))
    counts = list(map(on_device, sample.counts))
    clipped = plain._replace(
        groups=[(*trial.SEED, 0, *sample.hyperparameters[1:], 1)],
        counts=Tensors.located(counts).addresses,
        on_device=DeviceValues([rate], factor, on_device(True), counts_are_addresses=True),
    )
    launch = route.prepare(work, members)
    for step in (plain, clipped)[: 1 + route.reads_device_values]:
        leaves = _leaves(sample, work.device)
        launch(step, Tensors.located([x for leaf in leaves for x in leaf.flat]))
        trial.check(sample, [leaf.kept.map(_on_host) for leaf in leaves])


def _check_rounding(route: Any, device: torch.device, body: Round, given: torch.dtype) -> None:
    sample = trial.sample(body, Operands(jax_dtype(given)))
    dtype, seed = torch_dtype(body.dtype), torch.tensor(trial.SEED, device=device)
    rounded = (route.round(leaf.source, dtype, seed) for leaf in _leaves(sample, device))
    trial.check(sample, [Results(_on_host(x)) for x in rounded])


def _check_squares(prepare: Any, device: torch.device, dtypes: Sequence[torch.dtype]) -> None:
    """Sums the squares of ones: every order of adding gives the same sum, and one lost element
    changes it."""
    size = 4 * trial.LENGTH
    ones = (np.ones(size, jax_dtype(dtype)) for dtype in dtypes)
    grads = [_placed(x, device, past) for x in ones for past in (0, 1)]
    sum_squares = prepare(Gradients(range(len(grads)), grads))
    for unit in (0.5, torch.tensor(0.5, dtype=torch.float32, device=device)):
        if (got := float(sum_squares(unit, Tensors.located(grads)))) != (
            wanted := len(grads) * size / 4
        ):
            raise ArithmeticError(f"a sum of squares is {got}, and must be {wanted}")


def _check_coded_squares(prepare: Any, device: torch.device, format: Format) -> None:
    codes, scales, values = trial.coded_gradient(format, 4 * trial.LENGTH)
    wanted = float(np.square(values).sum())
    tensors = Tensors.located([_placed(x, device) for x in (codes, scales)])
    sum_squares = prepare(Gradients([0], tensors.flat[:1], format, [1]))
    if not math.isclose(got := float(sum_squares(1.0, tensors)), wanted, rel_tol=1e-6):
        raise ArithmeticError(f"a sum of squares is {got}, and must be {wanted}")


def _check_lines(prepare: Any, device: torch.device, stored_as: Format | torch.dtype) -> None:
    matrices, format = _MATRICES, stored_as if isinstance(stored_as, Format) else None
    if isinstance(stored_as, Format):
        *arrays, values = trial.coded_gradient(stored_as, math.prod(matrices.shape))
    else:
        values = np.random.default_rng(0).normal(size=math.prod(matrices.shape))
        arrays = [values := values.astype(jax_dtype(stored_as))]
    # The second gradient is unaligned.
    flat = [_placed(x, device, past) for x in arrays for past in (0, 1)]
    grads = Gradients([0, 1], flat[:2], format, [2, 3] if format else ())
    got = prepare(grads, [matrices] * 2)(0.5, Tensors.located(flat))
    wanted = matrices.sums(np.square(values.astype(float) / 2).reshape(matrices.shape))
    np.testing.assert_allclose(got.cpu().numpy(), np.concatenate(wanted * 2, None), rtol=1e-6)


def _check_factors(prepare: Any, device: torch.device) -> None:
    random, lengths = np.random.default_rng(0), _MATRICES.factor_lengths()
    sums = torch.from_numpy(random.uniform(1, 99, sum(lengths))).to(device)
    old = [random.uniform(1, 2, shape).astype(np.float32) for shape in _MATRICES.factor_shapes()]
    got, wanted = (Tensors.located([torch.tensor(x, device=device) for x in old]) for _ in range(2))
    params = [FactoredParam(0, 0, _MATRICES, Factors(0, 1))]
    prepare(params, device)(sums, [0.9], None, got)
    factors.update(params, sums, [0.9], None, wanted)
    torch.testing.assert_close(got.flat, wanted.flat)


def _mixed_operations(_: None, x: jax.Array, words: jax.Array, number: jax.Array) -> list[Any]:
    """One of each kind of thing that Muon and PSGD do between their products."""
    words = words.astype(jnp.uint32)
    bits = ((words * np.uint32(0x9E3779B1)) ^ (words >> 15)) >> 9
    noise = jax.lax.erf_inv((bits.astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-22 - 1)
    y = x.astype(jnp.float32) * number + noise
    peak = jnp.abs(y).max((1, 2), keepdims=True)
    lengths = jnp.sqrt(jnp.square(y / peak).sum(2, keepdims=True))
    return [lengths, jnp.where(x > 0, y / lengths, -peak).mT.astype(jnp.bfloat16)]


def _check_fusion(device: torch.device, rewrite: program.Rewrite) -> None:
    random = np.random.default_rng(0)
    x = torch.from_numpy(random.normal(size=(2, 80, 208))).to(torch.bfloat16).to(device)
    words = torch.from_numpy(random.integers(-(2**31), 2**31, x.shape, np.int32)).to(device)
    run = functools.partial(program.run, _mixed_operations, None, device, x, words, np.float32(3))
    torch.testing.assert_close(run(rewrite=rewrite), run())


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
        warnings.warn(
            f"halfstep is using a slower back end than {name!r} on {device} (name one, such as "
            f"backend='torch', to silence this): {fault}",
            RuntimeWarning,
            stacklevel=2,
        )
    return False


@functools.cache
def _passes(
    name: str, backend: str, device: torch.device, check: Callable[..., None], *args: Hashable
) -> bool:
    refuse_in_capture("check its kernel")
    try:
        with torch.no_grad():
            check(*args)
        fault = None
    except torch.OutOfMemoryError:  # which says nothing of the kernel
        raise
    except Exception as error:  # the compilers raise many types
        fault = f"its kernel failed its check: {type(error).__name__}: {error}"
    # Every back end rounds alike, so the ranks need not agree on one.
    return accepted(name, backend, device, fault, alone=check is _check_rounding)


def steps_right(route: Route, backend: str, work: Work, places: Sequence[Place]) -> bool:
    """Whether the route's kernel for this work, on shards at these places, passes its check."""
    indices = any(x.huge for x in places), max((len(x.gaps) for x in places), default=0)
    return _passes(route.name, backend, work.device, _check_step, route, work, *indices)


def rounds_right(route: Route, device: torch.device, body: Round, given: torch.dtype) -> bool:
    return _passes(route.name, "auto", device, _check_rounding, route, device, body, given)


def fuses_right(backend: str, device: torch.device, rewrite: program.Rewrite) -> bool:
    return _passes("fused triton", backend, device, _check_fusion, device, rewrite)


def sums_right(
    name: str,
    backend: str,
    device: torch.device,
    prepare: Any,
    stored_as: Format | tuple[torch.dtype, ...],
) -> bool:
    check = _check_coded_squares if isinstance(stored_as, Format) else _check_squares
    return _passes(name, backend, device, check, prepare, device, stored_as)


def sums_lines_right(
    name: str, backend: str, device: torch.device, prepare: Any, stored_as: Format | torch.dtype
) -> bool:
    return _passes(name, backend, device, _check_lines, prepare, device, stored_as)


def updates_factors_right(name: str, backend: str, device: torch.device, prepare: Any) -> bool:
    return _passes(name, backend, device, _check_factors, prepare, device)
