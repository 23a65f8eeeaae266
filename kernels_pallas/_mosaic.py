"""The elementwise kernel for Mosaic GPU (jax 0.11.2 and later, Hopper and Blackwell)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from kernels_pallas._block import Refs, run_block
from kernels_pallas._bodies import Arrays, Body
from kernels_pallas._indexing import Gaps
from kernels_pallas._launch import Launch

plgpu: Any = mosaic_gpu  # types are checked against the oldest JAX, where this API differs


def run_blocks(
    launch: Launch,
    body: Body,
    gaps: Gaps,
    scalars: jax.Array,
    keys: jax.Array,
    rows: jax.Array,
    leaves: tuple[Arrays, ...],
) -> tuple[Arrays, ...]:
    """Runs `body` on the whole blocks of flat `leaves`, and leaves the rest unwritten."""
    block, size = launch.block, leaves[0][0].size
    outputs = body.outputs(leaves[0])
    overwritten = {output.overwrites: i for i, output in enumerate(outputs)}
    # Eight elements a thread make 128-bit loads; the default layout makes 32-bit ones.
    layout = plgpu.Layout.WG_STRIDED((block,), vec_size=8)

    def load(ref: Any, window: Any) -> jax.Array:
        return plgpu.load(ref.at[window], layout=layout, optimized=False)

    def halfstep_elementwise(scalars: Any, keys: Any, rows: Any, read: Any, written: Any) -> None:
        inputs = [
            [ours[overwritten[i]] if ref is None else ref for i, ref in enumerate(others)]
            for others, ours in zip(read, written, strict=True)
        ]
        lanes = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, (block,), 0), layout)
        refs = Refs(scalars, keys, rows, inputs, written)
        run_block(body, gaps, refs, lax.axis_index("program"), lanes, load)

    kernel = plgpu.kernel(
        halfstep_elementwise,
        grid=(len(leaves) * (size // block),),
        grid_names=("program",),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if launch.interpret else None,
    )
    only_read = [[None if i in overwritten else x for i, x in enumerate(leaf)] for leaf in leaves]
    to_write = tuple(
        tuple(
            lax.empty((size,), out.dtype) if out.overwrites is None else leaf[out.overwrites]
            for out in outputs
        )
        for leaf in leaves
    )

    # `jax.new_ref` would leak an effect that custom_jvp and custom_vmap cannot discharge.
    @pl.run_state
    def write(refs: Any) -> None:
        kernel(scalars, keys, rows, only_read, refs)

    return write(to_write)
