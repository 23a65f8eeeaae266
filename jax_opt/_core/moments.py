"""The moments of a rule in an optax state.

The state has a field for each moment, which is a tree like the parameters. A leaf of that tree is
an array, the codes and scales of a format, or a matrix's `Factors`.
`held` is the list of one parameter's moments.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_opt._backends.sharding import zeros_like
from jax_opt._core import factors, rows
from jax_opt._core.arguments import SharedOptions
from jax_opt._core.conversion import converted
from jax_opt._core.leaves import STATE_CURE, Leaves
from jax_opt._core.quantized import is_quantized
from kernels_pallas.elementwise.operands import Operands, Results, Stored
from kernels_pallas.formats import coded
from kernels_pallas.formats.coded import Format, format_in
from kernels_pallas.formats.plain import compute_dtype
from kernels_pallas.rules.factored import Factors, Matrices, factored
from kernels_pallas.rules.rule import Rule


def check_groups_are_whole(name: str, param: Any) -> None:
    """Raises if a matrix's shards would split a group of codes. Under jit an automatic
    sharding cannot be seen, and the compiler then gathers such a leaf or refuses it."""
    is_traced = isinstance(param, jax.core.Tracer)
    sharding = jax.typeof(param).sharding if is_traced else getattr(param, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or len(sharding.spec) < param.ndim:
        return
    shards = rows.shard_count(sharding.mesh, sharding.spec[-1])
    if param.shape[-1] % (shards * coded.GROUP) and not rows.is_kernel(param.shape):
        raise ValueError(
            f"the rows of {name}, {param.shape[-1]} wide, are cut into {shards} shards, which "
            f"splits state_dtype's groups of {coded.GROUP}. Shard it along another axis, or give "
            "it state_dtype='bfloat16' (in accumulate, dtype='bfloat16') with optax.partition."
        )


def sharding_of(moment: Any, sharding: Any) -> Any:
    """A tree like a leaf of `flatten_state` that mirrors a parameter with this sharding."""
    if coded.is_coded(moment):
        return type(moment)(sharding, rows.scales_sharding(sharding, moment[0].shape))
    if isinstance(moment, Factors) and isinstance(sharding, jax.NamedSharding):
        sharding = sharding.update(spec=jax.P())
    return jax.tree.map(lambda _: sharding, moment)


def rule_for(rule: Rule, held: Sequence[Any]) -> Rule:
    """The rule that steps a parameter with these moments."""
    return factored(rule) if factors.split(held)[1] else rule


def format_of(rule: Rule, held: Sequence[Any]) -> Format | None:
    return format_in(held, rule_for(rule, held).buffers)


def _committed_sharding(param: jax.Array) -> Any:
    """None if the parameter is traced, or free to move to another device."""
    is_placed = not isinstance(param, jax.core.Tracer) and getattr(param, "committed", True)
    return getattr(param, "sharding", None) if is_placed else None


def _zero_scales(param: jax.Array) -> jax.Array:
    shape = coded.scales_shape(param.shape)
    if not isinstance(param, jax.core.Tracer):
        sharding = rows.scales_sharding(_committed_sharding(param), param.shape)
        return jnp.zeros(shape, coded.SCALE_DTYPE, device=sharding)
    # The scales take their sharding from a traced array of their shape.
    if rows.is_kernel(param.shape):
        by_output = param.max(axis=tuple(range(1, param.ndim)))
        return zeros_like(jnp.broadcast_to(by_output[:, None], shape), coded.SCALE_DTYPE)
    return zeros_like(coded.in_groups(param)[..., 0], coded.SCALE_DTYPE)


def _new(
    rule: Rule, options: SharedOptions, leaves: Leaves, row: int, is_factored: bool
) -> list[Any]:
    param = leaves.arrays[row]
    if is_factored and (matrices := Matrices.of(param.shape)):
        means = _new(factored(rule), options, leaves, row, False)
        new, sharding = factors.zeros(matrices, param.dtype), _committed_sharding(param)
        return [*means, jax.device_put(new, sharding_of(new, sharding)) if sharding else new]
    if format := options.format_for(rule.buffers, param.shape):
        check_groups_are_whole(leaves.name(row), param)
        return [
            format.Arrays(zeros_like(param, x.dtype), _zero_scales(param)) for x in format.codecs
        ]
    return [zeros_like(param, options.plain_dtype(x, param.dtype)) for x in rule.buffers]


def _check_codes(rule: Rule, format: Format, leaves: Leaves, row: int, held: list[Any]) -> None:
    """Kernels take these arrays on trust."""
    shape = leaves.arrays[row].shape
    for buffer, codec, moment in zip(rule.buffers, format.codecs, held, strict=False):
        found = [(x.shape, x.dtype) for x in jax.tree.leaves(moment)]
        wanted = [(shape, codec.dtype), (coded.scales_shape(shape), coded.SCALE_DTYPE)]
        if found != wanted or not format.takes(shape):
            raise ValueError(
                f"{leaves.name(row, f'state.{buffer.jax_name}')} has codes and scales {found}, "
                f"which do not fit its parameter of shape {shape}. {STATE_CURE}"
            )


def _checked_factors(name: str, found: Factors, param: jax.Array, is_factored: bool) -> Factors:
    if not is_factored:
        raise ValueError(
            f"{name} is kept by rows and columns, but this optimizer keeps full moments. Pass it "
            "factored=True, or convert the state with jax_opt.adopt_state."
        )
    matrices, shapes = Matrices.of(param.shape), tuple(map(np.shape, found))
    if not matrices or shapes != matrices.factor_shapes():
        raise ValueError(
            f"{name} has factors of shapes {shapes}, which do not fit its parameter of shape "
            f"{param.shape}. {STATE_CURE}"
        )
    return Factors(*(jnp.asarray(x, compute_dtype(param.dtype)) for x in found))


def _checked(
    rule: Rule, options: SharedOptions, leaves: Leaves, row: int, held: list[Any], is_factored: bool
) -> list[Any]:
    """One parameter's moments. A `state_dtype` that was given overrides their saved format, and
    `is_factored` a full second moment."""
    param, (means, found) = leaves.arrays[row], factors.split(held)
    if found:
        name = leaves.name(row, f"state.{rule.buffers[-1].jax_name}")
        held = [*means, _checked_factors(name, found, param, is_factored)]
    if format := format_of(rule, held):
        _check_codes(rule, format, leaves, row, held)
    if is_factored and not found and (matrices := Matrices.of(param.shape)):
        like = [*held[:-1], factors.zeros(matrices, param.dtype)]
        held = converted(rule.buffers, held, like)
        format = format_of(rule, held)
    if options.state_dtype is None:
        pairs = zip(rule.buffers, held, strict=True)
        return [x.astype(compute_dtype(x.dtype)) if of.wants_float32 else x for of, x in pairs]
    if format == options.format_for(rule_for(rule, held).buffers, param.shape):
        return held
    like = jax.eval_shape(lambda: _new(rule, options, leaves, row, is_factored))
    return converted(rule.buffers, held, like)


def from_state(
    rule: Rule, options: SharedOptions, leaves: Leaves, state: Any, is_factored: bool = False
) -> list[list[Any]]:
    """Each trained parameter's moments, checked."""
    columns = [leaves.state_buffer(x.jax_name, getattr(state, x.jax_name)) for x in rule.buffers]
    return [
        _checked(rule, options, leaves, row, [column[row] for column in columns], is_factored)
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


def new_fields(
    rule: Rule, options: SharedOptions, leaves: Leaves, is_factored: bool = False
) -> dict[str, Any]:
    held = [_new(rule, options, leaves, row, is_factored) for row in range(len(leaves.arrays))]
    return as_fields(rule, leaves, held)


def operands(grad: jax.Array, weight: Any, held: Sequence[Any]) -> Operands:
    means, found = factors.split(held)
    slots = tuple(Stored(*x) if coded.is_coded(x) else x for x in means)
    return Operands(
        grad, Stored(*weight) if is_quantized(weight) else weight, slots, tuple(found or ())
    )


def held_in(results: Results, old: Sequence[Any]) -> list[Any]:
    """The inverse of `operands`. The factors, which a step only reads, are those in `old`."""
    means = (type(old[0])(*x) if type(x) is Stored else x for x in results.moments)
    return [*means, *old[len(results.moments) :]]
