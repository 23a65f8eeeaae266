"""The elementwise kernel for Triton: for jax before 0.11.2, and cards that Mosaic lacks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kernels_pallas._bodies import Arrays, Body
from kernels_pallas._indexing import Gaps, spread
from kernels_pallas._launch import Launch
from kernels_pallas._noise import element_hash


def run_blocks(
    launch: Launch,
    body: Body,
    gaps: Gaps,
    scalars: jax.Array,
    keys: jax.Array,
    row: jax.Array,
    inputs: Arrays,
) -> Arrays:
    """Runs `body` on the whole blocks of flat `inputs`, and leaves the rest unwritten."""
    block, size = launch.block, inputs[0].size
    outputs = body.outputs(inputs)
    shared = (scalars, keys, row)

    def kernel(scalars_ref: Any, keys_ref: Any, row_ref: Any, *refs: Any) -> None:
        start = pl.program_id(0) * block
        window = pl.ds(start, block)
        values = tuple(ref[window] for ref in refs[: len(inputs)])
        position = lax.broadcasted_iota(jnp.int32, (block,), 0) + start
        key = keys_ref[2 * row_ref[0]], keys_ref[2 * row_ref[0] + 1]
        hashed = element_hash(key, spread(position.astype(jnp.uint32), gaps))
        results = body([scalars_ref[i] for i in range(scalars.size)], hashed, values)
        for ref, result in zip(refs[len(inputs) :], results, strict=True):
            ref[window] = result

    return pl.pallas_call(
        kernel,
        out_shape=tuple(jax.ShapeDtypeStruct((size,), output.dtype) for output in outputs),
        grid=(size // block,),
        input_output_aliases={
            len(shared) + output.overwrites: i
            for i, output in enumerate(outputs)
            if output.overwrites is not None
        },
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
        interpret=launch.interpret,
        name="halfstep_elementwise",
    )(*shared, *inputs)
