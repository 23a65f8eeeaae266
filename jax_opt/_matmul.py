"""Control of the precision in which 16-bit products are summed."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_opt._core.arguments import check_flag

# A user context is part of jit's cache key, so a change reaches functions already compiled.
_allow_narrow_sums = jax.make_user_context(default_value=False)


class _Float32Result(lax.DotAlgorithm):
    """Has JAX lower a product to one with a float32 result, and cast that.

    Asking for that result directly would make the cotangent float32, and with it the backward
    products. An algorithm is handed on to those instead. XLA is not told of it, since it would
    refuse the name on a card before Ampere.
    """

    def _convert_to_hlo_attr(self, *_: Any) -> Any:
        return None


@contextlib.contextmanager
def reduced_precision_reduction(allow: bool) -> Iterator[None]:
    """Says whether `dot_general` may sum 16-bit products in fewer than 32 bits.

    False, the default, guarantees float32 sums. True leaves the selection to XLA, and never
    forces narrow sums. It holds for this thread, and nests.
    """
    check_flag("allow", allow)
    with _allow_narrow_sums(bool(allow)):
        yield


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """`lax.dot_general`, governed by `reduced_precision_reduction`.

    Unless narrow sums are allowed, a product of two operands of 16 bits or fewer is summed in
    float32, whatever `precision` says, and so are its gradients. Other products are untouched.

    Example:
      >>> import flax.linen as nn, jax_opt
      >>> layer = nn.Dense(64, dot_general=jax_opt.dot_general)
    """
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    dot = functools.partial(
        lax.dot_general, dimension_numbers=dimension_numbers, out_sharding=out_sharding
    )
    narrow = all(
        jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 2 for x in (lhs, rhs)
    )
    if _allow_narrow_sums.value or not narrow:
        return dot(lhs, rhs, precision=precision, preferred_element_type=preferred_element_type)
    dtype = jax.eval_shape(
        functools.partial(dot, preferred_element_type=preferred_element_type), lhs, rhs
    ).dtype

    def widened(a: jax.Array, b: jax.Array) -> jax.Array:
        wide = dtype if dtype.itemsize > 4 else jnp.float32
        return dot(a, b, precision="highest", preferred_element_type=wide).astype(dtype)

    if lhs.dtype != rhs.dtype or lhs.dtype.itemsize != 2 or dtype.itemsize > 4:
        return widened(lhs, rhs)
    algorithm = _Float32Result(lhs.dtype, rhs.dtype, jnp.dtype("float32"))

    def in_16_bits(a: jax.Array, b: jax.Array) -> jax.Array:
        return dot(a, b, precision=algorithm, preferred_element_type=dtype)

    # A CPU takes no such algorithm, and widens its operands anyway.
    return lax.platform_dependent(lhs, rhs, cpu=widened, default=in_16_bits)
