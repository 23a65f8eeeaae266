"""Writes the C++ of one step's kernel. Every printed value is a pair of `pairs.h`."""

import jax.numpy as jnp
import numpy as np

from kernels_pallas.elementwise import printer
from kernels_pallas.elementwise.body import SharedScalars, Step
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.elementwise.printer import Language, Operation, Program, Value

DTYPES = tuple(
    jnp.dtype(name)
    for name in ("bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2", "int8", "uint8")
)
"""The dtypes that the kernel takes, in the order of `Dtype` in vectors.h."""

_TYPES = {"float32": "FloatPair", "uint32": "WordPair", "int32": "IntPair", "bool": "IntPair"}
_TEMPLATES = {
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "Abs({0})",
    "sqrt": "Sqrt({0})",
    # A NaN on either side wins, as in jnp. The second operand is often the same for all elements,
    # and then its test leaves the loop.
    "max": "Select({1} == {1}, Max({1}, {0}), {1})",
    "min": "Select({1} == {1}, Min({1}, {0}), {1})",
    "select_n": "Select({0}, {2}, {1})",
}


def _type(value: Value) -> str:
    return _TYPES[value.dtype.name]


def _constant(value: Value) -> str:
    # True has every bit set, as the result of comparing vectors does.
    is_flag = value.dtype == bool
    bits = 0xFFFFFFFF * int(value.constant) if is_flag else value.constant.view(np.uint32)
    return f"({_type(value)})Each({bits:#x}u)"


def _template(operation: Operation) -> str:
    if operation.primitive == "bitcast_convert_type":
        return f"({_type(operation.result)}){{0}}"
    if operation.primitive == "convert_element_type":
        if operation.result.dtype == bool:
            return f"{{0}} != ({_type(operation.operands[0])})Each(0)"
        sign = "-" if operation.operands[0].dtype == bool else ""
        return f"Convert<{_type(operation.result)}>({sign}{{0}})"
    constant = any(not x.name and x.constant == x.constant for x in operation.operands[1:])
    if operation.primitive in ("max", "min") and (constant or operation.result.dtype.kind == "i"):
        return f"{operation.primitive.title()}({{1}}, {{0}})"  # a NaN in second place is kept
    return _TEMPLATES[operation.primitive]


_CPP = Language(_constant, _template, lambda to, text: f"{_type(to)} {to.name} = {text};")


def _block(program: Program) -> str:
    """Inputs and outputs of every type travel as the bits of `FloatPair`."""
    lines = [
        *(_CPP.statement(x, f"({_type(x)})in[{i}]") for i, x in enumerate(program.inputs)),
        *_CPP.statements(program),
        *(f"out[{i}] = (FloatPair){_CPP.text(x)};" for i, x in enumerate(program.outputs)),
    ]
    return "\n  ".join(["{", *lines]) + "\n}"


def _function(name: str, program: Program) -> str:
    return f"INLINE void {name}(const FloatPair* in, FloatPair* out) {_block(program)}"


def _after_roots(program: Program) -> list[int]:
    """The place just after each of its square roots."""
    return [
        i + 1 for i, operation in enumerate(program.operations) if operation.primitive == "sqrt"
    ]


def _split(program: Program, cut: int, scalar_count: int) -> tuple[Program, Program]:
    """The operations before `cut`, and the rest. The rest takes the first `scalar_count` inputs,
    and then the outputs of the first part."""
    inputs, operations, outputs = program
    made = [*inputs[scalar_count:], *(operation.result for operation in operations[:cut])]
    needed = {x.name for x in outputs} | {x.name for y in operations[cut:] for x in y.operands}
    carried = [x for x in made if x.name in needed]
    rest = Program([*inputs[:scalar_count], *carried], operations[cut:], outputs)
    return Program(inputs, operations[:cut], carried), rest


def _by_moment(name: str, programs: list[Program]) -> str:
    cases = "\n".join(f"if (m == {m}) {_block(x)}" for m, x in enumerate(programs))
    return f"INLINE void {name}(int m, const FloatPair* in, FloatPair* out) {{\n{cases}\n}}"


def _codecs(body: Step) -> str:
    """What codes.h needs: each method of the codecs, as a function of the moment's number."""
    lines: list[str] = []
    if body.format:
        programs, order = list(map(printer.trace_codec, body.format.codecs)), body.format.order
        lines += "#define IS_CODED", f"constexpr int kOrder[] = {{{', '.join(map(str, order))}}};"
        for each in programs:
            cut = max(_after_roots(code := each["code"]), default=0)
            each["roots"], each["code"] = _split(code, cut, len(code.inputs))
        lines += [f"constexpr int kRootsCount = {max(len(x['roots'].outputs) for x in programs)};"]
        lines += (_by_moment(name.title(), [x[name] for x in programs]) for name in programs[0])
        lines += ["#define ADDS_TO_A_GRADIENT"] * body.rule.buffers[0].is_gradient
    if body.source_format:
        decode = printer.trace_codec(*body.source_format.codecs)["decode"]
        lines += "#define IS_SOURCE_CODED", _by_moment("DecodeSource", [decode])
    if body.weight_format:
        methods = printer.trace_codec(*body.weight_format.codecs).items()
        lines += ["#define IS_WEIGHT_CODED"]
        lines += (_by_moment(f"{name.title()}Weight", [x]) for name, x in methods)
    return "\n".join(lines)


def step_source(body: Step, dtypes: Operands) -> str:
    direction, descent = printer.trace_halves(body)
    cut = min(_after_roots(direction), default=len(direction.operations))
    to_root, from_root = _split(direction, cut, body.scalar_count)
    streamed = dtypes._replace(factors=()).flat
    alternates = all(dtype == jnp.bfloat16 or dtype.kind in "iu" for dtype in streamed)
    codes = ", ".join(f"Dtype({DTYPES.index(dtype)})" for dtype in dtypes.flat)
    return f"""#include "pairs.h"
namespace {{
constexpr Dtype kDtypes[] = {{{codes}}};
constexpr int kNumberCount = {len(body.hyperparameters) + 1}, kScalarCount = {body.scalar_count};
constexpr int kMomentCount = {len(dtypes.moments)}, kCarriedCount = {len(to_root.outputs)};
constexpr int kFactorCount = {len(dtypes.factors)}, kWeightScales = {len(dtypes.kept.flat) - 2};
constexpr int kActive = {SharedScalars._fields.index("active")};
constexpr bool kAlternates = {int(alternates)}, kCopies = {int(body.rule.copies)};
constexpr bool kEmitsUpdate = {int(body.emits_update)}, kWritesValue = {int(body.writes_value)};
{_function("Preparation", printer.trace_preparation(body))}
{_function("DirectionToRoot", to_root)}
{_function("DirectionFromRoot", from_root)}
{_function("Descent", descent)}
{_codecs(body)}
}}
#include "step.h"
"""
