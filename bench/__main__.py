"""Runs benchmarks on the device at hand and saves their tables, plots and JSON."""

import argparse
import importlib
from pathlib import Path

from bench import _report
from bench._options import Options

NEED_TRANSFORMERS = ("fuse_loss", "pretrained")
SUITES = (
    "adamw",
    "chains",
    "scaling",
    "kernels",
    "gram",
    "matrix_memory",
    "psgd_time",
    "psgd_steps",
    "bridge",
    "memory",
    "host",
    "instructions",
    "losses",
    "matmul",
    "sharding",
    "training",
    "convergence",
    *NEED_TRANSFORMERS,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--text", type=Path, help="for the language model (default: the demo's)")
    parser.add_argument("--no-peers", action="store_true", help="skip torchao and the other peers")
    parser.add_argument("--out", type=Path, default="bench-results", help="default: %(default)s")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if args.text and not args.text.is_file():
        parser.error(f"--text: there is no file {args.text}")
    args.out.mkdir(parents=True, exist_ok=True)
    print(_report.machine(), end="\n\n")
    options, tables = Options(args.small, not args.no_peers, args.text), []
    for suite in args.suites or SUITES:
        for table in importlib.import_module(f"bench.{suite}").run(options):
            print(table.markdown(), flush=True)
            tables.append(table)
            _report.save(tables, args.out)
    print(f"Saved in {args.out}")


if __name__ == "__main__":
    main()
