"""The elementwise kernel for Pallas's Triton, where Mosaic lacks the card or the version of jax."""

import operator
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kernels_pallas.elementwise.block import Kernel, Refs, run_block
from kernels_pallas.elementwise.body import aliases
from kernels_pallas.elementwise.operands import Operands, Results


def run_blocks(
    kernel: Kernel,
    block: int,
    interpret: bool,
    scalars: jax.Array,
    keys: jax.Array,
    rows: jax.Array,
    leaves: tuple[Operands, ...],
) -> tuple[Results, ...]:
    size, shared = leaves[0].source.size, (scalars, keys, rows)

    def program(scalars: Any, keys: Any, rows: Any, operands: Any, *results: Any) -> None:
        refs = Refs(scalars, keys, rows, operands, results)
        run_block(kernel, refs, pl.program_id(0), block, operator.getitem, operator.setitem)

    manual = jax.typeof(scalars).manual_axis_type  # which shard_map demands of a kernel
    shapes = leaves[0].kept.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=manual)
    )
    return pl.pallas_call(
        program,
        out_shape=(shapes,) * len(leaves),
        grid=(len(leaves) * (size // block),),
        input_output_aliases=aliases([kernel.body] * len(leaves), leaves, first=len(shared)),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="halfstep_elementwise",
    )(*shared, leaves)
