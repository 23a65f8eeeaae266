"""Where an optimizer's state belongs and what its step takes, before anything is allocated."""

from typing import Any

import jax
import optax

from jax_opt._core.leaves import Leaves, flatten_state
from jax_opt._core.moments import check_groups_are_whole, sharding_of
from jax_opt._matrix.optimizer import state_by_layer
from jax_opt._matrix.spreading import own_sharding
from jax_opt._step import step
from kernels_pallas.formats.coded import is_coded


def state_shardings(tx: optax.GradientTransformation, params: Any) -> Any:
    """A tree like `tx.init(params)` of shardings. Allocates nothing.

    A moment is sharded like its parameter, and PSGD's factors by layer. The int8 scales of a
    convolution's kernel follow its first axis. All else is replicated, Adam's factors included.
    Use it as `out_shardings`, or to restore a checkpoint onto another mesh.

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
    by_layer = set(map(id, state_by_layer(state)))

    def shardings_of(i: int) -> Any:
        if id(flat[i]) in by_layer:
            return own_sharding(everywhere.mesh, flat[i].shape)
        if i in mirrored and is_coded(flat[i]):
            check_groups_are_whole(leaves.name(mirrored[i]), leaves.arrays[mirrored[i]])
        if i in mirrored:
            return sharding_of(flat[i], shardings[mirrored[i]])
        return jax.tree.map(lambda _: everywhere, flat[i])

    return jax.tree.unflatten(treedef, list(map(shardings_of, range(len(flat)))))


def temporary_bytes(tx: optax.GradientTransformation, params: Any) -> int:
    """What a compiled, donated step takes on each device beside its arguments."""

    def abstract(x: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    state, wanted = jax.eval_shape(tx.init, params), None
    shardings = jax.tree.map(lambda x: getattr(x, "sharding", None), params)
    found = jax.tree.leaves(shardings)
    if found and all(isinstance(x, jax.NamedSharding) for x in found):
        wanted = shardings, state_shardings(tx, params)
        params, state = jax.tree.map(abstract, (params, state), wanted)
    else:
        params = jax.tree.map(abstract, params)
    take_step = jax.jit(
        lambda p, s, g: step(tx, g, s, p), donate_argnums=(0, 1), out_shardings=wanted
    )
    memory: Any = take_step.lower(params, state, params).compile().memory_analysis()
    return memory.temp_size_in_bytes
