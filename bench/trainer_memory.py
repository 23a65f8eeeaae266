"""Peak bytes a parameter inside transformers' Trainer, and the state of models with
convolutions."""

import gc
import importlib
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

import torch_bridge
from bench._memory import torch_peak_bytes
from bench._options import Options
from bench._table import Row, Table
from bench._timing import on_gpu
from bench.memory import KAHAN, PEERS, TOKENS, llama, row_of, state_bytes
from torch_bridge.demo._memory import held_bytes

_STATE = {"state_dtype": "int8"}
_BOTH = {**_STATE, "grad_dtype": "int8"}
_EARLY = {**_STATE, "step_in_backward": True}
_QUANTIZED = {"factored": True, "quantized": True}
_FUSED = {"torch fused": ("torch.optim.AdamW", {"fused": True})}
_FOUR_BITS = {"torchao 4-bit": ("torchao.optim.AdamW4bit", {"bf16_stochastic_round": True})}
_OURS: dict[str, Any] = {
    "SRAdamW": ("SRAdamW", {}),
    "SRAdamW, int8 state": ("SRAdamW", _STATE),
    "SRAdamW, int8 state and gradients": ("SRAdamW", _BOTH),
    "SRAdamW, factored, int8 state and gradients": ("SRAdamW", {**_BOTH, "factored": True}),
    "SRAdamW, the same with int8 weights": ("SRAdamW", {**_BOTH, **_QUANTIZED}),
    "SRLion, int8 state and gradients": ("SRLion", _BOTH),
    "SRMuon, int8 state and gradients": ("SRMuon", _BOTH),
    "SRMuon, factored, int8 state and gradients": ("SRMuon", {**_BOTH, "factored": True}),
    "SRAdamW, int8 state, in backward": ("SRAdamW", _EARLY),
    "SRAdamW, factored, int8 state, in backward": ("SRAdamW", {**_EARLY, "factored": True}),
    "SRAdamW, the same with int8 weights, in backward": ("SRAdamW", {**_EARLY, **_QUANTIZED}),
    "SRLion, int8 state, in backward": ("SRLion", _EARLY),
    "SRMuon, factored, int8 state, in backward": ("SRMuon", {**_EARLY, "factored": True}),
}


class _WithLoss(torch.nn.Sequential):
    def forward(self, input_ids: torch.Tensor) -> Any:
        return {"loss": super().forward(input_ids[0]).float().square().mean()}


def _peak(sizes: tuple[int, int, int], path: str, options: dict[str, Any]) -> Row:
    """Over the first two steps, with clipping and 4 micro-batches unless it steps in backward."""
    model, is_early = _WithLoss(llama(*sizes)), "step_in_backward" in options
    if (options := dict(options)).pop("quantized", False):
        torch_bridge.quantize_weights(model)
    module, _, name = path.rpartition(".")
    cls = getattr(importlib.import_module(module), name)
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=1 if is_early else 4,
            max_grad_norm=0 if is_early else 1,
            max_steps=2,
            use_cpu=not on_gpu(),
            save_strategy="no",
            disable_tqdm=True,
        )
        rows: Any = [{"input_ids": torch.arange(TOKENS)}] * 8
        trainer = transformers.Trainer(model, args, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        if module == "torch_bridge":
            torch_bridge.hf.configure(trainer, cls, **options)
        else:
            trainer.optimizer_cls_and_kwargs = cls, options
        gc.collect()  # an earlier run's memory would otherwise be freed during this one
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            peak = torch_peak_bytes(trainer.train) + held_bytes(model.parameters())
    size, largest = (
        sum(p.numel() for p in model.parameters()),
        max(p.nbytes for p in model.parameters()),
    )
    return {
        "peak MB": peak / 1e6,
        "bytes a parameter": peak / size,
        "largest gradient aside": (peak - largest) / size,
    }


def _resnet() -> torch.nn.Module:
    config = transformers.AutoConfig.for_model("resnet", num_labels=1000)
    return transformers.AutoModelForImageClassification.from_config(config)


def _unet() -> torch.nn.Module:
    return importlib.import_module("diffusers").UNet2DConditionModel(cross_attention_dim=768)


def _state(make: Any) -> Row:
    with torch.device("meta"):
        params = list(make().bfloat16().parameters())
    optimizer = torch_bridge.SRAdamW(params, state_dtype="int8")
    return {"bytes a parameter": state_bytes(optimizer) / sum(p.numel() for p in params)}


def run(options: Options) -> Iterator[Table]:
    sizes = (64, 1, 64) if options.small else (576, 30, 49152)
    peers = PEERS | _FOUR_BITS | KAHAN if options.peers and not options.small else {}
    ours = {f"halfstep {key}": (f"torch_bridge.{cls}", x) for key, (cls, x) in _OURS.items()}
    choices = _FUSED | peers | ours
    title = "Peaks in the Trainer, on a Llama of width {}, {} layers and {} tokens"
    table = [row_of(name, partial(_peak, sizes, *choice)) for name, choice in choices.items()]
    yield Table(title.format(*sizes), table)
    if not options.small:
        # With so few tokens, nearly every parameter is quantized.
        sizes, chosen = (*sizes[:2], 64), {k: x for k, x in ours.items() if "int8 weights" in k}
        table = [row_of(name, partial(_peak, sizes, *x)) for name, x in chosen.items()]
        yield Table(title.format(*sizes), table)
        models = {"ResNet-50": _resnet, "Stable Diffusion's UNet": _unet}
        yield Table(
            "AdamW's int8 state", [row_of(k, partial(_state, x)) for k, x in models.items()]
        )
