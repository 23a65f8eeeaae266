"""Which factors each leaf gets."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_opt._matrix.layers import Layering
from kernels_pallas.formats.buffer import Buffer

_SMALL_AXIS = 64
_CHEAP_AXIS = 512  # a dense factor of 1 MiB


class Preconditioner(NamedTuple):
    """One tensor's factors. For a stack of tensors, each array has a leading axis more."""

    factors: tuple[jax.Array, ...]  # an axis of size n has (n, n) if dense, (n,) if diagonal
    # The bound L of each axis. It is 0 before the first fit, and negated while one is awaited.
    lipschitz: jax.Array


@dataclasses.dataclass(frozen=True)
class Factoring:
    """A leaf is preconditioned as an array of shape `layers + axes`."""

    layering: Layering
    dense: tuple[bool, ...]
    dtype: np.dtype  # of the factors

    @property
    def axes(self) -> tuple[int, ...]:
        return self.layering.axes

    @property
    def kind(self) -> Any:
        return self.axes, self.dense, self.dtype

    def initial(self, layers: int, scale: Any, lipschitz: float) -> Preconditioner:
        dtype = self.dtype
        identities = (
            jnp.eye(n, dtype=dtype) if dense else jnp.ones(n, dtype)
            for n, dense in zip(self.axes, self.dense, strict=True)
        )
        scale = jnp.asarray(scale, dtype)
        return Preconditioner(
            tuple(jnp.broadcast_to(scale * q, (layers, *q.shape)) for q in identities),
            jnp.full((layers, len(self.axes)), lipschitz, dtype),
        )

    def buffers(self) -> tuple[Buffer, ...]:
        """The leaves of a `Preconditioner`: the factors, then the Lipschitz bounds."""
        pairs = enumerate(zip(self.axes, self.dense, strict=True))
        shapes = {f"factor_{axis}": (n, n) if dense else (n,) for axis, (n, dense) in pairs}
        return tuple(
            Buffer("preconditioners", name, own_shape=self.layering.layers + shape)
            for name, shape in {**shapes, "lipschitz": (len(self.axes),)}.items()
        )

    def factor_bytes(self) -> int:
        sizes = (math.prod(factor.shape(())) for factor in self.buffers()[:-1])
        return sum(sizes) * self.dtype.itemsize

    def __str__(self) -> str:
        pairs = zip(self.axes, self.dense, strict=True)
        factors = (
            ", ".join(f"{'dense' if dense else 'diagonal'} {n}" for n, dense in pairs) or "none"
        )
        if self.layering.layers:
            factors = f"{' x '.join(map(str, self.layering.layers))} x ({factors})"
        return f"{factors}; {self.factor_bytes():,} bytes"


def _merge_small_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Merges neighbours, smallest first, unless that makes a new longest axis or a vector."""
    axes = [n for n in shape if n != 1] or [1]
    limit = max(*axes, _SMALL_AXIS)
    while len(axes) > 2:
        product, at = min((a * b, i) for i, (a, b) in enumerate(itertools.pairwise(axes)))
        if product > limit:
            break
        axes[at : at + 2] = [product]
    return tuple(axes)


@functools.lru_cache(maxsize=4096)  # torch asks for every parameter at every step
def plan_kron(
    shape: tuple[int, ...],
    dtype: np.dtype,
    layer_axes: tuple[int, ...],
    max_size: int,
    max_skew: float | None,
    by_expert: bool = False,
) -> Factoring:
    if 0 in shape:
        return Factoring(Layering(shape, ()), (), dtype)
    axes = _merge_small_axes(tuple(n for i, n in enumerate(shape) if i not in layer_axes))

    def is_dense(n: int) -> bool:
        skew = (4 if n <= _CHEAP_AXIS else 1) if max_skew is None else max_skew
        return 1 < n <= max_size and n * n <= skew * math.prod(axes)

    layering = Layering(shape, axes, layer_axes, by_expert=by_expert)
    return Factoring(layering, tuple(map(is_dense, axes)), dtype)


def plan_all_dense(name: str, shape: tuple[int, ...], dtype: np.dtype, max_size: int) -> Factoring:
    axes = () if 0 in shape else shape or (1,)
    if (longest := max(axes, default=0)) > max_size:
        raise ValueError(
            f"{name} has an axis of {longest:,}, whose dense factor would take "
            f"{longest**2 * dtype.itemsize:,} bytes. Use psgd_kron, which gives such an axis a "
            f"diagonal factor, or raise max_dense_size from {max_size:,}."
        )
    return Factoring(Layering(shape, axes), (True,) * len(axes), dtype)
