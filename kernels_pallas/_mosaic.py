"""The elementwise kernel for Mosaic GPU (jax 0.11.2 and later, Hopper and Blackwell)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from kernels_pallas._bodies import Arrays, Body
from kernels_pallas._indexing import Gaps, spread
from kernels_pallas._launch import Launch
from kernels_pallas._noise import element_hash

plgpu: Any = mosaic_gpu  # types are checked against the oldest JAX, where this API differs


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
    # Eight elements a thread make 128-bit loads; the default layout makes 32-bit ones.
    layout = plgpu.Layout.WG_STRIDED((block,), vec_size=8)

    def halfstep_elementwise(scalars_ref: Any, keys_ref: Any, row_ref: Any, *refs: Any) -> None:
        start = lax.axis_index("block") * block
        window = pl.ds(start, block)
        values = tuple(
            plgpu.load(ref.at[window], layout=layout, optimized=False)
            for ref in refs[: len(inputs)]
        )
        position = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, (block,), 0), layout) + start
        key = keys_ref[2 * row_ref[0]], keys_ref[2 * row_ref[0] + 1]
        hashed = element_hash(key, spread(position.astype(jnp.uint32), gaps))
        results = body([scalars_ref[i] for i in range(scalars.size)], hashed, values)
        fresh_refs = iter(refs[len(inputs) :])
        for output, result in zip(outputs, results, strict=True):
            ref = next(fresh_refs) if output.overwrites is None else refs[output.overwrites]
            ref[window] = result

    kernel = plgpu.kernel(
        halfstep_elementwise,
        grid=(size // block,),
        grid_names=("block",),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if launch.interpret else None,
    )

    # `jax.new_ref` would leak an effect that custom_jvp and custom_vmap cannot discharge.
    @pl.run_state
    def write(refs: Any) -> None:
        operands = list(inputs)
        for output, ref in zip(outputs, refs, strict=True):
            if output.overwrites is None:
                operands.append(ref)
            else:
                operands[output.overwrites] = ref
        kernel(scalars, keys, row, *operands)

    return write(
        tuple(
            lax.empty((size,), out.dtype) if out.overwrites is None else inputs[out.overwrites]
            for out in outputs
        )
    )
