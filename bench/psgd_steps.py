"""How many steps, and seconds, PSGD and Muon take to reach tuned AdamW's final loss."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

import jax_opt
from bench import _tasks
from bench._options import Options
from bench._table import Row, Table

_BUDGETS = (0.5, 0.6, 0.7, 1.0)  # of AdamW's steps; each is a run with its own full schedule


def _muon_axes(params: Any) -> Any:
    """Gives Muon every hidden kernel, as a matrix, and leaves the rest to its Adam."""

    def axes(path: Any, x: jax.Array) -> Any:
        name = jax.tree_util.keystr(path)
        is_output_layer = name.endswith(("Dense_4']['kernel']", "Conv_3']['kernel']"))
        if "kernel" not in name or is_output_layer:
            return None
        inputs = 1 if x.ndim == 3 and "'out'" not in name else x.ndim - 1
        return optax.contrib.MuonDimensionNumbers(
            tuple(range(inputs)), tuple(range(inputs, x.ndim))
        )

    return jax.tree.map_with_path(axes, params)


_MUON = functools.partial(
    optax.contrib.muon, muon_weight_dimension_numbers=_muon_axes, consistent_rms=0.2
)
_ADAMW_RATES = (5e-3, 1e-2, 2e-2, 4e-2)
_PSGD_RATES = (1.5e-3, 3e-3, 6e-3, 1.2e-2)
_CONTENDERS: dict[str, tuple[Callable[..., Any], str, tuple[float, ...]]] = {
    "AdamW fp32": (optax.adamw, "float32", _ADAMW_RATES),
    "psgd_kron bf16": (jax_opt.psgd_kron, "bfloat16", _PSGD_RATES),
    # The factors that a wider model gets by default.
    "psgd_kron bf16, skew 1": (
        functools.partial(jax_opt.psgd_kron, max_dense_skew=1),
        "bfloat16",
        _PSGD_RATES,
    ),
    "Muon fp32": (_MUON, "float32", _ADAMW_RATES),
}


def _compare(task: _tasks.Task, steps: int, small: bool) -> Table:
    table: list[Row] = []
    for name, (optimizer, dtype, rates) in list(_CONTENDERS.items())[: 1 if small else None]:
        best = None
        for budget in _BUDGETS if table and not small else (1.0,):
            train = functools.cache(_tasks.Trainer(task, optimizer, dtype, round(budget * steps)))
            best = best or min((train(rate, 0)[0], rate) for rate in rates)[1]
            losses, seconds = zip(*(train(best, seed) for seed in range(3)), strict=True)
            loss = statistics.mean(losses)
            reached = not table or loss <= table[0]["loss"]
            table.append(
                {
                    "name": name,
                    "steps": round(budget * steps),
                    "rate": best,
                    "loss": loss,
                    "range": max(losses) - min(losses),
                    "seconds": statistics.median(seconds),
                    "reached": "yes" if reached else "no",
                }
            )
            if reached:
                break
    return Table(f"Steps to AdamW's validation loss: {task.name}, means of 3 seeds", table)


def run(options: Options) -> Iterator[Table]:
    yield _compare(_tasks.convolutional(), 2 if options.small else 800, options.small)
    if not options.small:
        yield _compare(_tasks.transformer(options.text), 800, small=False)
