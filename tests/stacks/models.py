"""Tiny models of four families, with data for each."""

import torch
import transformers

from tests.stacks.helpers import DATASET, WORDS, llama

_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}


def _built(auto, family, **sizes):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(family, **sizes))


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": len(WORDS)}
    return _built(
        transformers.AutoModelForCausalLM, "gpt2", bos_token_id=1, eos_token_id=1, **sizes
    )


def qwen3_moe():
    sizes = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "num_key_value_heads": 1,
    }
    return _built(
        transformers.AutoModelForCausalLM, "qwen3_moe", vocab_size=len(WORDS), **_SIZES, **sizes
    )


def vit():
    sizes = {"image_size": 8, "patch_size": 4, "num_labels": 3}
    return _built(transformers.AutoModelForImageClassification, "vit", **_SIZES, **sizes)


MODELS = {"llama": llama, "gpt2": gpt2, "qwen3_moe": qwen3_moe, "vit": vit}


def dataset_for(name):
    if name != "vit":
        return DATASET
    images = torch.randn(64, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": image, "labels": i % 3} for i, image in enumerate(images)]
