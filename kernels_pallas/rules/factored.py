"""Adam with each matrix's second moment kept by rows and columns.

The estimate is that of Adafactor (Shazeer and Stern, 2018): an element's mean square is its row's
times its column's, over the matrix's. A step has two passes. The first sums the gradient's squares
along rows and columns and updates the `Factors`. The second is an elementwise rule that reads them.

`xp` is `jax.numpy` or `torch`.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.adam import Adam, safe_root
from kernels_pallas.rules.powers import one_minus_power
from kernels_pallas.rules.rule import Hyper, Moments, Product

LARGEST_STEP = 3.0
"""In units of the rate. The estimate can be far too low for one element, as in a rare row."""

_FEWEST_ELEMENTS = 4096
_SHORTEST_SIDE = 16
_TINY = float(np.finfo(np.float32).tiny)
_LARGEST_SQUARE = {4: 2.0**80, 8: 2.0**976}  # by the bytes of a float; 2⁴⁸ such have a finite sum


class Factors(NamedTuple):
    """Their product, broadcast, stands for the root of the second moment. Pickles name this
    class."""

    rows: Any  # each row's root mean square, over the matrix's
    columns: Any  # each column's root mean square


KEYS = Factors("exp_avg_sq_sqrt_rows", "exp_avg_sq_sqrt_columns")
"""In a torch parameter's state."""


class Matrices(NamedTuple):
    """A parameter seen as matrices. Its axes are those that count them, then the one that counts
    rows, then those that count columns."""

    shape: tuple[int, ...]
    row_axis: int

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(shape: tuple[int, ...]) -> "Matrices | None":
        """None if the parameter is a vector, or so small or thin that it keeps full moments."""
        if len(shape) < 2 or math.prod(shape) < _FEWEST_ELEMENTS:
            return None
        # A stack of experts ends in two long axes. A convolution's kernel ends in a small window.
        is_stack = shape[-1] > _SHORTEST_SIDE and shape[-2] >= _SHORTEST_SIDE
        found = Matrices(tuple(shape), len(shape) - 2 if is_stack else 0)
        return found if min(found.sizes()[1:]) >= _SHORTEST_SIDE else None

    def sizes(self) -> tuple[int, int, int]:
        """The number of matrices, and of rows and columns in each."""
        shape, axis = self
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    @property
    def column_axes(self) -> tuple[int, ...]:
        return tuple(range(self.row_axis + 1, len(self.shape)))

    def factor_shapes(self) -> Factors:
        def summed_over(axes: Sequence[int]) -> tuple[int, ...]:
            return tuple(1 if axis in axes else n for axis, n in enumerate(self.shape))

        return Factors(summed_over(self.column_axes), summed_over([self.row_axis]))

    def factor_lengths(self) -> Factors:
        count, height, width = self.sizes()
        return Factors(count * height, count * width)

    def buffers(self) -> tuple[Buffer, ...]:
        pairs = zip(KEYS, self.factor_shapes(), strict=True)
        return tuple(Buffer("nu_sqrt", key, own_shape=shape) for key, shape in pairs)

    def sums(self, squares: Any) -> Factors:
        """Each row's sum and each column's."""
        axes = self.column_axes, self.row_axis
        return Factors(*(squares.sum(axis=each, keepdims=True) for each in axes))

    def factors(
        self, sums: Factors, old: Any = None, b2: Any = 0, xp: Any = jnp, mean: Any = jnp.mean
    ) -> Factors:
        """The factors of squares with these `sums`, averaged into the `old` ones at a decay of
        `b2`."""
        _, height, width = self.sizes()
        axes = self.row_axis, self.column_axes
        means = Factors(*(functools.partial(mean, axis=x, keepdims=True) for x in axes))
        return averaged(sums, Factors((1 - b2) / width, (1 - b2) / height), old, b2, xp, means)


def counted_square(x: Any, xp: Any = jnp) -> Any:
    """One inf or NaN in a sum would reach every element of the matrix, for good. A square that is
    not finite, or is so large that a sum could overflow, therefore counts as zero."""
    square = x * x
    return xp.where(square < _LARGEST_SQUARE[square.dtype.itemsize], square, xp.zeros_like(square))


def averaged(
    sums: Factors, shares: Factors, old: Factors | None, b2: Any, xp: Any, mean: Factors
) -> Factors:
    """The new factors. `shares` has the weight of each sum, and `mean` the two functions that
    average over a matrix's rows and over its columns."""
    rows, columns = sums.rows * shares.rows, sums.columns * shares.columns
    if old is not None:
        kept = b2 * old.columns * old.columns
        rows, columns = rows + mean.columns(kept) * old.rows * old.rows, columns + kept
    overall = xp.clip(mean.rows(rows), _TINY, None)
    root = safe_root if xp is jnp else xp.sqrt
    return Factors(root(rows) / root(overall), root(columns))


@dataclasses.dataclass(frozen=True)
class FactoredAdam(Adam):
    reads_factors: ClassVar = True

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return super().buffers[:1]

    def scalars(self, hyper: Hyper, count: jax.Array, times: Product) -> tuple[ArrayLike, Any]:
        rate, scalars = super().scalars(hyper, count, times)
        # The rate undoes the mean's bias toward zero, so the bound must have that bias too.
        filled = one_minus_power(hyper["b1"], count.astype(hyper["b1"].dtype) + 1, times)
        return rate, scalars._replace(bound=LARGEST_STEP * filled)

    def direction(
        self, s: Any, grad: jax.Array, moments: Moments, times: Product
    ) -> tuple[jax.Array, Moments]:
        mean, rms = moments
        mean = times(mean, s.b1) + times(grad, s.one_minus_b1)
        return self._normalised(s, grad, mean, rms, times), (mean,)

    def bounded(self, s: Any, direction: jax.Array, slack: Any) -> jax.Array:
        bound = s.bound if slack is None else s.bound + slack
        return jnp.maximum(jnp.minimum(direction, bound), -bound)


@functools.cache
def factored(rule: Any) -> FactoredAdam:
    """The rule for the matrices of an Adam that is factored."""
    return FactoredAdam(**dataclasses.asdict(rule))
