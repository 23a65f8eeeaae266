"""Adam and AdamW with stochastic rounding."""

from typing import Any, Literal, NamedTuple

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_opt._core.arguments import Mask, Rate, SharedOptions, check_flag, is_zero
from jax_opt._core.elementwise import elementwise_optimizer, state_of
from kernels_pallas.rules.adam import NO_EPS_ROOT, Adam


@state_of(Adam)
class SRAdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken
    skipped: jax.Array  # steps skipped
    mu: Any  # the first moment
    nu_sqrt: Any  # the square root of the second moment, or a matrix's `Factors` of that
    max_nu_sqrt: Any  # its running maximum; None without AMSGrad


def _rule(decay: Literal["l2", "decoupled"], amsgrad: Any, nesterov: Any, eps_root: Any) -> Adam:
    check_flag("amsgrad", amsgrad, ". Unlike optax's, the arguments after eps need their names")
    check_flag("nesterov", nesterov)
    return Adam(decay, bool(amsgrad), bool(nesterov), has_eps_root=not is_zero(eps_root))


def sr_adamw(
    learning_rate: Rate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
    amsgrad: bool = False,
    *,
    eps_root: ArrayLike = NO_EPS_ROOT,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
    factored: bool = False,
    state_dtype: DTypeLike | None = None,
    error_feedback: str | None = None,
    seed: ArrayLike = 0,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """AdamW as `torch.optim.AdamW` defines it, with weights and moments rounded stochastically.

        m <- b1 * m + (1 - b1) * g
        v <- b2 * v + (1 - b2) * g**2
        u <- m / (1 - b1**t) / (sqrt(v / (1 - b2**t) + eps_root) + eps)
        p <- p - learning_rate * (u + weight_decay * p)

    `update` and `step` take `grad_scale`, the loss scale, and divide the gradients by it.

    Args:
      learning_rate: a number or a schedule.
      b1: the decay of the first moment, in [0, 1).
      b2: the decay of the second moment, in [0, 1).
      eps: added to the denominator.
      weight_decay: decoupled decay: a number or a schedule.
      mask: which leaves decay: a tree of booleans (or a prefix), or a function of the
        parameters that returns one. By default, all.
      amsgrad: whether to divide by the largest `v` so far. Both are then kept in float32,
        unless `state_dtype` says otherwise.
      eps_root: added under the square root.
      mu_dtype: optax's name for the first moment's dtype. It overrides `state_dtype`.
      nesterov: whether to look ahead along the momentum, as `optax.adamw` does.
      factored: whether to keep each matrix's `v` by rows and columns, in float32. This is another
        algorithm: `v` is Adafactor's estimate (Shazeer and Stern, 2018), the row's mean times the
        column's over the matrix's, and each element of `u` is held to [-3, 3]. Each matrix of a
        stack has its own, and a kernel of shape (outputs, inputs, *window) has a row for each
        output. Vectors and small or thin leaves keep a full `v`. A state with full moments is
        converted at its first step. On a GPU, XLA steps these matrices.
      state_dtype: the moments' dtype. By default the parameter's, but bfloat16 for float16
        parameters: float16 moments lose gradients below about 1e-6. "int8" stores those of
        matrices and convolutions in a byte an element. "int8_matrices" leaves out kernels of
        shape (outputs, inputs, *window), to restore a checkpoint in which those have 16 bits.
      error_feedback: where a 16-bit weight's rounding error waits for later steps, so that errors
        do not add up in a long run. "momentum" puts it in `m`, at no cost in memory. "int8" keeps
        it in a byte of its own, which `master_weights` adds to the weight. With None it is dropped.
      seed: of the rounding noise.
      backend: "auto", "xla", "pallas" or "cpu". `python -m jax_opt.info` shows what "auto" is.
      max_grad_norm: clips the unscaled gradients to this global norm.
      skip_nonfinite: if a gradient is inf or NaN, changes nothing but `state.skipped`.

    Example:
      >>> import jax.numpy as jnp, jax_opt, optax
      >>> tx = jax_opt.sr_adamw(1e-4)
      >>> params = jnp.ones(100_000, jnp.bfloat16)
      >>> updates, state = tx.update(params, tx.init(params), params)
      >>> f"{optax.apply_updates(params, updates).mean(dtype=jnp.float32):.4f}"
      '0.9999'
    """
    own_dtypes = (("mu_dtype", "mu", mu_dtype),)
    options = SharedOptions(
        state_dtype, seed, backend, max_grad_norm, skip_nonfinite, own_dtypes, error_feedback
    )
    hyper = {"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root, "weight_decay": weight_decay}
    rule = _rule("decoupled", amsgrad, nesterov, eps_root)
    check_flag("factored", factored)
    if factored and amsgrad:
        raise ValueError(
            "factored=True cannot go with amsgrad=True, whose maximum needs a full second moment; "
            "omit one of them"
        )
    return elementwise_optimizer(rule, learning_rate, hyper, mask, options, bool(factored))


def sr_adam(
    learning_rate: Rate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
    amsgrad: bool = False,
    *,
    eps_root: ArrayLike = NO_EPS_ROOT,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
    state_dtype: DTypeLike | None = None,
    error_feedback: str | None = None,
    seed: ArrayLike = 0,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam as `torch.optim.Adam` defines it, with weights and moments rounded stochastically.

    It is `sr_adamw`, except that `weight_decay * p` is added to the gradient (L2 decay).
    """
    own_dtypes = (("mu_dtype", "mu", mu_dtype),)
    options = SharedOptions(
        state_dtype, seed, backend, max_grad_norm, skip_nonfinite, own_dtypes, error_feedback
    )
    hyper = {"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root, "weight_decay": weight_decay}
    rule = _rule("l2", amsgrad, nesterov, eps_root)
    return elementwise_optimizer(rule, learning_rate, hyper, mask, options)
