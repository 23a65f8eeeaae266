"""A whole first visit to a GPU in under 8 minutes, from a bare checkout, with one report.

Each test file and each benchmark has a process and a time limit of its own, so that one crash
or hang hides nothing else. What has never run on a card comes first, and the report names
whatever the limits cut off.
"""

import argparse
import concurrent.futures
import importlib.util
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parent.parent
_VISIT_SECONDS = 460
_TEST_SECONDS = 170  # for all of them together
_PROCESSES = 16
_RESERVED_SECONDS = 20  # for each suite still to come
_SUITES = ("bridge", "training", "memory", "losses", "kernels", "adamw", "matmul", "gram")
_NEED_TORCH = _SUITES[:4]
_NEEDS_NO_GPU = (
    "not (interpreted or h100 or x86 or ranks or cache or compiler_auto or gfloat or cpu"
    " or ampere or damaged or forked or billion)"
)
_NEVER_RUN = {
    "torch_bridge": "triton int8 offload in_backward losses muon average",
    "jax_opt": "int8 losses matmul muon matrix accumulate backends",
}
_OTHERS = {
    "kernels_pallas": "launch gram indexing",
    "jax_opt": "against_reference psgd_reference round known_faults",
    "torch_bridge": "cross_framework optimizer checkpoint known_faults matmul in_place plan "
    "raw_memory cast",
}
_TEST_FILES = [
    f"{folder}/test_{name}"
    for files in (_NEVER_RUN, _OTHERS)
    for folder, names in files.items()
    for name in names.split()
]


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


def _test_file(name: str, deadline: float) -> _Section:
    # In torch, the tests that run on a GPU are those marked so.
    select = ["-m", "gpu"] if name.startswith("torch") else ["-k", f"gpu or ({_NEEDS_NO_GPU})"]
    return _tests(name, [*select, f"tests/{name}.py"], deadline - time.monotonic())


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
    report, began = args.out / "gpu.md", time.monotonic()

    has_torch = importlib.util.find_spec("torch") is not None
    names = [name for name in _TEST_FILES if has_torch or "torch" not in name]
    with concurrent.futures.ThreadPoolExecutor(_PROCESSES) as pool:
        machine = pool.submit(_section, "machine", ["jax_opt.info"], _TEST_SECONDS)
        tests = pool.map(
            lambda name: _test_file(name, began + _TEST_SECONDS),
            ["kernels_pallas/test_gram"] if args.small else names,
        )
        sections = [machine.result(), *tests]
    suites = [suite for suite in _SUITES if has_torch or suite not in _NEED_TORCH]
    for still_to_come, suite in zip(reversed(range(len(suites))), suites, strict=True):
        _write(report, sections)
        left = began + _VISIT_SECONDS - time.monotonic() - _RESERVED_SECONDS * still_to_come
        options = [
            "--out",
            str(args.out.absolute() / suite),
            "--no-peers",
            *["--small"] * args.small,
        ]
        sections.append(
            _section(suite, ["bench", suite, *options], _VISIT_SECONDS if args.small else left)
        )
    _write(report, sections)
    print(f"Wrote {report}")
    sys.exit(not all(section.is_ok for section in sections))


if __name__ == "__main__":
    main()
