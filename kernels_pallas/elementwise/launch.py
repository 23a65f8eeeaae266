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

from kernels_pallas.elementwise import xla
from kernels_pallas.elementwise.block import Kernel
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.indexing import is_huge, shard_gaps
from kernels_pallas.elementwise.noise import Key
from kernels_pallas.elementwise.operands import Operands, Results, dtypes_of

SIZE_LIMIT = 2**31 - 1
"""Kernels address elements with int32, and an overflow would compile silently."""

_MOST_ELEMENTS = 2**27  # in a shared launch, whose gradients must be in memory together


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Which Pallas compiler runs a kernel, and with what shape."""

    compiler: Literal["mosaic", "triton"]
    interpret: bool = False
    # Elements per program: a multiple of 128 threads times 8. Larger was no faster on an H200.
    block: int = 1024
    # A launch costs as much as stepping a million elements, so leaves of one size share it.
    leaves: int = 8

    def most_leaves(self, size: int) -> int:
        return min(max(_MOST_ELEMENTS // size, 1), self.leaves)

    def run_blocks(self, kernel: Kernel, *arrays: Any) -> tuple[Results, ...]:
        """Takes the scalars, flattened keys, each leaf's row of those, and the flat leaves. Runs
        their whole blocks, and leaves the rest unwritten."""
        # Imported here because each compiler exists in only some versions of JAX.
        compiler = importlib.import_module(f"kernels_pallas.elementwise.{self.compiler}")
        return compiler.run_blocks(kernel, self.block, self.interpret, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_alike(
    launcher: Launcher,
    kernel: Kernel,
    scalars: jax.Array,
    keys: jax.Array,
    rows: jax.Array,
    leaves: tuple[Operands, ...],
) -> Sequence[Results]:
    """Runs a kernel on flat leaves of one size, each with its row of `keys`.

    The kernel looks a key up because slicing it out would cost a launch, and `rows` is an
    operand so that launches of one shape share a compiled kernel.
    """
    size = leaves[0].source.size
    covered = size - size % launcher.block

    def run_tail(leaf: int, operands: Operands) -> Results:
        key = Key.from_array(keys[rows[leaf]])
        index = kernel.indices(key, lax.iota(jnp.uint32, size - covered) + np.uint32(covered))
        return xla.run_at(kernel.body, scalars, key, index, operands.part(covered))

    def add_tail(leaf: int, results: Results) -> Results:
        # Reading the tail from the kernel's results leaves it the only user of its operands.
        current = leaves[leaf]._replace(moments=results.moments)
        if kernel.body.overwrites_weight:
            current = current._replace(weight=results.value)
        tails = lax.optimization_barrier(run_tail(leaf, current))
        return jax.tree.map(
            lambda x, tail: lax.dynamic_update_slice(x, tail, (len(x) - len(tail),)), results, tails
        )

    if covered == 0:
        return [run_tail(*pair) for pair in enumerate(leaves)]
    blocked = tuple(leaf.in_groups() if leaf.scales else leaf for leaf in leaves)
    results = launcher.run_blocks(kernel, scalars, keys.reshape(-1), rows, blocked)
    results = jax.tree.map(jnp.ravel, results)
    if covered == size:
        return results
    # XLA might otherwise fuse the kernel with the writing of a tail that is made from its results.
    return [add_tail(*pair) for pair in enumerate(lax.optimization_barrier(results))]


def run(
    launcher: Launcher,
    bodies: Sequence[Step],
    wholes: Sequence[xla.Shape],
    scalars: jax.Array,
    keys: jax.Array,
    leaves: Sequence[Operands],
) -> list[Results]:
    """Runs `bodies[i]` with `keys[i]` on `leaves[i]`: arrays of shape `wholes[i]`, or shards."""
    alike: dict[Any, list[int]] = collections.defaultdict(list)
    results: dict[int, Results] = {}
    for row, (body, whole, leaf) in enumerate(zip(bodies, wholes, leaves, strict=True)):
        if leaf.source.size > SIZE_LIMIT:  # only here is a shard's size known
            results[row] = xla.run(body, whole, scalars, keys[row], leaf)
        else:
            kernel = Kernel(body, shard_gaps(leaf.source.shape, whole), is_huge(whole))
            alike[kernel, leaf.source.size, dtypes_of(leaf)].append(row)
    for (kernel, size, _), members in alike.items():
        most = launcher.most_leaves(size)
        for start in range(0, len(members), most):
            rows = members[start : start + most]
            flat = tuple(leaves[row].map(jnp.ravel) for row in rows)
            # Built from scalars, as `custom_partitioning` takes no constant array.
            arrays = scalars, keys, jnp.stack(list(map(jnp.int32, rows))), flat
            results.update(zip(rows, _run_alike(launcher, kernel, *arrays), strict=True))
    return [
        jax.tree.map(lambda x, like: x.reshape(like.shape), results[row], leaf.kept)
        for row, leaf in enumerate(leaves)
    ]
