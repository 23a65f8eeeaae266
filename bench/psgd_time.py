"""One PSGD step on two transformer blocks, beside the other implementations."""

from collections.abc import Iterator
from functools import partial

import jax

import jax_opt
from bench._contenders import Shapes, count, jax_step, torch_step
from bench._options import Options
from bench._table import Table
from bench._timing import Contender, race, rows

F32 = "float32"
_INTERVAL = 10  # psgd_kron's default


def blocks(width: int) -> Shapes:
    attention = [(width, 3 * width), (width, width)]
    return [*attention, (width, 4 * width), (4 * width, width), (width,), (width,)] * 2


def _nvidia(shapes: Shapes) -> Contender:
    from emerging_optimizers.psgd.psgd import PSGDPro

    return torch_step(PSGDPro, shapes, F32)


def _psgdax(shapes: Shapes, interval: int) -> Contender:
    import psgdax

    # On these shapes it has psgd_kron's factors: diagonal for vectors and the longer axis.
    tx = psgdax.kron(
        1e-3, preconditioner_update_probability=1 / interval, key=jax.random.PRNGKey(0)
    )
    return jax_step(tx, shapes, F32)


def _kron(shapes: Shapes, interval: int, dtype: str = F32) -> Contender:
    tx = jax_opt.psgd_kron(1e-3, precond_interval=interval, precond_ramp_steps=1)
    return jax_step(tx, shapes, dtype, warm_up=interval)


def run(options: Options) -> Iterator[Table]:
    shapes = [(8, 8)] if options.small else blocks(384)
    every_step = {
        "PSGDPro": partial(_nvidia, shapes),
        "halfstep psgd_pro": partial(jax_step, jax_opt.psgd_pro(), shapes, F32),
        "psgdax, fit every step": partial(_psgdax, shapes, 1),
        "halfstep psgd_kron, fit every step": partial(_kron, shapes, 1),
    }
    rare = {
        f"psgdax, fit 1 in {_INTERVAL}": partial(_psgdax, shapes, _INTERVAL),
        "halfstep psgd_kron": partial(_kron, shapes, _INTERVAL),
        "halfstep psgd_kron bf16": partial(_kron, shapes, _INTERVAL, "bfloat16"),
    }
    # A sample must span a whole interval, or the median would leave out the fits.
    results = race(every_step | rare, rounds=5, spans=dict.fromkeys(rare, _INTERVAL))
    yield Table(f"PSGD, {count(shapes):,} parameters; ratios to PSGDPro", rows(results, "PSGDPro"))

    many = [(8, 8)] * 3 if options.small else [(64, 64), (64, 256), (64,)] * 100
    results = race(
        {"halfstep psgd_kron": partial(jax_step, jax_opt.psgd_kron(1e-3), many, "bfloat16")},
        rounds=3,
    )
    yield Table(f"PSGD on {len(many)} leaves", rows(results, "halfstep psgd_kron"))
