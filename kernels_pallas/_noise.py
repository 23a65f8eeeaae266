"""Random bits as a stateless hash of a key, an element's index and a buffer's number.

A key is two uint32 words. It is derived once per leaf and step, so it can afford a
thorough hash; the per-element hash has to fit in the time that memory leaves free.
`jax_opt/_backends/cpu_kernel/bodies.h` repeats the per-element part.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

INDEX_LIMIT = 2**32
"""The most elements that a leaf can have before its noise repeats."""

_INDEX_STRIDE = np.uint32(0x9E3779B1)
_MIXER = np.uint32(0x85EBCA6B)
# Buffers take successive outputs of a congruential generator, whose high bits are
# jointly uniform. The multiplier is from Steele and Vigna's tables (2022).
_GENERATOR = 0x915F77F5


def _avalanche(word: Any) -> Any:
    """MurmurHash3's finalizer."""
    word = (word ^ (word >> 16)) * _MIXER
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def derive_key(words: Iterable[jax.typing.ArrayLike]) -> jax.Array:
    """Hashes integer words, broadcast together, to keys of shape (..., 2)."""
    # The words are hashed side by side: a chain takes LLVM's vectoriser exponential time.
    total: Any = np.uint32(0)
    for place, word in enumerate(words):
        salts = _avalanche(np.array([2 * place + 1, 2 * place + 2], np.uint32))
        total = total + _avalanche(jnp.asarray(word).astype(jnp.uint32)[..., None] + salts)
    return _avalanche(total)


def advance_key(key: jax.Array, offset: jax.Array) -> jax.Array:
    """The key that gives element i the noise that `key` gives element `offset` + i."""
    return jnp.stack([key[..., 0] + jnp.asarray(offset) * _INDEX_STRIDE, key[..., 1]], axis=-1)


def element_hash(key: tuple[jax.Array, jax.Array], index: jax.Array) -> jax.Array:
    """One word per element, from which `buffer_noise` draws."""
    word = index * _INDEX_STRIDE + key[0]
    # The second word enters here so that two keys never give shifted copies of one stream.
    word = (word ^ (word >> 16)) * _MIXER + key[1]
    return word ^ (word >> 15)


def buffer_noise(hashed: jax.Array, buffer: int) -> jax.Array:
    """Noise for one of an element's buffers. Use the high bits."""
    return hashed * np.uint32(pow(_GENERATOR, buffer + 1, 2**32))
