"""`jax_opt.step` through optax's wrappers, beside the bare optimizer."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import optax

import jax_opt
from bench._contenders import count, jax_step
from bench._options import Options
from bench._table import Table
from bench._timing import race, rows


def run(options: Options) -> Iterator[Table]:
    shapes = [(64, 64) if options.small else (2048, 2048)] * 8
    adamw = jax_opt.sr_adamw(1e-3)
    inject = optax.inject_hyperparams(jax_opt.sr_adamw, hyperparam_dtype=jnp.float32)
    recipes = {
        "max_grad_norm": jax_opt.sr_adamw(1e-3, max_grad_norm=1.0),
        "bare": adamw,
        "chain": optax.chain(adamw),
        "partition": optax.partition({0: adamw, 1: adamw}, [0, 1] * 4),
        "masked": optax.masked(adamw, [True] * 8),
        "inject_hyperparams": inject(1e-3),
        "nesterov, eps_root": jax_opt.sr_adamw(1e-3, nesterov=True, eps_root=1e-16),
        "after clip_by_global_norm": optax.chain(optax.clip_by_global_norm(1.0), adamw),
        "before scale": optax.chain(adamw, optax.scale(0.1)),
    }
    makers = {
        f"halfstep {name}": partial(jax_step, tx, shapes, "bfloat16")
        for name, tx in recipes.items()
    }
    makers["optax's clip_by_global_norm, applied"] = partial(
        jax_step, optax.clip_by_global_norm(1.0), shapes, "bfloat16", fused=False
    )
    title = f"AdamW in optax's wrappers, {count(shapes):,} parameters; ratios to the bare optimizer"
    yield Table(title, rows(race(makers, rounds=41), "halfstep bare"))
