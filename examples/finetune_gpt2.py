"""Fine-tunes distilgpt2 with Hugging Face's Trainer at a rate of 1e-5, three ways.

The halfstep run is stopped halfway and resumed from its checkpoint. Needs `transformers` and
`accelerate`; downloads the model. Usage: python examples/finetune_gpt2.py TEXT_FILE
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import torch_bridge

MODEL = "distilbert/distilgpt2"
LENGTH = 64


class StopHalfway(transformers.TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == state.max_steps // 2:
            control.should_save = control.should_training_stop = True


class WideProducts(torch.overrides.TorchFunctionMode):
    """Sums bf16 products in float32, as a GPU does. Many CPUs take 30 times longer otherwise."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.addmm, torch.nn.functional.linear) and args[0].is_cpu:
            wide = (x if x is None else x.float() for x in args)
            return func(*wide, **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


def make_trainer(
    dtype: torch.dtype,
    data: list[Any],
    steps: int,
    folder: str,
) -> transformers.Trainer:
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=1e-5,
        optim="adamw_torch",
        per_device_train_batch_size=2,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,
    )
    return transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype),
        arguments,
        train_dataset=data,
    )


@torch.no_grad()
def validation_loss(model: Any, rows: torch.Tensor) -> float:
    """In float32, so that only the weights differ between runs."""
    rows = rows.to(model.device)
    return model.float().eval()(rows, labels=rows).loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(args.text.read_text()[:200_000], verbose=False).input_ids)
    if len(tokens) < 64 * LENGTH:
        parser.error(f"{args.text} has {len(tokens)} tokens; give a text of at least {64 * LENGTH}")
    rows = tokens.unfold(0, LENGTH, LENGTH)
    data, held_out = [{"input_ids": row, "labels": row} for row in rows[:-16]], rows[-16:]

    losses = {}
    with tempfile.TemporaryDirectory() as folder, WideProducts():
        ours = torch.bfloat16, data, args.steps, folder
        trainer = make_trainer(*ours)
        torch_bridge.hf.configure(trainer)  # the one line that changes
        trainer.add_callback(StopHalfway())
        trainer.train()
        trainer = make_trainer(*ours)
        torch_bridge.hf.configure(trainer)  # the one line that changes
        trainer.train(resume_from_checkpoint=True)
        losses["bf16 SRAdamW, resumed"] = validation_loss(trainer.model, held_out)
        for name, dtype in [("fp32 AdamW", torch.float32), ("bf16 AdamW", torch.bfloat16)]:
            trainer = make_trainer(dtype, data, args.steps, folder)
            trainer.train()
            losses[name] = validation_loss(trainer.model, held_out)
    untrained = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    for name, loss in {"before": validation_loss(untrained, held_out), **losses}.items():
        print(f"{name:<24}{loss:.4f}")


if __name__ == "__main__":
    main()
