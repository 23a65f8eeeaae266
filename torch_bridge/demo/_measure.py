"""Runs one recipe with a progress bar, and measures its loss, speed and memory."""

import contextlib
import dataclasses
import gc
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers
from tqdm import tqdm

import torch_bridge
from torch_bridge._routes.selection import likely_route
from torch_bridge.demo import finetune
from torch_bridge.demo._inputs import Corpus
from torch_bridge.demo._memory import held_bytes, peak_memory

_EVALUATIONS = 4
_WEIGHED_STEP = 2  # the first that finds the optimizer's state in place, and its kernels compiled


@dataclasses.dataclass
class Run:
    name: str
    curve: dict[int, float]  # the held-out loss by step
    tokens_a_second: float
    peak_bytes_a_parameter: float
    route: str

    @property
    def loss(self) -> float:
        return self.curve[max(self.curve)]


@torch.no_grad()
def _held_out_loss(model: Any, rows: torch.Tensor) -> float:
    model.eval()  # the Trainer switches back at its next step
    with torch.autocast(model.device.type, torch.bfloat16):
        each = [torch_bridge.hf.token_log_probs(model, x.to(model.device)) for x in rows.split(4)]
    return -torch.cat(each).mean().item()


class _Meter(transformers.TrainerCallback):
    def __init__(self, trainer: Any, held_out: torch.Tensor, progress: tqdm) -> None:
        self._trainer, self._held_out, self._progress = trainer, held_out, progress
        self._weighing = contextlib.ExitStack()
        self.curve = {0: _held_out_loss(trainer.model, held_out)}
        self.seconds: list[float] = []

    def _now(self) -> float:
        if self._trainer.model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step + 1 == min(_WEIGHED_STEP, state.max_steps):
            buffers = (x for each in self._trainer.optimizer.state.values() for x in each.values())
            held = *self._trainer.model.parameters(), *filter(torch.is_tensor, buffers)
            self.held_bytes = held_bytes(held)
            self.peak = self._weighing.enter_context(peak_memory(args.device.type))
        self._began = self._now()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.seconds.append(self._now() - self._began)
        self._weighing.close()
        step, steps = state.global_step, state.max_steps
        if step * _EVALUATIONS // steps > (step - 1) * _EVALUATIONS // steps:
            self.curve[step] = _held_out_loss(self._trainer.model, self._held_out)
            self._progress.set_postfix_str(f"held-out loss {self.curve[step]:.3f}", refresh=False)
        self._progress.update()


def measure(name: str, model_name: str, corpus: Corpus, steps: int) -> Run:
    recipe = finetune.RECIPES[name]
    gc.collect()  # the last run's model would otherwise be freed while this one is weighed
    with tempfile.TemporaryDirectory() as folder:
        trainer: Any = finetune.make_trainer(model_name, corpus.train, recipe, steps, folder)
        for printer in (transformers.ProgressCallback, transformers.PrinterCallback):
            trainer.remove_callback(printer)
        with tqdm(desc=f"{name:<26}", total=steps, unit="step", mininterval=1) as progress:
            trainer.add_callback(meter := _Meter(trainer, corpus.held_out, progress))
            trainer.train()
    seconds = statistics.median(meter.seconds[_WEIGHED_STEP:] or meter.seconds[-1:])
    is_ours = recipe.halfstep is not None
    return Run(
        name,
        meter.curve,
        finetune.MICRO_BATCHES * corpus.train.shape[1] / seconds,
        (meter.held_bytes + meter.peak.bytes) / trainer.model.num_parameters(),
        likely_route("auto", trainer.model.device, recipe.dtype) if is_ours else "torch.optim",
    )
