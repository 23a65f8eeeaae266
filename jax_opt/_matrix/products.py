"""The precision of each matrix product. Left to a device, it would differ from one to the next.

`jax.default_matmul_precision("highest")` raises all of them to `in_float32`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Product = Callable[[jax.Array, jax.Array], jax.Array]


def _wants_the_highest() -> bool:
    return jax.default_matmul_precision.value in ("highest", "float32")


def in_float32(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def in_tf32(a: jax.Array, b: jax.Array) -> jax.Array:
    """TF32 on a GPU that has it, three passes of bfloat16 on a TPU, and otherwise float32."""
    return (
        in_float32(a, b) if _wants_the_highest() else jnp.matmul(a, b, precision=lax.Precision.HIGH)
    )


def _with_bfloat16_operands(a: jax.Array, b: jax.Array) -> jax.Array:
    narrow = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    sums = jnp.matmul(*narrow, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
    # Most results go into another product, which would round them anyway. Rounded at once, they
    # never pass through memory as float32.
    return sums.astype(jnp.bfloat16).astype(jnp.float32)


def in_bfloat16(a: jax.Array, b: jax.Array) -> jax.Array:
    """bfloat16 operands and result with float32 sums, but on a CPU, where those are no faster."""
    if _wants_the_highest() or a.dtype != jnp.float32:
        return in_float32(a, b)
    return lax.platform_dependent(a, b, cpu=in_tf32, default=_with_bfloat16_operands)


def for_momentum(is_narrow: bool) -> Product:
    """Rounding the operands adds about as much error as a 16-bit momentum already has."""
    return in_bfloat16 if is_narrow else in_tf32
