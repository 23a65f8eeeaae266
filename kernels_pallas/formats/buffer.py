"""A buffer: one array of state that an optimizer keeps for each parameter."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from kernels_pallas.formats.plain import compute_dtype


@dataclasses.dataclass(frozen=True)
class Buffer:
    """All that allocation, checkpoints and launches know about one buffer.

    Attributes:
      jax_name: its field in the optax state.
      torch_name: its key in a torch parameter's state.
      torch_optim_name: its key in the state of the counterpart in torch.optim, if there is one.
      is_root: whether it holds the square root of what that counterpart keeps.
      is_gradient: whether it holds a sum of gradients, in which an inf or NaN must stay visible.
      wants_float32: whether it is kept in at least float32 unless another dtype is asked for.
      own_shape: None for a moment, which has its parameter's shape and is sharded as that is.
        A buffer with a shape of its own is whole on every device, and is never narrowed.
    """

    jax_name: str
    torch_name: str
    torch_optim_name: str | None = None
    is_root: bool = False
    is_gradient: bool = False
    wants_float32: bool = False
    own_shape: tuple[int, ...] | None = None

    @property
    def follows_parameter(self) -> bool:
        return self.own_shape is None

    def shape(self, parameter_shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(parameter_shape) if self.own_shape is None else self.own_shape

    def dtype(self, weight_dtype: np.dtype, asked: DTypeLike | None) -> np.dtype:
        """The dtype in which a new buffer starts, unless it is coded."""
        if not self.follows_parameter or (self.wants_float32 and asked is None):
            return compute_dtype(weight_dtype)
        if asked is not None:
            return jnp.dtype(asked)
        # In float16 a second moment underflows before the first, and steps blow up.
        return jnp.dtype(jnp.bfloat16 if weight_dtype == jnp.float16 else weight_dtype)
