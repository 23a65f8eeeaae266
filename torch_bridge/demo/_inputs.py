"""Finds the model, and turns the text into rows of tokens."""

import pydoc_data.topics
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import torch
import transformers

import torch_bridge
from torch_bridge.demo.finetune import MICRO_BATCHES

_ROW_LENGTH = {"cpu": 64, "cuda": 1024}
_SHORTEST_ROW = 16
_FEWEST_ROWS, _HELD_OUT_ROWS = 20, 32
_CHARACTERS_A_TOKEN = 16  # more than any tokenizer's average


class InputError(ValueError):
    """The model or the text cannot be used. The message says why, and what to do."""


class Corpus(NamedTuple):
    train: torch.Tensor
    held_out: torch.Tensor


def read_text(path: Path | None) -> str:
    """Without a file, it is the help topics that Python ships."""
    if path is None:
        return "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. Give --text a text file."
        ) from None
    if not (encoding := chardet.detect(data, max_bytes=len(data) + 1)["encoding"]):
        raise InputError(f"{path} is not plain text. Give --text a text file.")
    return "\n".join(data.decode(encoding, "replace").splitlines())


def _find_model(name: str) -> tuple[Any, Any]:
    """Fetches the model and tries it, so that any fault shows before the first run."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if not tokenizer.encode("a b", add_special_tokens=False):
            raise ValueError("it has no tokenizer")
        if tokenizer.vocab_size > model.config.get_text_config().vocab_size:
            raise ValueError("its tokenizer is another model's")
        with torch.no_grad():
            torch_bridge.hf.token_log_probs(model, torch.zeros(1, 2, dtype=torch.long))
    except Exception as error:  # the loaders raise many types
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"cannot use {name}: {reason}. Give --model a causal language model, such as "
            "distilbert/distilgpt2, while you are online, or a folder with one and its tokenizer."
        ) from None
    return model.config, tokenizer


def corpus_for(model_name: str, text: str, steps: int, device_type: str) -> Corpus:
    """A short text gets short rows. Of a long one, only the start is used."""
    config, tokenizer = _find_model(model_name)
    longest = _ROW_LENGTH[device_type]
    longest = min(longest, getattr(config, "max_position_embeddings", None) or longest)
    wanted = (steps * MICRO_BATCHES + 10 * _HELD_OUT_ROWS) * longest * _CHARACTERS_A_TOKEN
    tokens = tokenizer.encode(text[:wanted].strip(), verbose=False)
    if (length := min(longest, len(tokens) // _FEWEST_ROWS)) < min(_SHORTEST_ROW, longest):
        raise InputError(
            f"the text has {len(tokens)} tokens. Give --text a file with at least "
            f"{_FEWEST_ROWS * _SHORTEST_ROW}."
        )
    rows = torch.tensor(tokens).unfold(0, length, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out = min(_HELD_OUT_ROWS, len(rows) // 10)
    # Whole steps, so that every step has as many tokens.
    held_out += (len(rows) - held_out) % MICRO_BATCHES
    return Corpus(rows[held_out:], rows[:held_out])
