"""Runs benchmarks on the device at hand and prints their tables."""

import argparse
import importlib
from pathlib import Path

import jax

from bench._options import Options

SUITES = (
    "adamw",
    "kernels",
    "gram",
    "psgd_time",
    "psgd_steps",
    "bridge",
    "losses",
    "matmul",
    "sharding",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--text", type=Path, help="for the language model (default: the demo's)")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    for suite in args.suites or SUITES:
        for table in importlib.import_module(f"bench.{suite}").run(Options(args.small, args.text)):
            print(table.markdown(), flush=True)


if __name__ == "__main__":
    main()
