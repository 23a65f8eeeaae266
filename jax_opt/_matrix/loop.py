"""The loop over a stack: it is compiled once, and holds one piece's directions at a time.

Leaves are separate arrays, so a turn branches to its own piece to read it and to write it.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_opt._core import conversion
from jax_opt._core.stepping import in_place_if
from jax_opt._matrix.layers import Layering, LayerRange, Stack
from jax_opt._matrix.method import Block, Context, Layer, Method
from jax_opt._matrix.spreading import LayerSharder
from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.noise import starting_at
from kernels_pallas.rules.momentum import MOMENTUM_RULE

_AT_ONCE = 2**22  # the elements of a piece that are worked on together


class Part(NamedTuple):
    """Some of a leaf's direction."""

    row: int
    layering: Layering
    axis: int  # along which it is a chunk of the leaf's view
    start: Any  # an int, or a traced one
    direction: jax.Array

    def of(self, view: jax.Array) -> jax.Array:
        """The chunk of another view of this leaf that corresponds to this part."""
        length = self.direction.shape[self.axis]
        if isinstance(self.start, int):
            return lax.slice_in_dim(view, self.start, self.start + length, axis=self.axis)
        return lax.dynamic_slice_in_dim(view, self.start, length, self.axis)

    def put(self, view: jax.Array, chunk: jax.Array) -> jax.Array:
        if chunk.shape == view.shape:
            return chunk
        return lax.dynamic_update_slice_in_dim(view, chunk, self.start, self.axis)


Write = Callable[[Sequence[Part], Sequence[Any]], Sequence[Any]]
"""Takes some parts and the matching chunks of their targets, and returns the chunks' new
values."""


class Arrays(NamedTuple):
    """The arrays of the leaves that take this step. Each mapping is keyed by a leaf's row."""

    momenta: Mapping[int, Any]
    grads: Mapping[int, jax.Array]
    targets: Mapping[int, Any]  # what `Write` replaces: trees of arrays of the leaf's shape
    keys: jax.Array  # of every row
    sharded: Mapping[int, jax.Array]  # whose mesh is used: a kernel's results do not tell theirs


def decoded(momentum: Any) -> jax.Array:
    return conversion.decoded(MOMENTUM_RULE.buffers, [momentum])[0]


# Most leaves are alike, and these two are then traced once for all of them.
@jax.jit(static_argnums=(0, 1, 2, 3))
def _read_run(layering: Layering, start: int, stop: int, dtype: np.dtype, leaf: Any) -> jax.Array:
    return layering.to_layers(decoded(leaf), start, stop).astype(dtype)


_from_layers = jax.jit(Layering.from_layers, static_argnums=0)


def is_narrow(momenta: Any) -> bool:
    return all(x.dtype.itemsize < 4 for x in jax.tree.leaves(momenta))


def _has_narrow_momenta(stack: Stack, arrays: Arrays) -> bool:
    return is_narrow([arrays.momenta.get(row) for row in stack.rows])


