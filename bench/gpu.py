"""A whole first visit to a GPU in under 8 minutes, from a bare checkout, with one report.

Each test file and each benchmark has a process and a time limit of its own, so that one crash
or hang hides nothing else.
"""

import argparse
import concurrent.futures
import importlib.util
import subprocess
import sys
import time
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_SUITES = ("bridge", "memory", "kernels", "host", "gram", "matmul", "adamw")
_VISIT_SECONDS = 470
_TEST_SECONDS = 160
_RESERVED_SECONDS = 35  # for each suite still to come
_NEEDS_NO_GPU = (
    "not (interpreted or h100 or x86 or ranks or cache or compiler_auto or gfloat or cpu"
    " or ampere or damaged or forked or billion)"
)
_TEST_FILES = [
    "torch_bridge/test_triton",
    *(f"torch_bridge/test_{name}" for name in ("int8", "offload", "in_backward")),
    "jax_opt/test_int8",
    "kernels_pallas/test_launch",
    "kernels_pallas/test_gram",
    "kernels_pallas/test_indexing",
    *(
        f"jax_opt/test_{name}"
        for name in ("against_reference", "round", "known_faults", "backends")
    ),
    *(f"jax_opt/test_{name}" for name in ("psgd_reference", "losses", "matmul")),
    *(f"torch_bridge/test_{name}" for name in ("cross_framework", "optimizer", "checkpoint")),
    *(f"torch_bridge/test_{name}" for name in ("known_faults", "losses", "matmul")),
    *(
        f"torch_bridge/test_{name}"
        for name in ("in_place", "plan", "raw_memory", "cast", "average")
    ),
]


def _section(title: str, arguments: list[str], seconds: float) -> tuple[bool, str]:
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *arguments],
        cwd=_ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output = process.communicate(timeout=seconds)[0]
        outcome = "ok" if process.returncode == 0 else f"FAILED with status {process.returncode}"
    except subprocess.TimeoutExpired:
        process.kill()
        output, outcome = process.communicate()[0], "TIMED OUT"
    heading = f"## {title}: {outcome} after {time.monotonic() - began:.0f} s"
    print(heading, flush=True)
    return outcome == "ok", f"{heading}\n\n```\n{output[-20_000:]}\n```\n"


def _test(name: str) -> tuple[bool, str]:
    # In torch, the tests that run on a GPU are those marked so.
    select = ["-m", "gpu"] if name.startswith("torch") else ["-k", f"gpu or ({_NEEDS_NO_GPU})"]
    arguments = [
        "pytest",
        "-v",  # names each result as it comes, so that a time limit hides none
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *select,
        f"tests/{name}.py",
    ]
    if name.endswith("reference") and importlib.util.find_spec("xdist"):
        arguments += ["-n", "6"]  # these files compile the most
    return _section(name, arguments, _TEST_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument(
        "--small", action="store_true", help="rehearse at tiny sizes, on any device"
    )
    parser.add_argument("--out", type=Path, default="bench-results", help="default: %(default)s")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    report = args.out / "gpu.md"

    deadline = time.monotonic() + _VISIT_SECONDS
    names = [
        name for name in _TEST_FILES if "torch" not in name or importlib.util.find_spec("torch")
    ]
    with concurrent.futures.ThreadPoolExecutor(len(names) + 1) as pool:
        machine = pool.submit(_section, "machine", ["jax_opt.info"], _TEST_SECONDS)
        tests = pool.map(_test, ["kernels_pallas/test_gram"] if args.small else names)
        sections = [machine.result(), *tests]
    for suite in _SUITES:
        if suite not in ("bridge", "memory", "host") or importlib.util.find_spec("torch"):
            options = [
                "--out",
                str(args.out.absolute() / suite),
                "--small" if args.small else "--no-peers",
            ]
            reserved = _RESERVED_SECONDS * len(_SUITES[_SUITES.index(suite) + 1 :])
            seconds = deadline - time.monotonic() - reserved
            sections.append(_section(suite, ["bench", suite, *options], seconds))
        report.write_text("\n".join(text for _, text in sections), "utf-8")
    print(f"Wrote {report}")
    sys.exit(not all(ok for ok, _ in sections))


if __name__ == "__main__":
    main()
