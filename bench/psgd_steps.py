"""How many steps, and seconds, PSGD and Muon take to reach tuned AdamW's final loss."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import jax_opt
from bench import _tasks
from bench._options import Options
from bench._table import Row, Table
from bench._tuning import tune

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


class Contender(NamedTuple):
    make: Callable[[Any, Any], optax.GradientTransformation]  # from the rate and the momentum
    dtype: str
    rate: float  # at which the search starts
    momentum: float = 0.8  # likewise


def _muon(make: Callable[..., Any]) -> Callable[[Any, Any], optax.GradientTransformation]:
    axes = {"muon_weight_dimension_numbers": _muon_axes}
    return lambda rate, beta: make(rate, beta=beta, consistent_rms=0.2, **axes)


def _psgd(rate: Any, momentum: Any) -> optax.GradientTransformation:
    return jax_opt.psgd_kron(rate, momentum=momentum)


CONTENDERS = {
    "AdamW, fp32": Contender(optax.adamw, "float32", 1.4e-2),
    "optax's Muon, fp32": Contender(_muon(optax.contrib.muon), "float32", 2.8e-2),
    "sr_muon, bf16": Contender(_muon(jax_opt.sr_muon), "bfloat16", 2.8e-2),
    "psgd_kron, bf16": Contender(_psgd, "bfloat16", 7e-3),
}


def _mean_loss(train: Callable[..., Any], steps: int) -> float:
    return statistics.mean(train(seed, steps)[0] for seed in range(_SEEDS))


def _steps_to(train: Callable[..., Any], tenth: int, target: float) -> int:
    """Interpolated between the two budgets whose losses enclose `target`."""
    tenths = _TENTHS // 2
    turn = -1 if _mean_loss(train, tenths * tenth) <= target else 1
    while 1 <= tenths + turn <= _TENTHS:
        near, far = (_mean_loss(train, n * tenth) for n in (tenths, tenths + turn))
        if (near <= target) != (far <= target):
            return round(tenth * (tenths + turn * (target - near) / (far - near)))
        tenths += turn
    return tenths * tenth


def compare(task: _tasks.Task, steps: int, contenders: dict[str, Contender]) -> Table:
    rows: list[Row] = []
    reruns = []
    for name, each in contenders.items():
        trainer = _tasks.Trainer(task, each.make, each.dtype, steps)
        cached = functools.cache(trainer)
        budget = steps // 2 if rows else steps
        start = each.rate, each.momentum
        rate, momentum = tune(lambda *x, run=cached, n=budget: run(*x, 0, n)[0], *start)
        train = functools.partial(cached, rate, momentum)
        taken = _steps_to(train, steps // _TENTHS, rows[0]["loss"]) if rows else steps
        tuned = {"rate": rate, "momentum": momentum, "budget": budget}
        rows.append({"name": name, **tuned, "loss": _mean_loss(train, budget), "steps": taken})
        reruns.append(functools.partial(trainer, rate, momentum, steps=taken))
    # The timed runs take turns, so that a slow spell of the machine falls on all of them.
    times = np.array([[rerun(seed)[1] for rerun in reruns] for seed in range(_SEEDS)])
    for row, seconds in zip(rows, times.T, strict=True):
        row["seconds"] = float(np.median(seconds))
        row["ratio"] = float(np.median(seconds / times[:, 0]))
        row["spread"] = float(np.ptp(seconds) / np.median(seconds))
    return Table(f"Steps to AdamW's validation loss: {task.name}, means of {_SEEDS} seeds", rows)


def run(options: Options) -> Iterator[Table]:
    if options.small:
        yield compare(_tasks.autoencoder(), 20, dict(list(CONTENDERS.items())[:2]))
        return
    transformer, gru = _tasks.transformer(options.text, batch=64), _tasks.recurrent(options.text)
    for task in (transformer, _tasks.convolutional(), _tasks.autoencoder(), gru):
        yield compare(task, 800, CONTENDERS)
