"""Flattens parameters, and checks other trees against them, naming the leaf at fault."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_opt._core.arguments import Mask
from kernels_pallas.formats.plain import DTYPES


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _as_float_array(name: str, leaf: Any) -> jax.Array:
    try:
        dtype = jax.typeof(leaf).dtype
    except TypeError:
        dtype = type(leaf).__name__
    if isinstance(dtype, str) or dtype not in DTYPES:
        raise TypeError(
            f"{name} is {dtype}, but only bfloat16, float16, float32 and float64 arrays can be "
            "trained. Cast it, or give it to another optimizer with optax.partition."
        )
    is_array = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    return leaf if is_array else jnp.asarray(leaf)


class Leaves:
    """The parameters, flattened.

    Attributes:
      arrays: the parameters that this optimizer owns.
      positions: where each stands in the whole tree. Leaves that `optax.masked` hid are
        counted, so that two partitions never share noise.
      paths: the key path of each.
    """

    _treedef: Any

    def __init__(self, params: Any) -> None:
        entries, self._treedef = jax.tree.flatten_with_path(params, is_leaf=_is_masked)
        self._params = params
        self._all_paths = [path for path, _ in entries]
        self.positions = tuple(i for i, (_, leaf) in enumerate(entries) if not _is_masked(leaf))
        self.paths = [self._all_paths[i] for i in self.positions]
        self.arrays = [
            _as_float_array(self.name(row), entries[i][1]) for row, i in enumerate(self.positions)
        ]

    def name(self, row: int, tree: str = "params") -> str:
        return tree + jax.tree_util.keystr(self.paths[row])

    def unflatten(self, values: Iterable[Any]) -> Any:
        """A tree like the parameters."""
        nodes: list[Any] = [optax.MaskedNode()] * len(self._all_paths)
        for position, value in zip(self.positions, values, strict=True):
            nodes[position] = value
        return jax.tree.unflatten(self._treedef, nodes)

    def matching(self, name: str, tree: Any, cure: str) -> list[jax.Array]:
        """The leaves of `tree`, which must have the parameters' structure and shapes."""
        treedef: Any
        entries, treedef = jax.tree.flatten_with_path(tree, is_leaf=_is_masked)
        if treedef != self._treedef:
            ours, theirs = self._all_paths, [path for path, _ in entries]
            faults = [f"it lacks {name}{jax.tree_util.keystr(p)}" for p in ours if p not in theirs]
            faults += [
                f"there is no params{jax.tree_util.keystr(p)}" for p in theirs if p not in ours
            ]
            fault = faults[0] if faults else f"{treedef} is not {self._treedef}"
            raise ValueError(f"{name} does not have the structure of params: {fault}. {cure}")
        arrays = []
        for row, (position, param) in enumerate(zip(self.positions, self.arrays, strict=True)):
            array = _as_float_array(self.name(row, name), entries[position][1])
            if array.shape != param.shape:
                raise ValueError(
                    f"{self.name(row, name)} has shape {array.shape}, but {self.name(row)} has "
                    f"shape {param.shape}. {cure}"
                )
            arrays.append(array)
        return arrays

    def gradients(self, grads: Any) -> list[jax.Array]:
        return self.matching("grads", grads, "Pass the gradients of these same parameters.")

    def state_buffer(self, name: str, tree: Any) -> list[jax.Array]:
        cure = "Pass the state that this optimizer's init made for these parameters."
        return self.matching(f"state.{name}", tree, cure)

    def mirrors(self, state: Any) -> dict[int, int]:
        """Maps each leaf of `state` that mirrors a parameter, by number, to that one's row.

        Such a leaf has the parameter's shape, at a path that ends in the parameter's. Scalars
        never count: they could as well be hyperparameters.
        """
        rows = {path: row for row, path in enumerate(self.paths)}
        found = {}
        for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(state)):
            row = next((rows[path[n:]] for n in range(len(path) + 1) if path[n:] in rows), None)
            if row is not None and np.ndim(leaf) and np.shape(leaf) == self.arrays[row].shape:
                found[i] = row
        return found

    def select(self, mask: Mask, name: str = "mask", default: bool = True) -> tuple[bool, ...]:
        """One boolean a parameter, from a mask that may be a function or a prefix tree."""
        if mask is None:
            return (default,) * len(self.arrays)
        # A mask tree can itself be callable, as an Equinox model is.
        if all(callable(leaf) for leaf in jax.tree.leaves(mask)) and callable(mask):
            mask = mask(self._params)
        treedef: Any
        flags, treedef = jax.tree.flatten(mask, is_leaf=_is_masked)
        try:
            branches = treedef.flatten_up_to(self.unflatten(self.arrays))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must have the structure of params, or of a prefix of it: {error}"
            ) from None
        selected: list[bool] = []
        for flag, branch in zip(flags, branches, strict=True):
            if count := len(jax.tree.leaves(branch)):
                if isinstance(flag, jax.core.Tracer) or np.ndim(flag):
                    raise TypeError(
                        f"{self.name(len(selected), name)} must be one Python boolean, got {flag!r}"
                    )
                selected += [bool(flag)] * count
        return tuple(selected)
