"""A rule: one elementwise optimizer's buffers, scalars and arithmetic, written once in `jnp`.

A rule turns a gradient and the old moments into a direction and the new moments. All its values
are float32, or float64 for float64 parameters. `elementwise.body.Step` adds what every rule
shares: unscaling, weight decay, the move along the direction, and rounding.

Every kernel is derived from these two methods, so they keep to the operations that
`elementwise.printer` knows. A rule that uses others still works, in XLA, and a test fails for it.
"""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.coded import Product as Product

Moments = tuple[jax.Array, ...]
Hyper = Mapping[str, Any]


class Range(NamedTuple):
    """A hyperparameter lies in [0, `limit`), or in [0, `limit`] if the range is closed."""

    limit: float = math.inf
    closed: bool = False


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """A subclass's fields are what its kernels are specialised on.

    Attributes:
      decay: "l2" adds the weight decay to the gradient; "decoupled" takes it from the weight.
      moves_weight: False if it only updates its moments. Kernels then do not write the weight.
      copies: whether the source takes the weight's place. No arithmetic then touches it, and its
        noise follows from the two words of the count alone, which a GPU can draw for itself.
      reads_factors: whether `direction` is given one more value after its moments, which it does
        not return: the product of a factor for the element's row and one for its column.
      normalises: whether a direction's size is about 1, whatever that of the gradients.
      Scalars: a NamedTuple of what `direction` needs that is the same for every element.
    """

    decay: Literal["l2", "decoupled"]
    moves_weight: ClassVar[bool] = True
    copies: ClassVar[bool] = False
    reads_factors: ClassVar[bool] = False
    normalises: ClassVar[bool] = False
    Scalars: ClassVar[Any]

    @property
    @abc.abstractmethod
    def hyperparameters(self) -> Mapping[str, Range]:
        """The numbers that `scalars` reads, besides "learning_rate"."""

    @property
    @abc.abstractmethod
    def buffers(self) -> tuple[Buffer, ...]:
        """The moments, in the order in which `direction` takes and returns them."""

    @abc.abstractmethod
    def scalars(self, hyper: Hyper, count: jax.Array, times: Product) -> tuple[ArrayLike, Any]:
        """The rate that multiplies the direction, and the `Scalars`, after `count` steps."""

    @abc.abstractmethod
    def direction(
        self, s: Any, grad: jax.Array, moments: Moments, times: Product
    ) -> tuple[jax.Array, Moments]:
        """The direction of ascent, and the new moments."""

    def bounded(self, s: Any, direction: jax.Array, slack: Any) -> jax.Array:
        """The direction within the rule's bound, if it has one, which `slack` widens."""
        return direction

    def why_no_feedback(self, known: Mapping[str, float]) -> str | None:
        """Why its first moment cannot give a rounding error back. If it can, the rule has the next
        two methods, which `feedback.py` explains."""
        return "a sign or a preconditioner would not give an error back in full"

    def reach(self, s: Any) -> tuple[Any, Any, Any]:
        """The momentum's reach; the part of it that gradients usually fill; and the reach over that
        of an element which gets no gradient."""
        raise NotImplementedError

    def payback(
        self, s: Any, owed: Any, grad: jax.Array, moments: Moments, is_coded: bool, times: Product
    ) -> Any:
        """The momentum that moves the weight by 1 over all later steps, beside these moments.
        `owed` has the `FeedbackScalars`."""
        return owed.share

    def decay_rate(self, hyper: Hyper) -> Any:
        """The factor of the weight decay: the weight times this is added to the gradient for "l2"
        decay, and otherwise taken from the weight."""
        decay = hyper["weight_decay"]
        return decay * hyper["learning_rate"] if self.decay == "decoupled" else decay

    def conflict(self, known: Mapping[str, float]) -> str | None:
        """An error message if these hyperparameters cannot go together. Traced ones are not
        given."""
        return None

    def why_not_coded(self) -> str | None:
        """Why its moments must stay floating-point, if they must."""
        return None

    def caution(self, known: Mapping[str, float], dtypes: Sequence[np.dtype]) -> str | None:
        """Why moments in these dtypes will not train as float32 ones do, if they will not."""
        return None
