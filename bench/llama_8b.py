"""A whole training step of Llama-8B on one GPU: its peak and its time with each setting.

The weights are random. The model has gradient checkpointing and `fuse_loss`, and every step clips
unless it is taken in backward. Without a GPU the model is tiny.
"""

import gc
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

import torch_bridge
from bench._contenders import torch_optimizer
from bench._memory import torch_peak_bytes
from bench._options import Options
from bench._table import Row, Table
from bench._timing import on_gpu, torch_device, wait_for_torch
from bench.memory import row_of
from torch_bridge.demo._memory import held_bytes

_LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_TINY = dict(zip(_LLAMA_8B, (64, 128, 1, 2, 2, 128), strict=True))
_OURS, _STATE = "torch_bridge.SRAdamW", {"state_dtype": "int8"}
_SMALL = {**_STATE, "grad_dtype": "int8"}
_SMALLEST = {**_SMALL, "factored": True}

# Each has the optimizer's class and its options. A name says what else is done.
_TORCH = {"torch fused, which rounds to nearest": ("torch.optim.AdamW", {"fused": True})}
_PEERS: dict[str, Any] = {
    "FlashOptim": ("flashoptim.FlashAdamW", {}),
    "bitsandbytes 8-bit": ("bitsandbytes.optim.AdamW8bit", {}),
}
_SETTINGS: dict[str, Any] = {
    "SRAdamW": (_OURS, {}),
    "errors in momentum": (_OURS, {"error_feedback": "momentum"}),
    "int8 state": (_OURS, _STATE),
    "int8 state and gradients": (_OURS, _SMALL),
    "factored too": (_OURS, _SMALLEST),
    "factored, in backward": (_OURS, _SMALLEST),
    "factored, int8 weights": (_OURS, _SMALLEST),
    "factored, int8 weights, in backward": (_OURS, _SMALLEST),
}


def _measure(model: Any, ids: torch.Tensor, name: str, path: str, options: dict[str, Any]) -> Row:
    if "int8 weights" in name:
        torch_bridge.quantize_weights(model)
    in_backward, seconds = "in backward" in name, []
    if path == _OURS and not in_backward:
        options = {**options, "max_grad_norm": 1.0}

    def train() -> None:
        optimizer = torch_optimizer(path, {"lr": 1e-5, **options}, model.parameters())
        handle = torch_bridge.step_in_backward(optimizer) if in_backward else None
        for _ in range(5):
            began = time.perf_counter()
            model(ids, labels=ids).loss.backward()
            if path != _OURS:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            wait_for_torch()
            seconds.append(time.perf_counter() - began)
        if handle:
            handle.remove()

    model.zero_grad()
    gc.collect()
    peak = torch_peak_bytes(train) + held_bytes(model.parameters())
    return {"peak MB": peak / 1e6, "ms": 1000 * statistics.median(seconds[2:])}


def run(options: Options) -> Iterator[Table]:
    sizes, tokens = (_LLAMA_8B, 4096) if on_gpu() and not options.small else (_TINY, 16)
    config = transformers.AutoConfig.for_model("llama", use_cache=False, **sizes)
    with torch.device(torch_device()):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(config.vocab_size, (1, tokens))
    torch_bridge.hf.fuse_loss(model).gradient_checkpointing_enable()
    choices = _TORCH | (_PEERS if options.peers and sizes is _LLAMA_8B else {})
    choices |= {f"halfstep {name}": x for name, x in _SETTINGS.items()}
    rows = [row_of(name, partial(_measure, model, ids, name, *x)) for name, x in choices.items()]
    yield Table(f"A step of {model.num_parameters():,} parameters on {tokens} tokens", rows)
