"""Which device takes which layers of a stack, and keeps their own state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_opt._backends.sharding import automatic_mesh, mesh_of


def own_sharding(mesh: Any, shape: tuple[int, ...]) -> jax.NamedSharding:
    """The sharding of a method's state, whose first axis counts layers. JAX shards evenly or not at
    all, so if the devices do not divide the layers, the state is sharded by rows."""
    axis = next((i for i, n in enumerate(shape[:2]) if n % mesh.size == 0), None)
    return jax.NamedSharding(
        mesh, jax.P() if axis is None else jax.P(*[None] * axis, mesh.axis_names)
    )


def allocate(make: Callable[[], Any], params: list[Any]) -> Any:
    """A stack's own state, which is never whole on one device."""
    shardings = (x.sharding for x in params if not isinstance(x, jax.core.Tracer))
    concrete = next((x.mesh for x in shardings if isinstance(x, jax.NamedSharding)), None)
    mesh = concrete or mesh_of(params)
    if mesh.size < 2 or not (mesh.are_all_axes_auto or mesh.are_all_axes_explicit):
        return make()
    wanted = jax.tree.map(lambda x: own_sharding(mesh, x.shape), jax.eval_shape(make))
    if concrete is not None:
        return jax.jit(make, out_shardings=wanted)()
    return (lax.with_sharding_constraint if mesh.are_all_axes_auto else jax.reshard)(make(), wanted)


@dataclasses.dataclass(frozen=True)
class LayerSharder:
    """The devices over which a stack's layers are sharded."""

    mesh: Any
    devices: int
    own_axis: int = 0  # along which the method's own state counts layers

    @staticmethod
    def of(arrays: Any, layers: int) -> "LayerSharder":
        """With few layers, as of an embedding, the compiler shares out each one's products
        instead."""
        meshes = map(automatic_mesh, jax.tree.leaves(arrays))
        mesh = next((x for x in meshes if x is not None), None)
        return LayerSharder(mesh, mesh.size if mesh is not None and 2 * layers > mesh.size else 1)

    def by_device(self, piece: Any) -> Any:
        return piece if self.devices == 1 else self.at_rest(piece)

    def by_rows(self, piece: jax.Array) -> jax.Array:
        """Shards every layer of the piece by rows, if the devices divide the rows."""
        if self.devices == 1 or piece.shape[1] % self.devices:
            return piece
        rows = jax.NamedSharding(self.mesh, jax.P(None, self.mesh.axis_names))
        return lax.with_sharding_constraint(piece, rows)

    def by_layer(self, own: Any) -> Any:
        if self.devices == 1:
            return own

        def padded(x: jax.Array) -> jax.Array:
            return jnp.pad(x, [(0, -len(x) % self.devices), *[(0, 0)] * (x.ndim - 1)])

        return self.at_rest(jax.tree.map(padded, own))

    def at_rest(self, own: Any) -> Any:
        if self.mesh is None:
            return own
        return jax.tree.map(
            lambda x: lax.with_sharding_constraint(x, own_sharding(self.mesh, x.shape)), own
        )

    def on_each_device(self, function: Callable[..., Any], shared: Any, *split: Any) -> Any:
        """Calls `function(shared, *split)` with each device's rows of `split`."""
        if self.devices == 1:
            return function(shared, *split)
        rows = jax.P(self.mesh.axis_names)
        specs: Any = {"in_specs": (jax.P(), *[rows] * len(split)), "out_specs": rows}
        return jax.shard_map(function, mesh=self.mesh, check_vma=False, **specs)(shared, *split)
