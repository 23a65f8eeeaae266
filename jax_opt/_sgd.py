"""SGD with stochastic rounding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_opt._arguments import Common, Mask, Rate, check_flag, check_number, is_zero
from jax_opt._elementwise import Algorithm, Hyper, elementwise_optimizer
from kernels_pallas._rules import Scalars, Sgd


class SRSGDState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken
    skipped: jax.Array  # steps skipped
    momentum: Any  # None without momentum


def _scalars(hyper: Hyper, count: jax.Array) -> Scalars:
    momentum = hyper["momentum"]
    undamped = (count == 0) | (momentum == 0)
    return Scalars(
        rate=hyper["learning_rate"],
        keep1=momentum,
        gain1=jnp.where(undamped, 1, 1 - hyper["dampening"]),
        keep2=momentum,
    )


def sgd_algorithm(has_momentum: bool, nesterov: bool) -> Algorithm:
    moments = ("momentum",) if has_momentum else ()
    return Algorithm(Sgd(nesterov), "l2", SRSGDState, moments, _scalars)


def check_sgd(momentum: Any, dampening: Any, nesterov: bool) -> None:
    check_number("momentum", momentum, below=1)
    check_number("dampening", dampening, signed=True)
    if not isinstance(dampening, jax.core.Tracer) and not 0 <= dampening <= 1:
        raise ValueError(f"dampening must lie in [0, 1], got {dampening}")
    check_flag("nesterov", nesterov)
    damped = not isinstance(dampening, jax.core.Tracer) and dampening != 0
    if nesterov and (is_zero(momentum) or damped):
        raise ValueError("nesterov=True needs momentum above 0 and dampening=0")


def sr_sgd(
    learning_rate: Rate,
    momentum: ArrayLike = 0.0,
    dampening: ArrayLike = 0.0,
    nesterov: bool = False,
    weight_decay: ArrayLike = 0.0,
    mask: Mask = None,
    *,
    state_dtype: DTypeLike | None = None,
    seed: ArrayLike = 0,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """SGD as `torch.optim.SGD` defines it, with weights and momentum rounded stochastically.

        g <- g + weight_decay * p
        m <- momentum * m + (1 - dampening) * g      (m <- g on the first step)
        p <- p - learning_rate * (g + momentum * m if nesterov else m)

    It must come **last** in a chain: scaling its updates undoes the rounding.

    Args:
      learning_rate: a number or a schedule.
      momentum: in [0, 1). With a plain 0 no buffer is kept.
      dampening: the share of each gradient that is kept out of the momentum.
      nesterov: whether to look ahead along the momentum.
      weight_decay: L2 decay, added to the gradient.
      mask, state_dtype, seed, backend, max_grad_norm, skip_nonfinite: as in `sr_adamw`.

    Example:
      >>> import jax.numpy as jnp, jax_opt
      >>> tx = jax_opt.sr_sgd(0.5, momentum=0.9)
      >>> params = jnp.ones(2, jnp.bfloat16)
      >>> jax_opt.step(tx, params, tx.init(params), params)[0]
      Array([0.5, 0.5], dtype=bfloat16)
    """
    check_sgd(momentum, dampening, nesterov)
    return elementwise_optimizer(
        sgd_algorithm(not is_zero(momentum), bool(nesterov)),
        learning_rate,
        weight_decay,
        mask,
        {"momentum": momentum, "dampening": dampening},
        Common(state_dtype, seed, backend, max_grad_norm, skip_nonfinite),
    )