def _select(number: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    return branches[0]() if len(branches) == 1 else lax.switch(number, branches)


def _written(write: Write, parts: list[Part], views: dict[int, jax.Array]) -> dict[int, jax.Array]:
    """Applies `write` to the chunks of the targets' views that the parts cover, and returns the
    new views."""
    targets, views = [jax.tree.map(part.of, views[part.row]) for part in parts], dict(views)
    for part, new in zip(parts, write(parts, targets), strict=True):
        views[part.row] = jax.tree.map(part.put, views[part.row], new)
    return views


def _write_one_of(
    number: Any, writers: Sequence[tuple[set[int], Callable[..., Any]]], views: dict[int, jax.Array]
) -> dict[int, jax.Array]:
    """Runs the writer that has this number, which may be traced. A writer is a set of rows, and a
    function that replaces their views."""
    for its_number, (rows, writer) in enumerate(writers):
        own = {row: views[row] for row in rows}
        if own:
            views = views | (
                writer(own)
                if len(writers) == 1
                else in_place_if(number == its_number, writer, own)[1]
            )
    return views


def _loop(count: int, turn: Callable[[Any, Any], Any], carry: Any) -> Any:
    return turn(0, carry) if count == 1 else lax.fori_loop(0, count, turn, carry)


def over_first_axis(function: Callable[..., Any], *stacked: Any) -> Any:
    """`jax.vmap`, but for a lone item, whose products XLA takes faster without a batch."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(function)(*stacked)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], stacked)))


def over_layers(function: Callable[..., Any], size: int, *stacked: Any) -> Any:
    total, most = len(jax.tree.leaves(stacked)[0]), max(_AT_ONCE // size, 1)
    # A divisor, since a remainder would be compiled separately.
    together = max(n for n in range(1, min(most, total) + 1) if total % n == 0)
    if together == total:
        return over_first_axis(function, *stacked)
    return lax.map(lambda x: function(*x), stacked, batch_size=together if together > 1 else None)


def _layer_keys(stack: Stack, keys: jax.Array, places: np.ndarray) -> jax.Array:
    rows, numbers = np.array(stack.layers)[places].transpose(2, 0, 1)
    origins = numbers.astype(np.uint64) * math.prod(stack.plan.layering.axes)
    origin = Index(origins.astype(np.uint32), (origins >> 32).astype(np.uint32))
    return starting_at(keys[rows], origin)


def in_pieces(
    method: Method,
    context: Context,
    stack: Stack,
    sharder: LayerSharder,
    arrays: Arrays,
    own: Any,
    write: Write,
) -> tuple[dict[int, jax.Array], Any]:
    """Steps a stack a piece at a time. Returns its targets' new views, and the method's new
    state."""
    plan, narrow, axis = stack.plan, _has_narrow_momenta(stack, arrays), sharder.own_axis
    starts, places = stack.pieces(sharder.devices, arrays.targets)
    pieces, keys = list(map(stack.runs, places)), _layer_keys(stack, arrays.keys, places)

    def read(leaves: Mapping[int, Any], number: Any) -> jax.Array:
        rows = [row for row in stack.rows if row in leaves]
        dtype = jnp.result_type(*(jax.eval_shape(decoded, leaves[row]) for row in rows))

        def read_run(row: int | None, start: int, stop: int) -> jax.Array:
            if row is None:
                return jnp.zeros((stop - start, *plan.layering.axes), dtype)
            return _read_run(stack.layerings[row], start, stop, dtype, leaves[row])

        def read_piece(runs: list[LayerRange]) -> jax.Array:
            return sharder.by_device(jnp.concatenate([read_run(*run) for run in runs]))

        return _select(number, [functools.partial(read_piece, runs) for runs in pieces])

    def on_device(shared: Any, own: Any, present: jax.Array, *piece: Any) -> tuple[Any, jax.Array]:
        start, local = shared

        def one_layer(old: Any, is_present: Any, momentum: Any, grad: Any, key: Any) -> Any:
            new, found = method.of_whole(local, plan, narrow, momentum, grad, old, key)
            return jax.tree.map(functools.partial(jnp.where, is_present), new, old), found

        def read_own(x: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, len(present), axis).swapaxes(0, axis)

        def write_own(x: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(x, new.swapaxes(0, axis), start, axis)

        size = math.prod(plan.layering.axes)
        new, directions = over_layers(one_layer, size, jax.tree.map(read_own, own), present, *piece)
        return jax.tree.map(write_own, own, new), directions

    lengths = {tuple(run.stop - run.start for run in runs) for runs in pieces}

    def write_piece(runs: list[LayerRange], directions: Any, views: dict[int, jax.Array]) -> Any:
        each = directions
        if len(lengths) > 1:
            each = lax.split(directions, [run.stop - run.start for run in runs])
        parts = [
            Part(
                row,
                layering := stack.layerings[row],
                layering.axis,
                start,
                _from_layers(layering, layers),
            )
            for (row, start, _), layers in zip(runs, each, strict=True)
            if row is not None
        ]
        return _written(write, parts, views)

    def turn(number: Any, carry: tuple[dict[int, jax.Array], Any]) -> Any:
        views, own = carry
        grads = read(arrays.grads, number) if method.reads_gradient else None
        piece = (
            jnp.asarray(places >= 0)[number] & context.active,
            read(arrays.momenta, number),
            grads,
            keys[number],
        )
        own, directions = sharder.on_each_device(
            on_device, (jnp.asarray(starts)[number], context), own, *piece
        )
        if any(len(layering.layer_axes) > 1 for layering in stack.layerings.values()):
            # XLA finds no direct way from one axis of layers to several that are sharded apart,
            # and would copy the whole piece to every device.
            directions = sharder.by_rows(directions)
        if len(lengths) == 1:  # one split then serves all pieces
            directions = lax.split(directions, next(iter(lengths)))
        writers = [
            (
                {run.row for run in runs if run.row is not None},
                functools.partial(write_piece, runs, directions),
            )
            for runs in pieces
        ]
        return _write_one_of(number, writers, views), own

    views = {
        row: jax.tree.map(layering.view, arrays.targets[row])
        for row, layering in stack.layerings.items()
        if row in arrays.targets
    }
    views, own = _loop(len(pieces), turn, (views, sharder.by_layer(own)))
    own = jax.tree.map(lambda x: lax.slice_in_dim(x, 0, len(stack.layers), axis=axis), own)
    return views, sharder.at_rest(own)


def in_blocks(
    method: Method,
    context: Context,
    stack: Stack,
    row: int,
    arrays: Arrays,
    own: Any,
    write: Write,
    most_blocks: int,
) -> tuple[jax.Array, Any]:
    """Steps one large matrix, a block at a time. Returns its new target and the method's new state
    for it."""
    layering, momentum = stack.layerings[row], arrays.momenta[row]
    axis = layering.long_axis or 0
    total = layering.shape[axis]
    length = -(-total // most_blocks)
    last = (total - 1) // length  # the number of the block that may be short

    def read(leaf: Any, number: Any) -> jax.Array:
        def cut(start: Any, size: int) -> jax.Array:
            part = functools.partial(
                lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=axis
            )
            # A block of columns may begin inside a group of codes.
            return decoded(jax.tree.map(part, leaf)) if axis == 0 else part(decoded(leaf))

        def read_full() -> jax.Array:
            return cut(number * length, length)

        def read_last() -> jax.Array:
            block = cut(last * length, total - last * length)
            return jnp.pad(block, [(0, -total % length * (i == axis)) for i in (0, 1)])

        # The branch also keeps XLA from decoding the whole leaf before the loop.
        return lax.cond(number == last, read_last, read_full)

    def read_both(number: Any) -> Block:
        grad = read(arrays.grads[row], number) if method.reads_gradient else None
        return Block(read(momentum, number).astype(stack.plan.dtype), grad, number)

    layer = Layer(read_both, _has_narrow_momenta(stack, arrays), last + 1, axis)
    new, finish = method.direction(context, stack.plan, layer, own, arrays.keys[row])
    own = jax.tree.map(functools.partial(jnp.where, context.active), new, own)

    def write_block(start: Any, size: int, direction: jax.Array, views: Any) -> Any:
        part = Part(row, layering, axis, start, lax.slice_in_dim(direction, 0, size, axis=axis))
        return _written(write, [part], views)

    def turn(number: Any, views: dict[int, jax.Array]) -> Any:
        direction = finish(read_both(number))
        chunks = [(number * length, length)]
        if total % length:
            chunks.append((last * length, total % length))
        writers = [({row}, functools.partial(write_block, *pair, direction)) for pair in chunks]
        return _write_one_of(jnp.int32(number == last), writers, views)

    return _loop(last + 1, turn, {row: arrays.targets[row]})[row], own
