"""Holds a model's hidden matrices in 8 bits, and gives them back."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_opt._core import rows
from jax_opt._core.arguments import Mask
from jax_opt._core.leaves import Leaves
from jax_opt._core.moments import check_groups_are_whole
from jax_opt._core.quantized import DTYPE, decoded, is_quantized
from jax_opt._muon.roles import MatrixAxes, hidden_matrices
from kernels_pallas.formats import coded, weights
from kernels_pallas.formats.weights import WEIGHTS, QuantizedWeight


@jax.jit
def quantized(weight: jax.Array) -> QuantizedWeight:
    codes, scales = weights.nearest(coded.in_groups(weight.astype(jnp.float32)))
    scales = rows.placed_as_scales(scales.astype(coded.SCALE_DTYPE), weight)
    return QuantizedWeight(coded.out_of_groups(codes).astype(jnp.int8), scales)


def _is_dense(axes: MatrixAxes | None) -> bool:
    """Attention's matrices may have three axes. Convolutions in two dimensions have four."""
    return axes is not None and len(axes.inputs + axes.outputs) < 4


def quantize_weights(params: Any, mask: Mask = None) -> Any:
    """The same tree, with each hidden matrix held as int8 codes and a scale for every 64 in a row.

    Give the result to `tx.init` and `jax_opt.step`. Take gradients with respect to
    `dequantize_weights` of it, inside the same `jit`. `sr_adam`, `sr_adamw` and `sr_sgd` with
    momentum train such weights, and feed their rounding errors back.

    Args:
      params: bfloat16 weights.
      mask: a tree of booleans, or a function that makes one, which says what to quantize. By
        default it is the matrices and experts that `sr_muon(by_role=True)` would find, if they have
        at least 4,096 elements, in rows that are whole groups of 64.

    Example:
      >>> import jax, jax.numpy as jnp, jax_opt
      >>> params = jax_opt.quantize_weights({"kernel": jnp.ones((64, 64), jnp.bfloat16)})
      >>> tx, loss = jax_opt.sr_sgd(0.25, 0.9), lambda weights: weights["kernel"].sum()
      >>> grads = jax.grad(loss)(jax_opt.dequantize_weights(params))
      >>> params, state = jax_opt.step(tx, grads, tx.init(params), params)
      >>> float(jax_opt.dequantize_weights(params)["kernel"][0, 0])
      0.75
    """
    leaves = Leaves(params)
    if mask is None:
        pairs = zip(hidden_matrices(Leaves(dequantize_weights(params))), leaves.arrays, strict=True)
        chosen = tuple(_is_dense(axes) and WEIGHTS.takes(x.shape) for axes, x in pairs)
        if not any(chosen):
            raise ValueError(
                f"params has no hidden matrix that can be quantized: {weights.MISFIT}. If its "
                "name hides its role, choose it with mask."
            )
    else:
        chosen = leaves.select(mask)
    new = leaves.stored
    for row, weight in enumerate(leaves.arrays):
        if not chosen[row]:
            continue
        if not WEIGHTS.takes(weight.shape):
            raise ValueError(f"mask chooses {leaves.name(row)}, but {weights.MISFIT}")
        if weight.dtype != DTYPE:
            raise TypeError(f"{leaves.name(row)} is {weight.dtype}; cast it to bfloat16 first")
        check_groups_are_whole(leaves.name(row), weight)
        new[row] = quantized(weight)
    return leaves.unflatten(new, frozen=params)


def dequantize_weights(params: Any) -> Any:
    """The same tree, with exactly the values of each quantized weight in a bfloat16 array."""
    return jax.tree.map(decoded, params, is_leaf=is_quantized)
