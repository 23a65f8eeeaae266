"""The Gram kernel for Triton."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kernels_pallas.gram.tiles import DEPTH, TILE


def lower_tiles(x: jax.Array, interpret: bool) -> jax.Array:
    """The tiles of X·Xᵀ on and below the diagonal. The others are left unwritten."""
    rows, columns = x.shape

    def kernel(x_ref: Any, out_ref: Any) -> None:
        i, j = pl.program_id(0), pl.program_id(1)

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            left, right = (x_ref[pl.ds(n * TILE, TILE), pl.ds(step * DEPTH, DEPTH)] for n in (i, j))
            return total + jnp.dot(left, right.T, preferred_element_type=jnp.float32)

        @pl.when(j <= i)
        def compute_tile() -> None:
            zeros = jnp.zeros((TILE, TILE), jnp.float32)
            out_ref[...] = lax.fori_loop(0, columns // DEPTH, add, zeros)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(
            (rows, rows), jnp.float32, manual_axis_type=jax.typeof(x).manual_axis_type
        ),
        grid=(rows // TILE, rows // TILE),
        out_specs=pl.BlockSpec((TILE, TILE), lambda i, j: (i, j)),
        compiler_params=pltriton.CompilerParams(num_warps=8, num_stages=3),
        interpret=interpret,
        name="halfstep_gram",
    )(x)
