"""The PyTorch optimizers, beside torch's own and the other low-precision ones."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax_opt
from bench._contenders import Shapes, count, jax_step, torch_optimizer, torch_step
from bench._options import Options
from bench._table import Table
from bench._timing import Contender, on_gpu, race, rows
from bench.psgd_time import blocks
from bench.step import LAYER_OF_7B, gpt2

_ADAMWS: dict[str, tuple[str, dict[str, Any]]] = {
    "torch fused": ("torch.optim.AdamW", {"fused": True}),
    "torch default": ("torch.optim.AdamW", {}),
    "halfstep SRAdamW": ("torch_bridge.SRAdamW", {}),
    "halfstep SRAdamW, torch's operations": ("torch_bridge.SRAdamW", {"backend": "torch"}),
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


Arrangement = Callable[[Any, list[Any]], Any]
"""Makes an optimizer from its class and the parameters."""


def _one_group(make: Any, params: list[Any]) -> Any:
    return make(params)


def _a_group_each(make: Any, params: list[Any]) -> Any:
    """As layer-wise rates make them."""
    return make([{"params": [p], "lr": 1e-3 * 0.99**i} for i, p in enumerate(params)])


def _differing_counts(make: Any, params: list[Any]) -> Any:
    """Each tensor has taken one step more than the next, as gradual unfreezing leaves them."""
    optimizer = make(params)
    for param in params:
        param.grad = param.detach().clone()
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def _contender(
    shapes: Shapes, path: str, options: dict[str, Any], arrange: Arrangement = _one_group
) -> Contender:
    make = partial(torch_optimizer, path, options)
    return torch_step(partial(arrange, make), shapes, "bfloat16")


def _adamw_table(
    title: str, shapes: Shapes, optimizers: dict[str, Any], arrange: Arrangement = _one_group
) -> Table:
    results = race(
        {
            name: partial(_contender, shapes, path, options, arrange)
            for name, (path, options) in optimizers.items()
        }
    )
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
    small: Shapes = [(8, 8)] * 3 if options.small else [(64, 64), (64, 256), (256,)] * 100
    title = f"{len(small)} small tensors"
    pair = {name: _ADAMWS[name] for name in ("torch fused", "halfstep SRAdamW")}
    yield _adamw_table(title, small, _ADAMWS)
    yield _adamw_table(f"{title}, a group each", small, pair, _a_group_each)
    yield _adamw_table(f"{title}, differing step counts", small, pair, _differing_counts)
    if options.small:
        yield _psgd_table([(8, 8)])
        return
    yield _adamw_table(
        "8 large tensors", [(2048, 2048)] * 8, _ADAMWS | (_PEERS if options.peers else {})
    )
    if on_gpu():  # the tensors above are too small to outlast the host's work
        yield _adamw_table("4 layers of a 7B model", LAYER_OF_7B * 4, _ADAMWS)
    yield _psgd_table(gpt2() if on_gpu() else blocks(384))
