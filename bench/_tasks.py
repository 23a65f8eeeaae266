"""Two small models with real data, and a compiled training run on either."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.cbook
import matplotlib.image
import numpy as np
import optax

import jax_opt
from jax_opt.demo import _text, _train
from jax_opt.demo._model import CONTEXT


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    init: Callable[[int], Any]
    loss: Callable[[Any, Any], jax.Array]
    batches: Callable[[np.random.Generator, int], np.ndarray]  # one for each of so many steps
    validation: np.ndarray


def transformer(text: Path | None) -> Task:
    """The demo's byte-level language model."""
    corpus = _text.load(text)

    def batches(random: np.random.Generator, steps: int) -> np.ndarray:
        starts = random.integers(corpus.train.size - CONTEXT, size=(steps, _train.BATCH))
        return _text.windows(corpus.train, starts, CONTEXT + 1)

    name = f"transformer on {text.name if text else 'the Python help topics'}"
    return Task(
        name,
        _train.initial_weights,
        _train.language_loss,
        batches,
        _train.validation_batch(corpus, 512),
    )


class _Conv(nn.Module):
    """A 3x3 convolution as one product, which XLA differentiates far faster on a CPU."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param(
            "kernel", nn.initializers.lecun_normal(), (3, 3, x.shape[-1], self.features)
        )
        padded, size = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), x.shape[1]
        shifted = [padded[:, i : i + size, j : j + size] for i in range(3) for j in range(3)]
        product = jnp.concatenate(shifted, axis=-1) @ kernel.reshape(-1, self.features)
        return product + self.param("bias", nn.initializers.zeros, (self.features,))


class _Inpainter(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(3):
            x = nn.gelu(_Conv(16)(x))
        return _Conv(3)(x)


def convolutional() -> Task:
    """Restores patches of matplotlib's sample photograph from a third of their pixels."""
    path = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    photo = matplotlib.image.imread(str(path)) / 64 - 2
    tiles = np.lib.stride_tricks.sliding_window_view(photo.astype(np.float32), (12, 12, 3))[:, :, 0]
    columns = np.arange(tiles.shape[1])
    # Every fourth strip is held out; no patch crosses into it.
    held_out, trained = (
        columns[columns % 128 < 20],
        columns[(columns % 128 >= 32) & (columns % 128 < 116)],
    )

    def patches(
        random: np.random.Generator, shape: tuple[int, ...], among: np.ndarray
    ) -> np.ndarray:
        pixels = tiles[random.integers(len(tiles), size=shape), random.choice(among, shape)]
        return np.concatenate([pixels, random.random((*shape, 12, 12, 1)) < 1 / 3], axis=-1)

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        pixels, known = batch[..., :3], batch[..., 3:]
        seen = jnp.concatenate([pixels * known, known], axis=-1)
        restored: Any = _Inpainter().apply(params, seen.astype(optax.tree.dtype(params)))
        return jnp.mean(jnp.square(restored - pixels))

    return Task(
        "convolutional net",
        jax.jit(lambda seed: _Inpainter().init(jax.random.key(seed), jnp.zeros((1, 12, 12, 4)))),
        loss,
        lambda random, steps: patches(random, (steps, 16), trained),
        patches(np.random.default_rng(0), (1024,), held_out),
    )


class Trainer:
    """Runs of one optimizer and length, compiled once for all rates and seeds."""

    def __init__(
        self,
        task: Task,
        optimizer: Callable[..., optax.GradientTransformation],
        dtype: str,
        steps: int,
    ) -> None:
        self._task, self._dtype, self._steps = task, dtype, steps
        self._compiled: Any = None

        def train(params: Any, batches: jax.Array, rate: Any) -> jax.Array:
            shape = _train.schedule(1.0, steps)
            tx = optimizer(lambda count: rate * shape(count))

            def step(carry: Any, batch: jax.Array) -> Any:
                return jax_opt.step(
                    tx, jax.grad(task.loss)(carry[0], batch), carry[1], carry[0]
                ), None

            return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]

        self._train = jax.jit(train)

    def __call__(self, rate: float, seed: int) -> tuple[float, float]:
        """The final validation loss, and the seconds that training took."""
        params = optax.tree.cast(self._task.init(seed), self._dtype)
        args = params, self._task.batches(np.random.default_rng(seed), self._steps), rate
        self._compiled = self._compiled or self._train.lower(*args).compile()
        began = time.perf_counter()
        params = jax.block_until_ready(self._compiled(*args))
        seconds = time.perf_counter() - began
        return float(self._task.loss(params, self._task.validation)), seconds
