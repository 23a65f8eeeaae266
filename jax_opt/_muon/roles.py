"""Finds the hidden matrices in the parameters of a Linen, NNX or Equinox model.

A tree of arrays has only names and shapes to go by and, in Equinox, the classes of its modules.
Whatever is not recognised is left to AdamW, which is right for any array. Flax calls a layer's
matrix "kernel" and puts its outputs last, and Equinox calls it "weight" and puts them first. Axes
in front of a layer's own count scanned layers or experts.
"""

import re
from typing import Any, NamedTuple

import jax

from jax_opt._core.leaves import Leaves

_TABLE = re.compile(r"emb|^w[tp]e$|^pos|token$")
_HEAD = re.compile(r"(.*_)?(head|classifier|logits|unembed)(_.*)?")
_ROUTER = re.compile(r"rout|gating")
_VECTOR = re.compile(r"bias|scale|gain|gamma|beta|norm|^ln(_?\d|_f)?$|^b(_.*|\d)?$")
_WEIGHT = re.compile(r"kernel|weight.*|w(_.*|[\dqkvoi](_\d)?)?|.*_proj")
_HEADS_OUT = ("query", "key", "value")  # the layers of Flax's attention whose outputs are two axes


class MatrixAxes(NamedTuple):
    layers: tuple[int, ...]
    inputs: tuple[int, ...]  # counted among one layer's axes, as the outputs are
    outputs: tuple[int, ...]


class _Parameter(NamedTuple):
    path: tuple[str, ...]  # in lower case, ending in its own name
    holder: str  # the name of its module's class, if the tree tells it
    shape: tuple[int, ...]

    @property
    def layer(self) -> str:
        return self.path[-2] if len(self.path) > 1 else ""


def _is_box(node: Any, children: list[Any]) -> bool:
    return len(children) == 1 and not isinstance(node, dict | list | tuple)


def _describe(node: Any, path: tuple[str, ...], holder: str, found: list[_Parameter]) -> None:
    """Lists the tree's leaves in their order."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    for keys, child in children:
        if not keys:
            found.append(_Parameter(path, holder, getattr(child, "shape", ())))
            continue
        name = jax.tree_util.keystr(keys, simple=True).lower()
        # These are Linen's collection, and the array in a variable of NNX or a box of Linen.
        is_wrapping = name == "params" or (name == "value" and _is_box(node, children))
        _describe(child, path if is_wrapping else (*path, name), type(node).__name__, found)


def _attention_axes(x: _Parameter, shapes: dict[Any, Any]) -> MatrixAxes | None:
    query, out = (shapes.get((*x.path[:-2], name, "kernel"), ()) for name in ("query", "out"))
    if len(query) < 3 or len(out) != len(query) or out[-3:-1] != query[-2:]:
        return None
    layers = tuple(range(len(x.shape) - 3))
    if x.layer in _HEADS_OUT:
        return MatrixAxes(layers, (0,), (1, 2))
    return MatrixAxes(layers, (0, 1), (2,)) if x.layer == "out" else None


def _axes(x: _Parameter, shapes: dict[Any, Any]) -> MatrixAxes | None:
    rank, is_equinox = len(x.shape), x.path[-1].startswith("weight")
    if attention := _attention_axes(x, shapes):
        return attention
    bias = shapes.get((*x.path[:-1], "bias"))
    has_window = rank == 4 and x.shape[0] == x.shape[1] <= 7 and not is_equinox
    is_named = "conv" in (x.layer + x.holder).lower()
    is_kernel = rank > 2 and (is_named or has_window or (bias is not None and len(bias) == 1))
    if is_kernel and is_equinox:
        rest = tuple(range(1, rank))
        return MatrixAxes((), rest, (0,)) if x.shape[1] > 1 or x.shape[0] == 1 else None
    own = rank - (len(bias) - 1 if bias else 0) if is_kernel else 2
    layers = tuple(range(rank - own))
    if is_kernel:  # a depthwise one has a single input
        inputs = tuple(range(own - 1))
        return MatrixAxes(layers, inputs, (own - 1,)) if x.shape[-2] > 1 else None
    if min(x.shape[-2:]) == 1:
        return None
    return MatrixAxes(layers, (1,), (0,)) if is_equinox else MatrixAxes(layers, (0,), (1,))


def _is_matrix(x: _Parameter, paths: list[tuple[str, ...]]) -> bool:
    if len(x.shape) < 2 or not x.path:
        return False
    name, words = x.path[-1], (x.path[-1], x.layer, x.holder.lower())
    if any(pattern.search(word) for pattern in (_TABLE, _ROUTER, _VECTOR) for word in words):
        return False
    beside = ("/".join(path) for path in paths if path[: len(x.path) - 2] == x.path[:-2])
    is_router = x.layer == "gate" and any("expert" in other for other in beside)
    is_head = any(map(_HEAD.fullmatch, (name, x.layer)))
    return not (is_router or is_head) and bool(_WEIGHT.fullmatch(name) or len(x.shape) > 2)


def _size(x: _Parameter, axes: MatrixAxes, which: tuple[int, ...]) -> int:
    return x.shape[len(axes.layers) + which[-1]]


def hidden_matrices(leaves: Leaves) -> list[MatrixAxes | None]:
    """For each trained leaf, its axes if Muon should take it."""
    found: list[_Parameter] = []
    _describe(leaves.params, (), "", found)
    shapes = {x.path: x.shape for x in found}
    each = [x for x in found if len(x.shape) > 1]
    axes = {x: _axes(x, shapes) for x in each if _is_matrix(x, [y.path for y in each])}
    matrices = {x: its_axes for x, its_axes in axes.items() if its_axes}
    widths = {_size(x, its_axes, its_axes.inputs) for x, its_axes in matrices.items()}
    for x, its_axes in matrices.items():
        # An unnamed head is a layer outside any block, whose outputs no other layer takes.
        is_outside = sum(not name.isdigit() for name in x.path) <= 2 and len(x.shape) == 2
        is_last = _size(x, its_axes, its_axes.outputs) not in widths
        if is_outside and is_last and len(matrices) > 1 and not re.match("[qkv]", x.layer):
            axes[x] = None
    paths = (path for path, _ in jax.tree.leaves_with_path(leaves.params))
    by_path = dict(zip(paths, found, strict=True))
    return [axes.get(by_path[path]) for path in leaves.paths]
