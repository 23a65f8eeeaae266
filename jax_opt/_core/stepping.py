"""From a step's numbers to the kernels: its scalars, its keys, and the call."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_opt._backends import dispatch
from jax_opt._backends.selection import ONLY_XLA, Selection
from jax_opt._core.guard import opaque
from jax_opt._core.leaves import flatten_state
from kernels_pallas.elementwise.body import ADDITION, SharedScalars, Step, guarded_product
from kernels_pallas.elementwise.noise import derive_key, step_words
from kernels_pallas.elementwise.operands import Operands, Results
from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.formats.plain import compute_dtype
from kernels_pallas.rules.rule import Hyper

# Far from the streams of any optimizer, which may have rounded the update that is being added.
_ADDITION_STREAM = np.uint32(2**31)


def leaf_keys(seed: Any, count: jax.Array, positions: Any, stream: Any = 0) -> jax.Array:
    """A key for each leaf at this step."""
    return derive_key(step_words(seed, count, positions, stream))


def stacked(scalars: Sequence[Any], dtype: np.dtype) -> jax.Array:
    values = [jnp.asarray(x, dtype) for x in scalars]
    # Stacking fails if only some values are under a vmap over a sharded batch. This puts all
    # of them there, and compiles to nothing.
    anchor = sum(values)
    return jnp.stack([jnp.where(False, anchor, x) for x in values])


@jax.jit(static_argnums=(0, 4))
def step_scalars(
    body: Step, hyper: Hyper, count: jax.Array, scaling: GradScaling, dtype: np.dtype
) -> jax.Array:
    """The vector of scalars that `body` takes."""
    # A negative zero that depends on the count, which is never negative, stays out of sight.
    times = guarded_product(opaque(jnp.where(count < 0, 1.0, -0.0), dtype))
    return stacked(body.scalars(opaque(hyper, dtype), count, *scaling, times), dtype)


def in_place_if(
    condition: jax.Array, change: Callable[[Any], Any], arrays: Any
) -> tuple[jax.Array, Any]:
    """A loop of at most one turn: around `lax.cond`, XLA copies the arrays that only pass through.

    It returns the condition too. What uses that result runs after this, and needs no copy either.
    """

    def turn(carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        return False, True, change(carry[2])

    start: tuple[Any, Any, Any] = condition, False, arrays  # whether it is due, and whether done
    return lax.while_loop(lambda carry: carry[0], turn, start)[1:]


def run_steps(
    selection: Selection,
    bodies: Sequence[Step],
    scalars_in: Callable[[np.dtype], jax.Array],
    keys: jax.Array,
    leaves: Sequence[Operands],
    wholes: Sequence[tuple[int, ...]] | None = None,
) -> list[Results]:
    """Steps each leaf, with scalars in the precision that its weight is stepped in."""
    dtypes = [compute_dtype(leaf.weight.dtype) for leaf in leaves]
    results: dict[int, Results] = {}
    for dtype in dict.fromkeys(dtypes):
        rows = [row for row in range(len(leaves)) if dtypes[row] == dtype]
        stepped = dispatch.run(
            selection,
            [bodies[row] for row in rows],
            scalars_in(dtype),
            keys if len(rows) == len(leaves) else keys[np.array(rows)],
            [leaves[row] for row in rows],
            wholes and [wholes[row] for row in rows],
        )
        results.update(zip(rows, stepped, strict=True))
    return [results[row] for row in range(len(leaves))]


def moved(
    selection: Selection, body: Step, keys: jax.Array, leaves: Sequence[Operands], *scalars: Any
) -> list[jax.Array]:
    """Each leaf's new weight under a rule without moments. `scalars` start `SharedScalars`."""
    scalars_in = functools.partial(stacked, SharedScalars(*scalars))
    return [x.value for x in run_steps(selection, [body] * len(leaves), scalars_in, keys, leaves)]


@jax.jit(static_argnums=0)
def _added(
    emits_update: bool, seed: Any, count: jax.Array, positions: Any, leaves: list[Operands]
) -> list[Results]:
    keys = leaf_keys(seed, count, positions, _ADDITION_STREAM)
    body = dataclasses.replace(ADDITION, emits_update=emits_update)
    bodies = [
        dataclasses.replace(body, error_feedback="int8") if x.moments else body for x in leaves
    ]
    # XLA fuses this with the arithmetic that made the sources, which a kernel could not.
    return run_steps(
        ONLY_XLA, bodies, functools.partial(stacked, SharedScalars(-1.0)), keys, leaves
    )


def add_stochastically(
    emits_update: bool,
    seed: Any,
    count: jax.Array,
    changes: dict[int, Operands],
    state: Any,
    bytes_at: dict[int, int],
) -> tuple[list[jax.Array], Any]:
    """Each weight plus its source, rounded; or with `emits_update` the distance to that. Both dicts
    go by the weights' positions. `bytes_at` has the leaves of `state` that keep their errors."""
    flat, treedef = flatten_state(state)
    leaves = [
        x._replace(moments=(flat[bytes_at[i]],)) if i in bytes_at else x for i, x in changes.items()
    ]
    results = _added(emits_update, seed, count, np.array([*changes], np.uint32), leaves)
    for i, each in zip(changes, results, strict=True):
        if each.moments:
            flat[bytes_at[i]] = each.moments[0]
    return [each.value for each in results], treedef.unflatten(flat)
