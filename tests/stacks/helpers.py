import os
import re

import torch
import torch.distributed as dist
import transformers

import torch_bridge
from tests.helpers import ROOT, python_blocks

_SECTIONS = re.split(r"^#+ (.*)\n", (ROOT / "docs/recipes.md").read_text("utf-8"), flags=re.M)
RECIPES = dict(zip(_SECTIONS[1::2], map(python_blocks, _SECTIONS[2::2]), strict=True))
WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]
ROWS = torch.randint(2, len(WORDS), (64, 8), generator=torch.Generator().manual_seed(0))
DATASET = [{"input_ids": row, "labels": row} for row in ROWS]


def run_recipe(title, **names):
    """Runs the manual's code under that heading, and returns the names that it leaves."""
    (code,) = RECIPES[title]
    exec(code, names := {"torch": torch, "torch_bridge": torch_bridge, **names})
    return names


def llama(dtype=None, tied=True, width=32):
    """From a width of 64 on, its layers are large enough for int8."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 3 // 2, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=2, tie_word_embeddings=tied, **sizes, **ids
    )
    model = transformers.LlamaForCausalLM(config)
    return model if dtype is None else torch_bridge.cast_model(model, dtype)


def arguments(folder, cls=transformers.TrainingArguments, **options):
    usual = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 3e-3}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    return cls(str(folder), **{"per_device_train_batch_size": 4, **usual, **quiet, **options})


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def weights_of(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [p.detach().clone() for p in whole]


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def join_ranks(rank, count, folder):
    os.environ.update(
        RANK=rank,
        LOCAL_RANK=rank,
        WORLD_SIZE=count,
        LOCAL_WORLD_SIZE=count,
        MASTER_ADDR="localhost",
    )
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=int(count))
