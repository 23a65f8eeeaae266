"""JAX's primitives in torch. They keep to what every kind of device has, and so to 32-bit floats
unless a tensor has 64."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from jax import lax
from torch import Tensor

from torch_bridge._matmul import reduced_precision_reduction
from torch_bridge._routes.torch_ops.graph import HOST, Graph, Node, stays_on_host, storage_dtype

Lowering = Callable[..., Node | Sequence[Node]]
"""Adds one primitive's torch calls to a graph, given the graph, the traced equation and a node for
each operand."""

_Lowering = TypeVar("_Lowering", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}

# A device's kernels take a scalar of the host as the second operand of these.
_ARITHMETIC = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shift_left": torch.bitwise_left_shift,
    "shift_right_arithmetic": torch.bitwise_right_shift,
}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")
_OTHERS = {
    "max": torch.maximum,
    "min": torch.minimum,
    "not": torch.bitwise_not,
    "erf_inv": torch.erfinv,
    **{
        x: getattr(torch, x) for x in ("neg", "abs", "sqrt", "rsqrt", "square", "pow", "exp", "log")
    },
    **{x: getattr(torch, x) for x in ("log1p", "expm1", "tanh", "sign")},
}
_SUBNORMAL = float(np.nextafter(np.finfo(np.float32).tiny, np.float32(0)))


def _lowers(*names: str) -> Callable[[_Lowering], _Lowering]:
    def register(lowering: _Lowering) -> _Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def _shape(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape


def _whole(graph: Graph, equation: Any, operands: Sequence[Node]) -> list[Node]:
    """Expands the operands to the shapes that they were traced with."""
    return [
        graph.expanded(x, y.aval.shape) for x, y in zip(operands, equation.invars, strict=False)
    ]


def _is_unsigned(equation: Any) -> bool:
    return equation.invars[0].aval.dtype in (np.uint16, np.uint32)


def _pointwise(graph: Graph, function: Any, *operands: Node, dtype: Any = None) -> Node:
    return graph.call(
        function,
        operands,
        np.broadcast_shapes(*(x.shape for x in operands)),
        dtype or operands[-1].dtype,
        overwritable=len(operands),
        takes_host_scalar=function in _ARITHMETIC.values(),
    )


def _cast(graph: Graph, x: Node, dtype: torch.dtype) -> Node:
    if x.dtype == dtype:
        return x
    if (x.dtype, dtype) == (torch.float32, torch.bfloat16):
        # A matrix and its transpose then share one copy.
        if x.function in (Tensor.reshape, Tensor.permute):
            return graph.view(x.function, _cast(graph, x.inputs[0], dtype), x.shape, *x.options)
        if x.function is Tensor.to and x.inputs[0].dtype == dtype:
            return x.inputs[0]
        if x.function is _matmul and x.inputs[0].dtype == dtype:
            return graph.call(_matmul_in_bfloat16, x.inputs, x.shape, dtype)
    return graph.call(Tensor.to, [x], x.shape, dtype, dtype)


def _widened(graph: Graph, x: Node) -> Node:
    """The value of an unsigned integer, in a signed one of twice the bits."""
    wide = np.dtype(f"int{16 * x.dtype.itemsize}")
    mask = graph.constant(wide.type(256**x.dtype.itemsize - 1))
    return _pointwise(graph, torch.bitwise_and, _cast(graph, x, mask.dtype), mask)


def _by_value(graph: Graph, equation: Any, operands: Sequence[Node]) -> Sequence[Node]:
    """Widens unsigned operands, for operations that would take their highest bit for a sign."""
    return [_widened(graph, x) for x in operands] if _is_unsigned(equation) else operands


def _truncating_quotient(x: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.div(x, y, rounding_mode="trunc", out=out)


@_lowers(*_ARITHMETIC, *_OTHERS)
def _elementwise(graph: Graph, equation: Any, *operands: Node) -> Node:
    name, dtype = equation.primitive.name, operands[0].dtype
    function = _ARITHMETIC.get(name) or _OTHERS[name]
    if name == "div" and not dtype.is_floating_point:
        function = _truncating_quotient
    if name in _COMMUTATIVE and operands[0].on_host and not operands[0].shape:
        operands = operands[::-1]
    values = _by_value(graph, equation, operands) if name in ("div", "max", "min") else operands
    return _cast(graph, _pointwise(graph, function, *values), dtype)


def _flushed(x: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.copysign(torch.hardshrink(x, _SUBNORMAL), x, out=out)


def _as_the_cpu_kernel(graph: Graph, equation: Any, *operands: Node) -> Node:
    """Matches the CPU kernel, which flushes subnormals to zero and has an exact root where torch's
    may be 1 ulp off."""
    if operands[0].dtype != torch.float32:
        return _elementwise(graph, equation, *operands)
    if equation.primitive.name == "sqrt":
        root = _pointwise(graph, torch.sqrt, _cast(graph, operands[0], torch.float64))
        return _cast(graph, root, torch.float32)
    return _pointwise(graph, _flushed, _elementwise(graph, equation, *operands))


AS_THE_CPU_KERNEL = dict.fromkeys(("add", "sub", "mul", "div", "sqrt"), _as_the_cpu_kernel)


@_lowers("eq", "ne", "lt", "le", "gt", "ge")
def _compare(graph: Graph, equation: Any, *operands: Node) -> Node:
    function = getattr(torch, equation.primitive.name)
    return _pointwise(graph, function, *_by_value(graph, equation, operands), dtype=torch.bool)


@_lowers("shift_right_logical")
def _shift_right_logical(graph: Graph, equation: Any, x: Node, count: Node) -> Node:
    do = functools.partial(_pointwise, graph)
    shifted = do(torch.bitwise_right_shift, x, count)
    if x.dtype == torch.uint8:
        return shifted
    # The shift has filled the top with copies of the highest bit.
    signed = np.dtype(f"int{8 * x.dtype.itemsize}").type
    sign, one = graph.constant(signed(np.iinfo(signed).min)), graph.constant(signed(1))
    copies = do(torch.bitwise_left_shift, do(torch.bitwise_right_shift, sign, count), one)
    return do(torch.bitwise_and, shifted, do(torch.bitwise_not, copies))


@_lowers("integer_pow")
def _integer_pow(graph: Graph, equation: Any, x: Node) -> Node:
    if equation.params["y"] == 2:
        return _pointwise(graph, torch.square, x)
    return graph.call(torch.pow, [x], x.shape, x.dtype, equation.params["y"], overwritable=1)


@_lowers("select_n")
def _select(graph: Graph, equation: Any, condition: Node, if_false: Node, if_true: Node) -> Node:
    if condition.constant is not None and not condition.shape:
        return if_true if condition.constant else if_false
    return _pointwise(graph, torch.where, condition, if_true, if_false)


@_lowers("convert_element_type")
def _convert(graph: Graph, equation: Any, x: Node) -> Node:
    dtype = storage_dtype(equation.outvars[0].aval.dtype)
    if _is_unsigned(equation) and (dtype.is_floating_point or dtype.itemsize > x.dtype.itemsize):
        x = _widened(graph, x)
    return _cast(graph, x, dtype)


@_lowers("bitcast_convert_type")
def _bitcast(graph: Graph, equation: Any, x: Node) -> Node:
    dtype = storage_dtype(equation.outvars[0].aval.dtype)
    return x if x.dtype == dtype else graph.view(Tensor.view, x, x.shape, dtype, dtype=dtype)


# Shapes


def _reshaped(graph: Graph, x: Node, shape: tuple[int, ...]) -> Node:
    return x if x.shape == shape else graph.view(Tensor.reshape, x, shape, shape)


def _permuted(graph: Graph, x: Node, order: Sequence[int]) -> Node:
    if not x.shape or list(order) == sorted(order):
        return x
    return graph.view(Tensor.permute, x, [x.shape[i] for i in order], tuple(map(int, order)))


@_lowers("broadcast_in_dim")
def _broadcast(graph: Graph, equation: Any, x: Node) -> Node:
    sizes = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=False))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(_shape(equation))))
    return _reshaped(graph, x, shape if x.shape else ())


@_lowers("reshape", "squeeze")
def _reshape(graph: Graph, equation: Any, x: Node) -> Node:
    if not x.shape:
        return x
    (x,) = _whole(graph, equation, [x])
    order = equation.params["dimensions"] if equation.primitive.name == "reshape" else None
    return _reshaped(graph, _permuted(graph, x, order or ()), _shape(equation))


@_lowers("transpose")
def _transpose(graph: Graph, equation: Any, x: Node) -> Node:
    return _permuted(graph, x, equation.params["permutation"])


def _arange(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(length, dtype=dtype, device=device)


@_lowers("iota")
def _iota(graph: Graph, equation: Any) -> Node:
    shape, axis = _shape(equation), equation.params["dimension"]
    length, dtype = shape[axis], storage_dtype(equation.params["dtype"])
    device = HOST if stays_on_host([], [length]) else graph.device
    counting = graph.call(_arange, [], [length], dtype, length, dtype, device)
    return _reshaped(graph, counting, tuple(n if i == axis else 1 for i, n in enumerate(shape)))


def _slices(*bounds: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, *bounds))


def _part(x: Tensor, *bounds: Sequence[int]) -> Tensor:
    return x[_slices(*bounds)]


@_lowers("slice")
def _slice(graph: Graph, equation: Any, x: Node) -> Node:
    bounds = (equation.params[name] for name in ("start_indices", "limit_indices", "strides"))
    (x,) = _whole(graph, equation, [x])
    return graph.view(_part, x, _shape(equation), *(tuple(x) for x in bounds if x is not None))


def _window(whole: Sequence[int], sizes: Sequence[int], starts: Sequence[Node]) -> tuple[Any, Any]:
    """Loops are unrolled, so their counters are constants. JAX moves a window back inside."""
    if any(start.constant is None for start in starts):
        raise NotImplementedError("torch's operations cannot slice at a position that varies")
    wanted = [int(start.constant) for start in starts]  # type: ignore[arg-type]
    first = np.clip(wanted, 0, np.subtract(whole, sizes))
    return tuple(first.tolist()), tuple((first + sizes).tolist())


@_lowers("dynamic_slice")
def _dynamic_slice(graph: Graph, equation: Any, x: Node, *starts: Node) -> Node:
    (x,), shape = _whole(graph, equation, [x]), _shape(equation)
    return graph.view(_part, x, shape, *_window(x.shape, shape, starts))


def _with_part(x: Tensor, part: Tensor, *bounds: Sequence[int], out: Any = None) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format) if out is None else out
    out[_slices(*bounds)] = part
    return out


@_lowers("dynamic_update_slice")
def _update_slice(graph: Graph, equation: Any, x: Node, part: Node, *starts: Node) -> Node:
    x, part = _whole(graph, equation, [x, part])
    bounds = _window(x.shape, part.shape, starts)
    return graph.call(_with_part, [x, part], x.shape, x.dtype, *bounds, overwritable=1)


@_lowers("pad")
def _pad(graph: Graph, equation: Any, x: Node, filler: Node) -> Node:
    (x,), shape = _whole(graph, equation, [x]), _shape(equation)
    first, _, between = zip(*equation.params["padding_config"], strict=True)
    bounds = first, tuple(np.add(first, x.shape).tolist())
    assert not any(between)
    if x.shape == shape:
        return x
    return graph.call(_with_part, [graph.expanded(filler, shape), x], shape, x.dtype, *bounds)


def _join(*arguments: Any) -> Tensor:
    *parts, function, axis = arguments
    return function(parts, axis)


def unstacked(graph: Graph, x: Node, axis: int = 0) -> list[Node]:
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [graph.view(Tensor.select, x, shape, axis, i) for i in range(x.shape[axis])]


@_lowers("concatenate")
def _concatenate(graph: Graph, equation: Any, *parts: Node) -> Node:
    whole, axis = _whole(graph, equation, parts), equation.params["dimension"]
    return graph.call(_join, whole, _shape(equation), parts[0].dtype, torch.cat, axis)


@_lowers("stack")
def _stack(graph: Graph, equation: Any, *parts: Node) -> Node:
    whole, axis = _whole(graph, equation, parts), equation.params["axis"]
    return graph.call(_join, whole, _shape(equation), parts[0].dtype, torch.stack, axis)


@_lowers("unstack")
def _unstack(graph: Graph, equation: Any, x: Node) -> list[Node]:
    return unstacked(graph, _whole(graph, equation, [x])[0], equation.params["axis"])


# Sums


def _product_over(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return functools.reduce(torch.prod, sorted(axes, reverse=True), x)


_REDUCTIONS: dict[str, Any] = {
    "reduce_sum": torch.sum,
    "reduce_max": torch.amax,
    "reduce_min": torch.amin,
    "reduce_or": torch.any,
    "reduce_and": torch.all,
    "reduce_prod": _product_over,
}


@_lowers(*_REDUCTIONS)
def _reduce(graph: Graph, equation: Any, x: Node) -> Node:
    function, axes = _REDUCTIONS[equation.primitive.name], tuple(map(int, equation.params["axes"]))
    if not axes:  # torch would take that for all of them
        return x
    return graph.call(function, _whole(graph, equation, [x]), _shape(equation), x.dtype, axes)


def _matmul_in_bfloat16(a: Tensor, b: Tensor) -> Tensor:
    with reduced_precision_reduction(False):
        return torch.bmm(a, b)


def _matmul(a: Tensor, b: Tensor, allows_tf32: bool) -> Tensor:
    """The precision is the method's own, whatever the model's is."""
    if a.dtype == torch.bfloat16:
        return torch.bmm(a, b, out_dtype=torch.float32)
    is_gpu = a.is_cuda or a.is_meta
    backend: Any = torch.backends.cuda if is_gpu else torch.backends.mkldnn
    flags = backend.matmul
    before, wanted = flags.fp32_precision, "tf32" if allows_tf32 and is_gpu else "ieee"
    if wanted == ("ieee" if before == "none" else before):
        return torch.bmm(a, b)
    try:
        flags.fp32_precision = wanted
        return torch.bmm(a, b)
    finally:
        flags.fp32_precision = before


@_lowers("dot_general")
def _dot(graph: Graph, equation: Any, *operands: Node) -> Node:
    matrices = []
    for side, x in enumerate(_whole(graph, equation, operands)):
        summed, batch = (list(pair[side]) for pair in equation.params["dimension_numbers"])
        free = [axis for axis in range(len(x.shape)) if axis not in summed + batch]
        parts = (batch, free, summed) if side == 0 else (batch, summed, free)
        shape = tuple(math.prod(x.shape[axis] for axis in axes) for axes in parts)
        matrices.append(_reshaped(graph, _permuted(graph, x, [*itertools.chain(*parts)]), shape))
    (a, b), dtype = matrices, storage_dtype(equation.outvars[0].aval.dtype)
    allows_tf32 = lax.Precision.HIGHEST not in (equation.params["precision"] or ())
    product = graph.call(_matmul, matrices, (*a.shape[:2], b.shape[2]), dtype, allows_tf32)
    return _reshaped(graph, product, _shape(equation))
