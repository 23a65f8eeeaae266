"""Flax's own training classes, taking the fused `jax_opt.step`. This module needs Flax."""

from collections.abc import Mapping
from typing import Any, Self

import jax
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from jax_opt._quantize import dequantize_weights
from jax_opt._step import step

__all__ = ["Optimizer", "TrainState"]


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, with its arguments. Donate the model and the optimizer to the jitted step,
    and it writes both in place.

    Example:
      >>> import jax.numpy as jnp, jax_opt
      >>> from flax import nnx
      >>> model = nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
      >>> optimizer = jax_opt.flax.Optimizer(model, jax_opt.sr_adamw(1e-3), wrt=nnx.Param)
      >>> _ = optimizer.update(model, nnx.grad(lambda x: x(jnp.ones(4)).sum())(model))
    """

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> Any:
        """Steps the model, and returns how far each weight moved. Under `jit` that result costs
        nothing unless it is used."""
        params, grads = (nnx.as_pure(nnx.state(x, self.wrt)) for x in (model, grads))
        new, state = step(
            self.tx, grads, nnx.as_pure(self.opt_state), params, **nnx.as_pure(kwargs)
        )
        nnx.update(model, new)
        nnx.update(self.opt_state, nnx.state(state))
        self.step[...] += 1
        return jax.tree.map(
            lambda after, before: after - before, *dequantize_weights((new, params))
        )


class TrainState(train_state.TrainState):
    """Linen's `TrainState`, with its arguments. Donate it to the jitted step, and it is written in
    place.

    Example:
      >>> import jax.numpy as jnp, jax_opt
      >>> params, tx = {"w": jnp.ones(8, jnp.bfloat16)}, jax_opt.sr_adamw(1e-3)
      >>> state = jax_opt.flax.TrainState.create(apply_fn=None, params=params, tx=tx)
      >>> state = state.apply_gradients(grads=params)
    """

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
        """Returns the state after one step, with `kwargs` replacing further fields."""
        # Flax's float8 layers pass their new scales back as gradients.
        if isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads:
            trained, state = step(self.tx, grads["params"], self.opt_state, self.params["params"])
            params = {"params": trained, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, state = step(self.tx, grads, self.opt_state, self.params)
        return self.replace(step=self.step + 1, params=params, opt_state=state, **kwargs)
