"""X·Xᵀ for float32 X, multiplied as TF32 (as XLA does by default) and summed in float32."""

import functools
import importlib

import jax
import jax.numpy as jnp

from kernels_pallas.elementwise.launch import Launcher
from kernels_pallas.gram.tiles import DEPTH, TILE


@functools.partial(jax.jit, static_argnums=0)
def gram(launcher: Launcher, x: jax.Array) -> jax.Array:
    rows, columns = x.shape
    padded = jnp.pad(x, ((0, -rows % TILE), (0, -columns % DEPTH)))
    compiler = importlib.import_module(f"kernels_pallas.gram.{launcher.compiler}")
    lower = compiler.lower_tiles(padded, launcher.interpret)[:rows, :rows]
    return jnp.where(jnp.tri(rows, dtype=bool), lower, lower.T)
