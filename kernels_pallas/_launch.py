"""Runs a body as a Pallas GPU kernel, in place: whole blocks there, the ragged tail in XLA.

Masking the tail inside the kernel would narrow every load from 128 bits to 16.
"""

import collections
import dataclasses
import functools
import importlib
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernels_pallas import _xla
from kernels_pallas._bodies import Arrays, Body
from kernels_pallas._indexing import Gaps, spread

SIZE_LIMIT = 2**31 - 1
"""Kernels address elements with int32, and an overflow would compile silently."""

_MOST_ELEMENTS = 2**27  # in a shared launch, whose gradients must be in memory together


@dataclasses.dataclass(frozen=True)
class Launch:
    """Which Pallas compiler runs a kernel, and with what shape."""

    compiler: Literal["mosaic", "triton"]
    interpret: bool = False
    # Elements per program: a multiple of 128 threads times 8. Larger was no faster on an H200.
    block: int = 1024
    # A launch costs as much as stepping a million elements, so leaves of one size share it.
    leaves: int = 8

    def most_leaves(self, size: int) -> int:
        return min(max(_MOST_ELEMENTS // size, 1), self.leaves)

    def run_blocks(self, *args: Any) -> tuple[Arrays, ...]:
        # Imported here because each compiler exists in only some versions of JAX.
        return importlib.import_module(f"kernels_pallas._{self.compiler}").run_blocks(self, *args)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_alike(
    launch: Launch,
    body: Body,
    gaps: Gaps,
    scalars: jax.Array,
    keys: jax.Array,
    rows: jax.Array,
    leaves: tuple[Arrays, ...],
) -> Sequence[Arrays]:
    """Runs `body` on flat leaves of one size, each with its row of `keys`.

    The kernel looks a key up because slicing it out would cost a launch, and `rows` is an
    operand so that launches of one shape share a compiled kernel.
    """
    size = leaves[0][0].size
    covered = size - size % launch.block

    def run_tail(leaf: int, arrays: Arrays) -> Arrays:
        index = spread(lax.iota(jnp.uint32, size - covered) + np.uint32(covered), gaps)
        tails = tuple(x[covered:] for x in arrays)
        return _xla.run_at(body, scalars, keys[rows[leaf]], index, tails)

    def add_tail(leaf: int, results: Arrays) -> Arrays:
        # Reading the tail from the kernel's results leaves it the only user of its inputs.
        current = list(leaves[leaf])
        for output, result in zip(body.outputs(leaves[leaf]), results, strict=True):
            if output.overwrites is not None:
                current[output.overwrites] = result
        tails = lax.optimization_barrier(run_tail(leaf, tuple(current)))
        return tuple(
            lax.dynamic_update_slice(result, tail, (covered,))
            for result, tail in zip(results, tails, strict=True)
        )

    if covered == 0:
        return [run_tail(*pair) for pair in enumerate(leaves)]
    results = launch.run_blocks(body, gaps, scalars, keys.reshape(-1), rows, leaves)
    return results if covered == size else [add_tail(*pair) for pair in enumerate(results)]


def run(
    launch: Launch,
    bodies: Sequence[Body],
    gaps: Sequence[Gaps],
    scalars: jax.Array,
    keys: jax.Array,
    leaves: Sequence[Arrays],
) -> list[Arrays]:
    """Runs `bodies[i]` on `leaves[i]`, a whole leaf or a shard of it, with the key `keys[i]`."""
    alike: dict[Any, list[int]] = collections.defaultdict(list)
    for row, leaf in enumerate(leaves):
        alike[bodies[row], gaps[row], leaf[0].size, *(x.dtype for x in leaf)].append(row)
    results: dict[int, Arrays] = {}
    for (body, leaf_gaps, size, *_), members in alike.items():
        most = launch.most_leaves(size)
        for start in range(0, len(members), most):
            rows = members[start : start + most]
            flat = tuple(tuple(x.reshape(size) for x in leaves[row]) for row in rows)
            # Built from scalars, as `custom_partitioning` takes no constant array.
            args = scalars, keys, jnp.stack(list(map(jnp.int32, rows))), flat
            results.update(zip(rows, _run_alike(launch, body, leaf_gaps, *args), strict=True))
    return [tuple(x.reshape(leaf[0].shape) for x in results[i]) for i, leaf in enumerate(leaves)]
