"""The table and the plot."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from jax_opt.demo._train import Run


def table(runs: Sequence[Run]) -> str:
    """The first run is the baseline."""
    row = "{:<18}{:>10}{:>10}{:>13}{:>9}  {}".format
    lines = [row("", "val. loss", "vs fp32", "bytes/param", "ms/step", "back end")]
    lines += [
        row(
            run.recipe.name,
            f"{run.loss:.4f}",
            f"{run.loss / runs[0].loss - 1:+.2%}",
            f"{run.bytes_per_parameter:.1f}",
            f"{1000 * run.seconds_per_step:.1f}",
            run.recipe.backend,
        )
        for run in runs
    ]
    return "\n".join([*lines, "", "Bytes count weights, gradients and optimizer state."])


def plot(runs: Sequence[Run], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for i, run in enumerate(runs):
        # The baseline is a wide band, so that it shows beneath a run that matches it.
        color, width = ("silver", 6) if i == 0 else (f"C{i - 1}", 1.5)
        label = f"{run.recipe.name}: {run.loss:.3f}"
        axes.plot(
            list(run.curve), list(run.curve.values()), label=label, color=color, linewidth=width
        )
    axes.set(xlabel="step", ylabel="validation loss (nats per byte)")
    axes.legend()
    figure.savefig(path, dpi=130)
