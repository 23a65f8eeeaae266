"""Chooses how to go through a stack: in pieces of layers, by rows of experts, or in blocks."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_opt._matrix import experts
from jax_opt._matrix.layers import Stack
from jax_opt._matrix.loop import Arrays, Write, in_blocks, in_pieces
from jax_opt._matrix.method import Context, Method
from jax_opt._matrix.spreading import LayerSharder

_MOST_BLOCKS = 8


@jax.named_scope("halfstep_directions")
def run_stack(
    method: Method, context: Context, stack: Stack, arrays: Arrays, own: Any, write: Write
) -> tuple[dict[int, jax.Array], Any]:
    """Returns the new targets of its leaves, and the new `own`: state with an axis of layers."""
    rows = [row for row in stack.rows if row in arrays.targets]
    if not rows:
        return {}, own
    sharder = LayerSharder.of(([arrays.sharded.get(row) for row in rows], own), len(stack.layers))
    if stack.plan.layering.experts and (sharder.mesh is not None or jax.tree.leaves(own)):
        method, stack, sharder = experts.together(method, stack, sharder)
    are_long = all(layering.long_axis is not None for layering in stack.layerings.values())
    # Each such matrix is compiled by itself. Under a mesh, sharding has already made it small.
    if (
        are_long
        and len(stack.rows) <= 2
        and sharder.mesh is None
        and method.takes_blocks(stack.plan)
    ):
        views, layers = {}, [jax.tree.map(lambda x, i=i: x[i], own) for i in range(len(stack.rows))]
        for row in rows:
            i = stack.rows.index(row)
            blocks = min(stack.layerings[row].piece_count, _MOST_BLOCKS)
            views[row], layers[i] = in_blocks(
                method, context, stack, row, arrays, layers[i], write, blocks
            )
        own = jax.tree.map(lambda *each: jnp.stack(each), *layers)
    else:
        views, own = in_pieces(method, context, stack, sharder, arrays, own, write)
    return {
        row: jax.tree.map(stack.layerings[row].from_view, view) for row, view in views.items()
    }, own
