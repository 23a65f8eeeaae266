"""Random bits as a stateless hash of a key, an element's index and gradient, and a buffer's number.

A key is derived once per leaf and step, so it can afford a thorough hash; the per-element hash has
to fit in the time that memory leaves free.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.elementwise.indexing import Index

LAST_COUNT = 2**31 - 1
_COUNT_CYCLE = 2**24

_INDEX_STRIDE = np.uint32(0x9E3779B1)
_MIXER = np.uint32(0x85EBCA6B)
_SECOND_MIXER = np.uint32(0xC2B2AE35)
# Buffers take successive outputs of a congruential generator, whose high bits are
# jointly uniform. The multiplier is from Steele and Vigna's tables (2022).
_GENERATOR = 0x915F77F5


class Key(NamedTuple):
    """What a kernel needs to make one leaf's or shard's noise. Arrays of keys have these four
    uint32 words on their last axis."""

    first: Any
    second: Any
    origin_low: Any  # the index of the first element
    origin_high: Any

    @staticmethod
    def from_array(keys: Any) -> "Key":
        return Key(*(keys[..., word] for word in range(len(Key._fields))))

    def origin(self, huge: bool) -> Index:
        return Index(self.origin_low, self.origin_high if huge else None)


def _avalanche(word: Any) -> Any:
    """MurmurHash3's finalizer."""
    word = (word ^ (word >> 16)) * _MIXER
    word = (word ^ (word >> 13)) * _SECOND_MIXER
    return word ^ (word >> 16)


def key_word(words: Iterable[Any], which: Any) -> jax.Array:
    """Hashes uint32 words to a key's first word if `which` is 0, or its second if it is 1."""
    # The words are hashed side by side: a chain takes LLVM's vectoriser exponential time.
    total: Any = np.uint32(0)
    for place, word in enumerate(words):
        salt = _avalanche(np.array(2 * place + 1 + which, np.uint32, ndmin=1))
        total = total + _avalanche(word + salt.reshape(np.shape(which)))
    return _avalanche(total)


def derive_key(words: Iterable[jax.typing.ArrayLike]) -> jax.Array:
    """Hashes integer words, broadcast together, to an array of keys that start at element 0."""
    columns = [jnp.asarray(word).astype(jnp.uint32)[..., None] for word in words]
    which = jax.lax.iota(jnp.uint32, len(Key._fields))
    return jnp.where(which < 2, key_word(columns, np.arange(len(Key._fields))), np.uint32(0))


def step_words(seed: Any, count: Any, position: Any, stream: Any) -> list[Any]:
    """The words that are hashed to a leaf's key at one step. A leaf that needs noise for several
    purposes uses another `stream` for each."""
    return [seed[0], seed[1], count, stream, position]


def starting_at(keys: jax.Array, origin: Index) -> jax.Array:
    """The same keys, for shards whose first elements have the two-word indices `origin`."""
    key = Key.from_array(keys)
    return jnp.stack([key.first, key.second, origin.low, origin.high], axis=-1)


def cycled_count(count: Index, xp: Any = jnp) -> Any:
    """A count of steps as an int32. Past the last one it goes round the last 2²⁴, so that the
    noise keeps changing while a schedule stays where it ended."""
    past = (count.high | (count.low >> np.uint32(31))) != 0
    cycled = count.low | np.uint32(LAST_COUNT + 1 - _COUNT_CYCLE)
    return (xp.where(past, cycled, count.low) & np.uint32(LAST_COUNT)).astype(xp.int32)


def element_hash(key: Key, index: Index) -> jax.Array:
    """One word per element, from which `buffer_noise` draws."""
    first, second = key.first, key.second
    if index.high is not None:  # each chunk of 2³² elements has a key of its own
        first, second = first + index.high * _MIXER, second + index.high * _SECOND_MIXER
    word = index.low * _INDEX_STRIDE + first
    # The second word enters here so that two keys never give shifted copies of one stream.
    word = (word ^ (word >> 16)) * _MIXER + second
    return word ^ (word >> 15)


def with_source(hashed: jax.Array, source: jax.Array) -> jax.Array:
    """Mixes the bits of an element's gradient into its hash, which stays exactly uniform.

    An optimizer that is built anew counts its steps from zero again. With the same noise, the same
    elements would always round up and the others never. Only the top 16 bits are taken, so that
    back ends whose directions differ in the last bit still agree.
    """
    bits = jax.lax.bitcast_convert_type(source.astype(jnp.float32), jnp.uint32)
    return hashed ^ (bits if source.dtype == jnp.bfloat16 else bits & np.uint32(0xFFFF0000))


def buffer_noise(hashed: jax.Array, buffer: int) -> jax.Array:
    """Noise for one of an element's buffers. Use the high bits."""
    return hashed * np.uint32(pow(_GENERATOR, buffer + 1, 2**32))
