"""The GPU kernels against XLA, torch and a copy, over leaf sizes and block shapes."""

import concurrent.futures
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from bench._contenders import copy, count, torch_adamw
from bench._options import Options
from bench._table import Row, Table
from bench._timing import Contender, Timing, on_gpu, race
from jax_opt._backends import dispatch
from jax_opt._backends.pallas import Pallas
from jax_opt._backends.selection import ONLY_XLA, Selection, device_kind, select
from jax_opt._backends.xla import Xla
from jax_opt._core.stepping import leaf_keys
from kernels_pallas.elementwise.body import SharedScalars, Step
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.rules.adam import Adam

# (leaves, shape): enough leaves to overflow the cache, where compile time allows.
_SIZES = [
    (16, (256, 256)),
    (16, (1024, 1024)),
    (8, (1025, 1027)),
    (4, (2049, 2051)),
    (8, (2048, 2048)),
    (1, (50257, 1023)),
    (1, (16384, 16384)),
]
_BODY = Step(Adam("decoupled"))
_SCALARS = np.array(
    [*SharedScalars(1e-3, 1e-6), *Adam.Scalars(0.9, 0.1, 0.999, 0.001, 1, 1e-8)], np.float32
)


def _selections() -> dict[str, Selection]:
    """XLA, the usual launch, and launches that differ from it in one way."""
    usual = Pallas.open(device_kind(), automatic=False).launcher
    launchers = {
        usual.compiler: usual,
        "blocks of 2048": dataclasses.replace(usual, block=2048),
        "a launch a leaf": dataclasses.replace(usual, leaves=1),
    }
    if importlib.util.find_spec("jax.experimental.pallas.triton"):
        launchers["triton"] = dataclasses.replace(usual, compiler="triton")
    pallas = {name: Selection((Pallas(each), Xla())) for name, each in launchers.items()}
    return {"xla": ONLY_XLA, **pallas}


def _lower(selection: Selection, leaves: int, shape: tuple[int, ...], steps: int) -> Any:
    """Several steps in one program, so that Python's dispatch stays out of the time."""

    def step(count: jax.Array, carry: Any) -> Any:
        scalars, arrays = carry
        keys = leaf_keys(np.zeros(2, np.uint32), count, np.arange(leaves))
        results = dispatch.run(selection, [_BODY] * leaves, scalars, keys, arrays)
        return scalars, [
            Operands(old.source, *new) for old, new in zip(arrays, results, strict=True)
        ]

    x = jax.ShapeDtypeStruct(shape, "bfloat16")
    arrays = [Operands(x, x, (x, x))] * leaves
    loop = jax.jit(lambda carry: jax.lax.fori_loop(0, steps, step, carry), donate_argnums=0)
    return loop.lower((_SCALARS, arrays))


def _contender(compiled: concurrent.futures.Future[Any], carry: list[Any]) -> Contender:
    def advance() -> None:
        carry[0] = compiled.result()(carry[0])

    return Contender(advance, lambda: jax.block_until_ready(carry))


def run(options: Options) -> Iterator[Table]:
    if not (on_gpu() or options.small):
        yield Table("GPU kernels", [{"note": "cannot run: no GPU"}])
        return
    sizes, steps = ([(1, (33, 64))], 1) if options.small else (_SIZES, 5)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = [
            {
                name: pool.submit(_lower(c, *size, steps).compile)
                for name, c in _selections().items()
            }
            for size in sizes
        ]
    table: list[Row] = []
    copied, auto = 2**16 if options.small else 2**32, select("auto", device_kind())
    for (leaves, shape), compiled in zip(sizes, programs, strict=True):
        x = jax.random.normal(jax.random.key(0, impl="rbg"), shape, "bfloat16")
        leaf = Operands(x, x, (x, x))
        carry = [(jax.numpy.array(_SCALARS), [leaf.map(lambda x: x * 1) for _ in range(leaves)])]
        makers: dict[str, Callable[[], Contender]] = {
            "copy": partial(copy, copied),
            "torch fused": partial(torch_adamw, [shape] * leaves, "bfloat16", fused=True),
            **{name: partial(_contender, program, carry) for name, program in compiled.items()},
        }
        step_bytes = 14 * count([shape] * leaves)
        traffic = {"copy": copied, "torch fused": step_bytes}
        row: Row = {"name": f"{leaves} x {shape}"}
        for name, result in race(makers, rounds=5).items():
            moved = traffic.get(name, steps * step_bytes)
            row[name] = moved / result.seconds / 1e9 if isinstance(result, Timing) else result
        table.append({**row, "auto takes": auto.backend_for(_BODY, leaf).name})
    yield Table("bf16 AdamW kernels: GB/s at 14 bytes a parameter", table)
