"""Fine-tunes a language model on a text file in bfloat16, with Hugging Face's Trainer.

Needs `transformers` and `accelerate`. Run it again with the same --out to resume.
Usage: python examples/finetune_gpt2.py TEXT_FILE
"""

import argparse
from pathlib import Path

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import torch_bridge

LENGTH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", default="finetuned")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer.encode(args.text.read_text("utf-8", "replace"), verbose=False)
    if len(tokens) < 64 * LENGTH:
        parser.error(f"{args.text} has {len(tokens)} tokens; give a text of at least {64 * LENGTH}")
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    data = [{"input_ids": row, "labels": row} for row in rows]

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    torch_bridge.cast_model(model)  # bfloat16 weights
    torch_bridge.hf.fuse_loss(model)  # no logits
    settings = transformers.TrainingArguments(
        args.out,
        max_steps=args.steps,
        learning_rate=1e-5,
        max_grad_norm=1.0,  # SRAdamW clips inside its step
        lr_scheduler_type="constant",
        per_device_train_batch_size=2,
        save_total_limit=1,
        report_to="none",
    )
    trainer = transformers.Trainer(
        model, settings, train_dataset=data[:-16], eval_dataset=data[-16:]
    )
    torch_bridge.hf.configure(trainer, state_dtype="int8")  # SRAdamW, with 8-bit moments

    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
    print(f"Validation loss: {before:.4f} before, {trainer.evaluate()['eval_loss']:.4f} after")
    trainer.save_model()
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
