"""Running averages of 16-bit weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_opt._backends.selection import Selection, device_kind, select
from jax_opt._core.arguments import check_number
from jax_opt._core.leaves import Leaves
from jax_opt._core.stepping import moved
from jax_opt._round import key_words
from kernels_pallas.elementwise.body import AVERAGE
from kernels_pallas.elementwise.noise import derive_key
from kernels_pallas.elementwise.operands import Operands


def _is_copied(leaf: Any) -> bool:
    return not (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact))


@functools.partial(jax.jit, static_argnums=0)
def _move_toward(
    selection: Selection, share: Any, words: jax.Array, positions: Any, leaves: list[Operands]
) -> list[jax.Array]:
    return moved(selection, AVERAGE, derive_key([*words, positions]), leaves, share, 1.0, -1.0)


def incremental_update(new: Any, old: Any, step_size: ArrayLike, key: jax.Array) -> Any:
    """`optax.incremental_update`, computed in float32 and rounded stochastically.

        old + step_size * (new - old)

    In bfloat16, optax's own stops moving once `step_size` is below about 0.004. Each result has
    the dtype of `old`. Leaves that are not floating-point are taken from `new`.

    Args:
      new: the latest weights.
      old: their average so far, a tree like `new`. It is updated in place if it is donated.
      step_size: one minus the decay.
      key: a PRNG key. It must differ at every call, or the average stalls all the same.

    Example:
      >>> import jax, jax.numpy as jnp, jax_opt
      >>> average, weights = jnp.ones(10**6, jnp.bfloat16), jnp.full(10**6, 2, jnp.bfloat16)
      >>> average = jax_opt.incremental_update(weights, average, 0.001, jax.random.key(0))
      >>> f"{average.mean(dtype=jnp.float32):.4f}"
      '1.0010'
    """
    check_number("step_size", step_size, signed=True)
    words, leaves = key_words(key), Leaves(old, new, names=("old", "new"))
    leaves.refuse_lost_gradients(but=_is_copied)
    pairs = list(map(Operands, leaves.gradients(new), leaves.arrays))
    selection = select("auto", device_kind(*leaves.arrays[:1]))
    positions = np.array(leaves.positions, np.uint32)
    averages = _move_toward(selection, jnp.asarray(step_size), words, positions, pairs)
    # A Python float that has not changed is a setting, such as Equinox's rate of dropout.
    nodes = leaves.nodes_of("new", new, "")
    for row, i in enumerate(leaves.positions):
        if type(nodes[i]) is type(leaves.nodes[i]) is float and nodes[i] == leaves.nodes[i]:
            averages[row] = nodes[i]
    return leaves.unflatten(averages, frozen=new)
