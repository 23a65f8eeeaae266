"""A whole training step of a torch model of GPT-2's size: tokens a second, and peak memory."""

import copy
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import torch_bridge
from bench._memory import torch_peak_bytes
from bench._options import Options
from bench._recipes import MASTER_WEIGHTS, RECIPES, Recipe
from bench._table import Table
from bench._timing import Contender, on_gpu, race, rows, torch_device, wait_for_torch

_Loss = Callable[[Any, torch.Tensor], torch.Tensor]


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Gpt(nn.Module):
    """It returns the last hidden states. Its head is its embedding."""

    def __init__(self, width: int, layers: int, classes: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(classes, width))
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.blocks(functional.embedding(ids, self.tokens) + self.positions[: ids.shape[1]])


def _plain_loss(model: _Gpt, batch: torch.Tensor) -> torch.Tensor:
    logits = functional.linear(model(batch[:, :-1]), model.tokens).float()
    return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def _fused_loss(model: _Gpt, batch: torch.Tensor) -> torch.Tensor:
    return torch_bridge.losses.linear_cross_entropy(
        model(batch[:, :-1]), model.tokens, batch[:, 1:]
    )


def _contender(recipe: Recipe, loss: _Loss, model: _Gpt, batch: torch.Tensor) -> Contender:
    cast, steps = recipe.cast(copy.deepcopy(model)), []

    def set_up_and_step() -> None:
        steps.append(recipe.start(copy.deepcopy(cast).to(batch.device), loss, 1e-4))
        for _ in range(2):  # the first allocates torch's state
            steps[0](batch)

    gc.collect()
    facts = {"peak MB": torch_peak_bytes(set_up_and_step) / 1e6}
    return Contender(lambda: steps[0](batch), wait_for_torch, facts)


def run(options: Options) -> Iterator[Table]:
    width, layers, classes, length = (64, 1, 128, 8) if options.small else (768, 12, 50304, 1024)
    model = _Gpt(width, layers, classes, length)
    # A CPU without bfloat16 instructions would take too long over whole sequences.
    count, used = (8, length) if on_gpu() else (1, min(length, 128))
    batch, tokens = torch.randint(classes, (count, used + 1), device=torch_device()), count * used
    entries = {
        name: (recipe, _plain_loss) for name, recipe in RECIPES.items() if "Kahan" not in name
    }
    entries["halfstep, and the fused loss"] = RECIPES["halfstep int8, in backward"], _fused_loss
    for name, quantizes in (("factored state", False), ("int8 weights", True)):
        factored = functools.partial(torch_bridge.SRAdamW, state_dtype="int8", factored=True)
        entries[f"and {name}"] = Recipe(torch.bfloat16, factored, True, quantizes), _fused_loss
    makers = {name: functools.partial(_contender, *x, model, batch) for name, x in entries.items()}
    table = rows(
        race(makers, rounds=3, spans=dict.fromkeys(makers, 3 if on_gpu() else 1)), MASTER_WEIGHTS
    )
    for row in table:
        row |= {"tokens/s": 1000 * tokens / row["ms"]} if "ms" in row else {}
    size = sum(x.numel() for x in model.parameters())
    yield Table(f"A training step of {size / 1e6:.0f}M parameters on {tokens} tokens", table)
