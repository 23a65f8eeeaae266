"""Fine-tunes a pretrained language model in transformers' Trainer. Copy this file to start.

halfstep is the lines that name `torch_bridge`.
"""

from typing import Any, NamedTuple

import torch
import transformers

import torch_bridge

MICRO_BATCHES = 2


class Recipe(NamedTuple):
    dtype: torch.dtype  # of the weights; products are bfloat16 in every recipe
    halfstep: dict[str, Any] | None = None  # its options, or None for the Trainer's own AdamW
    has_int8_weights: bool = False


_INT8 = {"state_dtype": "int8", "grad_dtype": "int8"}
RECIPES = {
    "fp32 master weights": Recipe(torch.float32),
    "plain bf16": Recipe(torch.bfloat16),
    "halfstep": Recipe(torch.bfloat16, {}),
    "halfstep, int8": Recipe(torch.bfloat16, _INT8),
    "halfstep, int8, factored": Recipe(torch.bfloat16, {**_INT8, "factored": True}),
    "halfstep, int8 weights too": Recipe(torch.bfloat16, {**_INT8, "factored": True}, True),
}


def make_trainer(
    model_name: str, rows: torch.Tensor, recipe: Recipe, steps: int, folder: str
) -> transformers.Trainer:
    """`rows` has the tokens to learn, as rows of one length. Call `train()` on the result."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    if recipe.dtype != torch.float32:
        torch_bridge.cast_model(model, recipe.dtype)
    if recipe.has_int8_weights:
        torch_bridge.quantize_weights(model)
    torch_bridge.hf.fuse_loss(model)  # optional: the loss without the memory of the logits
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=MICRO_BATCHES,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    dataset: Any = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
    if recipe.halfstep is not None:
        torch_bridge.hf.configure(trainer, **recipe.halfstep)
    return trainer
