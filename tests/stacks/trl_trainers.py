"""TRL's trainers on tiny models. Each takes a function that makes its arguments."""

import datasets
import tokenizers
import torch
import transformers
import trl

from tests.stacks.helpers import ROWS, WORDS, llama


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", bos_token="<end>"
    )


def columns(**spans):
    def text(row, span):
        return "".join(f" {WORDS[i]}" for i in row[slice(*span)]) + " "

    return datasets.Dataset.from_dict({k: [text(row, v) for row in ROWS] for k, v in spans.items()})


def count_as(completions, **_):
    return [float(text.count("a")) for text in completions]


def sft(args, dtype=torch.bfloat16):
    return trl.SFTTrainer(
        llama(dtype), args(trl.SFTConfig), None, columns(text=(0, 8)), None, tokenizer()
    )


def dpo(args, dtype=torch.bfloat16, width=32):
    data = columns(prompt=(0, 2), chosen=(2, 5), rejected=(5, 8))
    models = llama(dtype, width=width), llama(dtype, width=width)
    return trl.DPOTrainer(
        *models, args(trl.DPOConfig), train_dataset=data, processing_class=tokenizer()
    )


def grpo(args, dtype=torch.bfloat16):
    config = args(trl.GRPOConfig, num_generations=4, max_completion_length=6)
    data = columns(prompt=(0, 3))
    return trl.GRPOTrainer(llama(dtype), count_as, config, data, processing_class=tokenizer())
