"""Saves a run's tables as Markdown, JSON and plots, with the hardware and versions."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from matplotlib.figure import Figure

from bench._table import Table
from bench._timing import sees_a_gpu
from jax_opt.demo._report import plot_gaps

_PACKAGES = (
    "jax optax torch triton torchao bitsandbytes torch-optimi heavyball psgdax emerging-optimizers"
    " flashoptim liger-kernel cut-cross-entropy"
)


def _device() -> str:
    if sees_a_gpu("torch"):
        return importlib.import_module("torch").cuda.get_device_name()
    return jax.devices()[0].device_kind


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    facts = {
        "device": _device(),
        "cpu": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
    }
    for package in _PACKAGES.split():
        for found in importlib.metadata.distributions(name=package):
            facts[package] = found.version
    return facts


def _plot(tables: Sequence[Table], path: Path) -> None:
    """Curves side by side, or bars of ratios one above another."""
    has_curves = bool(tables[0].curves)
    size = (5.5 * len(tables), 4) if has_curves else (10, 2.8 * len(tables))
    figure = Figure(figsize=size, layout="constrained")
    grid = (1, len(tables)) if has_curves else (len(tables), 1)
    for axes, table in zip(figure.subplots(*grid, squeeze=False).flat, tables, strict=True):
        axes.set_title(textwrap.fill(table.title, 55 if has_curves else 110), fontsize=10)
        if has_curves:
            plot_gaps(axes, table.curves)
        else:
            rows = [row for row in table.rows[::-1] if row.get("ratio")]
            bars = axes.barh([row["name"] for row in rows], [row["ratio"] for row in rows])
            axes.bar_label(bars, fmt="%.2f")
    figure.savefig(path, dpi=110)


def save(tables: Sequence[Table], folder: Path) -> None:
    facts = machine()
    heading = ", ".join(f"{name} {value}" for name, value in facts.items())
    (folder / "results.md").write_text(
        "\n".join([heading, "", *map(Table.markdown, tables)]), "utf-8"
    )
    results = {"machine": facts, "tables": list(map(dataclasses.asdict, tables))}
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    if timed := [table for table in tables if any(row.get("ratio") for row in table.rows)]:
        _plot(timed, folder / "ratios.png")
    if trained := [table for table in tables if table.curves]:
        _plot(trained, folder / "convergence.png")
