"""Writes and loads the Triton source of one body's kernel."""

import functools
import hashlib
import linecache
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from kernels_pallas.elementwise import printer
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.elementwise.printer import Language, Operation, Program, Value
from kernels_pallas.formats.coded import GROUP, Format
from torch_bridge._routes.table import Fields
from torch_bridge._routes.triton import layout

IMPORTS = """
import triton
import triton.language as tl
from torch_bridge._routes.triton.kernels import *
"""
_TEMPLATES = {
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "max": "larger({0}, {1})",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "select_n": "tl.where({0}, {2}, {1})",
    printer.LARGEST_OF_GROUP: "tl.max({0}, 1, keep_dims=True)",
}
# IEEE division and roots would make a fast card compute-bound, so elements get the approximate
# instructions, as they do from XLA and Mosaic. Scalars can afford to be exact.
_APPROXIMATE = {"div": "divide({0}, {1})", "sqrt": "tl.sqrt({0})"}
_EXACT = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}


def _is_bits(dtype: np.dtype) -> bool:
    """Floats of fewer than 32 bits are held as unsigned integers."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _type(dtype: np.dtype) -> str:
    name = f"uint{8 * dtype.itemsize}" if _is_bits(dtype) else dtype.name
    return "tl.int1" if name == "bool" else f"tl.{name}"


def _constant(value: Value) -> str:
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return f"tl.full((), {int(value.constant)}, {_type(value.dtype)})"
    # Given as a number, -0.0 would lose its sign.
    word = np.dtype(f"uint{8 * value.dtype.itemsize}")
    bits = f"tl.full((), {int(np.asarray(value.constant).view(word)):#x}, {_type(word)})"
    return bits if _is_bits(value.dtype) else f"{bits}.to({_type(value.dtype)}, bitcast=True)"


def _template(arithmetic: dict[str, str], operation: Operation) -> str:
    source, target = operation.operands[0].dtype, operation.result.dtype
    if operation.primitive == "bitcast_convert_type":
        return f"{{0}}.to({_type(target)}, bitcast=True)"
    if operation.primitive == "convert_element_type":
        if source == jnp.bfloat16:
            return "widen_bfloat16({0})"
        as_float = ".to(tl.float16, bitcast=True)" if source == jnp.float16 else ""
        return f"{{0}}{as_float}.to({_type(target)})"
    return (_TEMPLATES | arithmetic)[operation.primitive]


def _function(name: str, program: Program, arithmetic: dict[str, str]) -> str:
    template = functools.partial(_template, arithmetic)
    language = Language(_constant, template, lambda to, text: f"{to.name} = {text}")
    lines = [
        f"@triton.jit\ndef {name}({', '.join(x.name for x in program.inputs)}):",
        *language.statements(program),
        f"return {', '.join(map(language.text, program.outputs))},",
    ]
    return "\n    ".join(lines)


def _names(prefix: str, count: int) -> str:
    return "".join(f"{prefix}{i}, " for i in range(count))


def _matrix(dtypes: Operands) -> str:
    return "height, width, " if dtypes.factors else ""


def _block(body: Step, dtypes: Operands, huge: bool, gap_count: int) -> str:
    """`run_block`. Its context has the addresses, a factored matrix's sizes, the index of the
    chunk's first element, each gap with its divider, and the inputs that all elements share."""
    program = printer.trace_element(body, dtypes, huge)
    results, spans = dtypes.kept.flat, dtypes.spans
    shared = _names("shared", len(program.inputs) - len(dtypes.flat) - 1 - huge)
    gaps = "".join(f"gap{i}, divider{i}, " for i in range(gap_count))
    word, words = ("", "low(index), high(index)") if huge else ("low", "index")

    streamed = len(dtypes.flat) - len(dtypes.factors)

    def first(number: int, dtype: np.dtype) -> str:
        aligned = "SOURCE_ALIGNED" if number == 0 else "ALIGNED" if spans[number] < 2 else "False"
        return f"pointer(address{number}, {_type(dtype)}, {aligned})"

    def indices(span: int) -> Iterator[str]:
        yield f"positions = offsets(at, LANES, {span}) * {span}"
        yield f"index = {word}(origin) + positions"
        for i in range(gap_count):
            yield f"index += runs_ended(positions, divider{i}) * {word}(gap{i})"

    def factors() -> Iterator[str]:
        """A group of codes lies within one row, so its factors are looked up together."""
        yield from indices(span := GROUP if dtypes.scales else 1)
        rows, columns = (first(streamed + i, x) for i, x in enumerate(dtypes.factors))
        yield (
            f"old{streamed}, old{streamed + 1} = load_factors({rows}, {columns}, index, "
            f"{word}(height), {word}(width), positions, end, {span})"
        )

    lines = [
        f"{_names('address', len(spans))}{_matrix(dtypes)}origin, {gaps}{shared} = context",
        *(
            f"old{i} = load({first(i, dtype)}, at, end, LANES, {spans[i]})"
            for i, dtype in enumerate(dtypes.flat[:streamed])
        ),
        *(factors() if dtypes.factors else ()),
        *indices(1),
        f"{_names('new', len(results))} = "
        f"element({shared}{words}, {_names('old', len(dtypes.flat))})",
        *(
            f"store({first(i, dtype)}, new{i - 1}, at, end, LANES, {spans[i]})"
            for i, dtype in enumerate(results, start=1)
            if i > 1 or body.writes_value
        ),
    ]
    statements = "\n    ".join(lines)
    return f"""{IMPORTS}
{_function("element", program, _APPROXIMATE)}

@triton.jit
def run_block(
    context, at, end, LANES: tl.constexpr, SOURCE_ALIGNED: tl.constexpr, ALIGNED: tl.constexpr
):
    {statements}
"""


