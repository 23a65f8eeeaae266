"""Each Triton kernel's machine instructions, registers and spills on Hopper. It needs no GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import triton

from bench import _cards
from bench._options import Options
from bench._table import Row, Table
from kernels_pallas.elementwise.body import COPY, Step
from kernels_pallas.elementwise.operands import Operands, Stored
from kernels_pallas.formats import error_byte
from kernels_pallas.formats.int8 import Int8
from kernels_pallas.formats.weights import WEIGHTS
from kernels_pallas.rules.adam import Adam
from kernels_pallas.rules.factored import factored
from kernels_pallas.rules.lion import Lion
from kernels_pallas.rules.rule import Rule
from kernels_pallas.rules.sgd import Sgd
from kernels_pallas.rules.sum import SUM_RULE
from torch_bridge._routes.triton import kernels, layout, source

_CARD = "sm_90"
_BF16, _F16, _F32 = map(jnp.dtype, ("bfloat16", "float16", "float32"))
_ADAMW = Adam("decoupled")
_FACTORED, _GRADIENT = factored(_ADAMW), Int8.of(SUM_RULE.buffers)
_RULES = {"AdamW": _ADAMW, "Lion": Lion("decoupled"), "SGD with momentum": Sgd("l2", True)}


def _plain(rule: Rule, weight: np.dtype = _BF16, moment: np.dtype = _BF16) -> Operands:
    return Operands(weight, weight, (moment,) * len(rule.buffers))


def _int8(rule: Rule) -> Operands:
    codes = tuple(codec.dtype for codec in Int8.of(rule.buffers).codecs)
    return Operands(_BF16, _BF16, tuple(Stored(x, _BF16) for x in codes))


def _packed(dtypes: Operands) -> Operands:
    return dtypes._replace(source=Stored(_GRADIENT.codecs[0].dtype, _BF16))


class _Kernel(NamedTuple):
    jitted: Any
    chunk: int = layout.STEP_CHUNK
    unrolled: int = 1
    many_registers: bool = False


def _step(
    rule: Rule, dtypes: Operands, gaps: int = 0, huge: bool = False, feedback: str | None = None
) -> _Kernel:
    format = Int8.of(rule.buffers) if Stored in map(type, dtypes.moments) else None
    of_source = _GRADIENT if type(dtypes.source) is Stored else None
    of_weight = WEIGHTS if type(dtypes.weight) is Stored else None
    formats: Any = {"format": format, "source_format": of_source, "weight_format": of_weight}
    body = Step(rule, rule.moves_weight, error_feedback=feedback, **formats)
    if feedback == "int8":
        dtypes = dtypes._replace(moments=(*dtypes.moments, error_byte.DTYPE))
    jitted = source.load(source.step_source(body, dtypes, huge, gaps))
    return _Kernel(jitted, many_registers=source.needs_many_registers(body, dtypes, huge, gaps))


_KERNELS: dict[str, Callable[[], _Kernel]] = {
    **{
        f"{name}, {state}": partial(_step, rule, dtypes(rule))
        for name, rule in _RULES.items()
        for state, dtypes in (("bf16", _plain), ("int8", _int8))
    },
    "AdamW, int8, factored, int8 weights": partial(
        _step,
        _FACTORED,
        _int8(_FACTORED)._replace(weight=Stored(np.dtype("int8"), _BF16), factors=(_F32, _F32)),
        feedback="momentum",
    ),
    **{
        f"AdamW, {state}, errors in {setting}": partial(
            _step, _ADAMW, dtypes(_ADAMW), feedback=setting
        )
        for state, dtypes in (("bf16", _plain), ("int8", _int8))
        for setting in ("momentum", "int8")
    },
    "AdamW, fp16": partial(_step, _ADAMW, _plain(_ADAMW, _F16)),
    "AdamW, fp32": partial(_step, _ADAMW, _plain(_ADAMW, _F32, _F32)),
    "AdamW, bf16, a shard with one gap": partial(_step, _ADAMW, _plain(_ADAMW), 1),
    "AdamW, bf16, a shard with two gaps": partial(_step, _ADAMW, _plain(_ADAMW), 2),
    "AdamW, bf16, two gaps in over 2³² elements": partial(_step, _ADAMW, _plain(_ADAMW), 2, True),
    "AdamW, int8, a shard with one gap": partial(_step, _ADAMW, _int8(_ADAMW), 1),
    "AdamW, int8, from an int8 gradient": partial(_step, _ADAMW, _packed(_int8(_ADAMW))),
    "The same, factored": partial(
        _step, _FACTORED, _packed(_int8(_FACTORED))._replace(factors=(_F32, _F32))
    ),
    "AdamW, bf16, factored": partial(
        _step, _FACTORED, _plain(_FACTORED)._replace(factors=(_F32, _F32))
    ),
    "Adding to an int8 gradient": partial(_step, SUM_RULE, _int8(SUM_RULE)),
    "Rounding fp32 to bf16": lambda: _Kernel(
        source.load(source.step_source(COPY, Operands(_F32, _BF16), False, 0))
    ),
    "The norm": lambda: _Kernel(kernels.halfstep_squares, layout.NORM_CHUNK, layout.NORM_UNROLLED),
}


def measure(name: str) -> Row:
    kernel = _KERNELS[name]()
    cubin = _cards.compiled(kernel.jitted, _CARD, kernel.many_registers)["cubin"]
    counts = _cards.instructions(cubin, kernel.chunk, kernel.unrolled)
    used = _cards.resources(cubin)
    return {
        "name": name,
        "instructions an element": counts.in_loop,
        "and of set-up": counts.outside_loops,
        "registers": used.registers,
        "spilled bytes": used.spilled_bytes,
    }


def run(options: Options) -> Iterator[Table]:
    rows = list(map(measure, [*_KERNELS][: 1 if options.small else None]))
    yield Table(f"The Triton kernels on {_CARD}, from triton {triton.__version__}", rows)
