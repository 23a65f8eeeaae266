"""Time, memory and compile time of a step, from a tenth of the usual size to ten times it."""

from collections.abc import Iterator
from functools import partial

import jax_opt
from bench._contenders import count, jax_step
from bench._options import Options
from bench._table import Table
from bench._timing import race, rows


def run(options: Options) -> Iterator[Table]:
    sizes = {
        f"halfstep, {count(shapes):,} parameters": shapes
        for shapes in ([(n, 8 if options.small else 2048)] * 8 for n in (205, 2048, 20480))
    }
    tx = jax_opt.sr_adamw(1e-3)
    results = race(
        {name: partial(jax_step, tx, shapes, "bfloat16") for name, shapes in sizes.items()}, 7
    )
    yield Table("bf16 AdamW by size; ratios to the usual size", rows(results, list(sizes)[1]))
