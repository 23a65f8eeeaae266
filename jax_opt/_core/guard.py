"""Loss scaling, clipping and skipping in a traced step, and the counts that they move."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jax_opt._backends import dispatch
from jax_opt._backends.selection import Selection
from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.noise import cycled_count
from kernels_pallas.elementwise.scaling import GradScaling, Limits, grad_scaling, norm_unit


def opaque(values: Any, dtype: np.dtype) -> Any:
    """Casts hyperparameters and hides them from constant folding, which rounds differently."""
    return lax.optimization_barrier(jax.tree.map(lambda x: jnp.asarray(x, dtype), values))


@jax.named_scope("halfstep_norm")
def find_scaling(
    selection: Selection,
    limits: Limits,
    skip_nonfinite: bool,
    grads: Sequence[jax.Array],
    dtype: np.dtype,
) -> GradScaling:
    limits, squares = opaque(limits, dtype), jnp.zeros((), dtype)
    if grads and (skip_nonfinite or limits.max_grad_norm is not None):
        squares = dispatch.sum_squares(selection, norm_unit(limits), grads).astype(dtype)
    return GradScaling(*map(jnp.asarray, grad_scaling(limits, skip_nonfinite, squares)))


def zero_count() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def tally(count: jax.Array, skipped: jax.Array, active: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The counts of steps taken and skipped, after this one."""
    following = cycled_count(Index(count.astype(jnp.uint32) + 1, np.uint32(0)))
    return (
        jnp.where(active, following, count),
        jnp.where(active, skipped, optax.safe_increment(skipped)),
    )
