"""Runs a traced program in NumPy: a CPU's result, with no compiler and no JAX client."""

from typing import Any

import numpy as np

from kernels_pallas.elementwise.printer import LARGEST_OF_GROUP, Operation, Program, Value

_FUNCTIONS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right_logical": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "shift_right_arithmetic": np.right_shift,
    LARGEST_OF_GROUP: lambda x: x.max(axis=-1, keepdims=True),
    "select_n": lambda condition, if_false, if_true: np.where(condition, if_true, if_false),
}


def _apply(operation: Operation, *operands: np.ndarray) -> np.ndarray:
    dtype = operation.result.dtype
    match operation.primitive:
        case "convert_element_type":
            return operands[0].astype(dtype)
        case "bitcast_convert_type":
            return operands[0].view(dtype)
    return _FUNCTIONS[operation.primitive](*operands)


def evaluate(program: Program, *inputs: Any) -> list[np.ndarray]:
    """The inputs are numbers or arrays that broadcast together."""
    known = {
        x.name: np.asarray(value, x.dtype) for x, value in zip(program.inputs, inputs, strict=True)
    }

    def read(value: Value) -> np.ndarray:
        return np.asarray(known[value.name] if value.name else value.constant)

    with np.errstate(all="ignore"):
        for operation in program.operations:
            known[operation.result.name] = _apply(operation, *map(read, operation.operands))
    return list(map(read, program.outputs))
