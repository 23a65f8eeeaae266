"""The GPU kernels against XLA and a copy, over leaf sizes and block shapes."""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from bench._contenders import copy, count
from bench._options import Options
from bench._table import Row, Table
from bench._timing import Contender, Timing, on_gpu, race
from jax_opt._backends import _dispatch
from jax_opt._backends._choice import Choice, choose, find_target
from jax_opt._elementwise import leaf_keys
from kernels_pallas._bodies import Step
from kernels_pallas._launch import Launch
from kernels_pallas._rules import Adam, Scalars

# (leaves, shape): enough leaves to overflow the cache, where compile time allows.
_SIZES = [
    (32, (128, 256)),
    (32, (512, 512)),
    (32, (1024, 1024)),
    (16, (1025, 1027)),
    (8, (2048, 2048)),
    (2, (4096, 4096)),
    (1, (50257, 1023)),
    (1, (16384, 16384)),
]
_SCALARS = np.array(Scalars(1e-3, 1e-6, 1, 1, 0.9, 0.1, 0.999, 0.001, 1, 1e-8), np.float32)


def _choices() -> dict[str, Choice]:
    launch = choose("pallas", find_target()).engine
    assert isinstance(launch, Launch)
    variants = [
        dataclasses.replace(launch, compiler=compiler, block=block)
        for compiler in dict.fromkeys([launch.compiler, "triton"])
        for block in (1024, 2048)
    ]
    return {
        "auto": choose("auto", find_target()),
        "xla": choose("xla", find_target()),
        **{f"{v.compiler} {v.block}": Choice(v, False) for v in variants},
    }


def _lower(choice: Choice, leaves: int, shape: tuple[int, ...], steps: int) -> Any:
    """Several steps in one program, so that Python's dispatch stays out of the time."""

    def step(count: jax.Array, carry: Any) -> Any:
        scalars, arrays = carry
        keys = leaf_keys(np.zeros(2, np.uint32), count, np.arange(leaves))
        results = _dispatch.run(choice, [Step(Adam(), "decoupled")] * leaves, scalars, keys, arrays)
        return scalars, [(old[0], *new) for old, new in zip(arrays, results, strict=True)]

    arrays = [(jax.ShapeDtypeStruct(shape, "bfloat16"),) * 4] * leaves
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
            {name: pool.submit(_lower(c, *size, steps).compile) for name, c in _choices().items()}
            for size in sizes
        ]
    table: list[Row] = []
    copied = 2**16 if options.small else 2**32
    for (leaves, shape), compiled in zip(sizes, programs, strict=True):
        x = jax.random.normal(jax.random.key(0, impl="rbg"), shape, "bfloat16")
        carry = [
            (jax.numpy.array(_SCALARS), [tuple(x * 1 for _ in range(4)) for _ in range(leaves)])
        ]
        makers: dict[str, Callable[[], Contender]] = {"copy": partial(copy, copied)}
        makers |= {name: partial(_contender, program, carry) for name, program in compiled.items()}
        row: Row = {"name": f"{leaves} x {shape}"}
        for name, result in race(makers, rounds=5).items():
            traffic = copied if name == "copy" else 14 * steps * count([shape] * leaves)
            row[name] = traffic / result.seconds / 1e9 if isinstance(result, Timing) else result
        table.append({**row, "auto / copy": row["auto"] / row["copy"]})
    yield Table("bf16 AdamW kernels: GB/s at 14 bytes a parameter", table)
