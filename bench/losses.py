"""`linear_cross_entropy` against making the logits and casting them, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_opt
from bench._options import Options
from bench._table import Table
from bench._timing import Contender, on_gpu, race, rows

Inputs = tuple[np.ndarray, np.ndarray, np.ndarray]


def _plain_jax(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (hidden @ weight.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _in_jax(loss: Callable[..., jax.Array], dtype: str, inputs: Inputs) -> Contender:
    args = jnp.asarray(inputs[0], dtype), jnp.asarray(inputs[1], dtype), jnp.asarray(inputs[2])
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*args).compile()
    memory: Any = compiled.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Contender(lambda: jax.block_until_ready(compiled(*args)), facts={"peak MB": peak / 1e6})


def _in_torch(ours: bool, dtype: str, inputs: Inputs) -> Contender:
    import torch

    import torch_bridge
    from bench._memory import torch_peak_bytes

    hidden, weight, labels = (torch.tensor(x, device="cuda" if on_gpu() else "cpu") for x in inputs)
    hidden, weight = (x.to(getattr(torch, dtype)).requires_grad_() for x in (hidden, weight))
    facts: dict[str, Any] = {}

    def differentiate() -> None:
        if ours:
            loss = torch_bridge.losses.linear_cross_entropy(hidden, weight, labels)
        else:
            loss = torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels)
        torch.autograd.grad(loss, (hidden, weight))

    def step() -> None:
        if facts:
            differentiate()
        else:
            facts["peak MB"] = torch_peak_bytes(differentiate) / 1e6

    return Contender(step, torch.cuda.synchronize if on_gpu() else lambda: None, facts)


def run(options: Options) -> Iterator[Table]:
    tokens, width, classes = (8, 8, 600) if options.small else (4096, 256, 50257)
    random = np.random.default_rng(0)
    inputs = (
        random.normal(size=(tokens, width)),
        0.05 * random.normal(size=(classes, width)),
        random.integers(classes, size=tokens),
    )
    # On a CPU without bf16 instructions, torch's bf16 product takes minutes at this size.
    torch_dtype = "bfloat16" if on_gpu() else "float32"
    frameworks = {
        "JAX, bfloat16": [
            partial(_in_jax, f, "bfloat16")
            for f in (_plain_jax, jax_opt.losses.linear_cross_entropy)
        ],
        f"torch, {torch_dtype}": [partial(_in_torch, ours, torch_dtype) for ours in (False, True)],
    }
    for name, (plain, ours) in frameworks.items():
        results = race(
            {"all the logits": partial(plain, inputs), "halfstep": partial(ours, inputs)}, rounds=3
        )
        yield Table(
            f"Cross-entropy in {name}: {tokens} tokens, width {width}, {classes} classes",
            rows(results, "all the logits"),
        )
