"""Decodes the quantized weights in a tree of parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from kernels_pallas.formats import coded
from kernels_pallas.formats.weights import WEIGHTS, QuantizedWeight

DTYPE = jnp.dtype(jnp.bfloat16)


def is_quantized(node: Any) -> bool:
    return type(node) is QuantizedWeight


@jax.jit
def _decoded(weight: QuantizedWeight) -> jax.Array:
    (values,) = WEIGHTS.decode([coded.in_groups(weight.codes)], [weight.scales[..., None]])
    return coded.out_of_groups(values).astype(DTYPE)


def decoded(node: Any) -> Any:
    """Any other node is returned as it is. Under `jit`, a result that is not used costs nothing."""
    if not is_quantized(node):
        return node
    if isinstance(node.codes, optax.MaskedNode):
        return node.codes
    if (node.codes.dtype, node.scales.dtype) != (jnp.int8, coded.SCALE_DTYPE):
        raise TypeError(
            f"a quantized weight has {node.codes.dtype} codes and {node.scales.dtype} scales; call "
            "dequantize_weights before casting or changing the parameters"
        )
    if isinstance(node.codes, jax.ShapeDtypeStruct):
        return node.codes.update(dtype=DTYPE)
    return _decoded(node)
