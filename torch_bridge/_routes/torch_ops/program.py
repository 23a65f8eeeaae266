"""Traces a function once for each kind of arguments, and runs the torch calls that come of it."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax.extend import core

from kernels_pallas.elementwise.printer import traced
from torch_bridge._routes.torch_ops import primitives
from torch_bridge._routes.torch_ops.graph import Graph, Node, Schedule, from_numpy, storage_dtype
from torch_bridge._tensors import jax_dtype

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_IDENTITIES = ("copy", "stop_gradient", "optimization_barrier")

Rewrite = Callable[[Graph, list[Node]], None]
"""Changes a graph's calls, and keeps the values of the results that it is given."""


class Argument(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    on_host: bool


def _platform(device: torch.device) -> str:
    """JAX's name for it. Devices without a quick bfloat16 product take a CPU's branches. The meta
    device takes a GPU's, so that a GPU's work can be counted on it."""
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return "cuda" if has_bfloat16 or device.type == "meta" else "cpu"


class _Translation:
    """Calls are inlined and loops unrolled."""

    def __init__(self, device: torch.device, as_the_cpu_kernel: bool) -> None:
        self.graph = Graph(device)
        exact = as_the_cpu_kernel and device.type == "cpu"
        self._lowerings = primitives.LOWERINGS | (primitives.AS_THE_CPU_KERNEL if exact else {})

    def inline(self, closed: Any, inputs: Sequence[Node]) -> list[Node]:
        nodes = dict(zip(closed.jaxpr.invars, inputs, strict=True))
        for variable, value in zip(closed.jaxpr.constvars, closed.consts, strict=True):
            nodes[variable] = self.graph.constant(np.asarray(value, variable.aval.dtype))

        def read(atom: Any) -> Node:
            dtype = atom.aval.dtype
            if isinstance(atom, core.Literal):
                return self.graph.constant(np.asarray(atom.val, dtype))
            return nodes[atom]

        for equation in closed.jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            results = [results] if isinstance(results, Node) else results
            nodes.update(zip(equation.outvars, results, strict=True))
        return list(map(read, closed.jaxpr.outvars))

    def _equation(self, equation: Any, operands: list[Node]) -> Node | Sequence[Node]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.inline(params[_CALLS[name]], operands)
        if name in _IDENTITIES:
            return operands
        if name == "platform_index":
            platform = _platform(self.graph.device)
            fits = [names is None or platform in names for names in params["platforms"]]
            return self.graph.constant(np.int32(fits.index(True)))
        if name == "cond":
            follow = self.inline if "branches_platforms" in params else self._turn
            return follow(params["branches"][self._known(operands[0])], operands[1:])
        if name == "while":
            return self._while(params, operands)
        if name == "scan":
            return self._scan(equation, operands)
        if name not in self._lowerings:
            raise NotImplementedError(f"halfstep has no form of {name} in torch's operations")
        return self._lowerings[name](self.graph, equation, *operands)

    @staticmethod
    def _known(condition: Node) -> int:
        if condition.constant is None:
            raise NotImplementedError("a branch on data would make the host wait; use jnp.where")
        return int(condition.constant)

    def _turn(self, closed: Any, inputs: Sequence[Node]) -> list[Node]:
        """Inlines a branch or one turn of a loop. Its values are not reused by later calls, which
        would keep them all alive while a method works through a large matrix block by block."""
        before = dict(self.graph.known)
        results = self.inline(closed, inputs)
        self.graph.known = before
        return results

    def _while(self, params: Any, operands: list[Node]) -> list[Node]:
        first, second = np.cumsum([params["cond_nconsts"], params["body_nconsts"]])
        carry = operands[second:]
        while self._known(*self.inline(params["cond_jaxpr"], operands[:first] + carry)):
            carry = self._turn(params["body_jaxpr"], operands[first:second] + carry)
        return carry

    def _scan(self, equation: Any, operands: list[Node]) -> list[Node]:
        body, graph = equation.params["jaxpr"], self.graph
        # Versions of JAX name these counts differently. What is scanned has an axis more outside.
        scanned, collected = (
            sum(x.aval.ndim > y.ndim for x, y in zip(outer, inner, strict=True))
            for outer, inner in (
                (equation.invars, body.in_avals),
                (equation.outvars, body.out_avals),
            )
        )
        if collected or equation.params["reverse"]:
            raise NotImplementedError("halfstep unrolls only forward loops that return their carry")
        end = len(operands) - scanned
        fixed, carry = (
            operands[: end - len(equation.outvars)],
            operands[end - len(equation.outvars) : end],
        )
        pairs = zip(operands[end:], equation.invars[end:], strict=True)
        rows = [primitives.unstacked(graph, graph.expanded(x, y.aval.shape)) for x, y in pairs]
        for turn in range(equation.params["length"]):
            carry = self._turn(body, [*fixed, *carry, *(each[turn] for each in rows)])
        return carry


@functools.lru_cache(maxsize=1024)
def _program(
    function: Callable[..., Any],
    static: Hashable,
    structure: Any,
    arguments: tuple[Argument, ...],
    device: torch.device,
    as_the_cpu_kernel: bool,
    rewrite: Rewrite | None,
    matmul_precision: str | None,  # which the trace reads for itself
) -> tuple[Schedule, Any]:
    like = structure.unflatten(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments)
    closed, results = traced(functools.partial(function, static), *like)
    translation = _Translation(device, as_the_cpu_kernel)
    graph = translation.graph
    inputs = [Node(x.shape, storage_dtype(x.dtype), x.on_host) for x in arguments]
    pairs = zip(translation.inline(closed, inputs), closed.out_avals, strict=True)
    outputs = [graph.expanded(graph.on_device(x), aval.shape) for x, aval in pairs]
    if rewrite:
        rewrite(graph, outputs)
    return Schedule(graph, inputs, outputs), jax.tree.structure(results)


def run(
    function: Callable[..., Any],
    static: Hashable,
    device: torch.device,
    *trees: Any,
    as_the_cpu_kernel: bool = False,
    rewrite: Rewrite | None = None,
) -> Any:
    """`function(static, *trees)`, whose leaves are tensors on `device` or NumPy's arrays.

    No argument is changed, but a result may be a view of one. Unsigned results come as signed
    ones. With `as_the_cpu_kernel`, a CPU pays some further operations to give that kernel's bits.
    """
    leaves, structure = jax.tree.flatten(trees)
    arguments = tuple(
        Argument(tuple(x.shape), jax_dtype(x.dtype), False)
        if isinstance(x, torch.Tensor)
        else Argument(x.shape, x.dtype, True)
        for x in leaves
    )
    precision = jax.default_matmul_precision.value
    has_autocast = torch.amp.is_autocast_available(device.type)
    with torch.autocast(device.type, enabled=False) if has_autocast else contextlib.nullcontext():
        schedule, results = _program(
            function, static, structure, arguments, device, as_the_cpu_kernel, rewrite, precision
        )
        tensors = [x if isinstance(x, torch.Tensor) else from_numpy(x) for x in leaves]
        return results.unflatten(schedule(tensors))
