"""Fine-tunes distilgpt2 with transformers' Adafactor, with and without float32 master weights."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

import torch_bridge
from bench._options import Options
from bench._recipes import MASTER_WEIGHTS, Recipe
from bench._table import Table
from bench.pretrained import compare


def _adafactor(params: Any, lr: float, **_: Any) -> Any:
    return transformers.Adafactor(params, lr, relative_step=False, scale_parameter=False)


def _rounded(params: Any, lr: float, seed: int, **_: Any) -> Any:
    return torch_bridge.with_stochastic_rounding(_adafactor(params, lr), seed=seed)


def run(options: Options) -> Iterator[Table]:
    recipes = {
        MASTER_WEIGHTS: Recipe(torch.float32, _adafactor),
        "bf16 nearest": Recipe(torch.bfloat16, _adafactor),
        "halfstep with_stochastic_rounding": Recipe(torch.bfloat16, _rounded),
    }
    return compare(options, recipes, (5e-5,), 60, 1, seeds=2)
