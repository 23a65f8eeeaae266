"""Trains the transformer with one optimizer, and measures the run."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm

import jax_opt
from jax_opt.demo._model import CONTEXT, Transformer
from jax_opt.demo._text import Corpus, windows

BATCH = 16
_EVALUATIONS = 10
_initialise = jax.jit(Transformer().init)


def optax_step(
    tx: optax.GradientTransformation, grads: Any, state: Any, params: Any
) -> tuple[Any, Any]:
    """A step without halfstep. `jax_opt.step` would round optax's own updates stochastically."""
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    dtype: str
    optimizer: Callable[[optax.Schedule], optax.GradientTransformation]
    rate: float
    backend: str  # or "optax", for a run without halfstep


@dataclasses.dataclass(frozen=True)
class Run:
    recipe: Recipe
    curve: dict[int, float]  # validation loss by step
    bytes_per_parameter: float
    seconds_per_step: float

    @property
    def loss(self) -> float:
        return self.curve[max(self.curve)]


def schedule(rate: float, steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps, rate / 10)


@jax.jit
def language_loss(params: Any, batch: jax.Array) -> jax.Array:
    logits: Any = Transformer().apply(params, batch[:, :-1])
    return jax_opt.losses.cross_entropy(logits, batch[:, 1:])


def initial_weights(seed: int) -> Any:
    return _initialise(jax.random.key(seed), jnp.zeros((1, CONTEXT), jnp.int32))


def validation_batch(corpus: Corpus, size: int = 128) -> np.ndarray:
    starts = np.linspace(0, corpus.validation.size - CONTEXT - 1, size, dtype=int)
    return windows(corpus.validation, starts, CONTEXT + 1)


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def train(recipe: Recipe, corpus: Corpus, steps: int, seed: int) -> Run:
    """Runs with one seed start from the same weights and see the same batches."""
    params = optax.tree.cast(initial_weights(seed), recipe.dtype)
    tx = recipe.optimizer(schedule(recipe.rate, steps))
    state = tx.init(params)
    held_out = validation_batch(corpus)
    apply: Callable[..., Any] = optax_step if recipe.backend == "optax" else jax_opt.step

    def train_step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
        return apply(tx, jax.grad(language_loss)(params, batch), state, params)

    # Compiled ahead, so that no step's time includes it.
    like_batch = jax.ShapeDtypeStruct((BATCH, CONTEXT + 1), np.int32)
    take_step = (
        jax.jit(train_step, donate_argnums=(0, 1)).lower(params, state, like_batch).compile()
    )
    random = np.random.default_rng(seed)
    curve, times = {}, []
    with tqdm.trange(1, steps + 1, desc=f"{recipe.name:<16}", unit="step", mininterval=1) as bar:
        for step in bar:
            starts = random.integers(corpus.train.size - CONTEXT, size=BATCH)
            batch = windows(corpus.train, starts, CONTEXT + 1)
            began = time.perf_counter()
            params, state = jax.block_until_ready(take_step(params, state, batch))
            times.append(time.perf_counter() - began)
            if step % max(steps // _EVALUATIONS, 1) == 0 or step == steps:
                curve[step] = float(language_loss(params, held_out))
                bar.set_postfix(loss=f"{curve[step]:.3f}", refresh=False)

    grads = jax.eval_shape(jax.grad(language_loss), params, held_out)
    memory = _bytes((params, grads, state)) / optax.tree.size(params)
    return Run(recipe, curve, memory, statistics.median(times))
