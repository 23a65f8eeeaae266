"""An exponential moving average of 16-bit weights."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jax_opt._for_torch import arguments
from kernels_pallas.elementwise.body import AVERAGE
from kernels_pallas.elementwise.operands import Operands
from torch_bridge._distributed import dtensor
from torch_bridge._routes.launch import Job, launcher
from torch_bridge._routes.packing import in_slot
from torch_bridge._state.settings import plain
from torch_bridge._step import checks
from torch_bridge._step.interrupts import DeferredInterrupt
from torch_bridge._tensors import check_plain, times_repeated

# An optimizer with the same seed has just rounded these weights, and its noise must not be reused.
_SALT = 0x9E3779B97F4A7C15
_STRIDE = 0x9E3779B1


def _noise_count(shard: torch.Tensor, count: int) -> int:
    """torch's own function ignores the count, so callers may pass None or one that is fixed."""
    return (count + _STRIDE * times_repeated(shard, -1, count)) % 2**31


def _check_pair(name: str, average: torch.Tensor, weight: torch.Tensor) -> None:
    checks.check_param(average, name)
    check_plain(name, dtensor.local(average))
    if (average.shape, average.device) != (weight.shape, weight.device):
        raise ValueError(
            f"{name} has shape {tuple(average.shape)} on {average.device}, and the model's has "
            f"{tuple(weight.shape)} on {weight.device}; average a copy of the same model"
        )
    checks.check_gradient(weight, average, name)


class _Averaging:
    """`AveragedModel` calls it once for each device and dtype."""

    def __init__(self, decay: float, seed: int) -> None:
        self._decay, self._seed = decay, seed

    def _move(self, averages: list[Any], weights: list[Any], n_averaged: Any) -> None:
        count = 0 if n_averaged is None else int(n_averaged)
        jobs: dict[int, Job] = {}
        for position, (average, weight) in enumerate(zip(averages, weights, strict=True)):
            weight = checks.settled(weight, average)
            _check_pair(f"averaged tensor {position}", average, weight)
            source, format = in_slot(dtensor.local(weight))
            body = dataclasses.replace(AVERAGE, source_format=format) if format else AVERAGE
            job = Job(
                body, Operands(source, dtensor.local(average)), position, 0, dtensor.locate(average)
            )
            jobs.setdefault(id(average), job)  # one that is listed twice moves once
        counted = [x._replace(steps=_noise_count(x.operands.weight, count)) for x in jobs.values()]
        seed = (self._seed + _SALT) % 2**64
        torch.autograd.graph.increment_version(averages)
        with DeferredInterrupt():
            launcher()("auto", counted, seed, 1.0 - self._decay, 1.0, -1.0)

    @torch.compiler.disable
    @torch.no_grad()
    def __call__(
        self,
        averages: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        n_averaged: torch.Tensor | int | None = None,
    ) -> None:
        pairs = list(zip(averages, weights, strict=True))
        if real := [pair for pair in pairs if pair[0].is_floating_point()]:
            self._move([x for x, _ in real], [x for _, x in real], n_averaged)
        for average, weight in pairs:
            if average.is_complex():
                average.lerp_(weight, 1 - self._decay)
            elif not average.is_floating_point():
                average.copy_(weight)


def get_ema_multi_avg_fn(decay: float = 0.999, *, seed: int = 0) -> Callable[..., None]:
    """`torch.optim.swa_utils.get_ema_multi_avg_fn`, computed in float32 and rounded stochastically.

    In bfloat16, torch's own stops moving once `decay` is above about 0.996. The noise follows from
    `seed` and the model's `n_averaged`, so it is equal on all ranks and a run resumes bit for bit.
    Integer buffers are copied.

    Example:
      >>> import torch, torch_bridge
      >>> model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
      >>> average = torch.optim.swa_utils.AveragedModel(
      ...     model, multi_avg_fn=torch_bridge.get_ema_multi_avg_fn(0.999)
      ... )
      >>> average.update_parameters(model)
    """
    arguments.check_number("decay", decay := plain(decay))
    if decay > 1:
        raise ValueError(f"decay must lie in [0, 1], got {decay}")
    arguments.seed_words(seed := plain(seed))
    return _Averaging(decay, seed)
