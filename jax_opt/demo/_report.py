"""The table and the plot."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jax_opt.demo._train import Run


def table(runs: Sequence[Run]) -> str:
    """The first run is the baseline."""
    row = "{:<18}{:>10}{:>10}{:>13}{:>9}{:>8}  {}".format
    lines = [row("", "val. loss", "vs fp32", "bytes/param", "ms/step", "rate", "back end")]
    lines += [
        row(
            run.recipe.name,
            f"{run.loss:.4f}",
            f"{run.loss / runs[0].loss - 1:+.2%}",
            f"{run.bytes_per_parameter:.1f}",
            f"{1000 * run.seconds_per_step:.1f}",
            f"{run.recipe.rate:g}",
            run.recipe.backend,
        )
        for run in runs
    ]
    return "\n".join([*lines, "", "Bytes count weights, gradients and optimizer state."])


def plot_gaps(axes: Axes, curves: Mapping[str, Mapping[int, float]]) -> None:
    """Plots each run's loss as its difference from the first run's. The losses themselves would lie
    on top of one another."""
    (baseline_name, baseline), *others = curves.items()
    axes.axhline(0, color="gray", linewidth=1, linestyle="--")
    for (name, curve), marker in zip(others, itertools.cycle("xo^sDv"), strict=False):
        gaps = [100 * (loss / baseline[step] - 1) for step, loss in curve.items()]
        axes.plot(list(curve), gaps, marker=marker, fillstyle="none", label=name, linewidth=1.3)
    axes.set(xlabel="step", ylabel=f"validation loss, % above {baseline_name}")
    if others:
        axes.legend(fontsize=8)


def plot(runs: Sequence[Run], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    plot_gaps(figure.subplots(), {run.recipe.name: run.curve for run in runs})
    figure.savefig(path, dpi=130)
