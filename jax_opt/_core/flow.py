"""Follows arrays through a traced function, to learn what an optax chain does to an update."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

_MARK = "halfstep update"
# Each result is a sum of some of the operands' elements.
_LINEAR = {
    "add",
    "sub",
    "neg",
    "copy",
    "name",
    "convert_element_type",
    "broadcast_in_dim",
    "reshape",
    "transpose",
    "reduce_sum",
    "reshard",
    "sharding_constraint",
    "pvary",
    "psum",
}


class Flow(enum.IntEnum):
    """How an array depends on the marked ones."""

    ZERO = 0  # a constant zero
    UNRELATED = 1
    LINEAR = 2
    CURVED = 3  # anything else


def mark(x: jax.Array) -> jax.Array:
    return checkpoint_name(x, _MARK)


def _through(equation: Any, operands: list[Flow]) -> list[Flow]:
    name, params = equation.primitive.name, equation.params
    marked = [flow >= Flow.LINEAR for flow in operands]
    if name == "jit":
        return _follow(params["jaxpr"].jaxpr, operands)
    if name == "cond" and not marked[0]:
        branches = (_follow(branch.jaxpr, operands[1:]) for branch in params["branches"])
        return list(map(max, zip(*branches, strict=True)))
    if name == "name" and params["name"] == _MARK:
        flow = Flow.LINEAR
    elif name == "mul" and Flow.ZERO in operands:
        flow = Flow.ZERO
    elif name in _LINEAR or (name == "mul" and not all(marked)):
        flow = max(operands)
    elif name == "div" and not marked[1]:
        flow = operands[0]
    elif name == "select_n" and not marked[0]:
        flow = max(operands[1:])
    else:
        flow = Flow.CURVED if any(marked) else Flow.UNRELATED
    return [flow] * len(equation.outvars)


def _follow(jaxpr: Any, inputs: Sequence[Flow]) -> list[Flow]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Flow:
        if isinstance(atom, core.Literal):
            return Flow.UNRELATED if np.any(atom.val) else Flow.ZERO
        return known.get(atom, Flow.UNRELATED)

    for equation in jaxpr.eqns:
        results = _through(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


class Trace:
    """A function of no arguments, traced and not run. Each attribute is a tree like its result.

    Attributes:
      flows: the `Flow` of each array.
      names: a number for each array, which is the same where the same array is returned again.
        It is -1 for an array that the function itself also reads.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)()
        jaxpr, treedef = closed.jaxpr, jax.tree.structure(shapes)
        read = {id(atom) for equation in jaxpr.eqns for atom in equation.invars}
        self.flows = jax.tree.unflatten(treedef, _follow(jaxpr, []))
        names = [-1 if id(x) in read else id(x) for x in jaxpr.outvars]
        self.names = jax.tree.unflatten(treedef, names)


def try_to_trace(function: Callable[[], Any]) -> Trace | None:
    try:
        return Trace(function)
    except Exception:  # it may need concrete values; if it is at fault, the real call will raise
        return None
