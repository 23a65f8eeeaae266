"""A method: an optimizer whose direction is a function of a whole layer's momentum.

It is to matrices what a rule is to elements. The momentum, weight decay and the rounded move along
the direction are added around it, in both frameworks.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from kernels_pallas.rules.rule import Hyper


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """The values of a step that are the same for all layers."""

    hyper: Hyper
    count: jax.Array
    grad_factor: Any  # that the gradients still need
    due: Any  # whether work that is not done at every step is done at this one
    active: Any  # false on a skipped step


class Block(NamedTuple):
    """A whole layer, or a chunk of its long axis. The last chunk is padded with zeros."""

    momentum: jax.Array  # in the dtype of the arithmetic
    grad: Any  # as it is stored; None if the method does not read it
    number: Any = 0


class Layer(NamedTuple):
    read: Callable[[Any], Block]  # from a block's number
    is_narrow: bool  # whether its momentum is stored in 16 bits or fewer
    blocks: int = 1
    axis: int | None = None  # along which it has blocks

    def total(self, measure: Callable[[Block], Any], combine: Callable[[Any, Any], Any]) -> Any:
        """The blocks' measures, combined. Zeros must be neutral."""
        if self.blocks == 1:
            return measure(self.read(0))

        def add(number: Any, total: Any) -> Any:
            return combine(total, measure(self.read(number)))

        shapes = jax.eval_shape(lambda: measure(self.read(jnp.int32(0))))
        return lax.fori_loop(0, self.blocks, add, jax.tree.map(jnp.zeros_like, shapes))


def norm(x: jax.Array, count: int = 1) -> jax.Array:
    """The root of the sum of squares over `count`, with no overflow. `jnp.hypot` combines these."""
    peak = jnp.maximum(jnp.max(jnp.abs(x)), jnp.finfo(x.dtype).tiny)
    return peak * jnp.sqrt(jnp.sum(jnp.square(x / peak)) * (1 / count))


class Method(abc.ABC):
    """Subclasses are frozen dataclasses, as jitted functions are specialised on them."""

    name: ClassVar[str]  # for error messages
    leaves_some_to_adamw: ClassVar[bool] = False
    state_field: ClassVar[str | None] = None  # of the optax state, for the method's own buffers
    shaping_arguments: ClassVar[str] = "arguments"  # those that set the shapes of these buffers

    @property
    @abc.abstractmethod
    def reads_gradient(self) -> bool: ...

    def init(self, plan: Any, layers: int, hyper: Hyper) -> Any:
        """A tree of the plan's own buffers before the first step, each with an axis of layers."""
        return ()

    def is_due(self, hyper: Hyper, count: Any, xp: Any = jnp) -> Any:
        """Whether the step after `count` others does the work that not every step does. `xp` is
        `jax.numpy`, or `numpy` where the count is known on the host."""
        return True

    def takes_blocks(self, plan: Any) -> bool:
        """Whether a layer can be read a chunk of its long axis at a time."""
        return True

    def changed_buffers(self, plan: Any, due: bool) -> Sequence[int]:
        """Which of a layer's own buffers a step may change."""
        return ()

    def of_whole(
        self,
        context: Context,
        plan: Any,
        is_narrow: bool,
        momentum: Any,
        grad: Any,
        own: Any,
        key: Any,
    ) -> tuple[Any, jax.Array]:
        """The own buffers and the direction of a layer that is worked on in one block."""
        block = Block(momentum.astype(plan.dtype), grad)
        new, finish = self.direction(context, plan, Layer(lambda _: block, is_narrow), own, key)
        return new, finish(block)

    @abc.abstractmethod
    def direction(
        self, context: Context, plan: Any, layer: Layer, own: Any, key: jax.Array
    ) -> tuple[Any, Callable[[Block], jax.Array]]:
        """The layer's own buffers after this step, and a function for a block's direction."""
