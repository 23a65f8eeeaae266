"""Runs benchmarks on the device at hand and saves their tables, plots and JSON."""

import argparse
import importlib
import sys
from pathlib import Path

from bench import _report
from bench._options import Options
from bench._timing import on_gpu, why_not_on_gpu

NEED_TRANSFORMERS = (
    "long_run",
    "fuse_loss",
    "pretrained",
    "accumulating",
    "adafactor",
    "trainer_memory",
    "llama_8b",
)
_JAX, _TORCH, _BOTH = ("jax",), ("torch",), ("jax", "torch")
# Each with the frameworks that it times. On a machine with a GPU, all of them must see it.
SUITES = {
    "adamw": _JAX,
    "chains": _JAX,
    "scaling": _JAX,
    "kernels": _JAX,
    "matrix_memory": _JAX,
    "psgd_time": _JAX,
    "psgd_steps": _JAX,
    "step": _TORCH,
    "bridge": _BOTH,
    "matrix_step": _TORCH,
    "memory": _TORCH,
    "gradients": _TORCH,
    "any_optimizer": _TORCH,
    "host": _TORCH,
    "instructions": (),
    "traffic": (),
    "losses": _BOTH,
    "matmul": _JAX,
    "sharding": _JAX,
    "training": _TORCH,
    "convergence": _JAX,
    **dict.fromkeys(NEED_TRANSFORMERS, _TORCH),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--text", type=Path, help="for the language model (default: the demo's)")
    parser.add_argument("--no-peers", action="store_true", help="skip torchao and the other peers")
    parser.add_argument("--out", type=Path, default="bench-results", help="default: %(default)s")
    parser.add_argument("--gpu", action="store_true", help="time nothing on a CPU in a GPU's place")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if args.text and not args.text.is_file():
        parser.error(f"--text: there is no file {args.text}")
    args.out.mkdir(parents=True, exist_ok=True)
    print(_report.machine(), end="\n\n")
    options, tables = Options(args.small, not args.no_peers, args.text), []
    left_out = []
    for suite in args.suites or SUITES:
        if (args.gpu or on_gpu()) and (reason := why_not_on_gpu(SUITES[suite])):
            left_out.append(f"{suite}: {reason}")
            continue
        try:
            module = importlib.import_module(f"bench.{suite}")
        except ModuleNotFoundError as error:
            left_out.append(f"{suite}: NOT RUN: {error.name} is not installed")
            continue
        for table in module.run(options):
            print(table.markdown(), flush=True)
            tables.append(table)
            _report.save(tables, args.out)
    if tables:
        print(f"Saved in {args.out}")
    sys.exit("\n".join(left_out) or None)


if __name__ == "__main__":
    main()
