"""Writes the C++ of one body's kernel: its operations, in loops, between its loads and stores."""

import collections
import dataclasses

import jax.numpy as jnp

from jax_opt._backends.cpu import stages
from jax_opt._backends.cpu.language import CPP, function, type_of
from jax_opt._backends.cpu.stages import Access, Loop, Scope
from kernels_pallas.elementwise import printer
from kernels_pallas.elementwise.body import SharedScalars, Step
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.elementwise.printer import LARGEST_OF_GROUP, Operation, Value

DTYPES = tuple(
    jnp.dtype(name)
    for name in ("bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2", "int8", "uint8")
)
"""The dtypes that the kernel takes, in the order of `Dtype` in vectors.h."""

_INDICES = "Indices{{uint32_t(index + at - begin)}}"


def _loads(body: Step, dtypes: Operands) -> list[Access]:
    """In the order of the inputs of `trace_element`."""
    arrays = [(i, span) for i, span in enumerate(dtypes.spans) if span]
    factors = "Twice(Splat(factors.shared))", "LoadFloats(kAlternates, factors.own + at - tile)"
    return [
        *(Access(f"Twice(Splat(leaf.scalars[{i}]))", Scope.ALL) for i in range(body.scalar_count)),
        *(Access(f"Each(leaf.key[{i}])", Scope.ALL) for i in range(2)),
        Access(_INDICES, Scope.ELEMENT),
        Access("Each(index >> 32)", Scope.ALL),
        *(Access(f"Read<{i}, {span}>(arrays[{i}], at)", Scope.of(span)) for i, span in arrays),
        *(Access(text, Scope.ELEMENT) for text in factors if dtypes.factors),
    ]


def _with_accesses(body: Step, dtypes: Operands) -> tuple[list[Operation], dict[str, Access]]:
    """The body's operations between its loads and stores, and by name what each of those does."""
    # A skipped step never reaches the loops.
    program = printer.trace_element(dataclasses.replace(body, skippable=False), dtypes, huge=True)
    accesses = dict(zip((x.name for x in program.inputs), _loads(body, dtypes), strict=True))
    operations = [*(Operation("load", (), x) for x in program.inputs), *program.operations]
    stored = program.inputs[-len(dtypes.flat) :]
    for i, new in list(enumerate(program.outputs, start=1))[not body.writes_value :]:
        target, span = f"arrays[{i}]" if i > 1 else "value", dtypes.spans[i]
        text = f"Write<{i}, {span}>({target}, at, (FloatPair){{0}})"
        accesses[f"stored{i}"] = Access(text, Scope.of(span))
        # The old value counts as an operand, so that it is read before it is overwritten.
        operations.append(Operation("store", (new, stored[i]), Value(new.dtype, f"stored{i}")))
    return operations, accesses


def _loops(body: Step, dtypes: Operands) -> tuple[str, str]:
    """The statements before the loop over tiles, and those inside it."""
    operations, accesses = _with_accesses(body, dtypes)
    homes = stages.schedule(operations, {name: x.scope for name, x in accesses.items()})
    lines: dict[Loop, list[str]] = collections.defaultdict(list)
    arrays: dict[str, str] = {}  # the type of each that carries a value to a later loop

    def text(value: Value, loop: Loop) -> str:
        home, name = homes.get(value.name, loop), value.name
        if name in accesses and accesses[name].text == _INDICES:  # which cost nothing to make again
            return _INDICES.format()
        if home == loop or home.scope is Scope.ALL:
            return CPP.text(value)
        place = f"all_{name}[{'i' if home.scope is Scope.ELEMENT else 'group'}]"
        if f"all_{name}" not in arrays:
            arrays[f"all_{name}"] = type_of(value)
            lines[home].append(f"{place} = {name};")
        # A group's two vectors are equal, and the compiler then works on only one.
        return place if home.scope is Scope.ELEMENT else f"Twice({place}.first)"

    for operation in (x for x in operations if x.result.name in homes):
        (primitive, operands, result), loop = operation, homes[operation.result.name]
        if primitive == LARGEST_OF_GROUP:
            before, texts = Loop(loop.stage - 1, Scope.ELEMENT), [f"peaks_{result.name}[group]"]
            arrays[f"peaks_{result.name}"] = "Floats"
            lines[before].append(f"KeepLargest({texts[0]}, {text(operands[0], before)}, !pair);")
        else:
            texts = [text(x, loop) for x in operands[: 1 if primitive == "store" else None]]
        access = accesses.get(result.name)
        expression = (access.text if access else CPP.spelling(operation)).format(*texts)
        is_store = primitive == "store"
        lines[loop].append(f"{expression};" if is_store else CPP.statement(result, expression))
    shared = lines.pop(Loop(0, Scope.ALL), [])
    lines[Loop(0, Scope.ELEMENT)].append("Prefetch(arrays, at);")
    tile = [f"{its_type} {name}[kTilePairs];" for name, its_type in arrays.items()]
    for loop in sorted(lines):
        tile += f"FOR_EACH_{loop.scope.name} {{", *lines[loop], "}"
    return "\n".join(shared), "\n".join(tile)


def step_source(body: Step, dtypes: Operands) -> str:
    shared, loops = _loops(body, dtypes)
    streamed = dtypes._replace(factors=()).flat
    alternates = all(dtype == jnp.bfloat16 or dtype.kind in "iu" for dtype in streamed)
    codes = ", ".join(f"Dtype({DTYPES.index(dtype)})" for dtype in dtypes.flat)
    decoder = ""
    if body.format and body.rule.buffers[0].is_gradient:
        decoder = function("Decode", printer.trace_decoding(body.format))
        decoder += "\n#define ADDS_TO_A_GRADIENT"
    return f"""#include "pairs.h"
namespace {{
constexpr Dtype kDtypes[] = {{{codes}}};
constexpr int kNumberCount = {len(body.hyperparameters) + 1}, kScalarCount = {body.scalar_count};
constexpr int kStreamCount = {dtypes.spans.count(1)}, kFactorCount = {len(dtypes.factors)};
constexpr int kActive = {SharedScalars._fields.index("active")};
constexpr bool kAlternates = {int(alternates)}, kIsCoded = {int(bool(dtypes.scales))};
constexpr bool kEmitsUpdate = {int(body.emits_update)}, kWritesValue = {int(body.writes_value)};
{function("Preparation", printer.trace_preparation(body))}
{decoder}
}}
#include "step.h"
namespace {{
void StepVectors(const Leaf& leaf, int64_t begin, int64_t end, uint64_t index) {{
BEGIN_STEP
{shared}
FOR_EACH_TILE {{
BEGIN_TILE
{loops}
}}}}}}
"""
