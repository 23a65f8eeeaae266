"""The launches, bytes and products of a whole step on a GPU. It counts them, so it needs none."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from bench._contenders import torch_optimizer
from bench._gpu_counts import Counter, Counts, as_on_a_gpu
from bench._options import Options
from bench._table import Row, Table
from bench.matrix_memory import LLAMAS, llama
from torch_bridge._routes import directions
from torch_bridge.losses import linear_cross_entropy

_INT8 = {"state_dtype": "int8"}
# With this, PSGD fits at its first step, and then not before its tenth.
_RARE_FITS = {"precond_ramp_steps": 1}
STEPS: dict[str, tuple[str, dict[str, Any]]] = {
    "torch AdamW": ("torch.optim.AdamW", {"foreach": True}),  # its default on a GPU
    "torch AdamW, fused": ("torch.optim.AdamW", {"fused": True}),
    "SRAdamW": ("torch_bridge.SRAdamW", {}),
    "SRAdamW, clipped": ("torch_bridge.SRAdamW", {"max_grad_norm": 1.0}),
    "SRAdamW, int8": ("torch_bridge.SRAdamW", _INT8),
    "SRAdamW, int8, factored": ("torch_bridge.SRAdamW", {**_INT8, "factored": True}),
    "torch Muon": ("torch.optim.Muon", {}),
    "SRMuon": ("torch_bridge.SRMuon", {}),
    "SRMuon, int8": ("torch_bridge.SRMuon", _INT8),
    "PSGDKron": ("torch_bridge.PSGDKron", _RARE_FITS),
    "PSGDKron, with a fit": ("torch_bridge.PSGDKron", {}),
}


def count(name: str, sizes: tuple[Any, ...] = LLAMAS["Llama-1B"]) -> tuple[Counts, Counts]:
    """The counts of an optimizer's warm step on a bf16 Llama, and of its directions alone."""
    shapes = [x.shape for leaves in llama(sizes, stacked=False).values() for x in leaves]
    shapes = [x for x in shapes if len(x) == 2 or "Muon" not in name]  # torch's takes no vectors
    params = [torch.empty(x, dtype=torch.bfloat16, device="meta").requires_grad_() for x in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    with as_on_a_gpu() as counter:
        optimizer = torch_optimizer(*STEPS[name], params)
        compute = counter.section("directions")(directions.compute)
        with counter, mock.patch.object(directions, "compute", compute):
            for _ in range(3):  # the first two also trace, and upload constants
                counter.reset()
                optimizer.step()
    return counter.total, counter.sections.get("directions", Counts())


LOSSES = [(8192, 4096, 152_064), (8192, 768, 50_257)]  # tokens, width and classes


def count_loss(tokens: int, width: int, classes: int) -> Counts:
    """Those of `linear_cross_entropy` in bf16, forward and backward. On the meta device each of its
    kernels is one operation."""
    like: Any = {"dtype": torch.bfloat16, "device": "meta", "requires_grad": True}
    hidden, weight = (torch.empty(rows, width, **like) for rows in (tokens, classes))
    labels = torch.empty(tokens, dtype=torch.long, device="meta")
    with Counter() as counter:
        torch.autograd.grad(linear_cross_entropy(hidden, weight, labels), (hidden, weight))
    return counter.total


def _loss_row(tokens: int, width: int, classes: int) -> Row:
    counts = count_loss(tokens, width, classes)
    return {
        "name": f"{tokens} tokens, width {width}, {classes} classes",
        "launches": float(counts.launches),
        "bytes a logit beside the products": counts.bytes / (tokens * classes),
        "TFLOP": counts.flop / 1e12,
    }


def _row(name: str, sizes: tuple[Any, ...]) -> Row:
    whole, part = count(name, sizes)
    row = {
        "name": name,
        "launches": float(whole.launches),
        "GB beside the products": whole.bytes / 1e9,
        "TFLOP": whole.flop / 1e12,
        "of those in float32": whole.float32_flop / 1e12,
    }
    if part.launches:
        row |= {"the directions' launches": float(part.launches), "their GB": part.bytes / 1e9}
    return row


def run(options: Options) -> Iterator[Table]:
    sizes = (64, 64, 64, 1, 64, True) if options.small else LLAMAS["Llama-1B"]
    yield Table("A whole step on Llama-1B's shapes, in bf16", [_row(x, sizes) for x in STEPS])
    yield Table("linear_cross_entropy, forward and backward", [_loss_row(*x) for x in LOSSES])
