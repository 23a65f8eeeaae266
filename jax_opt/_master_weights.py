"""Float32 weights into and out of an optimizer that has `error_feedback="int8"`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_opt._backends.sharding import placed_like, sharded_like
from jax_opt._core.feedback import bytes_in
from jax_opt._core.leaves import STATE_CURE, Leaves, flatten_state, is_narrow
from jax_opt._core.pending import widen
from jax_opt._quantize import quantized
from kernels_pallas.elementwise.indexing import Index, box_indices
from kernels_pallas.formats import error_byte, rounding


def _indices(x: jax.Array) -> jax.Array:
    return placed_like(box_indices(Index(np.uint32(0)), x.shape, x.shape).low, x)


@jax.jit
def _joined(weight: jax.Array, byte: jax.Array) -> jax.Array:
    return error_byte.joined(weight, byte, _indices(weight))


@jax.jit
def _split(master: jax.Array, old: jax.Array) -> list[jax.Array]:
    master = rounding.quiet_nans(rounding.to_float32(placed_like(master, old)))
    pair = error_byte.split(master, rounding.HALFWAY, _indices(old), old.dtype)
    return [sharded_like(x, old) for x in pair]


def _bytes(state: Any, leaves: Leaves) -> dict[int, int]:
    """By row, where `flatten_state` puts the byte of each weight that has one."""
    flat, places = flatten_state(state)[0], bytes_in(state, leaves.in_state(leaves.paths))
    for row, i in places.items():
        if flat[i].shape != leaves.arrays[row].shape:
            raise ValueError(
                f"the state's byte for {leaves.name(row)} has another shape. {STATE_CURE}"
            )
    return {row: i for row, i in places.items() if is_narrow(leaves.arrays[row])}


def master_weights(state: Any, params: Any) -> Any:
    """In float32, each weight plus the error that `error_feedback="int8"` holds.

    Weights that have no such byte are only widened.

    Args:
      state: any optax state. The optimizer may lie inside chains and wrappers.
      params: the weights that it trains.

    Example:
      >>> import jax.numpy as jnp, jax_opt
      >>> tx, params = jax_opt.sr_sgd(2.0**-12, error_feedback="int8"), jnp.ones(2, jnp.bfloat16)
      >>> params, state = jax_opt.step(tx, -params, tx.init(params), params)
      >>> (jax_opt.master_weights(state, params) - 1).tolist() == [2.0**-12] * 2
      True
    """
    leaves, flat = Leaves(params), flatten_state(state)[0]
    places = _bytes(state, leaves)
    masters = (
        _joined(x, flat[places[row]]) if row in places else widen(x)
        for row, x in enumerate(leaves.arrays)
    )
    return leaves.unflatten(masters, frozen=params)


def set_master_weights(state: Any, params: Any, masters: Any) -> tuple[Any, Any]:
    """Returns `(params, state)` for these float32 weights: the inverse of `master_weights`.

    A weight that has a byte keeps 8 more bits than its dtype has. Any other is rounded to nearest.
    """
    leaves, (flat, treedef) = Leaves(params), flatten_state(state)
    given = leaves.matching("masters", masters, "Pass a tree like params.")
    places, weights = _bytes(state, leaves), []
    for row, (master, old) in enumerate(zip(given, leaves.arrays, strict=True)):
        if not isinstance(old, jax.core.Tracer) and old.committed:
            master = jax.device_put(master, old.sharding)
        if row in places:
            master, flat[places[row]] = _split(master, old)
        is_coded = leaves.positions[row] in leaves.quantized
        weights.append(quantized(master) if is_coded else jnp.asarray(master, old.dtype))
    return leaves.unflatten(weights, frozen=params), treedef.unflatten(flat)
