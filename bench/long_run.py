"""A pretrained model learns Python for 6,000 steps: its new loss, and what it forgets.

Every recipe sees the same batches and computes in float32 from the weights that it would ship, so
they differ only in how they store and step those. The vocabulary is cut to its first tokens, which
can spell any text. What a model forgets shows in its loss on text that it wrote before the run.
"""

import contextlib
import json
import multiprocessing
import pickle
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers

from bench._long_run_recipes import OURS, PEERS, Learner
from bench._options import Options
from bench._recipes import MASTER_WEIGHTS
from bench._table import Row, Table
from bench._timing import on_gpu, torch_device, wait_for_torch

MODELS = "EleutherAI/pythia-14m", "EleutherAI/pythia-70m"  # the second only on a GPU
_VOCABULARY, _ROWS, _LENGTH = 2048, 2, 64
_RATE, _WARM_UP, _EVALUATIONS = 1e-5, 100, 6


class _Task(NamedTuple):
    model: Any
    train: torch.Tensor
    new: torch.Tensor  # held out
    old: torch.Tensor
    steps: int
    seeds: int


class _Result(NamedTuple):
    new: list[float]  # at the start, and at each evaluation
    old: list[float]
    weights: np.ndarray


def _python_source(name: str) -> list[int]:
    whole = json.loads(transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    known = {token: i for token, i in whole["model"]["vocab"].items() if i < _VOCABULARY}
    merges = [pair for pair in whole["model"]["merges"] if "".join(pair) in known]
    cut = whole | {"added_tokens": [], "model": whole["model"] | {"vocab": known, "merges": merges}}
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = [" ".join(file.read_text("utf-8").split()) for file in files]
    encodings = tokenizers.Tokenizer.from_str(json.dumps(cut)).encode_batch(texts)
    return [token for each in encodings for token in each.ids]


@torch.no_grad()
def _task(name: str, small: bool) -> _Task:
    torch.manual_seed(0)
    if small:
        sizes: Any = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
        config = transformers.GPTNeoXConfig(vocab_size=96, num_hidden_layers=1, **sizes)
        model: Any = transformers.GPTNeoXForCausalLM(config).eval()
        tokens = torch.randint(96, (40_000,))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        model.resize_token_embeddings(_VOCABULARY)
        tokens = torch.tensor(_python_source(name))
    model, held_out = model.bfloat16().float().to(torch_device()), 8 if small else 256
    rows = tokens.unfold(0, _LENGTH + 1, _LENGTH + 1)
    rows = rows[torch.randperm(len(rows))]
    start = torch.zeros(held_out, 1, dtype=torch.long, device=model.device)
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": _LENGTH, "max_new_tokens": _LENGTH}
    old = model.generate(start, attention_mask=torch.ones_like(start), pad_token_id=0, **sampling)
    counts = (6, 2) if small else (6000, 3)
    return _Task(model.cpu(), rows[held_out:], rows[:held_out], old.cpu(), *counts)


def _loss(model: Any, learner: Learner, rows: torch.Tensor) -> torch.Tensor:
    # Given a whole mask, the model reads nothing on the host, and so fits in a CUDA graph.
    mask = torch.full((1, 1, _LENGTH, _LENGTH), -torch.inf, device=rows.device).triu(1)
    inputs = {"input_ids": rows[:, :-1], "attention_mask": mask, "use_cache": False}
    logits = torch.func.functional_call(model, learner.weights(), kwargs=inputs).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def _replayable(backward: Callable[[], None]) -> Callable[[], None]:
    """On a GPU, Python would take ten times as long as so small a model's kernels."""
    if not on_gpu():
        return backward
    backward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        backward()
    return graph.replay


def _steps(task: _Task, make: Any, seed: int, results: list[_Result]) -> Iterator[None]:
    """One run, which yields after each step."""
    learner, device = make(task.model, _RATE, seed), torch_device()
    model, optimizer = task.model, learner.optimizer
    rows = task.train[np.random.default_rng(seed).permutation(len(task.train))].to(device)
    batch, new, old = rows[:_ROWS].clone(), [], []

    def backward() -> None:
        optimizer.zero_grad()
        _loss(model, learner, batch).backward()

    def factor(step: int) -> float:
        return min((step + 1) / _WARM_UP, 1 - 0.9 * step / task.steps)

    replay, schedule = _replayable(backward), torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for step in range(task.steps + 1):
        if step % (task.steps // _EVALUATIONS) == 0:
            with torch.no_grad():
                new.append(_loss(model, learner, task.new.to(device)).item())
                old.append(_loss(model, learner, task.old.to(device)).item())
        if step < task.steps:
            start = step * _ROWS % (len(rows) - _ROWS)
            batch.copy_(rows[start : start + _ROWS])
            replay()
            optimizer.step()
            schedule.step()
            yield
    with torch.no_grad():
        flat = torch.cat([x.dequantize().flatten() for x in learner.weights().values()])
    results.append(_Result(new, old, flat.cpu().numpy()))


def _train(pickled: bytes, name: str, make: Any) -> list[_Result]:
    """The seeds take turns, so that on a GPU their streams run side by side."""
    torch.set_num_threads(1)
    task, began = pickle.loads(pickled), time.monotonic()
    task.model.to(torch_device())
    wait_for_torch()
    results: list[_Result] = []
    runs = [_steps(task, make, seed, results) for seed in range(task.seeds)]
    streams = [torch.cuda.Stream() if on_gpu() else None for _ in runs]
    while len(results) < len(runs):
        for one_run, stream in zip(runs, streams, strict=True):
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                next(one_run, None)
    print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    return results


def _row(runs: list[_Result], masters: list[_Result], start: np.ndarray) -> Row:
    pairs, norm = list(zip(runs, masters, strict=True)), np.linalg.norm
    new = [100 * (x.new[-1] / y.new[-1] - 1) for x, y in pairs]
    old = [100 * (x.old[-1] / y.old[-1] - 1) for x, y in pairs]
    distances = [norm(x.weights - y.weights) / norm(y.weights - start) for x, y in pairs]
    return {
        "new loss": float(np.mean([x.new[-1] for x in runs])),
        "vs fp32 %": float(np.mean(new)),
        "worst seed %": max(new),
        "old loss": float(np.mean([x.old[-1] for x in runs])),
        "old vs fp32 %": float(np.mean(old)),
        "distance, in fp32's moves": float(np.mean(distances)),
    }


def _table(name: str, options: Options) -> Table:
    task = _task(name, options.small)
    recipes = OURS | (PEERS if options.peers and not options.small else {})
    start = torch.nn.utils.parameters_to_vector(task.model.parameters()).detach().numpy()
    # A process for each recipe pays only in a long run.
    pickled = pickle.dumps(task)  # torch would use shared memory, of which containers have little
    spawning = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(1) if options.small else ProcessPoolExecutor(None, spawning) as pool:
        futures = {key: pool.submit(_train, pickled, key, make) for key, make in recipes.items()}
    masters = futures[MASTER_WEIGHTS].result()
    title = (
        f"{name} ({len(start) / 1e6:.1f}M): {task.steps} steps of {_ROWS * _LENGTH} tokens at "
        f"{_RATE:g}, from losses of {masters[0].new[0]:.4f} (new) and {masters[0].old[0]:.4f} (old)"
    )
    table, marks = Table(title, []), range(0, task.steps + 1, task.steps // _EVALUATIONS)
    for key, future in futures.items():
        if key in PEERS and (error := future.exception()):
            table.rows.append({"name": key, "note": f"NOT RUN: {error!r}"[:200]})
            continue
        table.rows.append({"name": key, **_row(runs := future.result(), masters, start)})
        table.curves[key] = dict(
            zip(marks, np.mean([x.new for x in runs], 0).tolist(), strict=True)
        )
    return table


def run(options: Options) -> Iterator[Table]:
    for name in MODELS if on_gpu() and not options.small else MODELS[:1]:
        yield _table(name, options)
