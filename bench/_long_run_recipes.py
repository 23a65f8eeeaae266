"""The ways to store and step weights that the suite `long_run` compares."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import torch_bridge
from bench._recipes import MASTER_WEIGHTS, RECIPES, SETTINGS, Recipe

# With float32 adapters, their gradients and AdamW, it then takes 3.2 bytes for each weight of a
# hidden matrix. Ten times the rate of full fine-tuning is the usual one for adapters.
_WIDTH_OVER_RANK, _ADAPTERS_RATE = 8, 10


class Learner(NamedTuple):
    optimizer: torch.optim.Optimizer
    weights: Callable[[], dict[str, torch.Tensor]]  # as they would ship, in float32


def _shipped(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: x.bfloat16().float() for name, x in model.named_parameters()}


def _by_recipe(recipe: Recipe, model: Any, rate: float, seed: int) -> Learner:
    model = recipe.cast(copy.deepcopy(model))
    optimizer = recipe.optimizer(model.parameters(), seed=seed, lr=rate, **SETTINGS)
    return Learner(optimizer, functools.partial(_shipped, model))


def _ours(quantizes: bool = False, **options: Any) -> Callable[..., Learner]:
    optimizer = functools.partial(torch_bridge.SRAdamW, **options)
    return functools.partial(_by_recipe, Recipe(torch.bfloat16, optimizer, quantizes=quantizes))


def _torchao(model: Any, rate: float, seed: int) -> Learner:
    from torchao.optim import AdamW8bit
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    torch.manual_seed(seed)
    model = copy.deepcopy(model).bfloat16()
    quantize_(model.base_model.layers, int8_weight_only_quantized_training())
    optimizer = AdamW8bit(model.parameters(), rate, bf16_stochastic_round=True, **SETTINGS)
    return Learner(optimizer, functools.partial(_shipped, model))


def _qlora(model: Any, rate: float, seed: int) -> Learner:
    """bitsandbytes' NF4 values, and an adapter on every hidden matrix, which starts as PEFT's."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    torch.manual_seed(seed)
    frozen = {name: x.detach() for name, x in model.named_parameters()}
    adapters, rank = {}, model.config.hidden_size // _WIDTH_OVER_RANK
    for name, x in frozen.items():
        if x.ndim == 2 and "layers" in name:
            packed = quantize_4bit(x.cpu(), blocksize=64, quant_type="nf4")
            frozen[name] = dequantize_4bit(*packed).to(x.device)
            down = torch.nn.Linear(x.shape[1], rank, device=x.device).weight
            adapters[name] = torch.nn.Parameter(x.new_zeros(len(x), rank)), down

    def weights() -> dict[str, torch.Tensor]:
        return frozen | {x: frozen[x] + 2 * up @ down for x, (up, down) in adapters.items()}

    params = [x for pair in adapters.values() for x in pair]
    return Learner(
        torch.optim.AdamW(params, _ADAPTERS_RATE * rate, fused=True, **SETTINGS), weights
    )


OURS: dict[str, Callable[..., Learner]] = {
    **{x: functools.partial(_by_recipe, RECIPES[x]) for x in (MASTER_WEIGHTS, "bf16 nearest")},
    "halfstep": _ours(),
    "errors in momentum": _ours(error_feedback="momentum"),
    "errors in int8": _ours(error_feedback="int8"),
    "int8 state": _ours(state_dtype="int8"),
    "int8 state, errors in momentum": _ours(state_dtype="int8", error_feedback="momentum"),
    "int8 state, errors in int8": _ours(state_dtype="int8", error_feedback="int8"),
    "int8 factored state": _ours(state_dtype="int8", factored=True),
    "int8 factored state and weights": _ours(True, state_dtype="int8", factored=True),
}
PEERS: dict[str, Callable[..., Learner]] = {
    "bf16 Kahan (optimi)": functools.partial(_by_recipe, RECIPES["bf16 Kahan (optimi)"]),
    "torchao int8 weights and state": _torchao,
    "QLoRA": _qlora,
}
