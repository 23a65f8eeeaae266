"""Muon and PSGD in torch: the first step, warm steps, and the operations that a step takes."""

import collections
import concurrent.futures
import multiprocessing
import resource
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench._contenders import Shapes, count, torch_optimizer, torch_step
from bench._options import Options
from bench._table import Row, Table
from bench._timing import on_gpu, race, rows, sees_a_gpu
from bench.matrix_memory import LLAMAS, llama
from bench.psgd_time import blocks
from jax_opt._for_torch import ONLY_XLA
from torch_bridge._routes import directions
from torch_bridge._routes.traced import TorchOperations

_FIT_INTERVAL = 10
_OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "halfstep SRMuon": ("torch_bridge.SRMuon", {}),
    "halfstep PSGDKron": ("torch_bridge.PSGDKron", {"precond_ramp_steps": 1}),
}
_TORCH: dict[str, tuple[str, dict[str, Any]]] = {"torch Muon": ("torch.optim.Muon", {})}


def _first_step(choice: tuple[str, dict[str, Any]], shapes: Shapes) -> Row:
    contender = torch_step(partial(torch_optimizer, *choice), shapes, "bfloat16")
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    contender.step()
    contender.wait()
    seconds = time.perf_counter() - began
    return {"s": seconds, "MB": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3}


def _first_steps(lengths: tuple[int, ...]) -> Table:
    table, fresh = [], multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        for length in lengths:
            for name, choice in (_TORCH | _OURS).items():
                row = pool.submit(_first_step, choice, [(64, 64)] * length).result()
                table.append({"name": f"{name}, {length} matrices", **row})
    return Table("A new process's first step on matrices of 64 by 64, and its peak's growth", table)


def _warm_steps(shapes: Shapes, rounds: int) -> Table:
    choices = _TORCH | _OURS
    if sees_a_gpu("jax") or not on_gpu():
        choices |= {f"{k}, DLPack": (x[0], x[1] | {"backend": "xla"}) for k, x in _OURS.items()}
    makers = {
        name: partial(torch_step, partial(torch_optimizer, *choice), shapes, "bfloat16")
        for name, choice in choices.items()
    }
    # A sample spans a whole interval, so that it has one of PSGD's fits.
    spans = {name: _FIT_INTERVAL for name in makers if "PSGD" in name}
    title = f"A warm step on {len(shapes)} matrices of {count(shapes):,} bf16 parameters"
    return Table(
        f"{title}; ratios to torch's Muon", rows(race(makers, rounds, spans), "torch Muon")
    )


class _Counting(TorchDispatchMode):
    """The operations that would be a launch on a device."""

    count = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.count += not function.is_view and torch.is_tensor(result) and result.is_meta
        return result


def _operations(name: str, sizes: tuple[Any, ...], due: bool) -> Row:
    """Of the directions, which the meta device works out for any size at no cost."""
    shapes = [x.shape for leaves in llama(sizes, stacked=False).values() for x in leaves]
    shapes = [shape for shape in shapes if len(shape) == 2 or "PSGD" in name]
    params = [torch.empty(x, dtype=torch.bfloat16, device="meta") for x in shapes]
    optimizer = torch_optimizer(*_OURS[name], [x.requires_grad_() for x in params])
    group, route = optimizer.param_groups[0], TorchOperations(params[0].device, ONLY_XLA, "auto")
    hyper, alike = optimizer._settings_reader.read(group).hyper, collections.defaultdict(list)
    for position, param in enumerate(params):
        _, momentum, *own = optimizer.state[param].values()
        inputs = directions.Inputs(position, [momentum], [param.detach()], own)
        alike[optimizer._plan(group, param)].append(inputs)
    pieces = 0
    with _Counting() as operations:
        for plan, same in alike.items():
            method = optimizer._method(group)
            call = directions.MethodCall(route, method, plan, None, hyper, 1.0, (0, 0), 1, due)
            for piece in directions.in_pieces(call, same):
                directions.compute(call, piece)
                pieces += 1
    label = f"{name}, with a fit" if due and "PSGD" in name else name
    return {
        "name": label,
        "tensors": len(params),
        "pieces": pieces,
        "operations": 1.0 * operations.count,
    }


def run(options: Options) -> Iterator[Table]:
    if not options.small:
        yield _first_steps((300, 3000))
    width = 8 if options.small else 2048 if on_gpu() else 384
    yield _warm_steps([x for x in blocks(width) if len(x) == 2], 1 if options.small else 5)
    sizes = (8, 8, 8, 1, 8, True) if options.small else LLAMAS["Llama-1B"]
    kinds = ("halfstep SRMuon", True), ("halfstep PSGDKron", False), ("halfstep PSGDKron", True)
    table = [_operations(name, sizes, due) for name, due in kinds]
    yield Table("Operations for the directions of one step on Llama-1B's shapes", table)
