"""A whole first visit to a GPU in under 8 minutes, from a bare checkout, with one report.

What matters most comes first: the Triton kernels' tests, the step beside torch's fused AdamW, and a
training step with its memory. Each group of tests and each benchmark has a process and a time limit
of its own, so that one crash or hang hides nothing else. The report names whatever did not run.
"""

import argparse
import concurrent.futures
import functools
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parent.parent
_VISIT_SECONDS = 460
_PROCESSES = 16
_NEEDS_NO_GPU = (
    "not (interpreted or h100 or x86 or ranks or cache or compiler_auto or gfloat or cpu"
    " or ampere or damaged or forked or billion)"
)
_TRITON_TESTS = (
    "triton triton_launches triton_training trial packed_gradients factored fusion loss_kernels "
    "error_feedback quantized_weights"
)
_OTHER_TESTS = {
    "torch_bridge": "int8 streams offload in_backward losses muon average cross_framework "
    "optimizer checkpoint known_faults matmul torch_route pieces plan raw_memory cast "
    "muon_whole_model rounding_mode",
    "jax_opt": "trial int8 losses matmul muon matrix accumulate backends against_reference "
    "psgd_reference round known_faults quantized_weights",
    "kernels_pallas": "launch indexing",
}


def _files(folder: str, names: str) -> list[str]:
    return [f"tests/{folder}/test_{name}.py" for name in names.split()]


class _Section(NamedTuple):
    heading: str
    output: str = ""
    is_ok: bool = False


def _section(title: str, arguments: list[str], seconds: float) -> _Section:
    if seconds < 1:
        return _Section(f"{title}: NOT STARTED, for lack of time")
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *arguments],
        cwd=_ROOT,
        env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ},  # they share the card
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=seconds)[0]
        outcome = "ok" if process.returncode == 0 else f"FAILED with status {process.returncode}"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # with its children, which hold its output open
        output, outcome = process.communicate()[0], "TIMED OUT"
    if reason := re.search(r"NOT RUN: .*?(?= *!*$)", output, re.MULTILINE):
        outcome = f"{reason[0]}; stopped"
    heading = f"{title}: {outcome} after {time.monotonic() - began:.0f} s"
    print(heading, flush=True)
    return _Section(heading, output, outcome == "ok")


def _tests(title: str, arguments: list[str], seconds: float) -> _Section:
    """Names the tests that were chosen and gave no result."""
    options = ["-v", "--tb=short", "-p", "no:cacheprovider", "-p", "bench._chosen_tests"]
    section = _section(title, ["pytest", *options, *arguments], seconds)
    chosen = re.findall(r"^chosen: (.*)$", section.output, re.MULTILINE)
    ended = re.findall(r"^ended: (.*)$", section.output, re.MULTILINE)
    output = re.sub(r"^(chosen|ended): .*\n+", "", section.output, flags=re.MULTILINE)[-20_000:]
    if cut_off := [name for name in chosen if name not in ended]:
        heading = f"{section.heading}, {len(cut_off)} of {len(chosen)} tests cut off"
        return _Section(heading, "\n".join([output, "", *(f"CUT OFF: {x}" for x in cut_off)]))
    return section._replace(output=output)


_Job = Callable[[float], _Section]
"""It is given its seconds."""


class _Stage(NamedTuple):
    """Jobs that run side by side, and the most time that they may take together."""

    seconds: float
    jobs: Sequence[_Job]


def _test_job(files: list[str], part: str, needs_gpu: bool) -> _Job:
    framework = "torch" if "torch" in files[0] else "jax"
    # In torch, the tests that run on a GPU are those marked so.
    select = ["-m", "gpu"] if framework == "torch" else ["-k", f"gpu or ({_NEEDS_NO_GPU})"]
    options = [*select, f"--part={part}", *[f"--gpu-of={framework}"] * needs_gpu]
    title = files[0] if len(files) == 1 else f"The Triton kernels' tests, part {part}"
    return functools.partial(_tests, title, [*options, *files])


def _stages(out: Path, small: bool) -> list[_Stage]:
    """Those before the other tests have so little time in all that the visit cannot end in them."""

    def suite(name: str, seconds: float) -> _Stage:
        options = ["--out", str(out / name), "--small" if small else "--gpu"]
        # The other suites' peers compile for longer than the visit has.
        options += [] if name in ("step", "losses") else ["--no-peers"]
        return _Stage(seconds, [functools.partial(_section, name, ["bench", name, *options])])

    parts, triton = _PROCESSES - 1, _files("torch_bridge", _TRITON_TESTS)
    first = [_test_job(triton, f"{i + 1}/{parts}", True) for i in range(0 if small else parts)]
    others = [file for pair in _OTHER_TESTS.items() for file in _files(*pair)]
    others = _files("kernels_pallas", "indexing") if small else others
    return [
        _Stage(100, [functools.partial(_section, "machine", ["jax_opt.info"]), *first]),
        suite("step", 70),
        suite("training", 90),
        _Stage(150, [_test_job([file], "1/1", not small) for file in others]),
        *(
            suite(x, 70)
            for x in (
                "matrix_step",
                "losses",
                "gradients",
                "memory",
                "bridge",
                "kernels",
                "adamw",
                "matmul",
            )
        ),
    ]


def _run(stage: _Stage, deadline: float) -> list[_Section]:
    with concurrent.futures.ThreadPoolExecutor(_PROCESSES) as pool:
        return list(pool.map(lambda job: job(deadline - time.monotonic()), stage.jobs))


def _write(report: Path, sections: list[_Section]) -> None:
    faults = [f"- {x.heading}" for x in sections if not x.is_ok] or ["Everything ran and passed."]
    details = (f"\n## {x.heading}\n\n```\n{x.output}\n```" for x in sections)
    report.write_text("\n".join([*faults, *details, ""]), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument(
        "--small", action="store_true", help="rehearse at tiny sizes, on any device"
    )
    parser.add_argument("--out", type=Path, default="bench-results", help="default: %(default)s")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    report, end = args.out / "gpu.md", time.monotonic() + _VISIT_SECONDS
    sections: list[_Section] = []
    for stage in _stages(args.out.absolute(), args.small):
        now = time.monotonic()
        sections += _run(
            stage, now + _VISIT_SECONDS if args.small else min(now + stage.seconds, end)
        )
        _write(report, sections)
    print(f"Wrote {report}")
    sys.exit(not all(section.is_ok for section in sections))


if __name__ == "__main__":
    main()
