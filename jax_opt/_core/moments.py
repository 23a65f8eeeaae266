"""A leaf's moments as an optax state holds them: an array each, or codes and scales."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_opt._backends.sharding import sharded_like
from kernels_pallas.elementwise.body import Operands, Results
from kernels_pallas.formats import int8
from kernels_pallas.formats.int8 import Int8, Quantised, is_quantised
from kernels_pallas.formats.rounding import HALFWAY


def check_groups_are_whole(name: str, param: Any) -> None:
    """Under jit an automatic sharding cannot be seen. The compiler then gathers such a leaf."""
    is_traced = isinstance(param, jax.core.Tracer)
    sharding = jax.typeof(param).sharding if is_traced else getattr(param, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or len(sharding.spec) < param.ndim:
        return
    shards = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(sharding.spec[-1]))
    if param.shape[-1] % (shards * int8.GROUP):
        raise ValueError(
            f"the rows of {name}, {param.shape[-1]} wide, are cut into {shards} shards, which "
            f"splits int8's groups of {int8.GROUP}. Shard it along another axis, or give it "
            "state_dtype='bfloat16' with optax.partition."
        )


def zeros(param: jax.Array, dtype: np.dtype) -> jax.Array:
    return sharded_like(jnp.zeros_like(param, dtype), param)


def quantised_zeros(param: jax.Array, format: Int8) -> list[Quantised]:
    def scales() -> jax.Array:
        if isinstance(param, jax.core.Tracer):
            return zeros(int8.in_groups(param)[..., 0], int8.SCALE_DTYPE)
        sharding = getattr(param, "sharding", None) if getattr(param, "committed", True) else None
        return jnp.zeros(int8.scales_shape(param.shape), int8.SCALE_DTYPE, device=sharding)

    return [Quantised(zeros(param, codec.dtype), scales()) for codec in format.codecs]


def check_quantised(name: str, moment: Quantised, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Kernels take these arrays on trust."""
    wanted = [(shape, dtype), (int8.scales_shape(shape), int8.SCALE_DTYPE)]
    found = [(x.shape, x.dtype) for x in jax.tree.leaves(moment)]
    if found != wanted or not int8.takes(shape):
        raise ValueError(
            f"{name} has codes and scales {found}, which do not fit its parameter of shape "
            f"{shape}. Pass the state that this optimizer's init made for these parameters."
        )


@functools.partial(jax.jit, static_argnums=0)
def decode(format: Int8, moments: Sequence[Quantised]) -> list[jax.Array]:
    codes, scales = [int8.in_groups(x.codes) for x in moments], [x.scales for x in moments]
    return list(map(int8.out_of_groups, format.decode(codes, [x[..., None] for x in scales])))


@functools.partial(jax.jit, static_argnums=0)
def encode(format: Int8, moments: Sequence[jax.Array]) -> list[Quantised]:
    """To the nearest code, which suits a conversion: it happens once."""
    values = [int8.in_groups(x.astype(jnp.float32)) for x in moments]
    halfway = [jnp.uint32(HALFWAY)] * len(values)
    encoded = format.encode(values, halfway, int8.largest_in_last_axis, operator.mul)
    return [Quantised(*map(int8.out_of_groups, pair)) for pair in zip(*encoded, strict=True)]


def converted(format: Int8, moments: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """One leaf's moments, in the format of those in `like`."""
    if all(map(is_quantised, like)):
        return list(moments) if all(map(is_quantised, moments)) else encode(format, moments)
    wide = decode(format, moments) if any(map(is_quantised, moments)) else moments
    return [jnp.asarray(x, each.dtype) for x, each in zip(wide, like, strict=True)]


def operands(grad: jax.Array, weight: jax.Array, moments: Sequence[Any]) -> Operands:
    if any(map(is_quantised, moments)):
        return Operands(grad, weight, *zip(*moments, strict=True))
    return Operands(grad, weight, tuple(moments))


def held_in(results: Results) -> tuple[Any, ...]:
    """The inverse of `operands`."""
    return tuple(map(Quantised, results.moments, results.scales)) or results.moments
