"""The table and the plot."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from torch_bridge.demo._measure import Run


def table(runs: Sequence[Run]) -> str:
    """The first run is the baseline."""
    row = "{:<27}{:>14}{:>9}{:>10}{:>18}  {}".format
    lines = [row("", "held-out loss", "vs fp32", "tokens/s", "peak bytes/param", "route")]
    lines += [
        row(
            run.name,
            f"{run.loss:.4f}",
            f"{run.loss / runs[0].loss - 1:+.2%}",
            f"{run.tokens_a_second:,.0f}",
            f"{run.peak_bytes_a_parameter:.1f}",
            run.route,
        )
        for run in runs
    ]
    remarks = (
        f"The loss started at {runs[0].curve[0]:.4f}. A peak counts weights, gradients, optimizer "
        "state and activations."
    )
    return "\n".join([*lines, "", remarks])


def plot(runs: Sequence[Run], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    losses, memory, speed = figure.subplots(1, 3, width_ratios=(3, 2, 2))
    names, colours = [run.name for run in runs], [f"C{i}" for i in range(len(runs))]
    for run, colour, marker in zip(runs, colours, "sxo^vD", strict=True):
        steps, values = zip(*run.curve.items(), strict=True)
        losses.plot(steps, values, color=colour, marker=marker, fillstyle="none", label=run.name)
    losses.set(xlabel="step", ylabel="held-out loss")
    losses.legend(fontsize=8)
    bars = memory.barh(names, [run.peak_bytes_a_parameter for run in runs], color=colours)
    memory.bar_label(bars, fmt="%.1f", label_type="center", color="white")
    memory.set(xlabel="peak bytes a parameter")
    bars = speed.barh(names, [run.tokens_a_second for run in runs], color=colours)
    speed.bar_label(bars, fmt="%.0f", label_type="center", color="white")
    speed.set(xlabel="tokens a second", yticks=[])
    for axes in (memory, speed):
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
