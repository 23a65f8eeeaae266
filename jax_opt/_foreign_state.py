"""The 16-bit state of optax's own transformations, which `jax_opt.step` keeps from stalling.

Given 16-bit weights, optax makes its moments in their dtype and rounds them to nearest. `step`
widens that state for the update, and rounds the new state back stochastically.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_opt._backends.selection import ONLY_XLA
from jax_opt._core.flow import Flow, mark, try_to_trace
from jax_opt._core.leaves import is_narrow
from jax_opt._core.pending import is_optimizer_state, widen
from jax_opt._core.stepping import leaf_keys
from jax_opt._round import round_leaves

_STREAM = np.uint32(2**31 + 1)  # beside that of the weights
_MAY_HAVE_16_BITS = ("learning_rate", "momentum", "weight_decay")


def widened(tree: Any) -> Any:
    return jax.tree.map(lambda x: widen(x) if is_narrow(x) else x, tree)


def foreign_leaves(state: Any) -> dict[str, Any]:
    """The leaves of a state that no optimizer of halfstep's owns, by path."""
    entries = jax.tree.leaves_with_path(state, is_leaf=is_optimizer_state)
    return {jax.tree_util.keystr(path): x for path, x in entries if not is_optimizer_state(x)}


def replaced(state: Any, new: dict[str, Any]) -> Any:
    def replace(path: Any, old: Any) -> Any:
        return new.get(jax.tree_util.keystr(path), old)

    return jax.tree.map_with_path(replace, state, is_leaf=is_optimizer_state) if new else state


def _nodes(state: Any, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind))
    return [node for node in nodes if isinstance(node, kind)]


def narrow_leaves(tx: optax.GradientTransformation, state: Any, params: Any) -> dict[str, Any]:
    """The foreign leaves that have 16 bits only because the weights do, and not by request."""
    if not (narrow := {path: x for path, x in foreign_leaves(state).items() if is_narrow(x)}):
        return {}
    for node in _nodes(state, optax.InjectStatefulHyperparamsState):
        for name, value in node.hyperparams.items():
            if is_narrow(value) and name not in _MAY_HAVE_16_BITS:
                raise TypeError(
                    f"optax.inject_hyperparams holds {name} as {value.dtype}, which is too coarse "
                    "(0.999 is 1.0 in bfloat16). Pass it hyperparam_dtype=jnp.float32."
                )
    arrays = jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, params)
    if_wide = foreign_leaves(jax.eval_shape(lambda: tx.init(widened(arrays))))
    return {
        path: x for path, x in narrow.items() if getattr(if_wide.get(path), "dtype", 0) != x.dtype
    }


def check_range(narrow: dict[str, Any], grads: Any, new_state: Callable[[Any], Any]) -> None:
    """Refuses float16 state that may hold squares of gradients. `new_state` takes those."""
    if not (paths := [path for path, x in narrow.items() if x.dtype == jnp.float16 and x.ndim]):
        return

    def rehearse() -> Any:
        marked = jax.tree.map(lambda x: mark(widen(x)) if is_narrow(x) else x, grads)
        return foreign_leaves(new_state(marked))

    trace = try_to_trace(rehearse)
    for path in paths:
        if not trace or trace.flows[path] is Flow.CHANGED:
            raise ValueError(
                f"state{path} is float16, in which the squares of gradients underflow. Make the "
                "state with tx.init(optax.tree.cast(params, jnp.float32)), cast a saved one to "
                "float32, or wrap tx in jax_opt.with_stochastic_rounding."
            )


def rounded_back(state: Any, narrow: dict[str, Any], seed: Any, count: jax.Array) -> Any:
    """The new state, with those leaves in their old dtypes again."""
    wide = foreign_leaves(state)
    rounded: dict[str, Any] = {}
    for dtype in dict.fromkeys(x.dtype for x in narrow.values()):
        paths = {path: i for i, (path, x) in enumerate(narrow.items()) if x.dtype == dtype}
        keys = leaf_keys(seed, count, np.array([*paths.values()], np.uint32), _STREAM)
        arrays = round_leaves(ONLY_XLA, dtype, keys, [wide[path] for path in paths])
        rounded.update(zip(paths, arrays, strict=True))
    return replaced(state, rounded)


def with_sums_cleared(state: Any) -> Any:
    """`optax.MultiSteps` clears its sum by multiplying it by zero, which leaves an inf as NaN."""

    def clear(node: Any) -> Any:
        if not isinstance(node, optax.MultiStepsState):
            return node
        sums = jax.tree.map(lambda x: jnp.where(node.mini_step == 0, 0, x), node.acc_grads)
        return node._replace(acc_grads=sums)

    if not _nodes(state, optax.MultiStepsState):
        return state
    return jax.tree.map(clear, state, is_leaf=lambda x: isinstance(x, optax.MultiStepsState))
