"""Which factors each leaf gets."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.formats.buffer import Buffer

MOMENTUM = Buffer("momentum", "exp_avg")

_SMALL_AXIS = 64
_CHEAP_AXIS = 512  # a dense factor of 1 MiB


class Preconditioner(NamedTuple):
    """One tensor's factors. For a stack of tensors, each array has a leading axis more."""

    factors: tuple[jax.Array, ...]  # an axis of size n has (n, n) if dense, (n,) if diagonal
    lipschitz: jax.Array  # L for each axis; 0 until the scale of the factors has been fitted


@dataclasses.dataclass(frozen=True)
class Factoring:
    """A leaf is preconditioned as an array of shape `layers + axes`."""

    layers: tuple[int, ...]  # () unless the leaf is stacked
    axes: tuple[int, ...]  # () for an empty leaf
    dense: tuple[bool, ...]
    dtype: np.dtype  # of the factors

    def initial(self, scale: Any, lipschitz: float) -> Preconditioner:
        dtype = self.dtype
        identities = (
            jnp.eye(n, dtype=dtype) if dense else jnp.ones(n, dtype)
            for n, dense in zip(self.axes, self.dense, strict=True)
        )
        scale = jnp.asarray(scale, dtype)
        return Preconditioner(
            tuple(jnp.broadcast_to(scale * q, self.layers + q.shape) for q in identities),
            jnp.full((*self.layers, len(self.axes)), lipschitz, dtype),
        )

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the leaves of a `Preconditioner`."""
        pairs = zip(self.axes, self.dense, strict=True)
        shapes = [*((n, n) if dense else (n,) for n, dense in pairs), (len(self.axes),)]
        return [self.layers + shape for shape in shapes]

    def buffers(self) -> tuple[Buffer, ...]:
        """Of a `Preconditioner`: the factors, then the Lipschitz bounds."""
        names = [*(f"factor_{axis}" for axis in range(len(self.axes))), "lipschitz"]
        pairs = zip(names, self.shapes(), strict=True)
        return tuple(Buffer("preconditioners", name, own_shape=shape) for name, shape in pairs)

    def factor_bytes(self) -> int:
        return sum(map(math.prod, self.shapes()[:-1])) * self.dtype.itemsize

    def __str__(self) -> str:
        pairs = zip(self.axes, self.dense, strict=True)
        factors = (
            ", ".join(f"{'dense' if dense else 'diagonal'} {n}" for n, dense in pairs) or "none"
        )
        if self.layers:
            factors = f"{self.layers[0]} x ({factors})"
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


def plan_kron(
    shape: tuple[int, ...], dtype: np.dtype, stacked: bool, max_size: int, max_skew: float | None
) -> Factoring:
    if 0 in shape:
        return Factoring((), (), (), dtype)
    layers, axes = shape[:stacked], _merge_small_axes(shape[stacked:])

    def is_dense(n: int) -> bool:
        skew = (4 if n <= _CHEAP_AXIS else 1) if max_skew is None else max_skew
        return 1 < n <= max_size and n * n <= skew * math.prod(axes)

    return Factoring(layers, axes, tuple(map(is_dense, axes)), dtype)


def plan_all_dense(name: str, shape: tuple[int, ...], dtype: np.dtype, max_size: int) -> Factoring:
    axes = () if 0 in shape else shape or (1,)
    if (longest := max(axes, default=0)) > max_size:
        raise ValueError(
            f"{name} has an axis of {longest:,}, whose dense factor would take "
            f"{longest**2 * dtype.itemsize:,} bytes. Use psgd_kron, which gives such an axis a "
            f"diagonal factor, or raise max_dense_size from {max_size:,}."
        )
    return Factoring((), axes, (True,) * len(axes), dtype)
