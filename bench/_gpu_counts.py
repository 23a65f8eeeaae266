"""Counts what a GPU would be asked to do, by running torch's side on the meta device.

A launch is a torch operation that is no view, a Triton kernel, or an upload. Bytes are those of the
arguments and results of every launch but the matrix products, which are counted in operations. No
cache is taken into account.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jax_opt._for_torch import ONLY_XLA
from torch_bridge._routes import overlap, selection, trial
from torch_bridge._routes.route import FactoredParam, Gradients, LaunchedParam, Tensors, Work
from torch_bridge._routes.traced import TorchOperations
from torch_bridge._routes.triton import launching
from torch_bridge._routes.triton import route as triton_route

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view")
_OVERWRITING = ("copy_", "fill_", "zero_", "_foreach_copy_")  # do not read their first argument


@dataclasses.dataclass
class Counts:
    launches: int = 0
    bytes: int = 0
    flop: int = 0
    float32_flop: int = 0  # the part that neither bfloat16 nor TF32 speeds up


def _bytes_of(*trees: Any) -> int:
    """An element that a tensor repeats by a stride of zero counts once."""
    tensors = (x for x in jax.tree.leaves(trees) if torch.is_tensor(x) and x.is_meta)
    return sum(x[tuple(slice(None) if n else slice(1) for n in x.stride())].nbytes for x in tensors)


class Counter(TorchDispatchMode):
    """Keeps the counts of the whole block, and those of each part that `section` names."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.total = Counts()
        self.sections: dict[str, Counts] = {}
        self._open = [self.total]

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        self._open.append(self.sections.setdefault(name, Counts()))
        try:
            yield
        finally:
            self._open.pop()

    def add(self, **amounts: int) -> None:
        for counts in self._open:
            for name, amount in amounts.items():
                setattr(counts, name, getattr(counts, name) + amount)

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name == "_fused_adamw_":  # it has no form for the meta device
            weights, grads, *moments = args[:4]
            self.add(launches=1, bytes=_bytes_of(grads) + 2 * _bytes_of(weights, moments))
            return None
        result = function(*args, **kwargs)
        written = args[0] if result is None else result
        if function.is_view or name in _ALLOCATIONS or not _bytes_of(written):
            return result
        if name in _PRODUCTS:
            right = args[2 if "add" in name else 1]
            flop = 2 * result.numel() * right.shape[-2]
            has_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
            is_slow = right.dtype == torch.float32 and not has_tf32
            self.add(launches=1, flop=flop, float32_flop=flop * is_slow)
        else:
            self.add(launches=1, bytes=_bytes_of(args[name in _OVERWRITING :], written))
        return result


def _step_bytes(work: Work, members: Sequence[LaunchedParam], _: Any, tensors: Tensors) -> int:
    each = [tensors.of(member) for member in members]
    moved = _bytes_of([(x.source, x.factors, x.moments, x.moments) for x in each])
    reads_weight = work.body.writes_value or (work.body.decays and work.body.rule.decay == "l2")
    return moved + (reads_weight + work.body.writes_value) * _bytes_of([x.weight for x in each])


def _gradient_bytes(grads: Gradients, *others: Any) -> int:
    return _bytes_of([others[-1].flat[row] for row in (*grads.rows, *grads.scale_rows)])


def _factor_bytes(params: Sequence[FactoredParam], *others: Any) -> int:
    return 2 * _bytes_of([others[-1].flat[row] for x in params for row in x.factors])


def _counting_bytes(counter: Counter, method: str, bytes_of: Callable[..., int]) -> Any:
    """Patches a method that prepares launches. Their tables hold addresses, which are all zero on
    the meta device, so the bytes come from the arguments of the method and of the launch."""
    prepare = getattr(triton_route.Triton, method)

    def counted(route: Any, *described: Any) -> Any:
        launch = prepare(route, *described)

        def run(*given: Any) -> Any:
            counter.add(bytes=bytes_of(*described, *given))
            return launch(*given)

        return run

    return mock.patch.object(triton_route.Triton, method, counted)


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[Counter]:
    """Makes optimizers step tensors of the meta device by a GPU's routes, and launch nothing. The
    counter sees Triton's launches throughout, and torch's once it is entered."""
    counter = Counter()

    def start(kernel: Any, programs: int, device: Any, arguments: Any, options: Any) -> None:
        counter.add(launches=1, bytes=_bytes_of(arguments))

    def upload(table: np.ndarray, device: torch.device) -> torch.Tensor:
        return torch.from_numpy(table).to(device)

    def opened(backend: str, device: torch.device) -> TorchOperations:
        return TorchOperations(device, ONLY_XLA)

    with (
        mock.patch.object(selection, "_opened", functools.cache(selection._opened.__wrapped__)),
        mock.patch.object(TorchOperations, "open", opened),
        mock.patch.object(triton_route, "_why_unsuited", return_value=None),
        mock.patch.multiple(launching, start=start, _upload=upload),
        mock.patch.object(trial, "passes", return_value=True),
        mock.patch.object(torch.Tensor, "data_ptr", return_value=256),
        mock.patch.object(overlap, "turns", lambda tensors: [0] * len(tensors)),
        mock.patch(
            "torch.optim.optimizer._get_fused_kernels_supported_devices", return_value=["meta"]
        ),
        _counting_bytes(counter, "prepare", _step_bytes),
        _counting_bytes(counter, "prepare_squares", _gradient_bytes),
        _counting_bytes(counter, "prepare_lines", _gradient_bytes),
        _counting_bytes(counter, "prepare_factors", _factor_bytes),
    ):
        yield counter
