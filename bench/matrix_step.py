"""Muon and PSGD in torch: the first step, and warm steps."""

import concurrent.futures
import multiprocessing
import resource
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench._contenders import Shapes, count, torch_optimizer, torch_step
from bench._options import Options
from bench._table import Row, Table
from bench._timing import on_gpu, race, rows, sees_a_gpu
from bench.psgd_time import blocks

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


def run(options: Options) -> Iterator[Table]:
    if not options.small:
        yield _first_steps((300, 3000))
    width = 8 if options.small else 2048 if on_gpu() else 384
    yield _warm_steps([x for x in blocks(width) if len(x) == 2], 1 if options.small else 5)
