"""How many steps, and seconds, PSGD and Muon take to reach tuned AdamW's final loss."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

import jax_opt
from bench import _tasks
from bench._options import Options
from bench._table import Row, Table

_SEEDS = 3
_TRANSFORMER_HEAD = "['params']['Dense_4']"
_TENTHS = 10  # other budgets than AdamW's are whole tenths of it, each with a whole schedule


def _muon_axes(params: Any) -> Any:
    """Gives Muon every hidden kernel, as a matrix, and leaves the rest to its Adam."""

    def axes(path: Any, x: jax.Array) -> Any:
        name = jax.tree_util.keystr(path)
        is_head = "head" in name or "Conv_3" in name or name.startswith(_TRANSFORMER_HEAD)
        if "kernel" not in name or is_head:
            return None
        inputs = 1 if x.ndim == 3 and "'out'" not in name else x.ndim - 1
        return optax.contrib.MuonDimensionNumbers(
            tuple(range(inputs)), tuple(range(inputs, x.ndim))
        )

    return jax.tree.map_with_path(axes, params)


_MUON: dict[str, Any] = {"muon_weight_dimension_numbers": _muon_axes, "consistent_rms": 0.2}
# Each optimizer, its weights' dtype, and the rate at which its search starts.
CONTENDERS: dict[str, tuple[Callable[..., Any], str, float]] = {
    "AdamW, fp32": (optax.adamw, "float32", 1e-2),
    "optax's Muon, fp32": (functools.partial(optax.contrib.muon, **_MUON), "float32", 2e-2),
    "sr_muon, bf16": (functools.partial(jax_opt.sr_muon, **_MUON), "bfloat16", 2e-2),
    "psgd_kron, bf16": (jax_opt.psgd_kron, "bfloat16", 5e-3),
}


def best_rate(loss_at: Callable[[float], float], rate: float) -> float:
    """Halves or doubles until both neighbours are worse, so the best is never at an edge."""
    while (better := min((rate, rate / 2, rate * 2), key=loss_at)) != rate:
        rate = better
    return rate


def _means(train: Callable[..., Any], rate: float, steps: int) -> np.ndarray:
    """The steps, the mean loss and the median seconds."""
    losses, seconds = zip(*(train(rate, seed, steps) for seed in range(_SEEDS)), strict=True)
    return np.array([steps, statistics.mean(losses), statistics.median(seconds)])


def _reach(train: Callable[..., Any], rate: float, tenth: int, target: float) -> np.ndarray:
    """`_means` where the loss is `target`, between the two budgets that enclose it."""
    tenths = _TENTHS // 2
    turn = -1 if _means(train, rate, tenths * tenth)[1] <= target else 1
    while 1 <= tenths + turn <= _TENTHS:
        near, far = (_means(train, rate, n * tenth) for n in (tenths, tenths + turn))
        if (near[1] <= target) != (far[1] <= target):
            return near + (far - near) * (target - near[1]) / (far[1] - near[1])
        tenths += turn
    return _means(train, rate, tenths * tenth)


def compare(task: _tasks.Task, steps: int, contenders: dict[str, Any]) -> Table:
    table: list[Row] = []
    for name, (optimizer, dtype, first_rate) in contenders.items():
        train = functools.cache(_tasks.Trainer(task, optimizer, dtype, steps))
        budget = steps // 2 if table else steps
        rate = best_rate(lambda x, run=train, n=budget: run(x, 0, n)[0], first_rate)  # type: ignore[misc]
        at_budget = _means(train, rate, budget)
        taken, _, seconds = (
            _reach(train, rate, steps // _TENTHS, table[0]["loss"]) if table else at_budget
        ).tolist()
        row = {"rate": rate, "budget": budget, "loss": float(at_budget[1])}
        table.append({"name": name, **row, "steps to AdamW's loss": taken, "seconds": seconds})
    return Table(f"Steps to AdamW's validation loss: {task.name}, means of {_SEEDS} seeds", table)


def run(options: Options) -> Iterator[Table]:
    if options.small:
        yield compare(_tasks.autoencoder(), 20, dict(list(CONTENDERS.items())[:2]))
        return
    for task in (_tasks.convolutional(), _tasks.autoencoder(), _tasks.recurrent(options.text)):
        yield compare(task, 800, CONTENDERS)
    yield compare(_tasks.transformer(options.text, batch=64), 400, CONTENDERS)
