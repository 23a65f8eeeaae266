"""Fine-tunes a pretrained model with fp32 master weights, in plain bf16 and with halfstep."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

_EXTRA = ("accelerate", "chardet", "matplotlib", "tqdm", "transformers")
_PLOT_FORMATS = (".png", ".pdf", ".svg")


def _stop(reason: object) -> NoReturn:
    sys.exit(f"error: {reason}")


def _arguments(given: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m torch_bridge.demo", description=__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--model", default="EleutherAI/pythia-14m", metavar="NAME", help=f"or a folder; {default}")
    add("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    add("--steps", type=int, default=40, metavar="N", help=f"in each run; {default}")
    add("--plot", type=Path, default="halfstep-torch-demo.png", metavar="FILE", help=default)
    args = parser.parse_args(given)
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        _stop(f'the demo needs {", ".join(missing)}. In a clone, run pip install ".[demo-torch]".')
    if args.steps < 1:
        _stop(f"--steps must be at least 1, got {args.steps}.")
    if args.plot.suffix.lower() not in _PLOT_FORMATS or args.plot.is_dir():
        _stop(f"--plot must name a file that ends in {', '.join(_PLOT_FORMATS)}.")
    if not (args.plot.parent.is_dir() and os.access(args.plot.parent, os.W_OK)):
        _stop(f"cannot write in {args.plot.parent.absolute()}. Give --plot another place.")
    return args


def main(given: Sequence[str] | None = None) -> None:
    args = _arguments(given)
    # Given several GPUs, the Trainer would wrap the model in nn.DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would write into the progress bar

    # Imported once the extra is known to be there.
    import transformers

    from torch_bridge.demo import _inputs, _measure, _report, finetune

    transformers.logging.set_verbosity_error()
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        text = _inputs.read_text(args.text)
        corpus = _inputs.corpus_for(args.model, text, args.steps, device_type)
    except _inputs.InputError as error:
        _stop(error)
    transformers.logging.disable_progress_bar()  # only now, so that a download shows its own
    source = args.text or "Python's help topics"
    where = torch.cuda.get_device_name() if device_type == "cuda" else "the CPU"
    print(
        f"Fine-tuning {args.model} on {source}, on {where}: {args.steps} steps of "
        f"{finetune.MICRO_BATCHES} micro-batches of {corpus.train.shape[1]} tokens.",
        flush=True,
    )
    runs = [_measure.measure(name, args.model, corpus, args.steps) for name in finetune.RECIPES]
    print(f"\n{_report.table(runs)}")
    _report.plot(runs, args.plot)
    print(f"Saved the plot to {args.plot}")


if __name__ == "__main__":
    main()
