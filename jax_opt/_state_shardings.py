"""Where an optimizer's state belongs, before it is allocated."""

from typing import Any

import jax
import optax

from jax_opt._core.leaves import Leaves, flatten_state
from jax_opt._core.moments import check_groups_are_whole
from kernels_pallas.formats.int8 import is_quantised


def state_shardings(tx: optax.GradientTransformation, params: Any) -> Any:
    """A tree like `tx.init(params)` of shardings. Allocates nothing.

    A moment is sharded like its parameter, and all else is replicated. Use it as
    `out_shardings`, or to restore a checkpoint onto another mesh.

    Args:
      tx: any optax transformation.
      params: arrays or `jax.ShapeDtypeStruct`s, each with a `NamedSharding`.
    """
    leaves = Leaves(params)
    shardings: list[Any] = [getattr(p, "sharding", None) for p in leaves.arrays]
    for row, sharding in enumerate(shardings):
        if not isinstance(sharding, jax.NamedSharding):
            raise ValueError(
                f"{leaves.name(row)} has no NamedSharding; give it one, outside of jit"
            )
    if not shardings:
        raise ValueError("params is empty, so there is no mesh; pass the parameters")
    state = jax.eval_shape(tx.init, params)
    mirrored, everywhere = leaves.mirrors(state), jax.NamedSharding(shardings[0].mesh, jax.P())
    flat, treedef = flatten_state(state)

    def shardings_of(i: int) -> Any:
        if i in mirrored and is_quantised(flat[i]):
            check_groups_are_whole(leaves.name(mirrored[i]), leaves.arrays[mirrored[i]])
        sharding = shardings[mirrored[i]] if i in mirrored else everywhere
        return jax.tree.map(lambda _: sharding, flat[i])

    return jax.tree.unflatten(treedef, list(map(shardings_of, range(len(flat)))))
