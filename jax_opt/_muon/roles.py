"""Finds the hidden matrices in the parameters of a Linen, NNX or Equinox model.

A tree of arrays has only names and shapes to go by and, in Equinox, the classes of its modules.
Whatever is not recognised is left to AdamW, which is right for any array. Flax calls a layer's
matrix "kernel" and puts its outputs last, and Equinox calls it "weight" and puts them first. Axes
in front of a layer's own count scanned layers or experts.
"""

import itertools
import re
from typing import Any, NamedTuple

import jax

from jax_opt._core.leaves import Leaves

_TABLE = re.compile(r"emb|^w[tp]e$|^pos|token$")
_HEAD = re.compile(r"(.*_)?(head|classifier|logits|unembed)(_.*)?")
_ROUTER = re.compile(r"router|routing|gating$")
_EXPERTS = re.compile(r"expert|moe")
_VECTOR = re.compile(r"bias|scale|gain|gamma|beta|norm|^ln(_?\d|_f)?$|^b(_.*|\d)?$")
_WEIGHT = re.compile(r"kernel|weight.*|w(_.*|[\dqkvoi](_\d)?)?|.*_proj")
_INTO_HEADS = re.compile(r"(w?[qkv]|query|key|value)(_proj)?")
_OUT_OF_HEADS = re.compile(r"(w?o|out|output)(_proj)?")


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
    """Flax's attention may keep its heads on an axis of their own."""
    beside = [
        y for path, y in shapes.items() if (path[:-2], path[-1:]) == (x.path[:-2], x.path[-1:])
    ]
    has_heads = len(x.shape) > 2 and any(
        len(a) == len(b) == len(x.shape) and a != b and (*a[-2:], a[-3]) == b[-3:]
        for a in beside
        for b in beside
    )
    layers = tuple(range(len(x.shape) - 3))
    if has_heads and _INTO_HEADS.fullmatch(x.layer):
        return MatrixAxes(layers, (0,), (1, 2))
    return (
        MatrixAxes(layers, (0, 1), (2,)) if has_heads and _OUT_OF_HEADS.fullmatch(x.layer) else None
    )


def _window_axes(x: _Parameter, bias: Any) -> int:
    """How many axes a convolution's window has. 0 for any other layer."""
    rank = len(x.shape)
    if told := re.fullmatch(r"Conv(?:Transpose)?(\d)d", x.holder):
        return int(told[1])
    is_named = "conv" in (x.layer + x.holder).lower()
    is_kernel = x.path[-1] == "kernel" and not _EXPERTS.search("/".join(x.path))
    if bias and is_kernel:  # which has only the scanned axes in front of its outputs
        return max(rank - len(bias) - 1, 0)
    is_square = rank > 3 and x.shape[-4] == x.shape[-3] <= 7
    if is_square and (is_named or is_kernel):
        return 3 if is_named and rank > 4 and x.shape[-5] == x.shape[-3] else 2
    return rank - 2 if is_named else 0


def _axes(x: _Parameter, shapes: dict[Any, Any]) -> MatrixAxes | None:
    if attention := _attention_axes(x, shapes):
        return attention
    own = 2 + _window_axes(x, shapes.get((*x.path[:-1], "bias")))
    layers = tuple(range(len(x.shape) - own))
    if x.path[-1].startswith("weight"):
        axes, channels = MatrixAxes(layers, tuple(range(1, own)), (0,)), x.shape[-own:][:2]
    else:
        axes, channels = MatrixAxes(layers, tuple(range(own - 1)), (own - 1,)), x.shape[-2:]
    return axes if min(channels) > 1 else None  # A depthwise kernel has one input.


def _is_matrix(x: _Parameter, paths: list[tuple[str, ...]]) -> bool:
    if len(x.shape) < 2 or not x.path:
        return False
    name, words = x.path[-1], (x.path[-1], x.layer, x.holder.lower())
    if any(pattern.search(word) for pattern in (_TABLE, _ROUTER, _VECTOR) for word in words):
        return False
    beside = ("/".join(path) for path in paths if path[: len(x.path) - 2] == x.path[:-2])
    is_gated_mlp = "expert" in "".join(x.path)
    is_router = x.layer == "gate" and not is_gated_mlp and any(map(_EXPERTS.search, beside))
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
    # The names of modules that wrap the whole model say nothing.
    levels = zip(*(x.path for x in found), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    for x, its_axes in matrices.items():
        # An unnamed head is a layer outside any block, whose outputs no other layer takes.
        is_outside = sum(not name.isdigit() for name in x.path[shared:]) <= 2 and len(x.shape) == 2
        is_last = _size(x, its_axes, its_axes.outputs) not in widths
        if is_outside and is_last and len(matrices) > 1 and not re.match("[qkv]", x.layer):
            axes[x] = None
    paths = (path for path, _ in jax.tree.leaves_with_path(leaves.params))
    by_path = dict(zip(paths, found, strict=True))
    return [axes.get(by_path[path]) for path in leaves.paths]
