"""One AdamW step on large tensors, beside torch's fused AdamW and optax."""

from collections.abc import Iterator
from functools import partial

import optax

import jax_opt
from bench._contenders import copy, count, jax_step, torch_adamw
from bench._options import Options
from bench._table import Table
from bench._timing import race, rows

BF16 = "bfloat16"


def run(options: Options) -> Iterator[Table]:
    shapes = [(64, 64) if options.small else (2048, 2048)] * 8
    adamw = partial(jax_opt.sr_adamw, 1e-3)
    guarded = adamw(max_grad_norm=1.0, skip_nonfinite=True)
    results = race(
        {
            "copy of 14 bytes a parameter": partial(copy, 14 * count(shapes)),
            "torch fused bf16": partial(torch_adamw, shapes, BF16, fused=True),
            "optax fp32": partial(jax_step, optax.adamw(1e-3), shapes, "float32", fused=False),
            "optax bf16": partial(jax_step, optax.adamw(1e-3), shapes, BF16, fused=False),
            "halfstep step bf16": partial(jax_step, adamw(), shapes, BF16),
            "halfstep step fp16": partial(jax_step, adamw(), shapes, "float16"),
            "halfstep step bf16, clip and skip": partial(jax_step, guarded, shapes, BF16),
            "halfstep step bf16, xla": partial(jax_step, adamw(backend="xla"), shapes, BF16),
            "halfstep update bf16": partial(jax_step, adamw(), shapes, BF16, fused=False),
        }
    )
    title = f"AdamW, {count(shapes):,} parameters; ratios to torch fused bf16"
    yield Table(title, rows(results, "torch fused bf16"))
