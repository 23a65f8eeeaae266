"""The host's time for a step of the Triton route, beside the Python part of torch's fused AdamW.

Both have their launches left out, so this needs no GPU.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

import torch_bridge
from bench._options import Options
from bench._table import Row, Table
from torch_bridge._routes import selection, trial
from torch_bridge._routes.triton import launching, route

_BURST = 10  # steps of one optimizer before the other's turn


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


@contextlib.contextmanager
def _without_launches() -> Iterator[None]:
    with (
        mock.patch.object(selection, "routes", return_value=[route.Triton()]),
        mock.patch.object(trial, "passes", return_value=True),
        mock.patch.object(route, "_step_kernel", _nothing),
        mock.patch.object(launching, "launch", _nothing),
        mock.patch.multiple(torch, _fused_adamw_=_nothing, _foreach_add_=_nothing),
    ):
        yield


def _row(tensors: int, moving: bool, rounds: int) -> Row:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    zeros = functools.partial(torch.zeros, 64, 64, dtype=torch.bfloat16, device=device)
    params = [torch.nn.Parameter(zeros()) for _ in range(tensors)]
    optimizers = [torch.optim.AdamW(params, fused=True), torch_bridge.SRAdamW(params)]
    samples: list[list[float]] = [[], []]
    for _ in range(rounds):
        for optimizer, times in zip(optimizers, samples, strict=True):
            for _ in range(_BURST):
                if moving or params[0].grad is None:  # made while the old ones hold their memory
                    for param, grad in zip(params, [zeros() for _ in params], strict=True):
                        param.grad = grad
                began = time.perf_counter()
                optimizer.step()
                times.append(time.perf_counter() - began)
    theirs, ours = (1e6 * float(np.median(times)) for times in samples)
    spread = 1e8 * float(np.ptp(np.percentile(samples[1], [25, 75]))) / ours
    name = f"{tensors} tensors, gradients {'at new addresses' if moving else 'where they were'}"
    medians = {"torch fused µs": theirs, "halfstep µs": ours}
    return {"name": name, **medians, "spread %": spread, "ratio": ours / theirs}


def run(options: Options) -> Iterator[Table]:
    counts, rounds = ((2,), 1) if options.small else ((8, 300, 1000), 20)
    with _without_launches():
        rows = [_row(count, moving, rounds) for moving in (False, True) for count in counts]
    yield Table("Host time of a bf16 AdamW step, launches left out; ratios to torch fused", rows)
