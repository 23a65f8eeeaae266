"""X·Xᵀ for float32 X, multiplied as TF32 and summed in float32, for Mosaic GPU on Hopper. Only the
tiles on and below the diagonal are computed."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from kernels_pallas.elementwise.mosaic import plgpu

TILE = 128  # rows of X in a tile
DEPTH = 32  # columns of X in one step of the sum: 128 bytes, the width of a swizzle
_STAGES = 4


def _lower_tiles(x: jax.Array, interpret: bool) -> jax.Array:
    """The tiles of X·Xᵀ on and below the diagonal. The others are left unwritten."""
    rows, columns = x.shape
    swizzled = (plgpu.TilingTransform((8, DEPTH)), plgpu.SwizzleTransform(4 * DEPTH))

    def halfstep_gram(x_ref: Any, out_ref: Any, staging: Any) -> None:
        i, j = lax.axis_index("row"), lax.axis_index("column")

        def tile_rows(index: jax.Array) -> Any:
            # A tile stays until the product after its own has been issued.
            return plgpu.BlockSpec(
                (TILE, DEPTH), lambda step: (index, step), transforms=swizzled, delay_release=1
            )

        def sum_products(total: Any) -> jax.Array:
            def add(_: Any, left: Any, right: Any) -> None:
                plgpu.wgmma(total, left, right.transpose((1, 0)))
                plgpu.wgmma_wait(1)

            plgpu.emit_pipeline(
                add,
                grid=(columns // DEPTH,),
                in_specs=[tile_rows(i), tile_rows(j)],
                max_concurrent_steps=_STAGES,
            )(x_ref, x_ref)
            return total[...]

        @pl.when(j <= i)
        def compute_tile() -> None:
            staging[...] = pl.run_scoped(sum_products, plgpu.ACC((TILE, TILE), jnp.float32))
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(
                staging, out_ref.at[pl.ds(i * TILE, TILE), pl.ds(j * TILE, TILE)]
            )
            plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        halfstep_gram,
        out_type=jax.ShapeDtypeStruct((rows, rows), jnp.float32),
        scratch_types=[plgpu.SMEM((TILE, TILE), jnp.float32, transforms=swizzled)],
        grid=(rows // TILE, rows // TILE),
        grid_names=("row", "column"),
        kernel_name="halfstep_gram",
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(x)


@jax.jit(static_argnums=1)
def gram(x: jax.Array, interpret: bool) -> jax.Array:
    rows, columns = x.shape
    padded = jnp.pad(x, ((0, -rows % TILE), (0, -columns % DEPTH)))
    lower = _lower_tiles(padded, interpret)[:rows, :rows]
    return jnp.where(jnp.tri(rows, dtype=bool), lower, lower.T)
