"""The PyTorch optimizers, beside torch's own and the other low-precision ones."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax_opt
from bench._contenders import Shapes, count, jax_step, torch_step
from bench._options import Options
from bench._table import Table
from bench._timing import Contender, on_gpu, race, rows
from bench.psgd_time import blocks

_ADAMWS: dict[str, tuple[str, dict[str, Any]]] = {
    "torch fused": ("torch.optim.AdamW", {"fused": True}),
    "torch default": ("torch.optim.AdamW", {}),
    "halfstep SRAdamW": ("torch_bridge.SRAdamW", {}),
    "halfstep SRAdamW, DLPack": ("torch_bridge.SRAdamW", {"backend": "xla"}),
}
_PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "torchao, stochastic": ("torchao.optim._AdamW", {"bf16_stochastic_round": True}),
    "heavyball, stochastic": (
        "heavyball.AdamW",
        {"storage_dtype": "bfloat16", "weight_decay": 1e-2},
    ),
    "optimi, Kahan": ("optimi.AdamW", {"lr": 1e-3, "kahan_sum": True}),
}


def _contender(shapes: Shapes, path: str, options: dict[str, Any]) -> Contender:
    module, _, name = path.rpartition(".")
    return torch_step(
        partial(getattr(importlib.import_module(module), name), **options), shapes, "bfloat16"
    )


def _adamw_table(title: str, shapes: Shapes, optimizers: dict[str, Any]) -> Table:
    results = race({name: partial(_contender, shapes, *how) for name, how in optimizers.items()})
    title = f"AdamW in PyTorch, bf16, {title} ({count(shapes):,} parameters); ratios to torch fused"
    return Table(title, rows(results, "torch fused"))


def _psgd_table(shapes: Shapes) -> Table:
    rare: dict[str, Any] = {"precond_ramp_steps": 1}
    makers: dict[str, Callable[[], Contender]] = {
        "halfstep psgd_kron in JAX": partial(
            jax_step, jax_opt.psgd_kron(1e-3, **rare), shapes, "bfloat16"
        ),
        "halfstep PSGDKron": partial(_contender, shapes, "torch_bridge.PSGDKron", rare),
    }
    results = race(makers, rounds=7, spans=dict.fromkeys(makers, 10))
    return Table(
        f"PSGD-Kron, bf16, {count(shapes):,} parameters; ratios to JAX",
        rows(results, next(iter(makers))),
    )


def run(options: Options) -> Iterator[Table]:
    if options.small:
        yield _adamw_table("3 tensors", [(8, 8)] * 3, _ADAMWS)
        yield _psgd_table([(8, 8)])
        return
    yield _adamw_table("300 small tensors", [(64, 64), (64, 256), (256,)] * 100, _ADAMWS)
    yield _adamw_table(
        "8 large tensors", [(2048, 2048)] * 8, _ADAMWS | (_PEERS if options.peers else {})
    )
    if on_gpu():  # where the tensors above are too small to outlast the host's work
        layer = [*[(4096, 4096)] * 4, *[(4096, 11008)] * 3, (4096,), (4096,)]
        yield _adamw_table("4 layers of a 7B model", layer * 4, _ADAMWS)
    yield _psgd_table(blocks(384))
