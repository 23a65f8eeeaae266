"""An exponential moving average of 16-bit weights."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jax_opt._for_torch import arguments
from kernels_pallas.rules.sgd import Sgd
from torch_bridge._state.layout import Group
from torch_bridge._state.settings import Algorithm, SettingsReader, plain
from torch_bridge._step import checks
from torch_bridge._step.elementwise import run_pass
from torch_bridge._step.interrupts import DeferredInterrupt
from torch_bridge._step.plan import Planner

# An optimizer with the same seed has just rounded these weights, and its noise must not be reused.
_SALT = 0x9E3779B97F4A7C15


def _as_sgd(_: Group) -> Algorithm:
    """Descent along the model's negated weight, with an L2 decay of 1, is a move toward it."""
    return Algorithm({"weight_decay": 1.0, "momentum": 0.0, "dampening": 0.0}, Sgd("l2"))


def _check_pair(averages: list[torch.Tensor], average: torch.Tensor, weight: torch.Tensor) -> None:
    name = f"averaged tensor {list(map(id, averages)).index(id(average))}"
    checks.check_param(average, name)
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
        self._reader = SettingsReader((), _as_sgd)
        self._planners: dict[Any, Planner] = collections.defaultdict(Planner)
        self._last: dict[Any, tuple[int, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Averaging, (self._decay, self._seed)

    def _count_and_repeats(self, kind: Any, n_averaged: Any) -> tuple[int, int]:
        """torch's own function ignores the count, so callers may pass None or one that is fixed."""
        count = 0 if n_averaged is None else int(n_averaged)
        last_count, repeats = self._last.get(kind, (None, 0))
        self._last[kind] = count, repeats + 1 if count == last_count else 0
        return self._last[kind]

    def _move(self, averages: list[Any], weights: list[Any], n_averaged: Any) -> None:
        kind = averages[0].device, averages[0].dtype
        count, repeats = self._count_and_repeats(kind, n_averaged)
        group = {
            "params": averages,
            "maximize": False,
            "backend": "auto",
            "state_dtype": None,
            "max_grad_norm": None,
            "skip_nonfinite": False,
            "seed": (self._seed + _SALT * (1 + repeats)) % 2**64,
        }
        states, positions = {x: {"step": count} for x in averages}, list(range(len(averages)))
        torch.autograd.graph.increment_version(averages)
        with DeferredInterrupt():
            run_pass(
                self._planners[kind],
                [group],
                self._reader.read(group),
                positions,
                weights,
                states,
                rate=1 - self._decay,
                factor=-1.0,
                check=functools.partial(_check_pair, averages),
            )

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
