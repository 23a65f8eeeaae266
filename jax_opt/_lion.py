"""Lion with stochastic rounding."""

from typing import Any, NamedTuple

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_opt._core.arguments import Mask, Rate, SharedOptions
from jax_opt._core.elementwise import elementwise_optimizer, state_of
from kernels_pallas.rules.lion import Lion


@state_of(Lion)
class SRLionState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken
    skipped: jax.Array  # steps skipped
    mu: Any  # the momentum


def sr_lion(
    learning_rate: Rate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    *,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Rate = 1e-3,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
    error_feedback: str | None = None,
    seed: ArrayLike = 0,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Lion as `optax.lion` defines it, with weights and momentum rounded stochastically.

        p <- p - learning_rate * (sign(b1 * m + (1 - b1) * g) + weight_decay * p)
        m <- b2 * m + (1 - b2) * g

    Args:
      learning_rate: a number or a schedule. Every element moves by this much.
      b1: the momentum's share in the direction, in [0, 1).
      b2: the decay of the momentum, in [0, 1).
      mu_dtype: optax's name for the momentum's dtype. It overrides `state_dtype`.
      weight_decay: decoupled decay: a number or a schedule.
      mask, state_dtype, seed, backend, max_grad_norm, skip_nonfinite: as in `sr_adamw`.
      error_feedback: None or "int8", as in `sr_adamw`.

    Example:
      >>> import jax.numpy as jnp, jax_opt
      >>> tx = jax_opt.sr_lion(0.25, weight_decay=0)
      >>> params = jnp.array([3, -3], jnp.bfloat16)
      >>> jax_opt.step(tx, params, tx.init(params), params)[0]
      Array([2.75, -2.75], dtype=bfloat16)
    """
    own_dtypes = (("mu_dtype", "mu", mu_dtype),)
    options = SharedOptions(
        state_dtype, seed, backend, max_grad_norm, skip_nonfinite, own_dtypes, error_feedback
    )
    hyper = {"b1": b1, "b2": b2, "weight_decay": weight_decay}
    return elementwise_optimizer(Lion("decoupled"), learning_rate, hyper, mask, options)
