"""The directions of one piece, as a function of arrays that torch has stacked."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_opt._core.stepping import leaf_keys
from jax_opt._matrix import loop
from jax_opt._matrix.layers import Stack
from jax_opt._matrix.method import Context, Method
from jax_opt._matrix.step import METHOD_STREAM
from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.noise import starting_at
from kernels_pallas.formats.coded import Format
from kernels_pallas.rules.rule import Hyper

_MOST_BLOCKS = 64


class Specialisation(NamedTuple):
    """What `directions` is traced for, besides shapes and dtypes."""

    method: Method
    plan: Any  # of each of the piece's leaves
    format: Format | None  # of their momenta
    due: bool
    hyper_names: tuple[str, ...]
    piece_elements: int  # which a block of a very large matrix should not exceed


class Numbers(NamedTuple):
    hyper: Any
    grad_factor: Any
    words: Any  # the seed's two, and the count of steps
    positions: Any  # of each leaf among the optimizer's
    origins: Any  # the two words of each layer's first index in its leaf


def layer_origins(plan: Any, first_layer: int) -> np.ndarray:
    layers = np.arange(first_layer, first_layer + plan.layering.count, dtype=np.uint64)
    origins = layers * math.prod(plan.layering.axes)
    return np.stack([origins, origins >> 32]).astype(np.uint32)


def initial_buffers(static: tuple[Method, Any], hyper: Hyper) -> list[jax.Array]:
    method, plan = static
    return jax.tree.leaves(method.init(plan, plan.layering.count, hyper))


def _of_layers(
    static: Specialisation, context: Context, momentum: Any, grad: Any, own: Any, keys: jax.Array
) -> tuple[jax.Array, Any]:
    """The direction and new state of one leaf, with all of its layers worked on at once."""
    plan, layering = static.plan, static.plan.layering
    of_layer = functools.partial(static.method.of_whole, context, plan, loop.is_narrow(momentum))
    layers, grads = jax.tree.map(
        lambda x: layering.to_layers(x.reshape(layering.shape), 0, layering.count),
        (loop.decoded(momentum), grad),
    )
    new, found = loop.over_first_axis(of_layer, layers, grads, own, keys)
    return layering.from_view(layering.from_layers(found)), new


def _as_they_are(parts: Sequence[loop.Part], _: Sequence[jax.Array]) -> list[jax.Array]:
    return [part.direction for part in parts]


def _of_blocks(
    static: Specialisation, context: Context, momentum: Any, grad: Any, own: Any, keys: jax.Array
) -> tuple[jax.Array, Any]:
    """The direction and new state of one very large matrix, worked on a block at a time."""
    method, plan = static.method, static.plan
    blocks = min(-(-math.prod(plan.layering.shape) // static.piece_elements), _MOST_BLOCKS)
    arrays = loop.Arrays(
        {0: momentum}, {0: grad}, {0: jnp.zeros(plan.layering.shape, plan.dtype)}, keys, {}
    )
    stack, own = Stack([plan], [0]), tuple(x[0] for x in own)
    found, new = loop.in_blocks(method, context, stack, 0, arrays, own, _as_they_are, blocks)
    return found, [x[None] for x in new]


def directions(
    static: Specialisation, numbers: Numbers, momenta: list[jax.Array], grads: Any, own: Any
) -> tuple[jax.Array, list[jax.Array]]:
    """Each leaf's direction, and those of the method's own buffers that this step changes.

    All arrays have a first axis of leaves. `momenta` has the momentum, or its codes and scales.
    """
    method, plan = static.method, static.plan
    count, hyper = (
        numbers.words[2].astype(jnp.int32),
        dict(zip(static.hyper_names, numbers.hyper, strict=True)),
    )
    context = Context(hyper, count, numbers.grad_factor.astype(plan.dtype), static.due, True)
    keys = leaf_keys(numbers.words, count, numbers.positions[:, None], METHOD_STREAM)
    shape = len(keys), plan.layering.count
    origins = Index(*(jnp.broadcast_to(word, shape) for word in numbers.origins))
    by_layer = tuple(
        x.astype(plan.dtype).reshape(*shape, *x.shape[1 + len(plan.layering.layers) :]) for x in own
    )
    momentum = static.format.Arrays(*momenta) if static.format else momenta[0]
    leaves = momentum, grads, by_layer, starting_at(jnp.broadcast_to(keys, (*shape, 4)), origins)
    is_long = len(keys) == 1 and plan.layering.long_axis is not None and method.takes_blocks(plan)
    of_leaf = functools.partial(_of_blocks if is_long else _of_layers, static, context)
    found, new = loop.over_first_axis(of_leaf, *leaves)
    return found, [new[i].reshape(own[i].shape) for i in method.changed_buffers(plan, static.due)]
