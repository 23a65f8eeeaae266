"""The elementwise kernel for Pallas's Triton, where Mosaic lacks the card or the version of jax."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kernels_pallas.elementwise.block import Kernel, Refs, run_block
from kernels_pallas.elementwise.body import Operands, Results, aliases, result_dtypes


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
        lanes = lax.broadcasted_iota(jnp.int32, (block,), 0)
        refs = Refs(scalars, keys, rows, operands, results)
        run_block(kernel, refs, pl.program_id(0), lanes, operator.getitem)

    manual = jax.typeof(scalars).manual_axis_type  # which shard_map demands of a kernel
    shapes = result_dtypes(kernel.body, leaves[0]).map(
        lambda dtype: jax.ShapeDtypeStruct((size,), dtype, manual_axis_type=manual)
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
