"""The first pass of a factored step, which `kernels_pallas/rules/factored.py` explains."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jax_opt._backends.sharding import automatic_mesh, is_local, mesh_of, varying_axes
from jax_opt._core import guard
from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.formats.plain import compute_dtype
from kernels_pallas.rules.factored import Factors, Matrices, counted_square

_BLOCK = 2**16  # elements, whose squares stay in a CPU's cache


def split(held: Sequence[Any]) -> tuple[list[Any], Factors | None]:
    """One parameter's moments that have an entry for each element, and its factors if any."""
    if held and isinstance(held[-1], Factors):
        return list(held[:-1]), held[-1]
    return list(held), None


def zeros(matrices: Matrices, weight_dtype: np.dtype) -> Factors:
    return Factors(*(jnp.zeros(x, compute_dtype(weight_dtype)) for x in matrices.factor_shapes()))


def _matrices(shape: tuple[int, ...]) -> Matrices:
    matrices = Matrices.of(shape)
    assert matrices, "the state's factors have been checked against the parameter"
    return matrices


def _replicated(x: jax.Array) -> jax.Array:
    everywhere = jax.NamedSharding(mesh_of(x), jax.P())
    if automatic_mesh(x) is not None:
        return lax.with_sharding_constraint(x, everywhere)
    return jax.reshard(x, everywhere) if any(jax.typeof(x).sharding.spec) else x


def _sums_at_once(matrices: Matrices, values: jax.Array, factor: jax.Array) -> Factors:
    return matrices.sums(counted_square(values.astype(factor.dtype) * factor))


def _sums_in_blocks(matrices: Matrices, values: jax.Array, factor: jax.Array) -> Factors:
    """On a CPU, XLA fuses nothing into a sum, and would hold every leaf's squares in float32."""
    axis, (count, height, width) = matrices.row_axis, matrices.sizes()
    most = min(max(_BLOCK // (count * width), 1), height)

    def add(length: int, start: Any, total: Factors) -> Factors:
        def of_block() -> Factors:
            block = lax.dynamic_slice_in_dim(values, start, length, axis)
            return _sums_at_once(matrices, block, factor)

        # The conditional keeps XLA from widening all the values before the loop.
        nothing = functools.partial(optax.tree.zeros_like, jax.eval_shape(of_block))
        rows, columns = lax.cond(factor != 0, of_block, nothing)
        rows = lax.dynamic_update_slice_in_dim(total.rows, rows, start, axis)
        return Factors(rows, total.columns + columns)

    total = zeros(matrices, factor.dtype)
    total = lax.fori_loop(0, height // most, lambda n, x: add(most, n * most, x), total)
    return add(height % most, height - height % most, total) if height % most else total


def _sums(values: jax.Array, factor: jax.Array) -> Factors:
    """The sums of (values * factor) ** 2, in the factor's dtype."""
    at_once, in_blocks = (
        functools.partial(x, _matrices(values.shape)) for x in (_sums_at_once, _sums_in_blocks)
    )
    if values.size > _BLOCK and is_local(values) and not varying_axes((values, factor)):
        return lax.platform_dependent(values, factor, cpu=in_blocks, default=at_once)
    return Factors(*map(_replicated, at_once(values, factor)))


@jax.jit(static_argnums=1)
def from_root(root: jax.Array, dtype: np.dtype) -> Factors:
    """The factors that stand for a full second moment, given its square root."""
    return _matrices(root.shape).factors(_sums(root, jnp.ones((), dtype)))


@jax.jit
@jax.named_scope("halfstep_factors")
def updated(old: Factors, grad: jax.Array, b2: Any, scaling: GradScaling) -> Factors:
    """The factors after this step, or the old ones if it is skipped."""
    b2, factor = guard.opaque((b2, scaling.grad_factor), old.rows.dtype)
    new = _matrices(grad.shape).factors(_sums(grad, factor), old=old, b2=b2)
    return jax.tree.map(lambda x, y: _replicated(jnp.where(scaling.active, x, y)), new, old)
