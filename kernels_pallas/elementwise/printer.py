"""Writes a `jnp` function of scalars out in another language.

The function is traced into a list of operations, and a `Language` has a template for each. That
starts no JAX client and runs no program.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.noise import Key, cycled_count, element_hash, key_word
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.formats.coded import SCALE_DTYPE, Format
from kernels_pallas.rules import factored

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "shift_right_logical": ">>",
    "shift_right_arithmetic": ">>",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
"""The operations that C++ and Python spell alike."""

SPELLED_OUT = (
    "div",
    "neg",
    "abs",
    "sqrt",
    "max",
    "min",
    "select_n",
    "convert_element_type",
    "bitcast_convert_type",
)
"""The operations for which each language gives its own text."""

LARGEST_OF_GROUP = "largest_of_group"
"""The one operation that is not elementwise. Only a whole body with coded moments has it."""

_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_IDENTITIES = ("copy", "broadcast_in_dim", "stop_gradient")


class Unprintable(NotImplementedError):
    """The function uses an operation that kernels do not have."""


class Value(NamedTuple):
    """A variable, or a constant if it has no name."""

    dtype: np.dtype
    name: str = ""
    constant: Any = None
    is_input: bool = False


class Operation(NamedTuple):
    primitive: str
    operands: tuple[Value, ...]
    result: Value


class Program(NamedTuple):
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]


@jax.jit
def largest_of_group(x: jax.Array) -> jax.Array:
    """Stands for that operation in a trace, which knows it by this name."""
    return x


def _constant(value: Any, dtype: np.dtype) -> Value:
    if np.ndim(value):
        raise Unprintable("it uses a constant array")
    return Value(dtype, constant=np.asarray(value).astype(dtype)[()])


def _inline(closed: Any, inputs: Sequence[Value], operations: list[Operation]) -> list[Value]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
        known[variable] = _constant(value, variable.aval.dtype)

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, core.Literal)
        return _constant(atom.val, atom.aval.dtype) if is_literal else known[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, tuple(map(read, equation.invars))
        dtype = equation.outvars[0].aval.dtype
        if any(variable.aval.shape for variable in equation.outvars):
            raise Unprintable(f"its {name} is not elementwise")
        if name in _CALLS and equation.params.get("name") == LARGEST_OF_GROUP:
            name = LARGEST_OF_GROUP
        if name in _CALLS:
            results = _inline(equation.params[_CALLS[name]], operands, operations)
        elif name in _IDENTITIES or ("convert" in name and operands[0].dtype == dtype):
            results = list(operands)
        elif name == "convert_element_type" and not operands[0].name:
            results = [_constant(operands[0].constant, dtype)]
        elif name in INFIX or name in (*SPELLED_OUT, LARGEST_OF_GROUP):
            results = [Value(dtype, f"v{len(operations)}")]
            operations.append(Operation(name, operands, results[0]))
        else:
            raise Unprintable(f"it uses {name}")
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def traced(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Returns the function's jaxpr and the shapes of its results. The caller's mesh, precision and
    promotion settings are kept out of the trace."""
    with (
        jax.enable_x64(any(x.dtype == np.float64 for x in jax.tree.leaves(arguments))),
        jax.numpy_dtype_promotion("standard"),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
    ):
        return jax.make_jaxpr(function, return_shape=True)(*arguments)


def trace(function: Callable[..., Any], *dtypes: Any) -> Program:
    """`function` takes scalars in trees like `dtypes`. The program's lists are flat."""
    closed, _ = traced(function, *jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x), dtypes))
    inputs = [Value(aval.dtype, f"x{i}", is_input=True) for i, aval in enumerate(closed.in_avals)]
    operations: list[Operation] = []
    outputs = _inline(closed, inputs, operations)
    return Program(inputs, operations, outputs)


