"""A rule: one elementwise optimizer's buffers, scalars and arithmetic, written once in `jnp`.

A rule turns a gradient and the old moments into a direction and the new moments. All its values
are float32, or float64 for float64 parameters. `elementwise.body.Step` adds what every rule
shares: unscaling, weight decay, the move along the direction, and rounding.

Every kernel is derived from these two methods, so they keep to the operations that
`elementwise.printer` knows. A rule that uses others still works, in XLA.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
from jax.typing import ArrayLike

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.int8 import Int8
from kernels_pallas.formats.plain import Plain

Moments = tuple[jax.Array, ...]
Hyper = Mapping[str, Any]

Product = Callable[[Any, Any], jax.Array]
"""x * y, rounded before it is added to anything. Use it for each product that goes into a sum.

A compiler may fuse either product of a * b + c * d into the sum, and picks by the array's shape,
which would make the bits depend on the back end and the sharding.
"""


class Range(NamedTuple):
    """A hyperparameter lies in [0, `limit`), or in [0, `limit`] if the range is closed."""

    limit: float = math.inf
    closed: bool = False


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """A subclass's fields are what its kernels are specialised on.

    Attributes:
      decay: "l2" adds the weight decay to the gradient; "decoupled" takes it from the weight.
      Scalars: a NamedTuple of what `direction` needs that is the same for every element.
    """

    decay: Literal["l2", "decoupled"]
    Scalars: ClassVar[Any]

    @property
    @abc.abstractmethod
    def hyperparameters(self) -> Mapping[str, Range]:
        """The numbers that `scalars` reads, besides "learning_rate"."""

    @property
    @abc.abstractmethod
    def buffers(self) -> tuple[Buffer, ...]:
        """The moments, in the order in which `direction` takes and returns them."""

    @property
    def int8(self) -> Int8:
        return Int8.of([buffer.is_root for buffer in self.buffers])

    @abc.abstractmethod
    def scalars(self, hyper: Hyper, count: jax.Array, times: Product) -> tuple[ArrayLike, Any]:
        """The rate that multiplies the direction, and the `Scalars`, after `count` steps."""

    @abc.abstractmethod
    def direction(
        self, s: Any, grad: jax.Array, moments: Moments, times: Product
    ) -> tuple[jax.Array, Moments]:
        """The direction of ascent, and the new moments."""

    def decay_rate(self, hyper: Hyper) -> Any:
        """What multiplies the weight: in the gradient for "l2", and otherwise in the change."""
        decay = hyper["weight_decay"]
        return decay * hyper["learning_rate"] if self.decay == "decoupled" else decay

    def conflict(self, known: Mapping[str, float]) -> str | None:
        """What is wrong with these hyperparameters together. Traced ones are left out."""
        return None

    def why_not_int8(self) -> str | None:
        return None

    def caution(self, known: Mapping[str, float], formats: Sequence[Plain]) -> str | None:
        """Why moments in these formats will not train as float32 ones do, if they will not."""
        return None
