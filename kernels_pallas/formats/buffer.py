"""A buffer: one array of state that an optimizer keeps for each parameter."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from kernels_pallas.formats.plain import Plain, compute_dtype


def is_int8(state_dtype: DTypeLike | None) -> bool:
    return state_dtype is not None and jnp.dtype(state_dtype) == jnp.int8


@dataclasses.dataclass(frozen=True)
class Buffer:
    """All that allocation, checkpoints and launches know about one buffer.

    Attributes:
      jax_name: its field in the optax state.
      torch_name: its key in a torch parameter's state.
      torch_optim_name: its key in the state of the counterpart in torch.optim, if there is one.
      is_root: whether it holds the square root of what that counterpart keeps.
      own_shape: None for a moment, which has its parameter's shape and is sharded as that is.
        A buffer with a shape of its own is whole on every device, and is never narrowed.
    """

    jax_name: str
    torch_name: str
    torch_optim_name: str | None = None
    is_root: bool = False
    own_shape: tuple[int, ...] | None = None

    @property
    def follows_parameter(self) -> bool:
        return self.own_shape is None

    def shape(self, parameter_shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(parameter_shape) if self.own_shape is None else self.own_shape

    def format(self, weight_dtype: np.dtype, state_dtype: DTypeLike | None) -> Plain:
        """The format in which a new buffer starts, unless it is quantised."""
        if not self.follows_parameter:
            return Plain(compute_dtype(weight_dtype))
        if state_dtype is not None:
            return Plain(jnp.dtype(jnp.bfloat16 if is_int8(state_dtype) else state_dtype))
        # In float16 a second moment underflows before the first, and steps blow up.
        return Plain(jnp.dtype(jnp.bfloat16 if weight_dtype == jnp.float16 else weight_dtype))
