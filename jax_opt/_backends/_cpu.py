"""Calls the CPU kernel, from JAX or on raw memory. One call takes many leaves."""

import ctypes
import itertools
import typing
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_opt._backends import _build
from kernels_pallas._bodies import Arrays, Body, Decay, Round
from kernels_pallas._indexing import Gaps
from kernels_pallas._rules import Adam

DTYPES = tuple(
    jnp.dtype(name) for name in ("bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2")
)
_ROUND, _SGD, _NESTEROV, _ADAM = range(4)


def leaf_fields(body: Body, dtypes: Sequence[np.dtype]) -> list[int]:
    """The first fields of `Leaf` in cpu_kernel/bodies.h, for inputs of the given dtypes."""
    codes = [DTYPES.index(dtype) for dtype in dtypes]
    if isinstance(body, Round):
        return [_ROUND, 0, 1, 0, codes[0], DTYPES.index(body.dtype), 0]
    rule = _ADAM if isinstance(body.rule, Adam) else _NESTEROV if body.rule.nesterov else _SGD
    decay = typing.get_args(Decay).index(body.decay)
    return [rule, decay, len(codes) - 1, body.emits_update, codes[0], codes[1], codes[-1]]


def _describe(body: Body, gaps: Gaps, inputs: Arrays) -> list[int]:
    return [*leaf_fields(body, [x.dtype for x in inputs]), len(gaps), *itertools.chain(*gaps)]


def run(
    bodies: Sequence[Body],
    gaps: Sequence[Gaps],
    scalars: jax.Array,
    keys: jax.Array,
    leaves: Sequence[Arrays],
) -> list[Arrays]:
    """Runs each body on its leaf, in place."""
    operands = [scalars, keys]
    description: list[int] = []
    shapes: list[jax.ShapeDtypeStruct] = []
    aliases = {}
    for body, leaf_gaps, inputs in zip(bodies, gaps, leaves, strict=True):
        description += _describe(body, leaf_gaps, inputs)
        for output in body.outputs(inputs):
            if output.overwrites is not None:
                aliases[len(operands) + output.overwrites] = len(shapes)
            shapes.append(jax.ShapeDtypeStruct(inputs[0].shape, output.dtype))
        operands += inputs
    call = jax.ffi.ffi_call("halfstep_run", shapes, input_output_aliases=aliases)
    results = iter(call(*operands, description=np.array(description, np.int64)))
    return [
        tuple(next(results) for _ in body.outputs(inputs))
        for body, inputs in zip(bodies, leaves, strict=True)
    ]


def sum_squares(factor: jax.Array, grads: Sequence[jax.Array]) -> jax.Array:
    """The sum of (gradient * factor) ** 2 over all elements of all `grads`."""
    call = jax.ffi.ffi_call("halfstep_sum_squares", jax.ShapeDtypeStruct((), jnp.float32))
    return call(factor, *grads, dtypes=np.array([DTYPES.index(g.dtype) for g in grads], np.int64))


def step_at_addresses(
    fields: list[int],
    gaps: Gaps,
    scalars: np.ndarray,
    keys: np.ndarray,
    table: list[int],
    threads: int,
) -> None:
    """Steps in place. For each leaf, `table` has a size and then the addresses of its inputs."""
    description = np.array([*fields, len(gaps), *itertools.chain(*gaps)], np.int64)
    arrays = description, scalars, np.ascontiguousarray(keys), np.array(table, np.int64)
    counts = ctypes.c_int64(len(keys)), ctypes.c_int64(threads)
    _build.library().halfstep_step_at(*(x.ctypes for x in arrays), *counts)


def sum_squares_at_addresses(factor: float, table: list[list[int]], threads: int) -> float:
    """Like `sum_squares`. Each row of `table` is an index in `DTYPES`, a size and an address."""
    function, rows = _build.library().halfstep_sum_squares_at, np.array(table, np.int64)
    function.restype = ctypes.c_float
    counts = ctypes.c_int64(len(table)), ctypes.c_int64(threads)
    return function(ctypes.c_float(factor), rows.ctypes, *counts)
