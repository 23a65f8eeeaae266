"""Takes moments from one stored form to another: plain, coded or factored."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jax_opt._backends.sharding import sharded_like
from jax_opt._core import factors, rows
from jax_opt._core.feedback import ErrorFeedbackState, places_of
from jax_opt._core.leaves import flatten_state, shape_of
from jax_opt._core.pending import is_optimizer_state
from kernels_pallas.formats import coded
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.coded import Format, format_in
from kernels_pallas.rules.feedback import without_errors

_CODED_TOGETHER = (("momentum",), ("mu", "nu_sqrt"), ("mean",))  # fields of the optax states


def _from_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    """A kernel whose rows were gathered is sharded again as it was."""
    return sharded_like(rows.from_rows(x, like), like) if rows.is_kernel(like.shape) else x


@functools.partial(jax.jit, static_argnums=0)
def decoded(buffers: tuple[Buffer, ...], held: Sequence[Any]) -> list[jax.Array]:
    """Coded moments as float32, and plain ones as they are."""
    if not (format := format_in(held, buffers)):
        return list(held)
    codes = [coded.in_groups(rows.as_rows(x)) for x, _ in held]
    values = format.decode(codes, [x[..., None] for _, x in held])
    return [_from_rows(coded.out_of_groups(x), held[0][0]) for x in values]


@functools.partial(jax.jit, static_argnums=0)
def encoded(format: Format, held: Sequence[jax.Array]) -> list[Any]:
    stored = format.encode_nearest(
        [coded.in_groups(rows.as_rows(x.astype(jnp.float32))) for x in held]
    )
    return [
        format.Arrays(_from_rows(codes, held[0]), rows.placed_as_scales(scales, held[0]))
        for codes, scales in zip(*jax.tree.map(coded.out_of_groups, stored), strict=True)
    ]


def converted(buffers: tuple[Buffer, ...], held: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """One parameter's moments, in the form and the dtypes of those in `like`."""
    (held, own_factors), (like, wanted_factors) = factors.split(held), factors.split(like)
    if own_factors and wanted_factors:
        return [*converted(buffers[:-1], held, like), own_factors]
    if wanted_factors:
        *means, root = decoded(buffers, held)
        new_factors = factors.from_root(root, wanted_factors.rows.dtype)
        return [*converted(buffers[:-1], means, like), new_factors]
    if own_factors:
        means = decoded(buffers[:-1], held)
        # The zeros shard the product as the mean is.
        root = jnp.zeros_like(means[0], own_factors.rows.dtype) + own_factors.rows
        held = [*means, root * own_factors.columns]
    if (wanted := format_in(like, buffers)) and wanted == format_in(held, buffers):
        return list(held)
    wide = decoded(buffers, held)
    if wanted:
        return encoded(wanted, wide)
    return [jnp.asarray(x, each.dtype) for x, each in zip(wide, like, strict=True)]


def _with_moments_mapped(function: Any, state: Any, wanted: Any) -> Any:
    """Calls `function(buffers, held, like)` with each parameter's moments in the two states. Those
    that do not fit are left as they are."""
    for fields in _CODED_TOGETHER:
        names = [name for name in fields if getattr(wanted, name, None) is not None]
        ours, others = (
            [flatten_state(getattr(x, name)) for name in names] for x in (wanted, state)
        )
        if not names or any(form != ours[0][1] for _, form in others):
            continue
        buffers = tuple(
            Buffer(x, x, is_root=x == "nu_sqrt", is_gradient=x == "mean") for x in names
        )
        new = []
        for row in range(len(ours[0][0])):
            like, held = ([flat[row] for flat, _ in each] for each in (ours, others))
            fits = all(shape_of(x) == shape_of(like[0]) for x in held)
            new.append(function(buffers, held, like) if fits else held)
        columns = ([row[i] for row in new] for i in range(len(names)))
        state = state._replace(**dict(zip(names, map(ours[0][1].unflatten, columns), strict=True)))
    return state


def without_feedback(state: Any) -> Any:
    """The optimizer's own state, with a momentum that is safe at any rate."""
    if not places_of(state).momentum:
        return state.inner_state if places_of(state) else state

    def cleaned(buffers: tuple[Buffer, ...], held: Sequence[Any], like: Sequence[Any]) -> Any:
        if len(buffers) == 1 and hasattr(state, "mu"):  # Muon's momentum has no errors
            return held
        wide = jax.ShapeDtypeStruct((), jnp.float32)
        mean, *root = converted(buffers, held, [wide] * len(held))
        means, own_factors = factors.split(held)
        new = [without_errors(mean, next(iter(root), None), state.count), *root][: len(means)]
        return [*converted(buffers[: len(means)], new, means), *filter(None, [own_factors])]

    return _with_moments_mapped(cleaned, state.inner_state, state.inner_state)


def in_form_of(wanted: Any, state: Any) -> Any:
    """One optimizer's state, with its own moments and its error feedback in the form of
    `wanted`'s."""
    if places_of(wanted) != places_of(state):
        state = without_feedback(state)
        if places_of(wanted):
            state = ErrorFeedbackState(state, *optax.tree.zeros_like(wanted[1:]))
    if places_of(wanted):
        return state._replace(inner_state=in_form_of(wanted.inner_state, state.inner_state))
    return _with_moments_mapped(converted, state, wanted)


def all_in_form_of(wanted: Any, state: Any) -> Any:
    """The same for every optimizer of halfstep's within any optax state."""

    def convert(like: Any, node: Any) -> Any:
        if not is_optimizer_state(node):
            return node
        if hasattr(node, "inner_state") and not places_of(node):
            node = node._replace(inner_state=all_in_form_of(like.inner_state, node.inner_state))
        return in_form_of(like, node)

    return jax.tree.map(convert, wanted, state, is_leaf=is_optimizer_state)
