"""Ways to train a torch model with AdamW, each as its user would set it up."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import torch_bridge

SETTINGS: dict[str, Any] = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


def _fused(params: Any, seed: int, **settings: Any) -> Any:
    return torch.optim.AdamW(params, fused=True, **settings)


def _kahan(params: Any, seed: int, **settings: Any) -> Any:
    import optimi

    return optimi.AdamW(params, kahan_sum=True, **settings)


class Recipe(NamedTuple):
    dtype: torch.dtype  # of the weights; products are bfloat16 in all
    optimizer: Callable[..., Any]
    steps_in_backward: bool = False
    quantizes: bool = False

    def cast(self, model: Any) -> Any:
        if self.dtype != torch.float32:
            torch_bridge.cast_model(model, self.dtype)
        return torch_bridge.quantize_weights(model) if self.quantizes else model

    def start(
        self,
        model: Any,
        loss: Callable[[Any, Any], torch.Tensor],
        rate: float,
        seed: int = 0,
        micro_batches: int = 1,
    ) -> Callable[[torch.Tensor], None]:
        """A training step on a batch, for a model that has been cast."""
        optimizer = self.optimizer(model.parameters(), seed=seed, lr=rate, **SETTINGS)
        if self.steps_in_backward:
            torch_bridge.step_in_backward(optimizer)

        def step(batch: torch.Tensor) -> None:
            for part in batch.chunk(micro_batches):
                with torch.autocast(batch.device.type, torch.bfloat16, self.dtype == torch.float32):
                    value = loss(model, part)
                (value / micro_batches).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step


MASTER_WEIGHTS = "fp32 master weights"
RECIPES = {
    MASTER_WEIGHTS: Recipe(torch.float32, _fused),
    "bf16 nearest": Recipe(torch.bfloat16, _fused),
    "bf16 Kahan (optimi)": Recipe(torch.bfloat16, _kahan),
    "halfstep SRAdamW": Recipe(torch.bfloat16, torch_bridge.SRAdamW),
    "halfstep int8, in backward": Recipe(
        torch.bfloat16, functools.partial(torch_bridge.SRAdamW, state_dtype="int8"), True
    ),
}

_SMALL = functools.partial(torch_bridge.SRAdamW, state_dtype="int8", grad_dtype="int8")
ACCUMULATING = {
    MASTER_WEIGHTS: RECIPES[MASTER_WEIGHTS],
    "halfstep int8 state and gradients": Recipe(torch.bfloat16, _SMALL),
    "halfstep, factored too": Recipe(torch.bfloat16, functools.partial(_SMALL, factored=True)),
}