@dataclasses.dataclass(frozen=True)
class Language:
    """How a target language spells a program. The language's compiler must be told to make no
    FMAs, since a `Product` is printed as a plain multiplication."""

    constant: Callable[[Value], str]
    # A template with a field for each operand, for the operations in `SPELLED_OUT`.
    template: Callable[[Operation], str]
    statement: Callable[[Value, str], str]

    def text(self, value: Value) -> str:
        return value.name or self.constant(value)

    def spelling(self, operation: Operation) -> str:
        symbol = INFIX.get(operation.primitive)
        return f"{{0}} {symbol} {{1}}" if symbol else self.template(operation)

    def statements(self, program: Program) -> list[str]:
        return [
            self.statement(x.result, self.spelling(x).format(*map(self.text, x.operands)))
            for x in program.operations
        ]


@functools.cache
def trace_preparation(body: Step) -> Program:
    """What a kernel derives for each tensor before it steps the elements.

    The inputs are the body's hyperparameters, the gradients' factor, the two words of the seed and
    of the count, the tensor's position, and its recent rate.
    The outputs are the scalars and the key's two words.
    """

    def prepare(
        hyper: Any, grad_factor: Any, seed: Any, count: Index, position: Any, recent_rate: Any
    ) -> Any:
        named = dict(zip(body.hyperparameters, hyper, strict=True), recent_rate=recent_rate)
        scalars = body.scalars(named, cycled_count(count), grad_factor, 1.0, operator.mul)
        words = body.key_words(seed, count, position)
        return (
            [jnp.asarray(x, jnp.float32) for x in scalars],
            key_word(words, 0),
            key_word(words, 1),
        )

    number, word = jnp.float32, jnp.uint32
    hyper = [number] * len(body.hyperparameters)
    return trace(prepare, hyper, number, [word] * 2, Index(word, word), word, number)


def trace_element(body: Step, dtypes: Operands, huge: bool = False) -> Program:
    """The whole body, from stored values to stored values.

    The inputs are the scalars, the two words of the key, the element's index (two words if `huge`)
    and its operands.
    """

    def element(scalars: Any, key: Key, index: Index, stored: Operands) -> Any:
        hashed = element_hash(key, index)
        return body(
            scalars,
            hashed,
            index.low,
            stored,
            times=operator.mul,
            largest_of_group=largest_of_group,
        )

    word = jnp.uint32
    scalars = [jnp.float32] * body.scalar_count
    index = Index(word, word if huge else None)
    return trace(element, scalars, Key(word, word, None, None), index, dtypes)


def trace_decoding(format: Format) -> Program:
    """The inputs are a gradient's code and its scale."""
    return trace(format.decode, [format.codecs[0].dtype], [SCALE_DTYPE])


def trace_counted_square(dtype: np.dtype, format: Format | None) -> Program:
    """The inputs are the gradients' factor, an element as it is stored, and any scale of it."""

    def square(factor: Any, stored: Any, scales: Any) -> Any:
        (value,) = format.decode([stored], scales) if format else [stored.astype(jnp.float32)]
        return factored.counted_square(value * factor)

    return trace(square, jnp.float32, dtype, [SCALE_DTYPE] * bool(format))


@functools.cache
def trace_factors() -> Program:
    """`factored.averaged` for one row and one column. Its two means are not elementwise, so they
    are the last inputs, and the values of which they are the means are the first outputs."""

    def averaged(sums: Any, shares: Any, old: Any, b2: Any, means: Any) -> Any:
        terms: list[Any] = []

        def mean(x: Any) -> Any:
            terms.append(x)
            return means[len(terms) - 1]

        new = factored.averaged(sums, shares, old, b2, jnp, factored.Factors(mean, mean))
        return terms, new

    pair = factored.Factors(jnp.float32, jnp.float32)
    return trace(averaged, pair, pair, pair, jnp.float32, pair)


@functools.cache
def fits_a_kernel(body: Step, dtypes: Operands) -> bool:
    """Whether the body keeps to the operations that every kernel has."""
    try:
        trace_preparation(body)
        trace_element(body, dtypes)
    except Unprintable:
        return False
    return not body.has_links
