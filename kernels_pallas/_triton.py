"""The elementwise kernel for Triton: for jax before 0.11.2, and cards that Mosaic lacks."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kernels_pallas._block import Refs, run_block
from kernels_pallas._bodies import Arrays, Body
from kernels_pallas._indexing import Gaps
from kernels_pallas._launch import Launch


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
    shared = (scalars, keys, rows)

    def kernel(scalars: Any, keys: Any, rows: Any, inputs: Any, *written: Any) -> None:
        lanes = lax.broadcasted_iota(jnp.int32, (block,), 0)
        refs = Refs(scalars, keys, rows, inputs, written)
        run_block(body, gaps, refs, pl.program_id(0), lanes, operator.getitem)

    manual = jax.typeof(scalars).manual_axis_type  # which shard_map demands of a kernel
    shapes = tuple(
        jax.ShapeDtypeStruct((size,), out.dtype, manual_axis_type=manual) for out in outputs
    )
    return pl.pallas_call(
        kernel,
        out_shape=(shapes,) * len(leaves),
        grid=(len(leaves) * (size // block),),
        input_output_aliases={
            len(shared) + n * len(leaf) + output.overwrites: n * len(outputs) + i
            for n, leaf in enumerate(leaves)
            for i, output in enumerate(outputs)
            if output.overwrites is not None
        },
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
        interpret=launch.interpret,
        name="halfstep_elementwise",
    )(*shared, leaves)
