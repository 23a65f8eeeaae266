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
_TUNED_AT = 4  # tenths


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


def _is_hidden(params: Any) -> Any:
    return jax.tree.map(lambda _, axes: axes is not None, params, _muon_axes(params))


def _is_embedding(params: Any) -> Any:
    names = "embedding", "positions"
    return jax.tree.map_with_path(lambda path, _: str(path[-1].key in names), params)


class Contender(NamedTuple):
    make: Callable[..., optax.GradientTransformation]  # from the rate, the momentum and the decay
    dtype: str
    start: dict[str, float]  # of the search

    def optimizer(self, rate: Any, embeddings: Any = None, **settings: Any) -> Any:
        """Only the hidden layers decay, and the embeddings may have a multiple of the rate."""
        if embeddings is None:
            return self.make(rate, **settings)
        faster = self.make(lambda count: embeddings * rate(count), **settings)
        return optax.partition(
            {"False": self.make(rate, **settings), "True": faster}, _is_embedding
        )


def _adamw(rate: Any, momentum: Any, decay: Any) -> optax.GradientTransformation:
    return optax.adamw(rate, momentum, weight_decay=decay, mask=_is_hidden)


def _muon(make: Any, rate: Any, momentum: Any, decay: Any) -> optax.GradientTransformation:
    axes = {"muon_weight_dimension_numbers": _muon_axes}
    return make(rate, beta=momentum, weight_decay=decay, consistent_rms=0.2, **axes)


def _psgd(rate: Any, momentum: Any, decay: Any) -> optax.GradientTransformation:
    return jax_opt.psgd_kron(rate, momentum=momentum, weight_decay=decay, mask=_is_hidden)


def _start(rate: float, momentum: float, decay: float, embeddings: float) -> dict[str, float]:
    return {"rate": rate, "momentum": momentum, "decay": decay, "embeddings": embeddings}


CONTENDERS = {
    "AdamW, fp32": Contender(_adamw, "float32", _start(0.014, 0.6, 0.1, 15.0)),
    "sr_muon, bf16": Contender(
        functools.partial(_muon, jax_opt.sr_muon), "bfloat16", _start(0.056, 0.8, 0.25, 6.0)
    ),
    "optax's Muon, fp32": Contender(
        functools.partial(_muon, optax.contrib.muon), "float32", _start(0.056, 0.8, 0.25, 6.0)
    ),
    "psgd_kron, bf16": Contender(_psgd, "bfloat16", _start(0.007, 0.8, 0.6, 2.5)),
}


def _first_loss(train: Callable[..., Any], steps: int, **settings: float) -> float:
    return train(0, steps, **settings)[0]


def _mean_loss(train: Callable[..., Any], steps: int) -> float:
    return statistics.mean(train(seed, steps)[0] for seed in range(_SEEDS))


def _steps_to(train: Callable[..., Any], tenth: int, target: float) -> int:
    """Interpolated between the two budgets whose losses enclose `target`."""
    tenths = _TUNED_AT
    turn = -1 if _mean_loss(train, tenths * tenth) <= target else 1
    while 1 <= tenths + turn <= _TENTHS:
        near, far = (_mean_loss(train, n * tenth) for n in (tenths, tenths + turn))
        if (near <= target) != (far <= target):
            return round(tenth * (tenths + turn * (target - near) / (far - near)))
        tenths += turn
    return tenths * tenth


def compare(task: _tasks.Task, steps: int, contenders: dict[str, Contender]) -> Table:
    rows: list[Row] = []
    reruns: list[Any] = []
    for name, each in contenders.items():
        trainer: Any = _tasks.Trainer(task, each.optimizer, each.dtype, steps)
        cached = functools.cache(trainer)
        start = dict(each.start)
        if "True" not in jax.tree.leaves(_is_embedding(task.init(0))):
            del start["embeddings"]
        budget = steps * _TUNED_AT // _TENTHS if rows else steps
        best = tune(functools.partial(_first_loss, cached, budget), **start)
        train = functools.partial(cached, **best)
        taken = _steps_to(train, steps // _TENTHS, rows[0]["loss"]) if rows else steps
        losses = [train(seed, budget)[0] for seed in range(_SEEDS)]
        loss = {"loss": statistics.mean(losses), "range of seeds": max(losses) - min(losses)}
        rows.append({"name": name, **best, "budget": budget, **loss, "steps": taken})
        reruns.append(functools.partial(trainer, steps=taken, **best))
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
    yield compare(_tasks.words(options.text), 400, CONTENDERS)
