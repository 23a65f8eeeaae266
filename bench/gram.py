"""The Gram kernel against XLA's product."""

from collections.abc import Callable, Iterator
from functools import partial

import jax

from bench._options import Options
from bench._table import Row, Table
from bench._timing import Contender, Timing, on_gpu, race
from jax_opt._backends import dispatch
from jax_opt._backends.selection import device_kind, select
from jax_opt._matrix import products

_SHAPES = [
    (16, 768, 768),
    (4, 1024, 4096),
    (1, 768, 50257),
    (1, 2048, 8192),
    (1, 4096, 4096),
    (1, 4096, 14336),
]


def _plain(x: jax.Array) -> jax.Array:
    return products.in_tf32(x, x.T)


def _contender(backend: str, x: jax.Array) -> Contender:
    product = jax.jit(jax.vmap(partial(dispatch.gram, select(backend, device_kind()), _plain)))
    result = [x]

    def advance() -> None:
        result[0] = product(x)

    return Contender(advance, lambda: jax.block_until_ready(result))


def run(options: Options) -> Iterator[Table]:
    if not (on_gpu() or options.small):
        yield Table("Gram kernel", [{"note": "cannot run: no GPU"}])
        return
    table: list[Row] = []
    for shape in [(1, 32, 32)] if options.small else _SHAPES:
        x = jax.random.normal(jax.random.key(0, impl="rbg"), shape)
        makers: dict[str, Callable[[], Contender]] = {
            name: partial(_contender, name, x) for name in ("xla", "pallas")
        }
        xla, pallas = race(makers, rounds=5).values()
        if not (isinstance(xla, Timing) and isinstance(pallas, Timing)):
            raise RuntimeError(f"xla: {xla}; pallas: {pallas}")
        times = {"xla ms": 1000 * xla.seconds, "pallas ms": 1000 * pallas.seconds}
        table.append({"name": str(shape), **times, "ratio": pallas.seconds / xla.seconds})
    yield Table("X·Xᵀ for float32 X of shape (batch, rows, columns); ratios to XLA", table)
