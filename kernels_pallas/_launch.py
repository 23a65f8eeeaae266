"""Runs a body as a Pallas GPU kernel, in place: whole blocks there, the ragged tail in XLA.

Masking the tail inside the kernel would narrow every load from 128 bits to 16.
"""

import dataclasses
import functools
import importlib
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernels_pallas import _xla
from kernels_pallas._bodies import Arrays, Body
from kernels_pallas._indexing import Gaps, spread

SIZE_LIMIT = 2**31 - 1
"""Kernels address elements with int32, and an overflow would compile silently."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """Which Pallas compiler runs a kernel, and with what shape."""

    compiler: Literal["mosaic", "triton"]
    interpret: bool = False
    # Elements per program: a multiple of 128 threads times 8. Larger was no faster on an H200.
    block: int = 1024


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def run(
    launch: Launch,
    body: Body,
    gaps: Gaps,
    scalars: jax.Array,
    keys: jax.Array,
    row: jax.Array,
    inputs: Arrays,
) -> Arrays:
    """Runs `body` on one leaf, or one shard of it, with the key `keys[row[0]]`.

    The kernel looks its key up because slicing it out would cost a launch per leaf, and
    `row` is an operand so that leaves of one shape share a compiled kernel.
    """
    shape, size = inputs[0].shape, inputs[0].size
    flat = tuple(x.reshape(size) for x in inputs)
    covered = size - size % launch.block

    def run_tail(arrays: Arrays) -> Arrays:
        index = spread(lax.iota(jnp.uint32, size - covered) + np.uint32(covered), gaps)
        return _xla.run_at(body, scalars, keys[row[0]], index, tuple(x[covered:] for x in arrays))

    if covered == 0:
        return tuple(x.reshape(shape) for x in run_tail(flat))

    # Imported here because each compiler exists in only some versions of JAX.
    compiler = importlib.import_module(f"kernels_pallas._{launch.compiler}")
    results = compiler.run_blocks(launch, body, gaps, scalars, keys.reshape(-1), row, flat)
    if covered < size:
        # Reading the tail from the kernel's results leaves it the only user of its inputs.
        current = list(flat)
        for output, result in zip(body.outputs(inputs), results, strict=True):
            if output.overwrites is not None:
                current[output.overwrites] = result
        tails = lax.optimization_barrier(run_tail(tuple(current)))
        results = [
            lax.dynamic_update_slice(result, tail, (covered,))
            for result, tail in zip(results, tails, strict=True)
        ]
    return tuple(x.reshape(shape) for x in results)
