"""Flattens parameters, and checks other trees against them, naming the leaf at fault."""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import keystr

from jax_opt._core.arguments import Mask
from jax_opt._core.quantized import decoded, is_quantized
from kernels_pallas.formats.coded import from_fields, is_coded
from kernels_pallas.formats.plain import DTYPES
from kernels_pallas.rules.factored import Factors

STATE_CURE = "Pass the state that this optimizer's init made for these parameters."


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _dtype_or_type(leaf: Any) -> Any:
    try:
        return jax.typeof(leaf).dtype
    except TypeError:
        return type(leaf).__name__


def is_trainable(leaf: Any) -> bool:
    return not isinstance(dtype := _dtype_or_type(leaf), str) and dtype in DTYPES


def is_narrow(leaf: Any) -> bool:
    """Whether the leaf is a 16-bit floating-point array."""
    return is_trainable(leaf) and jax.typeof(leaf).dtype.itemsize < 4


def is_absent(change: Any) -> bool:
    """Whether a gradient or update says "none". `jax.grad` gives integers one of dtype float0."""
    return change is None or getattr(change, "dtype", None) == jax.dtypes.float0


def _untrainable(name: str, leaf: Any) -> TypeError:
    return TypeError(
        f"{name} is {_dtype_or_type(leaf)}, but only bfloat16, float16, float32 and float64 arrays "
        "can be trained. Cast it, give it None as a gradient, or freeze it with optax.partition."
    )


def _as_float_array(name: str, leaf: Any) -> jax.Array:
    if not is_trainable(leaf):
        raise _untrainable(name, leaf)
    is_array = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    return leaf if is_array else jnp.asarray(leaf)


def _as_array_or_none(leaf: Any) -> Any:
    """A mask's function is written for arrays, and not for the rest of an Equinox model."""
    return leaf if hasattr(leaf, "shape") else jnp.asarray(leaf) if is_trainable(leaf) else None


def is_compound(node: Any) -> bool:
    """Whether a node of a state is one moment in several arrays: codes and scales, or factors."""
    return is_coded(node) or isinstance(node, Factors)


def _with_its_type(node: Any) -> Any:
    """Flax's NNX turns a compound moment into a mapping at every step."""
    if isinstance(node, Mapping) and set(node) == set(Factors._fields):
        return Factors(**node)
    return from_fields(node)


def shape_of(leaf: Any) -> tuple[int, ...]:
    """The shape of a leaf of `flatten_state`, or of the moment that a compound one stands for."""
    if isinstance(leaf, Factors):
        return tuple(map(max, np.shape(leaf.rows), np.shape(leaf.columns)))
    return np.shape(leaf[0] if is_coded(leaf) else leaf)


def flatten_state(state: Any) -> tuple[list[Any], Any]:
    """Flattens a state. A compound moment counts as one leaf."""
    return jax.tree.flatten(state, is_leaf=is_compound)


def owners(paths: Sequence[Any], state: Any) -> dict[int, int]:
    """Maps each leaf of `state` whose path ends in one of `paths` to that one, by number."""
    rows = {path: row for row, path in enumerate(paths)}
    found = {
        i: next((rows[path[n:]] for n in range(len(path) + 1) if path[n:] in rows), None)
        for i, (path, _) in enumerate(jax.tree.leaves_with_path(state, is_leaf=is_compound))
    }
    return {i: row for i, row in found.items() if row is not None}


