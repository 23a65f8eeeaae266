"""Spells a traced program in C++. Every value is a pair of `pairs.h`."""

import numpy as np

from kernels_pallas.elementwise.printer import LARGEST_OF_GROUP, Language, Operation, Program, Value

_FLOATS = ("float32", "bfloat16")  # the latter lies in the high half of its lane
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
    LARGEST_OF_GROUP: "LargestLane({0})",
}


def type_of(value: Value) -> str:
    """Floats that C++ cannot compute with are held as their bits, but a load widens float16."""
    if value.dtype.name in _FLOATS or (value.dtype == np.float16 and value.is_input):
        return "FloatPair"
    return "IntPair" if value.dtype.kind in "ib" else "WordPair"


def _constant(value: Value) -> str:
    # True has every bit set, as the result of comparing vectors does.
    bits = int(value.constant.view(f"uint{8 * value.dtype.itemsize}"))
    bits *= {"bool": 0xFFFFFFFF, "bfloat16": 2**16}.get(value.dtype.name, 1)
    return f"({type_of(value)})Each({bits:#x}u)"


def _template(operation: Operation) -> str:
    source, target = (x.dtype.name for x in (operation.operands[0], operation.result))
    if operation.primitive == "bitcast_convert_type":
        shift = " << Each(16)" * (target == "bfloat16") + " >> Each(16)" * (source == "bfloat16")
        return f"({type_of(operation.result)})((WordPair){{0}}{shift})"
    if operation.primitive == "convert_element_type" and source == "float16":
        return "{0}" if operation.operands[0].is_input else "WidenHalves({0})"
    if operation.primitive == "convert_element_type":
        if operation.result.dtype == bool:
            return f"{{0}} != ({type_of(operation.operands[0])})Each(0)"
        sign = "-" if operation.operands[0].dtype == bool else ""
        return f"Convert<{type_of(operation.result)}>({sign}{{0}})"
    constant = any(not x.name and x.constant == x.constant for x in operation.operands[1:])
    if operation.primitive in ("max", "min") and (constant or operation.result.dtype.kind == "i"):
        return f"{operation.primitive.title()}({{1}}, {{0}})"  # a NaN in second place is kept
    return _TEMPLATES[operation.primitive]


CPP = Language(_constant, _template, lambda to, text: f"auto {to.name} = {text};")


def function(name: str, program: Program) -> str:
    """Inputs and outputs of every type travel as the bits of `FloatPair`."""
    lines = [
        f"INLINE void {name}(const FloatPair* in, FloatPair* out) {{",
        *(CPP.statement(x, f"({type_of(x)})in[{i}]") for i, x in enumerate(program.inputs)),
        *CPP.statements(program),
        *(f"out[{i}] = (FloatPair){CPP.text(x)};" for i, x in enumerate(program.outputs)),
    ]
    return "\n  ".join(lines) + "\n}"
