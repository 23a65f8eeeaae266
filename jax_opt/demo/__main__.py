"""The demo's command line."""

import argparse
import functools
import importlib.util
import os
from pathlib import Path

import jax
import optax

import jax_opt
from jax_opt._backends.selection import BACKEND_NAMES, device_kind, select
from jax_opt.demo import _text
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.rules.adam import Adam

_PLOT_FORMATS = (".png", ".pdf", ".svg")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jax_opt.demo",
        description="Trains a small transformer in fp32 and in bf16, and compares the results.",
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="text to learn (default: Python's help topics)")
    add("--steps", type=int, default=600, help="steps in each run (default: %(default)s)")
    add("--seed", type=int, default=0, help="of weights, batches and rounding (default: 0)")
    add("--backend", choices=BACKEND_NAMES, default="auto", help="for halfstep (default: auto)")
    add(
        "--plot",
        type=Path,
        default="halfstep-demo.png",
        metavar="FILE",
        help="default: %(default)s",
    )
    return parser


def _check(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if missing := [m for m in ("flax", "matplotlib", "tqdm") if not importlib.util.find_spec(m)]:
        parser.error(f"the demo needs {', '.join(missing)}: install halfstep with its [demo] extra")
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if not 0 <= args.seed < 2**31:
        parser.error(f"--seed must lie in [0, 2**31), got {args.seed}")
    if args.plot.suffix.lower() not in _PLOT_FORMATS or args.plot.is_dir():
        parser.error(f"--plot must name a file that ends in {', '.join(_PLOT_FORMATS)}")
    if not (args.plot.parent.is_dir() and os.access(args.plot.parent, os.W_OK)):
        parser.error(f"--plot: cannot write in {args.plot.parent.absolute()}; name another place")


def _main() -> None:
    parser = _parser()
    args = parser.parse_args()
    _check(parser, args)
    try:
        corpus = _text.load(args.text)
    except _text.TextError as error:
        parser.error(f"--text: {error}")
    try:
        selection = select(args.backend, device_kind())
    except (RuntimeError, ValueError) as error:
        parser.error(f"--backend: {error}")

    # Imported once the extras are known to be there.
    from jax_opt.demo import _report
    from jax_opt.demo._train import Recipe, initial_weights, train

    largest = max(x.size for x in jax.tree.leaves(jax.eval_shape(initial_weights, 0)))
    x = jax.ShapeDtypeStruct((largest,), "bfloat16")
    backend = selection.backend_for(Step(Adam("decoupled")), Operands(x, x, (x, x))).name
    stochastic = functools.partial(jax_opt.sr_adamw, seed=args.seed, backend=args.backend)
    psgd = functools.partial(jax_opt.psgd_kron, seed=args.seed, backend=args.backend)
    int8 = functools.partial(stochastic, state_dtype="int8")
    # The best rates for the default text and steps, as `python -m bench convergence` finds them.
    recipes = [
        Recipe("fp32", "float32", optax.adamw, 7e-3, "optax"),
        Recipe("bf16 nearest", "bfloat16", optax.adamw, 1e-2, "optax"),
        Recipe("bf16 stochastic", "bfloat16", stochastic, 7e-3, backend),
        Recipe("bf16 int8-state", "bfloat16", int8, 7e-3, backend),
        Recipe("bf16 PSGD-Kron", "bfloat16", psgd, 3.5e-3, backend),
    ]
    source = args.text or "Python's help topics"
    print(
        f"Training on {corpus.train.size:,} bytes of {source}, {args.steps} steps a run.",
        flush=True,
    )
    runs = [train(recipe, corpus, args.steps, args.seed) for recipe in recipes]
    print(f"\n{_report.table(runs)}")
    _report.plot(runs, args.plot)
    print(f"Saved the curves to {args.plot}")


if __name__ == "__main__":
    _main()
