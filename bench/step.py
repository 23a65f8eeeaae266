"""SRAdamW's step on a model's tensors beside torch's fused AdamW and the 8-bit peers, with and
without clipping."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import torch_bridge
from bench._contenders import Shapes, count, torch_optimizer, torch_step
from bench._options import Options
from bench._table import Table
from bench._timing import on_gpu, race, rows

LAYER_OF_7B = [*[(4096, 4096)] * 4, *[(4096, 11008)] * 3, (4096,), (4096,)]

_PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "bitsandbytes 8-bit": ("bitsandbytes.optim.AdamW8bit", {}),
}
_GPU_PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "FlashOptim": ("flashoptim.FlashAdamW", {}),
    "FlashOptim, no correction byte": ("flashoptim.FlashAdamW", {"master_weight_bits": None}),
}


def gpt2(width: int = 768) -> Shapes:
    norm = [(width,)] * 2
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*norm, *norm, *linears, *((outputs,) for _, outputs in linears)]
    return [(50257, width), (1024, width), *block * 12, *norm]


def _clipped_by_torch(
    choice: tuple[str, dict[str, Any]], max_norm: float | None, params: list[Any]
) -> Any:
    optimizer = torch_optimizer(*choice, params)

    def clip(*_: Any) -> None:
        torch.nn.utils.clip_grad_norm_(params, max_norm or 0)

    if max_norm:
        optimizer.register_step_pre_hook(clip)
    return optimizer


def _table(name: str, shapes: Shapes, max_norm: float | None, peers: dict[str, Any]) -> Table:
    ours = partial(torch_bridge.SRAdamW, max_grad_norm=max_norm)
    others = {"torch fused": ("torch.optim.AdamW", {"fused": True}), **peers}
    optimizers = {
        **{key: partial(_clipped_by_torch, x, max_norm) for key, x in others.items()},
        "halfstep SRAdamW": ours,
        "halfstep SRAdamW, int8": partial(ours, state_dtype="int8"),
    }
    if not max_norm:
        for setting in ("momentum", "int8"):
            fed_back = partial(ours, error_feedback=setting)
            optimizers[f"halfstep, errors in {setting}"] = fed_back
            optimizers[f"halfstep, int8, errors in {setting}"] = partial(
                fed_back, state_dtype="int8"
            )
    makers = {key: partial(torch_step, x, shapes, "bfloat16") for key, x in optimizers.items()}
    title = f"{name} ({count(shapes):,} bf16 parameters){', clipped' if max_norm else ''}"
    return Table(f"AdamW on {title}; ratios to torch fused", rows(race(makers), "torch fused"))


def run(options: Options) -> Iterator[Table]:
    models: dict[str, Shapes] = {
        "8 large tensors": [(64, 64) if options.small else (2048, 2048)] * 8
    }
    if on_gpu() and not options.small:
        models = {
            "4 layers of a 7B model": LAYER_OF_7B * 4,
            "GPT-2's 148 tensors": gpt2(),
            **models,
            "8 small tensors": [(64, 64)] * 8,
        }
    peers = _PEERS | (_GPU_PEERS if on_gpu() else {}) if options.peers else {}
    for name, shapes in models.items():
        for max_norm in (None, 1.0):
            yield _table(name, shapes, max_norm, peers)
