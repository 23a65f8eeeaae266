"""How a leaf is seen as layers, and how a stack of those is cut into pieces."""

import collections
import dataclasses
import itertools
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernels_pallas.formats.buffer import Buffer

PIECE_ELEMENTS = 2**24

MOST_PIECES = 8
"""Each piece of a stack is a branch that XLA must compile, so a huge stack gets larger pieces and
not more of them."""

_LONG = 8  # times as long as wide, as an embedding is


@dataclasses.dataclass(frozen=True)
class Layering:
    """A leaf of shape `shape`, as layers of shape `axes`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]  # () for an empty leaf
    layer_axes: tuple[int, ...] = ()  # in ascending order
    order: tuple[int, ...] | None = None  # of the other axes, numbered among themselves
    by_expert: bool = False  # whether the last of `layer_axes` counts experts: see `experts.py`

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.layer_axes)

    @property
    def count(self) -> int:
        return math.prod(self.layers)

    @property
    def experts(self) -> int:
        """0 unless the leaf is taken by expert."""
        return self.layers[-1] if self.by_expert and self.layers else 0

    @property
    def _others(self) -> list[int]:
        return [n for axis, n in enumerate(self.shape) if axis not in self.layer_axes]

    @property
    def axis(self) -> int:
        """The axis that counts layers in a `view`."""
        return self.layer_axes[0] if self.layer_axes else 0

    @property
    def piece_count(self) -> int:
        """How many pieces the leaf's elements would fill."""
        return -(-math.prod(self.shape) // PIECE_ELEMENTS)

    @property
    def long_axis(self) -> int | None:
        """The one along which a very large matrix may be taken in blocks."""
        if len(self.shape) != 2 or self.axes != self.shape or self.order not in (None, (0, 1)):
            return None
        is_long = self.piece_count > 2 and max(self.shape) >= _LONG * min(self.shape)
        return int(np.argmax(self.shape)) if is_long else None

    @property
    def _together(self) -> tuple[int, ...]:
        return tuple(range(self.axis, self.axis + len(self.layer_axes)))

    @property
    def _is_own_view(self) -> bool:
        """XLA copies a leaf that is reshaped between two kernels, so a lone layer is left as is."""
        return bool(self.shape) and not self.layer_axes

    def view(self, x: jax.Array) -> jax.Array:
        """The leaf with its layer axes merged into one. No data moves if those axes are
        neighbours."""
        if self._is_own_view:
            return x
        x = jnp.moveaxis(x, self.layer_axes, self._together)
        return x.reshape(
            *x.shape[: self.axis], self.count, *x.shape[self.axis + len(self.layers) :]
        )

    def from_view(self, x: jax.Array) -> jax.Array:
        if self._is_own_view:
            return x
        x = x.reshape(*x.shape[: self.axis], *self.layers, *x.shape[self.axis + 1 :])
        return jnp.moveaxis(x, self._together, self.layer_axes)

    def _permutation(self) -> tuple[int, ...]:
        return 0, *(1 + axis for axis in self.order or range(len(self._others)))

    def to_layers(self, x: jax.Array, start: int, stop: int) -> jax.Array:
        """Some of a leaf's layers, in an array of shape (layers, *axes)."""
        view = self.view(x)[None] if self._is_own_view else self.view(x)
        part = lax.slice_in_dim(view, start, stop, axis=self.axis)
        return (
            jnp.moveaxis(part, self.axis, 0).transpose(self._permutation()).reshape(-1, *self.axes)
        )

    def from_layers(self, layers: jax.Array) -> jax.Array:
        """The inverse of `to_layers`: the chunk of the leaf's `view` that holds these layers."""
        shape, order = (len(layers), *self._others), self._permutation()
        layers = layers.reshape([shape[axis] for axis in order]).transpose(
            np.argsort(order).tolist()
        )
        return layers.squeeze(0) if self._is_own_view else jnp.moveaxis(layers, 0, self.axis)


def is_axes(value: Any) -> bool:
    """Whether this is a tuple of axes, and not a branch of a tree of flags."""
    return type(value) is tuple and all(
        isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in value
    )


def is_leading(stacked: Any) -> bool:
    return isinstance(stacked, str) and stacked == "leading"


def layer_axes_of(name: str, shape: tuple[int, ...], stacked: Any) -> tuple[int, ...]:
    """The axes that count layers or experts, by one leaf's value of the argument `stacked`."""
    if stacked is None or isinstance(stacked, bool | np.bool_):
        return (0,) if stacked and shape else ()
    if is_leading(stacked):
        return tuple(range(len(shape) - 2))
    axes: Any = (stacked,) if isinstance(stacked, numbers.Integral) else stacked
    if is_axes(axes) and all(-len(shape) <= axis < len(shape) for axis in axes):
        return tuple(sorted({int(axis) % len(shape) for axis in axes}))
    raise ValueError(
        f"stacked is {stacked!r} for {name}, of shape {shape}; give True, False, 'leading', one of "
        "its axes or a tuple of them"
    )


class LeafPlan(Protocol):
    """How a method treats one leaf. A method's own plans are frozen dataclasses."""

    @property
    def layering(self) -> Layering: ...

    @property
    def kind(self) -> Hashable:
        """Equal for the layers that one compiled function can take."""

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the arithmetic."""

    def buffers(self) -> tuple[Buffer, ...]:
        """The method's own state for this leaf. Each shape starts with the layering's `layers`."""


class LayerRange(NamedTuple):
    """Neighbouring layers of one leaf, or with a `row` of None, places that stay empty."""

    row: int | None
    start: int
    stop: int


class Stack:
    """The layers of all leaves of one kind, in the leaves' order."""

    def __init__(self, plans: Sequence[LeafPlan] | Mapping[int, Any], rows: list[int]) -> None:
        self.rows = rows
        self.plan: Any = plans[rows[0]]  # with whatever else its optimizer has put there
        self.layerings = {row: plans[row].layering for row in rows}
        self.layers = [(row, n) for row in rows for n in range(self.layerings[row].count)]

    def buffer_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the method's own state. One axis counts all of the stack's layers or, if
        they are experts, one counts the experts and the next counts the rest."""
        skipped, experts = len(self.plan.layering.layers), self.plan.layering.experts
        layers = (experts, len(self.layers) // experts) if experts else (len(self.layers),)
        return [(*layers, *x.own_shape[skipped:]) for x in self.plan.buffers()]

    def as_stored(self, own: Any) -> Any:
        """An array with one axis of layers, in the form of `buffer_shapes`."""
        experts = self.plan.layering.experts
        return own.reshape(-1, experts, *own.shape[1:]).swapaxes(0, 1) if experts else own

    def by_layer(self, own: Any) -> Any:
        """The inverse of `as_stored`."""
        return own.swapaxes(0, 1).reshape(-1, *own.shape[2:]) if self.plan.layering.experts else own

    def spans(self) -> dict[int, slice]:
        """Where each leaf's layers stand in the stack."""
        counts = (layering.count for layering in self.layerings.values())
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return {row: slice(*pair) for row, pair in zip(self.rows, bounds, strict=True)}

    def pieces(self, devices: int, present: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each device has an equal chunk of the layers, and gives as many to each piece.

        Returns where each piece starts in a chunk, and the layer at each of its places. That is
        -1 past the end, for a leaf that is not `present`, and where the last piece overlaps.
        """
        own, size = -(-len(self.layers) // devices), math.prod(self.plan.layering.axes)
        count = min(-(-own // max(PIECE_ELEMENTS // size, 1)), MOST_PIECES)
        length = -(-own // count)
        firsts = np.arange(0, own, length)
        starts = np.minimum(firsts, own - length)
        within = starts[:, None, None] + np.arange(length)
        layers = within + own * np.arange(devices)[:, None]
        wanted = np.isin([row for row, _ in self.layers], list(present))
        wanted = np.pad(wanted, (0, own * devices - len(wanted)))[layers]
        layers = np.where(wanted & (within >= firsts[:, None, None]), layers, -1)
        return starts, layers.reshape(len(starts), -1)

    def runs(self, places: np.ndarray) -> list[LayerRange]:
        runs: list[LayerRange] = []
        for place in places.tolist():
            row, layer = (None, 0) if place < 0 else self.layers[place]
            if runs and runs[-1].row == row and (row is None or runs[-1].stop == layer):
                runs[-1] = runs[-1]._replace(stop=runs[-1].stop + 1)
            else:
                runs.append(LayerRange(row, layer, layer + 1))
        return runs


def stacks(plans: Sequence[Any]) -> list[Stack]:
    """Groups the leaves into stacks, ordered by their first leaves. Empty leaves are left out."""
    rows = collections.defaultdict(list)
    for row, plan in enumerate(plans):
        if plan.layering.axes:
            rows[plan.kind, plan.layering.experts].append(row)
    return [Stack(plans, alike) for alike in rows.values()]
