"""Optimizer steps on random weights and gradients, ready to be timed."""

import importlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_opt
from bench._timing import Contender, torch_device, wait_for_torch
from jax_opt.demo._train import optax_step

Shapes = Sequence[tuple[int, ...]]


def count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _random(shapes: Shapes, dtype: str, seed: int) -> list[jax.Array]:
    random = np.random.default_rng(seed)
    return [jnp.asarray(0.02 * random.standard_normal(s, np.float32), dtype) for s in shapes]


def jax_step(
    tx: optax.GradientTransformation,
    shapes: Shapes,
    dtype: str,
    fused: bool = True,
    warm_up: int = 0,
) -> Contender:
    """A jitted, donated step: `jax_opt.step`, or `update` and `apply_updates`."""

    def step(params: Any, state: Any, grads: Any) -> Any:
        return (jax_opt.step if fused else optax_step)(tx, grads, state, params)

    params, grads = _random(shapes, dtype, 0), _random(shapes, dtype, 1)
    carry = [params, tx.init(params)]
    began = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, grads).compile()
    compile_seconds = time.perf_counter() - began
    memory: Any = compiled.memory_analysis()

    def advance() -> None:
        carry[:] = compiled(*carry, grads)

    for _ in range(warm_up):
        advance()
    facts = {
        "compile s": round(compile_seconds, 1),
        "bytes/param": round(memory.argument_size_in_bytes / count(shapes), 2),
        "temporary": round(memory.temp_size_in_bytes / count(shapes), 2),
    }
    return Contender(advance, lambda: jax.block_until_ready(carry), facts)


def torch_optimizer(path: str, options: dict[str, Any], params: Any) -> Any:
    """The class is named by its path, so that a peer is imported only if it runs."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)(params, **options)


def torch_step(make: Callable[[list[Any]], Any], shapes: Shapes, dtype: str) -> Contender:
    import torch

    like = {"dtype": getattr(torch, dtype), "device": torch_device()}
    params = [torch.nn.Parameter(0.02 * torch.randn(shape, **like)) for shape in shapes]
    grads, optimizer = [0.02 * torch.randn_like(param) for param in params], make(params)

    def step() -> None:
        if params[0].grad is None:  # at first, and after each of heavyball's steps
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
        optimizer.step()

    return Contender(step, wait_for_torch)


def torch_adamw(shapes: Shapes, dtype: str, **options: Any) -> Contender:
    import torch

    return torch_step(lambda params: torch.optim.AdamW(params, **options), shapes, dtype)


def copy(traffic: int) -> Contender:
    """A copy that reads and writes `traffic` bytes in all."""
    source = jax.random.bits(jax.random.key(0, impl="rbg"), (traffic // 8,), jnp.uint32)
    # Flipping a bit makes XLA write into the donated array, at the speed of a copy.
    overwrite = jax.jit(lambda _, x: x ^ 1, donate_argnums=0, keep_unused=True)
    target = [source + 1]

    def advance() -> None:
        target[0] = overwrite(target[0], source)

    return Contender(advance, lambda: jax.block_until_ready(target))
