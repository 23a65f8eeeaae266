"""Stochastic rounding of arrays."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_opt._backends.selection import Selection, device_kind, select
from jax_opt._core.arguments import check_backend, parse_dtype
from jax_opt._core.stepping import moved
from kernels_pallas.elementwise.body import COPY
from kernels_pallas.elementwise.noise import derive_key
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.formats.plain import DTYPES
from kernels_pallas.formats.rounding import NARROW_DTYPES, to_float32, widen


def round_leaves(
    selection: Selection, dtype: np.dtype, keys: jax.Array, arrays: Sequence[jax.Array]
) -> list[jax.Array]:
    """Rounds `arrays[i]` with `keys[i]`."""
    leaves = [Operands(to_float32(x), jnp.zeros_like(x, dtype)) for x in arrays]
    return moved(selection, COPY, keys, leaves, 0.0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def round_array(
    selection: Selection, dtype: np.dtype, out_dtype: np.dtype, x: jax.Array, words: jax.Array
) -> jax.Array:
    @jax.custom_jvp
    def rounded(x: jax.Array, key: jax.Array) -> jax.Array:
        return widen(round_leaves(selection, dtype, key[None], [x])[0], out_dtype)

    rounded.defjvps(lambda tangent, *_: tangent.astype(out_dtype), None)
    return rounded(x, derive_key(list(words)))


def parse_formats(dtype: DTypeLike, out_dtype: DTypeLike | None) -> tuple[np.dtype, np.dtype]:
    """The dtype to round to, and one that holds all its values."""
    dtype = parse_dtype("dtype", dtype, NARROW_DTYPES)
    holders = (dtype, *(wide for wide in DTYPES if wide.itemsize > dtype.itemsize))
    if out_dtype is None:
        return dtype, dtype
    return dtype, parse_dtype(f"out_dtype, to hold every {dtype} value,", out_dtype, holders)


def key_words(key: jax.Array) -> jax.Array:
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if getattr(key, "dtype", None) != np.uint32 or key.shape not in ((2,), (4,)):
        raise TypeError(f"key must be one PRNG key, such as jax.random.key(0), got {key!r}")
    return key


def stochastic_round(
    x: ArrayLike,
    dtype: DTypeLike,
    key: jax.Array,
    *,
    out_dtype: DTypeLike | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Rounds each element to one of its two neighbours in `dtype`, without bias.

    A neighbour's probability is proportional to its nearness. Representable values, NaN,
    infinities and signed zeros are kept (e4m3fn has no infinity, and gets NaN); finite
    values beyond the range saturate. The derivative is that of a cast. All back ends give
    the same bits.

    Args:
      x: a floating-point array.
      dtype: bfloat16, float16, float8_e4m3fn or float8_e5m2.
      key: a PRNG key.
      out_dtype: holds the result: `dtype` (the default) or a wider type.
      backend: "auto", "xla", "pallas" or "cpu".

    Example:
      >>> import jax, jax.numpy as jnp, jax_opt
      >>> x = jnp.full(100_000, 1.001)
      >>> y = jax_opt.stochastic_round(x, jnp.bfloat16, jax.random.key(0))
      >>> f"{y.mean(dtype=jnp.float32):.4f}", x.astype(jnp.bfloat16).max().item()
      ('1.0010', 1.0)
    """
    dtype, out_dtype = parse_formats(dtype, out_dtype)
    check_backend(backend)
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x is {x.dtype}; cast it to a real floating-point dtype first")
    return round_array(select(backend, device_kind(x)), dtype, out_dtype, x, key_words(key))
