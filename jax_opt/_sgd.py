"""SGD with stochastic rounding."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_opt._core.arguments import Mask, Rate, SharedOptions, check_flag, is_zero
from jax_opt._core.elementwise import elementwise_optimizer, state_of
from kernels_pallas.rules.sgd import Sgd


@state_of(Sgd)
class SRSGDState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken
    skipped: jax.Array  # steps skipped
    momentum: Any  # None without momentum


def sr_sgd(
    learning_rate: Rate,
    momentum: ArrayLike | None = 0.0,
    dampening: ArrayLike = 0.0,
    nesterov: bool = False,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
    *,
    accumulator_dtype: DTypeLike | None = None,
    state_dtype: DTypeLike | None = None,
    error_feedback: str | None = None,
    seed: ArrayLike = 0,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """SGD as `torch.optim.SGD` defines it, with weights and momentum rounded stochastically.

        g <- g + weight_decay * p
        m <- momentum * m + (1 - dampening) * g      (m <- g on the first step)
        p <- p - learning_rate * (g + momentum * m if nesterov else m)

    Args:
      learning_rate: a number or a schedule.
      momentum: in [0, 1). With None or a plain 0 no buffer is kept.
      dampening: the share of each gradient that is kept out of the momentum.
      nesterov: whether to look ahead along the momentum.
      weight_decay: L2 decay, added to the gradient: a number or a schedule.
      accumulator_dtype: optax's name for the momentum's dtype. It overrides `state_dtype`.
      mask, state_dtype, seed, backend, max_grad_norm, skip_nonfinite: as in `sr_adamw`.
      error_feedback: as in `sr_adamw`. "momentum" needs a momentum.

    Example:
      >>> import jax.numpy as jnp, jax_opt
      >>> tx = jax_opt.sr_sgd(0.5, momentum=0.9)
      >>> params = jnp.ones(2, jnp.bfloat16)
      >>> jax_opt.step(tx, params, tx.init(params), params)[0]
      Array([0.5, 0.5], dtype=bfloat16)
    """
    if dampening is True or dampening is np.True_:
        raise TypeError("dampening is True; unlike in optax.sgd, pass nesterov=True by name")
    check_flag("nesterov", nesterov, ". Unlike optax's, the arguments after momentum need names")
    if momentum is None:  # optax then ignores nesterov
        momentum, nesterov = 0.0, False
    own_dtypes = (("accumulator_dtype", "momentum", accumulator_dtype),)
    options = SharedOptions(
        state_dtype, seed, backend, max_grad_norm, skip_nonfinite, own_dtypes, error_feedback
    )
    hyper = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
    rule = Sgd("l2", has_momentum=not is_zero(momentum), nesterov=bool(nesterov))
    return elementwise_optimizer(rule, learning_rate, hyper, mask, options)
