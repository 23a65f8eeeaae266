"""Validation loss of the demo's transformer in each precision, from scratch and fine-tuning."""

import contextlib
import dataclasses
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jax_opt
from bench import _tasks
from bench._gpu_products import gpu_products
from bench._options import Options
from bench._table import Row, Table
from bench._tuning import tune
from jax_opt.demo._train import optax_step, schedule

_LOSS_SCALE = 1024.0
_LOW_RATE = 1e-4
_AS_ON_A_GPU = ", a GPU's products"
_UPPER_CASE = np.frombuffer(bytes(range(256)).upper(), np.uint8).astype(np.int32)

Step = Callable[[Any, np.ndarray], Any]
Start = Callable[[Any], Step]  # from the first weights to a step that keeps its own state


def _step_for(make: Callable[..., Any]) -> Callable[..., Any]:
    return optax_step if make is optax.adamw else jax_opt.step


def _in_jax(
    make: Callable[..., Any], task: _tasks.Task, rate: optax.Schedule, **extra: float
) -> Start:
    tx, scale = make(rate), extra.get("grad_scale", 1.0)

    @jax.jit
    def advance(params: Any, state: Any, batch: np.ndarray) -> Any:
        grads = jax.grad(lambda p: scale * task.loss(p, batch))(params)
        return _step_for(make)(tx, grads, state, params, **extra)

    def start(params: Any) -> Step:
        state = tx.init(params)

        def step(params: Any, batch: np.ndarray) -> Any:
            nonlocal state
            params, state = advance(params, state, batch)
            return params

        return step

    return start


def _kahan(task: _tasks.Task, rate: optax.Schedule) -> Start:
    """optimi's optimizer, in torch, on the same model's gradients."""
    import optimi
    import torch

    gradient = jax.jit(lambda p, batch: ravel_pytree(jax.grad(task.loss)(p, batch))[0])

    def to_torch(x: jax.Array) -> Any:
        return torch.tensor(np.asarray(x).view(np.int16)).view(torch.bfloat16)

    def start(params: Any) -> Step:
        flat, unravel = ravel_pytree(params)
        weights, unravel = torch.nn.Parameter(to_torch(flat)), jax.jit(unravel)
        like_optax = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-4}
        optimizer = optimi.AdamW([weights], lr=1.0, kahan_sum=True, **like_optax)
        rates = iter(np.asarray(rate(jnp.arange(10_000))).tolist())

        def step(params: Any, batch: np.ndarray) -> Any:
            weights.grad, optimizer.param_groups[0]["lr"] = (
                to_torch(gradient(params, batch)),
                next(rates),
            )
            optimizer.step()
            return unravel(weights.detach().view(torch.int16).numpy().copy().view(jnp.bfloat16))

        return step

    return start


_RECIPES: dict[str, tuple[str, Callable[..., Start]]] = {
    "fp32": ("float32", partial(_in_jax, optax.adamw)),
    "bf16 stochastic": ("bfloat16", partial(_in_jax, jax_opt.sr_adamw)),
    "bf16, int8 state": (
        "bfloat16",
        partial(_in_jax, partial(jax_opt.sr_adamw, state_dtype="int8")),
    ),
    "bf16 nearest": ("bfloat16", partial(_in_jax, optax.adamw)),
    "bf16 Kahan (optimi)": ("bfloat16", _kahan),
    "fp16 stochastic": (
        "float16",
        partial(_in_jax, partial(jax_opt.sr_adamw, skip_nonfinite=True), grad_scale=_LOSS_SCALE),
    ),
    "bf16 PSGD-Kron": ("bfloat16", partial(_in_jax, jax_opt.psgd_kron)),
    f"bf16 PSGD-Kron{_AS_ON_A_GPU}": ("bfloat16", partial(_in_jax, jax_opt.psgd_kron)),
    "bf16 Muon": ("bfloat16", partial(_in_jax, jax_opt.sr_muon)),
    f"bf16 Muon{_AS_ON_A_GPU}": ("bfloat16", partial(_in_jax, jax_opt.sr_muon)),
}


def _train(
    task: _tasks.Task, start: Start, params: Any, seed: int, steps: int
) -> tuple[Any, dict[int, float]]:
    """The final weights, and the validation loss by step."""
    step, curve = start(params), {}
    for count, batch in enumerate(task.batches(np.random.default_rng(seed), steps), 1):
        params = step(params, batch)
        if count % max(steps // 6, 1) == 0:
            # In float32, so that only the weights differ.
            curve[count] = float(task.loss(optax.tree.cast(params, "float32"), task.validation))
    return params, curve


def _study(
    title: str, task: _tasks.Task, rates: dict[str, float], steps: int, starts: list[Any]
) -> tuple[Table, list[Any]]:
    """Also returns the first recipe's final weights, one for each seed."""
    table = Table(f"{title}, means of {len(starts)} seeds", [])
    finals = []
    baseline: list[float] = []
    for name, rate in rates.items():
        dtype, make = _RECIPES[name]
        if make is _kahan and not importlib.util.find_spec("optimi"):
            table.rows.append({"name": name, "note": "cannot run: optimi is not installed"})
            continue
        start, curves = make(task, schedule(rate, steps)), []
        with gpu_products() if name.endswith(_AS_ON_A_GPU) else contextlib.nullcontext():
            for seed, first in enumerate(starts):
                params, curve = _train(task, start, optax.tree.cast(first, dtype), seed, steps)
                curves.append(curve)
                finals.append(params)
        losses = [curve[steps] for curve in curves]
        baseline = baseline or losses
        gaps = [100 * (loss / base - 1) for loss, base in zip(losses, baseline, strict=True)]
        row: Row = {
            "rate": rate,
            "loss": statistics.mean(losses),
            "vs fp32 %": statistics.mean(gaps),
            "worst seed %": max(gaps),
        }
        table.rows.append({"name": name, **row})
        table.curves[name] = {n: statistics.mean(curve[n] for curve in curves) for n in curves[0]}
    return table, finals[: len(starts)]


def _best_rate(task: _tasks.Task, make: Callable[..., Any], dtype: str, steps: int) -> float:
    train = cache(_tasks.Trainer(task, make, dtype, steps, _step_for(make)))
    return tune(lambda rate: train(0, steps, rate=rate)[0], rate=7e-3)["rate"]


def run(options: Options) -> Iterator[Table]:
    task = _tasks.transformer(options.text)
    seeds, steps, rates = 1, 2, {"fp32": 1e-3}
    if not options.small:
        seeds, steps = 3, 600
        # Those that claim to follow fp32 AdamW get its rate, and the others their own.
        rates = dict.fromkeys(_RECIPES, _best_rate(task, optax.adamw, "float32", steps))
        rates["bf16 nearest"] = _best_rate(task, optax.adamw, "bfloat16", steps)
        for name, make in ("bf16 PSGD-Kron", jax_opt.psgd_kron), ("bf16 Muon", jax_opt.sr_muon):
            rates[name] = rates[name + _AS_ON_A_GPU] = _best_rate(task, make, "bfloat16", steps)
    starts = [task.init(seed) for seed in range(seeds)]
    table, trained = _study("From scratch at tuned rates", task, rates, steps, starts)
    yield table
    if not options.small:
        shouted = dataclasses.replace(
            task,
            batches=lambda *args: _UPPER_CASE[task.batches(*args)],
            validation=_UPPER_CASE[task.validation],
        )
        low = dict.fromkeys(rates, _LOW_RATE)
        yield _study(f"Fine-tuning at {_LOW_RATE:g}", shouted, low, steps // 2, trained)[0]
