"""Times contenders in turn, so that a noisy machine treats them alike."""

import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable, Iterable, Mapping

import jax
import numpy as np

from bench._table import Row


@functools.cache
def sees_a_gpu(framework: str) -> bool:
    """`framework` is "jax" or "torch"."""
    if framework == "jax":
        return jax.default_backend() == "gpu"
    return (
        bool(importlib.util.find_spec("torch"))
        and importlib.import_module("torch").cuda.is_available()
    )


def why_not_on_gpu(frameworks: Iterable[str]) -> str | None:
    blind = [name for name in frameworks if not sees_a_gpu(name)]
    return f"NOT RUN: no GPU is seen by {' or '.join(blind)}" if blind else None


def on_gpu() -> bool:
    return sees_a_gpu("jax") or sees_a_gpu("torch")


def torch_device() -> str:
    return "cuda" if on_gpu() else "cpu"


def wait_for_torch() -> None:
    if sees_a_gpu("torch"):
        import torch

        torch.cuda.synchronize()


@dataclasses.dataclass
class Contender:
    step: Callable[[], object]
    wait: Callable[[], object] = lambda: None
    facts: Row = dataclasses.field(default_factory=dict)  # further columns


@dataclasses.dataclass
class Timing:
    seconds: float  # the median
    spread: float  # the interquartile range over the median
    first_call: float  # set-up and compilation included
    facts: Row


def race(
    makers: Mapping[str, Callable[[], Contender]],
    rounds: int = 15,
    spans: Mapping[str, int] | None = None,
) -> dict[str, Timing | str]:
    """Each contender's timing or, for a peer that cannot run, the reason.

    `spans` gives the steps in one sample, for contenders whose steps differ in cost.
    """
    results: dict[str, Timing | str] = dict.fromkeys(makers, "")
    entrants = {}
    for name, make in makers.items():
        try:
            began = time.perf_counter()
            contender = make()
            contender.step()
            contender.wait()
            entrants[name] = contender, time.perf_counter() - began
        except Exception as error:
            if name.startswith("halfstep") and not isinstance(error, ImportError):
                raise
            results[name] = f"cannot run: {type(error).__name__}: {error}".splitlines()[0][:100]

    # A GPU is kept busy, as in training, where the host runs ahead of it.
    repeats, pause = (10, 0) if on_gpu() else (1, 0.01)
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(1 + rounds):
        for name, (contender, _) in entrants.items():
            time.sleep(pause)  # lets the last contender's threads stop spinning
            steps = (spans or {}).get(name, repeats)
            began = time.perf_counter()
            for _ in range(steps):
                contender.step()
            contender.wait()
            samples[name].append((time.perf_counter() - began) / steps)
    for name, (contender, first_call) in entrants.items():
        low, median, high = map(float, np.percentile(samples[name][1:], [25, 50, 75]))
        results[name] = Timing(median, (high - low) / median, first_call, contender.facts)
    return results


def rows(results: Mapping[str, Timing | str], baseline: str) -> list[Row]:
    """Table rows, with each time as a ratio to that of `baseline`."""
    base = results[baseline]
    table: list[Row] = []
    for name, result in results.items():
        if isinstance(result, str):
            table.append({"name": name, "note": result})
            continue
        ratio = result.seconds / base.seconds if isinstance(base, Timing) else None
        times = {"ms": 1000 * result.seconds, "spread %": 100 * result.spread, "ratio": ratio}
        table.append({"name": name, **times, "first call s": result.first_call, **result.facts})
    return table
