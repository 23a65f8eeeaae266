"""The moments of a rule in an optax state.

The state has a field for each moment, which is a tree like the parameters. A leaf of that tree is
an array, or the codes and scales of a format. `held` is the list of one parameter's moments.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_opt._backends.sharding import sharded_like
from jax_opt._core.arguments import SharedOptions
from jax_opt._core.leaves import STATE_CURE, Leaves
from kernels_pallas.elementwise.body import Operands, Results
from kernels_pallas.formats import coded
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.coded import Format, format_in
from kernels_pallas.formats.plain import compute_dtype
from kernels_pallas.formats.rounding import HALFWAY
from kernels_pallas.rules.rule import Rule


def check_groups_are_whole(name: str, param: Any) -> None:
    """Raises if the parameter's shards would split a group of codes. Under jit an automatic
    sharding cannot be seen, and the compiler then gathers such a leaf."""
    is_traced = isinstance(param, jax.core.Tracer)
    sharding = jax.typeof(param).sharding if is_traced else getattr(param, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or len(sharding.spec) < param.ndim:
        return
    shards = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(sharding.spec[-1]))
    if param.shape[-1] % (shards * coded.GROUP):
        raise ValueError(
            f"the rows of {name}, {param.shape[-1]} wide, are cut into {shards} shards, which "
            f"splits state_dtype's groups of {coded.GROUP}. Shard it along another axis, or give "
            "it state_dtype='bfloat16' with optax.partition."
        )


def zeros(param: jax.Array, dtype: np.dtype) -> jax.Array:
    return sharded_like(jnp.zeros_like(param, dtype), param)


def _zero_scales(param: jax.Array) -> jax.Array:
    if isinstance(param, jax.core.Tracer):
        return zeros(coded.in_groups(param)[..., 0], coded.SCALE_DTYPE)
    sharding = getattr(param, "sharding", None) if getattr(param, "committed", True) else None
    return jnp.zeros(coded.scales_shape(param.shape), coded.SCALE_DTYPE, device=sharding)


def _new(rule: Rule, options: SharedOptions, leaves: Leaves, row: int) -> list[Any]:
    param = leaves.arrays[row]
    if format := options.format_for(rule.buffers, param.shape):
        check_groups_are_whole(leaves.name(row), param)
        return [format.Arrays(zeros(param, x.dtype), _zero_scales(param)) for x in format.codecs]
    return [zeros(param, options.plain_dtype(x, param.dtype)) for x in rule.buffers]


@functools.partial(jax.jit, static_argnums=0)
def decoded(buffers: tuple[Buffer, ...], held: Sequence[Any]) -> list[jax.Array]:
    """Coded moments as float32, and plain ones as they are."""
    if not (format := format_in(held, buffers)):
        return list(held)
    codes, scales = [coded.in_groups(x) for x, _ in held], [x[..., None] for _, x in held]
    return list(map(coded.out_of_groups, format.decode(codes, scales)))


@functools.partial(jax.jit, static_argnums=0)
def encoded(format: Format, held: Sequence[jax.Array]) -> list[Any]:
    """Rounds to the nearest code, which suits a conversion: it happens once."""
    values = [coded.in_groups(x.astype(jnp.float32)) for x in held]
    halfway = [jnp.uint32(HALFWAY)] * len(values)
    pairs = zip(
        *format.encode(values, halfway, coded.largest_in_last_axis, operator.mul), strict=True
    )
    return [format.Arrays(*map(coded.out_of_groups, pair)) for pair in pairs]


def converted(buffers: tuple[Buffer, ...], held: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """One parameter's moments, in the format or the dtypes of those in `like`."""
    if (wanted := format_in(like, buffers)) and wanted == format_in(held, buffers):
        return list(held)
    wide = decoded(buffers, held)
    if wanted:
        return encoded(wanted, wide)
    return [jnp.asarray(x, each.dtype) for x, each in zip(wide, like, strict=True)]


def _check_codes(rule: Rule, format: Format, leaves: Leaves, row: int, held: list[Any]) -> None:
    """Kernels take these arrays on trust."""
    shape = leaves.arrays[row].shape
    for buffer, codec, moment in zip(rule.buffers, format.codecs, held, strict=True):
        found = [(x.shape, x.dtype) for x in jax.tree.leaves(moment)]
        wanted = [(shape, codec.dtype), (coded.scales_shape(shape), coded.SCALE_DTYPE)]
        if found != wanted or not format.takes(shape):
            raise ValueError(
                f"{leaves.name(row, f'state.{buffer.jax_name}')} has codes and scales {found}, "
                f"which do not fit its parameter of shape {shape}. {STATE_CURE}"
            )


def _checked(
    rule: Rule, options: SharedOptions, leaves: Leaves, row: int, held: list[Any]
) -> list[Any]:
    """One parameter's moments. A `state_dtype` that was given overrides their saved format."""
    if format := format_in(held, rule.buffers):
        _check_codes(rule, format, leaves, row, held)
    shape = leaves.arrays[row].shape
    if options.state_dtype is None:
        pairs = zip(rule.buffers, held, strict=True)
        return [x.astype(compute_dtype(x.dtype)) if of.wants_float32 else x for of, x in pairs]
    if format == options.format_for(rule.buffers, shape):
        return held
    return converted(rule.buffers, held, jax.eval_shape(lambda: _new(rule, options, leaves, row)))


def from_state(rule: Rule, options: SharedOptions, leaves: Leaves, state: Any) -> list[list[Any]]:
    """Each trained parameter's moments, checked."""
    columns = [leaves.state_buffer(x.jax_name, getattr(state, x.jax_name)) for x in rule.buffers]
    return [
        _checked(rule, options, leaves, row, [column[row] for column in columns])
        for row in range(len(leaves.arrays))
    ]


def as_fields(
    rule: Rule, leaves: Leaves, held: Sequence[Sequence[Any]], old_state: Any = None
) -> dict[str, Any]:
    """The inverse of `from_state`. Frozen parameters keep their moments in `old_state`."""
    names = [buffer.jax_name for buffer in rule.buffers]
    return {
        name: leaves.unflatten((x[i] for x in held), frozen=getattr(old_state, name, None))
        for i, name in enumerate(names)
    }


def new_fields(rule: Rule, options: SharedOptions, leaves: Leaves) -> dict[str, Any]:
    rows = range(len(leaves.arrays))
    return as_fields(rule, leaves, [_new(rule, options, leaves, row) for row in rows])


def operands(grad: jax.Array, weight: jax.Array, held: Sequence[Any]) -> Operands:
    if any(map(coded.is_coded, held)):
        return Operands(grad, weight, *zip(*held, strict=True))
    return Operands(grad, weight, tuple(held))


def held_in(results: Results, format: Format | None) -> list[Any]:
    """The inverse of `operands`."""
    return list(map(format.Arrays, results.moments, results.scales) if format else results.moments)
