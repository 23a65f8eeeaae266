"""Follows arrays through a traced function, to learn what an optax chain does to an update."""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

_MARK = "halfstep update"
_COPIES = {"copy", "name", "convert_element_type", "reshard", "sharding_constraint", "pvary"}
_MOVES = {"broadcast_in_dim", "reshape", "transpose", "slice", "split", "concatenate", "squeeze"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


class Flow(enum.IntEnum):
    """How an array depends on the marked ones."""

    ZERO = 0  # a constant zero
    SWITCH = 1  # zeros and ones, which depend on no more than the signs of the marked arrays
    UNRELATED = 2
    KEPT = 3  # each element is the marked one in its place, or has been switched off
    MOVED = 4  # the same, but perhaps in another place or shape
    SCALED = 5  # each element is a * x + b, for the marked element x in its place
    CHANGED = 6  # anything else


def mark(x: jax.Array) -> jax.Array:
    return checkpoint_name(x, _MARK)


def _moved(flow: Flow) -> Flow:
    return {Flow.KEPT: Flow.MOVED, Flow.SCALED: Flow.CHANGED}.get(flow, flow)


def _scaled(flow: Flow) -> Flow:
    return {Flow.KEPT: Flow.SCALED, Flow.MOVED: Flow.CHANGED}.get(flow, flow)


def _of_unmarked(equation: Any, operands: list[Flow]) -> Flow:
    name = equation.primitive.name
    if name in _COPIES or name in _MOVES:
        return max(operands)
    if name == "select_n":
        return max(operands[1:])
    if name == "mul":
        return Flow.ZERO if Flow.ZERO in operands else max(operands)
    is_flag = all(x.aval.dtype == bool for x in equation.outvars)
    return Flow.SWITCH if is_flag else Flow.UNRELATED


def _of_marked(equation: Any, operands: list[Flow]) -> Flow:
    name, (flow, *others) = equation.primitive.name, sorted(operands, reverse=True)
    other = max(others, default=Flow.ZERO)
    if name in _COPIES or (name == "select_n" and operands[0] < Flow.KEPT):
        return flow
    if name in _MOVES:
        return _moved(flow)
    # Rounding an update changes neither its sign nor whether it is NaN.
    if name in _COMPARISONS and (other == Flow.ZERO or equation.invars[0] is equation.invars[1]):
        return Flow.SWITCH
    if other >= Flow.KEPT or (name == "div" and operands[1] is flow):
        return Flow.CHANGED
    if name == "mul" and other <= Flow.SWITCH:
        return flow if other == Flow.SWITCH else Flow.ZERO
    return _scaled(flow) if name in ("add", "sub", "neg", "mul", "div") else Flow.CHANGED


def _through(equation: Any, operands: list[Flow]) -> list[Flow]:
    name, params = equation.primitive.name, equation.params
    is_marked = max(operands, default=Flow.ZERO) >= Flow.KEPT
    if name == "jit":
        # What is marked inside a jit is out of reach, since that trace may have come from a cache.
        flows = _follow(params["jaxpr"].jaxpr, operands)
        return flows if is_marked else list(map(_moved, flows))
    if name == "cond" and operands[0] < Flow.KEPT:
        branches = (_follow(branch.jaxpr, operands[1:]) for branch in params["branches"])
        return list(map(max, zip(*branches, strict=True)))
    if name == "name" and params["name"] == _MARK:
        return [Flow.KEPT]
    return [(_of_marked if is_marked else _of_unmarked)(equation, operands)] * len(equation.outvars)


def _follow(jaxpr: Any, inputs: Sequence[Flow]) -> list[Flow]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Flow:
        if isinstance(atom, core.Literal) and not np.any(atom.val):
            return Flow.ZERO
        unknown = Flow.SWITCH if atom.aval.dtype == bool else Flow.UNRELATED
        return unknown if isinstance(atom, core.Literal) else known.get(atom, unknown)

    for equation in jaxpr.eqns:
        results = _through(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


class Trace:
    """A function of no arguments, traced and not run. Each attribute is a tree like its result.

    Attributes:
      flows: the `Flow` of each array.
      names: a number for each array, which is the same where the same array is returned again.
        It is -1 for an array that the function itself also reads.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)()
        self._jaxpr, treedef = closed.jaxpr, jax.tree.structure(shapes)
        read = {id(atom) for equation in self._jaxpr.eqns for atom in equation.invars}
        self.flows = jax.tree.unflatten(treedef, _follow(self._jaxpr, []))
        names = [-1 if id(x) in read else id(x) for x in self._jaxpr.outvars]
        self.names = jax.tree.unflatten(treedef, names)

    def takes_a_float16_norm(self) -> bool:
        roots = (x.outvars[0].aval for x in _equations(self._jaxpr) if x.primitive.name == "sqrt")
        return any((root.dtype, root.shape) == (np.float16, ()) for root in roots)


def try_to_trace(function: Callable[[], Any]) -> Trace | None:
    try:
        return Trace(function)
    except Exception:  # it may need concrete values; if it is at fault, the real call will raise
        return None
