"""X·Xᵀ on the tensor cores, computing only the tiles on and below the diagonal.

Inputs are float32, multiplied as TF32 (as XLA does by default) and summed in float32.
"""

import functools
import importlib

import jax
import jax.numpy as jnp

from kernels_pallas._launch import Launch

TILE = 128  # rows of X in a tile
DEPTH = 32  # columns of X in one step of the sum: 128 bytes, the width of a swizzle


@functools.partial(jax.jit, static_argnums=0)
def gram(launch: Launch, x: jax.Array) -> jax.Array:
    rows, columns = x.shape
    padded = jnp.pad(x, ((0, -rows % TILE), (0, -columns % DEPTH)))
    compiler = importlib.import_module(f"kernels_pallas._gram_{launch.compiler}")
    lower = compiler.lower_tiles(padded, launch.interpret)[:rows, :rows]
    return jnp.where(jnp.tri(rows, dtype=bool), lower, lower.T)