class Leaves:
    """The parameters, flattened. Given `grads`, it leaves out those that have no gradient.

    Attributes:
      nodes: everything in the tree, frozen or not, with quantized weights decoded.
      quantized: those weights as they were given, by position.
      arrays: the parameters that this optimizer trains.
      positions: where each stands among `nodes`. Leaves that `optax.masked` hid are
        counted, so that two partitions never share noise.
      paths: the key path of each.
    """

    _treedef: Any

    def __init__(
        self, params: Any, grads: Any = ..., names: tuple[str, str] = ("params", "grads")
    ) -> None:
        self._name, self._grads_name = names
        self._grads_cure = f"Pass {self._grads_name} for these same parameters."
        entries, self._treedef = jax.tree.flatten_with_path(
            params, is_leaf=lambda x: _is_masked(x) or is_quantized(x)
        )
        self.params, self.node_paths = params, [path for path, _ in entries]
        self.nodes = [decoded(leaf) for _, leaf in entries]
        self.quantized = {
            i: x for i, (_, x) in enumerate(entries) if is_quantized(x) and not _is_masked(x.codes)
        }
        trained = list(map(is_trainable, self.nodes))
        if grads is not ...:
            self._grads = self.nodes_of(self._grads_name, grads, self._grads_cure)
            trained = [on and not is_absent(g) for on, g in zip(trained, self._grads, strict=True)]
        self.positions = tuple(i for i, on in enumerate(trained) if on)
        self.paths = [self.node_paths[i] for i in self.positions]
        self.arrays = [_as_float_array("", self.nodes[i]) for i in self.positions]
        self.frozen = [i for i, x in enumerate(self.nodes) if not (trained[i] or _is_masked(x))]

    @property
    def stored(self) -> list[Any]:
        """`arrays`, with each quantized weight as it was given."""
        return list(map(self.quantized.get, self.positions, self.arrays))

    def name(self, row: int, tree: str = "") -> str:
        return (tree or self._name) + keystr(self.paths[row])

    def refuse_lost_gradients(self, but: Callable[[Any], bool] = lambda leaf: False) -> None:
        """Raises if a leaf that cannot be trained has a gradient."""
        for i in self.frozen:
            if not (is_absent(self._grads[i]) or but(self.nodes[i])):
                name = self._name + keystr(self.node_paths[i])
                raise _untrainable(name, self.nodes[i])

    def unflatten(self, values: Iterable[Any], frozen: Any = None) -> Any:
        """A tree like the parameters. Frozen leaves are taken from the tree `frozen`, or None."""
        nodes = [x if _is_masked(x) else None for x in self.nodes]
        if frozen is not None and self.frozen:
            nodes = self._treedef.flatten_up_to(frozen)
        for position, value in zip(self.positions, values, strict=True):
            nodes[position] = value
        return jax.tree.unflatten(self._treedef, nodes)

    def as_updates(self, values: Iterable[Any]) -> Any:
        """A tree of updates. As in optax, a gradient of None gets an update of None. Other frozen
        leaves get zeros."""
        frozen = list(self._grads)
        for i in self.frozen:
            frozen[i] = None if frozen[i] is None else jnp.zeros_like(self.nodes[i])
        return self.unflatten(values, jax.tree.unflatten(self._treedef, frozen))

    def nodes_of(self, name: str, tree: Any, cure: str) -> list[Any]:
        """What `tree` has at each node of the parameters, which may be None."""
        try:
            return self._treedef.flatten_up_to(tree)
        except (TypeError, ValueError):
            entries, treedef = jax.tree.flatten_with_path(tree, is_leaf=_is_masked)
        ours, theirs = self.node_paths, [path for path, _ in entries]
        faults = [f"it lacks {name}{keystr(p)}" for p in ours if p not in theirs]
        faults += [f"there is no {self._name}{keystr(p)}" for p in theirs if p not in ours]
        fault = faults[0] if faults else f"{treedef} is not {self._treedef}"
        raise ValueError(f"{name} does not have the structure of {self._name}: {fault}. {cure}")

    def matching(self, name: str, tree: Any, cure: str) -> list[jax.Array]:
        """What `tree` has for each trained parameter, which must be an array of its shape."""
        nodes, arrays = self.nodes_of(name, tree, cure), []
        for row, (position, param) in enumerate(zip(self.positions, self.arrays, strict=True)):
            if not jax.tree.leaves(nodes[position]):
                raise ValueError(f"{self.name(row, name)} is {nodes[position]}. {cure}")
            if not is_compound(array := _with_its_type(nodes[position])):
                array = _as_float_array(self.name(row, name), array)
            if shape_of(array) != param.shape:
                raise ValueError(
                    f"{self.name(row, name)} has shape {shape_of(array)}, but {self.name(row)} has "
                    f"shape {param.shape}. {cure}"
                )
            arrays.append(array)
        return arrays

    def gradients(self, grads: Any) -> list[jax.Array]:
        return self.matching(self._grads_name, grads, self._grads_cure)

    def state_buffer(self, name: str, tree: Any) -> list[jax.Array]:
        return self.matching(f"state.{name}", tree, STATE_CURE)

    def with_momentum(self, state: Any) -> list[int]:
        """The positions of the leaves that have a momentum for their errors. Muon's matrices have
        no "mu"."""
        name = "mu" if hasattr(state, "mu") else "momentum"
        nodes = self.nodes_of(f"state.{name}", getattr(state, name, None), STATE_CURE)
        return [i for i, node in enumerate(nodes) if jax.tree.leaves(node)]

    def in_state(self, paths: Sequence[Any]) -> Sequence[Any]:
        """How these parameters' paths end in a state. Lookahead's is of its fast weights."""
        if not isinstance(self.params, optax.LookaheadParams):
            return paths
        return [path[1:] if path[0].name == "fast" else path for path in paths]

    def mirrors(self, state: Any) -> dict[int, int]:
        """Maps each leaf of `state` that mirrors a parameter, by number, to that one's row.

        Such a leaf has the parameter's shape, at a path that ends in the parameter's. Scalars
        never count: they could as well be hyperparameters.
        """
        flat, _ = flatten_state(state)
        return {
            i: row
            for i, row in owners(self.in_state(self.paths), state).items()
            if shape_of(flat[i]) and shape_of(flat[i]) == self.arrays[row].shape
        }

    def only(self, chosen: Sequence[bool]) -> "Leaves":
        """A copy in which only the chosen rows are trained, and the others count as frozen."""
        some = copy.copy(self)
        some.positions = tuple(itertools.compress(self.positions, chosen))
        some.paths = list(itertools.compress(self.paths, chosen))
        some.arrays = list(itertools.compress(self.arrays, chosen))
        some.frozen = sorted({*self.frozen, *self.positions} - {*some.positions})
        return some

    def holding(self, name: str, buffer: Any) -> "Leaves":
        """The leaves that have a moment in this field of the state, whether or not they have a
        gradient now."""
        return Leaves(self.params, buffer, (self._name, f"state.{name}"))

    def choose(self, spec: Any, name: str, is_choice: Callable[[Any], bool]) -> list[Any]:
        """A value for each parameter, from a tree that may be a prefix, or a function for one."""
        # A tree can itself be callable, as an Equinox model is.
        if all(callable(leaf) for leaf in jax.tree.leaves(spec)) and callable(spec):
            spec = spec(jax.tree.map(_as_array_or_none, self._treedef.unflatten(self.nodes)))
        treedef: Any
        values, treedef = jax.tree.flatten(
            spec, is_leaf=lambda x: x is None or _is_masked(x) or is_quantized(x) or is_choice(x)
        )
        # A tree that was mapped from quantized weights has an entry for the codes, and one more.
        values = [x.codes if is_quantized(x) else x for x in values]
        try:
            branches = treedef.flatten_up_to(self.unflatten(self.arrays))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must have the structure of params, or of a prefix of it: {error}"
            ) from None
        return [
            x for x, branch in zip(values, branches, strict=True) for _ in jax.tree.leaves(branch)
        ]

    def select(self, mask: Mask, name: str = "mask") -> tuple[bool, ...]:
        """One boolean a parameter. With no mask, all are true."""
        flags = self.choose(True if mask is None else mask, name, lambda _: False)
        for row, flag in enumerate(flags):
            if flag is None or isinstance(flag, jax.core.Tracer) or np.ndim(flag):
                raise TypeError(f"{self.name(row, name)} must be one Python boolean, got {flag!r}")
        return tuple(map(bool, flags))
