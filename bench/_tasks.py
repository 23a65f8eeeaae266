"""Five small models with real data, and a compiled training run on any of them."""

import collections
import dataclasses
import functools
import re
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
from jax_opt.demo._model import CONTEXT, VOCABULARY, Transformer

_WORDS = 1024


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    init: Callable[[int], Any]
    loss: Callable[[Any, Any], jax.Array]
    batches: Callable[[np.random.Generator, int], np.ndarray]  # one for each of so many steps
    validation: np.ndarray


def _windows(corpus: _text.Corpus, batch: int) -> Callable[[np.random.Generator, int], np.ndarray]:
    def batches(random: np.random.Generator, steps: int) -> np.ndarray:
        starts = random.integers(corpus.train.size - CONTEXT, size=(steps, batch))
        return _text.windows(corpus.train, starts, CONTEXT + 1)

    return batches


def transformer(text: Path | None, batch: int = _train.BATCH) -> Task:
    """The demo's byte-level language model."""
    corpus = _text.load(text)
    name = f"transformer on {text.name if text else 'the Python help topics'}"
    return Task(
        name,
        _train.initial_weights,
        _train.language_loss,
        _windows(corpus, batch),
        _train.validation_batch(corpus, 512),
    )


def words(text: Path | None) -> Task:
    """A transformer of twice the width, on the text's commonest words. All others count as one."""
    parts = [re.findall(rb"\w+|[^\w ]", x.tobytes().lower()) for x in _text.load(text)]
    commonest = collections.Counter(parts[0]).most_common(_WORDS - 1)
    ids = {word: number for number, (word, _) in enumerate(commonest, 1)}
    corpus = _text.Corpus(*(np.array([ids.get(word, 0) for word in part]) for part in parts))
    model = Transformer(width=128, vocabulary=_WORDS)

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits: Any = model.apply(params, batch[:, :-1])
        return jax_opt.losses.cross_entropy(logits, batch[:, 1:])

    init = _initialiser(model, np.zeros((1, CONTEXT), np.int32))
    validation = _train.validation_batch(corpus, 256)
    return Task("transformer on words", init, loss, _windows(corpus, _train.BATCH), validation)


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


def _patches() -> tuple[Callable[[np.random.Generator, int], np.ndarray], np.ndarray]:
    """Batches and held-out patches of matplotlib's sample photograph. A fourth channel marks a
    third of the pixels."""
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

    validation = patches(np.random.default_rng(0), (1024,), held_out)
    return lambda random, steps: patches(random, (steps, 16), trained), validation


def _initialiser(model: nn.Module, example: np.ndarray) -> Callable[[int], Any]:
    return jax.jit(lambda seed: model.init(jax.random.key(seed), example))


def convolutional() -> Task:
    """Restores patches of a photograph from a third of their pixels."""

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        pixels, known = batch[..., :3], batch[..., 3:]
        seen = jnp.concatenate([pixels * known, known], axis=-1)
        restored: Any = _Inpainter().apply(params, seen.astype(optax.tree.dtype(params)))
        return jnp.mean(jnp.square(restored - pixels))

    init = _initialiser(_Inpainter(), np.zeros((1, 12, 12, 4), np.float32))
    return Task("convolutional net", init, loss, *_patches())


class _Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = x
        for layer, width in enumerate((128, 64, 24, 64, 128)):
            hidden = nn.gelu(nn.Dense(width, name=f"layer_{layer}")(hidden))
        return nn.Dense(x.shape[-1], name="head")(hidden)


def autoencoder() -> Task:
    """Six dense layers take the same patches through 24 numbers."""

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        pixels = batch[..., :3].reshape(len(batch), -1)
        restored: Any = _Autoencoder().apply(params, pixels)
        return jnp.mean(jnp.square(restored - pixels))

    small_batches, validation = _patches()

    def batches(random: np.random.Generator, steps: int) -> np.ndarray:
        return small_batches(random, 4 * steps).reshape(steps, -1, *validation.shape[1:])

    init = _initialiser(_Autoencoder(), np.zeros((1, 12 * 12 * 3), np.float32))
    return Task("autoencoder", init, loss, batches, validation)


class _Recurrent(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        states: Any = nn.RNN(nn.GRUCell(64))(nn.Embed(VOCABULARY, 32)(tokens))
        return nn.Dense(VOCABULARY, name="head")(states)


def recurrent(text: Path | None) -> Task:
    """A GRU on the transformer's text, in windows of 32 bytes."""
    source = transformer(text)

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits: Any = _Recurrent().apply(params, batch[:, :32])
        return jax_opt.losses.cross_entropy(logits, batch[:, 1:33])

    init = _initialiser(_Recurrent(), np.zeros((1, 32), np.int32))
    return dataclasses.replace(source, name="GRU", init=init, loss=loss)


class Trainer:
    """Runs of one optimizer, compiled once for all settings, seeds and lengths up to
    `most_steps`.

    The model computes in float32 whatever its weights are stored as.
    """

    def __init__(
        self,
        task: Task,
        optimizer: Callable[..., optax.GradientTransformation],
        dtype: str,
        most_steps: int,
        apply: Callable[..., Any] = jax_opt.step,
    ) -> None:
        self._task, self._dtype = task, dtype
        self._compiled: Any = None
        self._batches = functools.cache(
            lambda seed: jnp.asarray(task.batches(np.random.default_rng(seed), most_steps))
        )
        self._loss = jax.jit(lambda p, batch: task.loss(optax.tree.cast(p, "float32"), batch))

        def train(params: Any, batches: jax.Array, steps: Any, rate: Any, **settings: Any) -> Any:
            shape = _train.schedule(1.0, most_steps)
            tx = optimizer(lambda count: rate * shape(count * most_steps / steps), **settings)

            def step(number: Any, carry: Any) -> Any:
                grads = jax.grad(self._loss)(carry[0], batches[number])
                return apply(tx, grads, carry[1], carry[0])

            return jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[0]

        self._train = jax.jit(train)

    def __call__(self, seed: int, steps: int, **settings: float) -> tuple[float, float]:
        """The final validation loss, and the seconds that training took."""
        params = optax.tree.cast(self._task.init(seed), self._dtype)
        args = params, self._batches(seed), steps
        self._compiled = self._compiled or self._train.lower(*args, **settings).compile()
        began = time.perf_counter()
        params = jax.block_until_ready(self._compiled(*args, **settings))
        seconds = time.perf_counter() - began
        return float(np.nan_to_num(self._loss(params, self._task.validation), nan=np.inf)), seconds