def step_source(body: Step, dtypes: Operands, huge: bool, gap_count: int) -> str:
    operands, numbers = len(dtypes.flat), len(body.hyperparameters) + 1
    names = [*Fields._fields, *(f"address{i}" for i in range(operands))]
    names += ["matrices", "height", "width"] if dtypes.factors else []
    kept = [i for i, span in enumerate(dtypes.spans) if i and span < 2]
    names += [f"{name}{i}" for i in range(gap_count) for name in ("run", "gap")]
    words, gaps = layout.GroupWords(), range(gap_count)
    lines = [
        "fields, count, start = find_chunk(table, STEP_CHUNK)",
        *(f"{name} = tl.load(fields + {i} * count)" for i, name in enumerate(names)),
        f"record = table + HEADER + {1 + len(names)} * count"
        f" + group * {layout.group_words(numbers) // 2}",
        "words = record.to(tl.pointer_type(tl.uint32))",
        *(
            f"number{i} = tl.load(words + {words.numbers + i}).to(tl.float32, bitcast=True)"
            for i in range(numbers)
        ),
        "number0 = load_or(tl.load(record), number0)",
        f"number{numbers - 1} *= load_or(tl.load(table + FACTOR), tl.full((), 1, tl.float32))",
        "steps = load_or(steps * tl.load(table + COUNTS_ARE_ADDRESSES), steps)",
        "recent_rate = load_or(recent_rate * tl.load(table + COUNTS_ARE_ADDRESSES), "
        "recent_rate.to(tl.float64, bitcast=True).to(tl.float32))"
        if body.error_feedback == "momentum"
        else "recent_rate = number0",
        f"{_names('derived', body.scalar_count + 2)} = prepare({_names('number', numbers)}"
        f"tl.load(words + {words.seed}), tl.load(words + {words.seed + 1}), "
        "low(steps), high(steps), low(position), recent_rate)",
        f"origin += start{''.join(f' + start // run{i} * gap{i}' for i in gaps)}",
        *(
            f"address{i} += start // {span} * {dtype.itemsize}"
            for i, (dtype, span) in enumerate(zip(dtypes.flat, dtypes.spans, strict=True))
            if span
        ),
        f"context = ({_names('address', operands)}{_matrix(dtypes)}origin, "
        f"{''.join(f'gap{i}, run_divider(start, run{i}), ' for i in gaps)}"
        f"{_names('derived', body.scalar_count + 2)})",
        "size = tl.minimum(size - start, STEP_CHUNK).to(tl.int32)",
        "if is_active(table):",
        f"    walk(run_block, context, size, address0, {' | '.join(f'address{i}' for i in kept)})",
    ]
    statements = "\n    ".join(lines)
    return f"""{_block(body, dtypes, huge, gap_count)}
{_function("prepare", printer.trace_preparation(body), _EXACT)}

@triton.jit
def halfstep_kernel(table):
    {statements}
"""


def squares_source(format: Format) -> str:
    """The source of the norm's kernel for gradients in this format."""
    return f"""{IMPORTS}
{_function("decode", printer.trace_decoding(format), _APPROXIMATE)}

@triton.jit
def halfstep_kernel(table, totals):
    sum_coded_squares(decode, table, totals, {_type(format.codecs[0].dtype)})
"""


def lines_source(dtype: np.dtype, format: Format | None) -> str:
    """The source of the kernel that sums such gradients' squares along rows and columns."""
    return f"""{IMPORTS}from torch_bridge._routes.triton.factor_kernels import sum_tiles
{_function("square", printer.trace_counted_square(dtype, format), _APPROXIMATE)}

@triton.jit
def halfstep_kernel(table, partial):
    sum_tiles(square, table, partial, {_type(dtype)})
"""


def factors_source() -> str:
    return f"""{IMPORTS}from torch_bridge._routes.triton.factor_kernels import update_factors
{_function("averaged", printer.trace_factors(), _EXACT)}

@triton.jit
def halfstep_kernel(table, sums):
    update_factors(averaged, table, sums)
"""


def needs_many_registers(body: Step, dtypes: Operands, huge: bool, gap_count: int) -> bool:
    return huge or gap_count > 1 or bool(dtypes.factors) or body.error_feedback == "int8"


def compiler_options(warp_size: int, is_amd: bool, many_registers: bool) -> dict[str, Any]:
    options = {
        "num_warps": layout.BLOCK // layout.THREAD_SHARE // warp_size,
        "enable_fp_fusion": False,
    }
    # Given no budget of registers, NVIDIA's assembler sometimes spills a little to get by with 64.
    return options if is_amd else options | {"maxnreg": 128 if many_registers else 80}


@functools.cache
def load(source: str) -> Any:
    """The kernel. Triton reads a function's text through `inspect`, which looks in `linecache`."""
    name = f"halfstep_triton_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    path, module = f"{name}.py", types.ModuleType(name)
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    sys.modules[name] = module
    exec(compile(source, path, "exec"), module.__dict__)
    return module.halfstep_kernel
