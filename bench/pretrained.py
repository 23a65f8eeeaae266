"""Fine-tunes distilgpt2 at low rates, with and without float32 master weights."""

import copy
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from bench._memory import torch_peak_bytes
from bench._options import Options
from bench._recipes import MASTER_WEIGHTS, RECIPES, Recipe
from bench._table import Table
from bench._timing import on_gpu, torch_device
from jax_opt.demo import _text

_MODEL = "distilbert/distilgpt2"
_LENGTH = 32
_HELD_OUT_ROWS = 64


def _load(options: Options) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """The model, cut down to the tokens that the text has; rows to train on; held-out rows."""
    corpus = _text.load(options.text)
    if options.small:
        config = transformers.AutoConfig.for_model("gpt2", n_embd=64, n_layer=1, n_head=1)
        model: Any = transformers.AutoModelForCausalLM.from_config(config)
        parts = [corpus.train, corpus.validation]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(_MODEL)
        texts = (x.tobytes().decode(errors="replace") for x in (corpus.train, corpus.validation))
        parts = [np.array(tokenizer.encode(text, verbose=False)) for text in texts]
    known = np.unique(np.concatenate(parts))
    kept = model.get_input_embeddings().weight.detach()[known.astype(int)]
    model.resize_token_embeddings(len(known)).weight.data.copy_(kept)
    device = torch_device()
    rows = [
        torch.tensor(known.searchsorted(x), device=device).unfold(0, _LENGTH, _LENGTH)
        for x in parts
    ]
    # All runs start from the same numbers, and none has dropout.
    model = model.bfloat16().float().to(device).eval()
    return model, rows[0], rows[1][:: max(len(rows[1]) // _HELD_OUT_ROWS, 1)][:_HELD_OUT_ROWS]


def _loss(model: Any, rows: torch.Tensor) -> torch.Tensor:
    return model(rows, labels=rows, use_cache=False).loss


def _widened_loss(model: Any, rows: torch.Tensor) -> torch.Tensor:
    """Computed in float32 from bfloat16 weights, which many CPUs do three times as fast."""
    weights = {name: x.bfloat16().float() for name, x in model.named_parameters()}
    with torch.autocast(rows.device.type, enabled=False):
        return _loss(lambda *x, **y: torch.func.functional_call(model, weights, x, y), rows)


def _train(
    recipe: Recipe, model: Any, rate: float, seed: int, rows: torch.Tensor, loss: Any = _loss
) -> Iterator[Any]:
    """`rows` has each step's micro-batches. Yields the model after each third of the steps."""
    model = copy.deepcopy(model)
    step = recipe.start(model, loss, rate, seed, rows.shape[1])
    for part in rows.chunk(3):
        for batch in part:
            step(batch)
        yield model


def run(options: Options) -> Iterator[Table]:
    return compare(options, RECIPES, (1e-5, 1e-6), 300, 1, seeds=3)


def compare(
    options: Options,
    recipes: dict[str, Recipe],
    rates: Sequence[float],
    steps: int,
    micro_batches: int,
    seeds: int,
) -> Iterator[Table]:
    pretrained, rows, held_out = _load(options)
    steps, seeds = (3, 2) if options.small else (steps, seeds)
    judge = copy.deepcopy(pretrained)

    @torch.no_grad()
    def validation_loss(model: Any, dtype: torch.dtype = torch.bfloat16) -> float:
        """Of the weights as they would be shipped in `dtype`. It is computed in float32."""
        judge.load_state_dict({name: x.to(dtype) for name, x in model.state_dict().items()})
        return _loss(judge, held_out).item()

    def order(seed: int) -> torch.Tensor:
        chosen = np.random.default_rng(seed).permutation(len(rows))[: steps * micro_batches]
        return rows[chosen].view(steps, micro_batches, -1)

    before, size = validation_loss(pretrained), pretrained.num_parameters()
    for rate in rates:
        title = (
            f"{_MODEL} ({size / 1e6:.1f}M): {steps} steps of {micro_batches} rows at {rate:g}, "
            f"from a loss of {before:.4f}"
        )
        table, losses = Table(title, []), {}
        for name, recipe in recipes.items():
            if "optimi" in name and (options.small or not options.peers):
                continue
            print(f"{name} at {rate:g}", file=sys.stderr)
            train = functools.partial(_train, recipe, recipe.cast(copy.deepcopy(pretrained)), rate)
            few = order(0)[:2, :2]  # later steps and micro-batches take no more memory
            peak = torch_peak_bytes(functools.partial(list, train(0, few)))
            curves, unrounded = np.zeros((seeds, 3)), []
            for seed in range(seeds):
                thirds = train(seed, order(seed), _loss if on_gpu() else _widened_loss)
                for third, model in enumerate(thirds):
                    curves[seed, third] = validation_loss(model)
                unrounded.append(validation_loss(model, recipe.dtype))
            means = [before, *curves.mean(0).tolist()]
            table.curves[name] = dict(zip(range(0, steps + 1, steps // 3), means, strict=True))
            losses[name] = curves[:, -1]
            gaps = 100 * (losses[name] / losses[MASTER_WEIGHTS] - 1)
            loss = {"loss": means[-1], "sd": float(losses[name].std(ddof=1))}
            loss["loss, weights unrounded"] = float(np.mean(unrounded))
            against = {"vs fp32 %": float(gaps.mean()), "worst seed %": float(gaps.max())}
            memory = {"peak MB": peak / 1e6, "bytes/param": peak / size}
            table.rows.append({"name": name, **loss, **against, **memory})
        yield table
