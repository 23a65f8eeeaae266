"""Runs a loss on each device's own tokens and classes. Left alone, XLA would gather the head."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jax_opt._backends import sharding
from jax_opt._backends.twins import batched_as, differentiated_as

_Axes = tuple[Any, ...]


class Split(NamedTuple):
    """The mesh axes that share out the classes, and those for each axis of tokens."""

    classes: _Axes = ()
    by_token_axis: tuple[_Axes, ...] = ()

    @property
    def tokens(self) -> _Axes:
        return tuple(itertools.chain(*self.by_token_axis))

    def specs(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        tokens, classes = (
            jax.P(*(x or None for x in self.by_token_axis)),
            jax.P(self.classes or None),
        )
        return _laid_out(arrays, tokens, classes, classes, (tokens, classes), tokens)


def _laid_out(arrays: Sequence[Any], *each: Any) -> Any:
    """`each` has something for the first four of `on_shards`'s arrays, and then for all others."""
    own = [None if x is None else y for x, y in zip(arrays[:4], each[:4], strict=True)]
    return *own, *[each[4]] * (len(arrays) - 4)


def _of_results(each: Sequence[Any], results: int | None) -> tuple[Any, ...]:
    return tuple(each[:3]) if results is None else (each[4],) * results


def _split(mesh: Any, hidden: Any, weight: Any) -> Split:
    def axes_of(x: Any, axis: int) -> _Axes:
        spec = tuple(getattr(x.sharding, "spec", ()))
        names = (spec[axis] if axis < len(spec) else None) or ()
        names = (names,) if isinstance(names, str) else tuple(names)
        return () if x.shape[axis] % math.prod(mesh.shape[name] for name in names) else names

    split = Split(axes_of(weight, 0), tuple(axes_of(hidden, i) for i in range(hidden.ndim - 1)))

    def without(names: _Axes, taken: _Axes) -> _Axes:
        return tuple(name for name in names if name not in taken)

    def length(size: int, names: _Axes) -> float:
        return size / math.prod(mesh.shape[name] for name in names)

    # Where one mesh axis shares out both, as under FSDP, whichever is shorter is gathered.
    tokens = length(math.prod(hidden.shape[:-1]), without(split.tokens, split.classes))
    if tokens > length(weight.shape[0], without(split.classes, split.tokens)):
        return split._replace(classes=without(split.classes, split.tokens))
    return split._replace(
        by_token_axis=tuple(without(x, split.classes) for x in split.by_token_axis)
    )


def _on_explicit_axes(function: Callable[..., Any], arrays: Any, results: int | None) -> Any:
    mesh = sharding.mesh_of(arrays)
    split = _split(mesh, *map(jax.typeof, arrays[:2]))
    specs = split.specs(arrays)
    placed = jax.tree.map(lambda x, to: jax.reshard(x, jax.NamedSharding(mesh, to)), arrays, specs)
    found = jax.shard_map(
        functools.partial(function, split),
        mesh=mesh,
        in_specs=specs,
        out_specs=_of_results(specs, results),
        # Not all axes, since a vmap may hold one.
        axis_names={*split.classes, *split.tokens} or set(mesh.explicit_axes),
    )(*placed)
    return jax.tree.map(sharding.placed_like, found, _of_results(arrays, results))


def _on_automatic_axes(function: Callable[..., Any], arrays: Any, results: int | None) -> Any:
    def whole(*arrays: Any) -> Any:
        return function(Split(), *arrays)

    def plan(mesh: Any, operands: Any) -> Any:
        split = _split(mesh, *operands[:2])
        placed = jax.tree.map(functools.partial(jax.NamedSharding, mesh), split.specs(operands))
        return functools.partial(function, split), _of_results(placed, results), placed

    tokens = " ".join(f"token{axis}" for axis in range(arrays[4].ndim))
    of_teacher = f"{tokens} teachers", "class teachers"
    names = _laid_out(arrays, f"{tokens} width", "class width", "class", of_teacher, tokens)
    sides = names, _of_results(names, results)
    rule = " -> ".join(", ".join(jax.tree.leaves(side)) for side in sides)
    call = sharding.partitioned(whole, plan, rule)
    # A partitioned call cannot be batched or differentiated, so the compiler shards those cases.
    return differentiated_as(whole, batched_as(whole, call))(*arrays)


def on_shards(function: Callable[..., Any], arrays: Sequence[Any], results: int | None) -> Any:
    """Calls `function(split, hidden, weight, bias, teacher, *arrays with one value a token)`.
    The teacher is None, or its hidden states and weight.

    It returns so many `results` with one value a token or, for None, the gradients of the first
    three.
    """
    mesh, arrays = sharding.mesh_of(arrays), tuple(arrays)
    if any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(arrays)):
        return _on_explicit_axes(function, arrays, results)
    is_automatic = mesh.empty or mesh.are_all_axes_auto
    if is_automatic and not sharding.is_local(arrays) and arrays[4].ndim and arrays[4].size:
        return _on_automatic_axes(function, arrays, results)
    return function(Split(), *arrays)
