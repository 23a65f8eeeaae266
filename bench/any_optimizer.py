"""The step of torch's optimizers with stochastic rounding, beside float32 master weights."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import torch_bridge
from bench._contenders import Shapes, count, torch_step
from bench._options import Options
from bench._table import Table
from bench._timing import Contender, on_gpu, race, rows, torch_device, wait_for_torch


def _with_master_weights(cls: Any, shapes: Shapes) -> Contender:
    """It widens the gradients, steps the float32 weights, and narrows those again."""
    masters = [torch.nn.Parameter(0.02 * torch.randn(x, device=torch_device())) for x in shapes]
    weights, grads = ([x.detach().bfloat16() for x in masters] for _ in range(2))
    wide_grads, optimizer = [torch.empty_like(x) for x in masters], cls(masters)

    @torch.no_grad()
    def step() -> None:
        for master, wide, grad in zip(masters, wide_grads, grads, strict=True):
            master.grad = wide.copy_(grad)
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.copy_(master)

    return Contender(step, wait_for_torch)


def _rounded(cls: Any, params: Any) -> Any:
    return torch_bridge.with_stochastic_rounding(cls(params))


def run(options: Options) -> Iterator[Table]:
    shapes = [(64, 64) if options.small else (2048, 2048)] * (64 if on_gpu() else 8)
    for cls in (torch.optim.Adafactor, torch.optim.RMSprop, torch.optim.NAdam):
        makers = {
            "fp32 master weights": partial(_with_master_weights, cls, shapes),
            "fp32, the step alone": partial(torch_step, cls, shapes, "float32"),
            "halfstep with_stochastic_rounding": partial(
                torch_step, partial(_rounded, cls), shapes, "bfloat16"
            ),
        }
        title = f"{cls.__name__} on {count(shapes):,} parameters"
        yield Table(title, rows(race(makers, rounds=7), "fp32 master weights"))
