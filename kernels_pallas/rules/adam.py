"""Adam, AdamW and AMSGrad, as torch.optim defines them, with optax's Nesterov and `eps_root`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.powers import one_minus_power
from kernels_pallas.rules.rule import Hyper, Moments, Product, Range, Rule

_MEAN = Buffer("mu", "exp_avg", "exp_avg")
# A root needs half the exponent range of the second moment itself.
_RMS = Buffer("nu_sqrt", "exp_avg_sq_sqrt", "exp_avg_sq", is_root=True)
# AMSGrad's maximum would keep the largest noise of rounding the RMS, and so shrink every step.
_AMSGRAD_ROOTS = (
    dataclasses.replace(_RMS, wants_float32=True),
    Buffer(
        "max_nu_sqrt", "max_exp_avg_sq_sqrt", "max_exp_avg_sq", is_root=True, wants_float32=True
    ),
)

NO_EPS_ROOT = np.float32(0)
"""optax.inject_hyperparams would put a Python float in its state, where checkpoints have none."""

# Up to this b2, the RMS itself varies far more than the noise of rounding it does.
_NOISE_MATTERS_ABOVE = 0.951
_IDLE_BELOW = np.float32(64)  # a gradient so many times below its root counts as none


in_a_kernel = jax.make_user_context(default_value=False)
"""Mosaic in jax 0.11.2 cannot compile a custom derivative, and a kernel needs none."""


def safe_root(square: jax.Array) -> jax.Array:
    return jnp.sqrt(square) if in_a_kernel.value else _differentiable_root(square)


_differentiable_root = jax.custom_jvp(lambda square: jnp.sqrt(square))


@_differentiable_root.defjvp
def _slope_of_root(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    # At a zero gradient the true slope is infinite, and would make every derivative NaN.
    root = safe_root(*primals)
    return root, tangents[0] * jnp.where(root == 0, 0, 0.5 / jnp.where(root == 0, 1, root))


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    amsgrad: bool = False
    nesterov: bool = False
    has_eps_root: bool = False

    normalises: ClassVar = True

    class Scalars(NamedTuple):
        b1: ArrayLike
        one_minus_b1: ArrayLike
        b2: ArrayLike
        one_minus_b2: ArrayLike
        rms_correction: ArrayLike  # undoes the bias toward its start at zero
        eps: ArrayLike
        eps_root: ArrayLike = 0.0
        ahead: ArrayLike = 0.0  # with Nesterov, the momentum's weight beside the gradient's
        bound: ArrayLike = 0.0  # on a factored step's direction

    @property
    def hyperparameters(self) -> Mapping[str, Range]:
        ranges = {"b1": Range(1), "b2": Range(1), "eps": Range()}
        return {**ranges, "eps_root": Range()} if self.has_eps_root else ranges

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (_MEAN, *_AMSGRAD_ROOTS) if self.amsgrad else (_MEAN, _RMS)

    def scalars(self, hyper: Hyper, count: jax.Array, times: Product) -> tuple[ArrayLike, Scalars]:
        b1, b2 = hyper["b1"], hyper["b2"]
        steps = count.astype(b1.dtype) + 1
        # XLA would turn 1 / sqrt into an approximate instruction.
        correction = jnp.sqrt(1 / one_minus_power(b2, steps, times))
        # A gradient below this adds nothing to the RMS, because its square is flushed to zero.
        # Only eps then keeps its step from being huge.
        flushed = jnp.sqrt(jnp.finfo(b2.dtype).tiny / (1 - b2))
        eps = jnp.maximum(hyper["eps"], flushed)
        filled = one_minus_power(b1, steps, times)
        scalars = self.Scalars(b1, 1 - b1, b2, 1 - b2, correction, eps, hyper.get("eps_root", 0.0))
        if self.nesterov:  # the momentum is corrected as at the next step
            scalars = scalars._replace(ahead=b1 * filled / one_minus_power(b1, steps + 1, times))
        return hyper["learning_rate"] / filled, scalars

    def direction(
        self, s: Scalars, grad: jax.Array, moments: Moments, times: Product
    ) -> tuple[jax.Array, Moments]:
        mean, rms, *peak = moments
        mean = times(mean, s.b1) + times(grad, s.one_minus_b1)
        rms = safe_root(times(rms * s.b2, rms) + times(grad * s.one_minus_b2, grad))
        peak = [jnp.maximum(old, rms) for old in peak]
        direction = self._normalised(s, grad, mean, peak[0] if self.amsgrad else rms, times)
        return direction, (mean, rms, *peak)

    def _spread(self, s: Scalars, rms: Any, times: Product) -> jax.Array:
        spread = times(rms, s.rms_correction)
        if not self.has_eps_root:
            return spread
        # A traced zero must give the bits of a plain one.
        padded = safe_root(times(spread, spread) + s.eps_root)
        return jnp.where(jnp.full_like(spread, s.eps_root) != 0, padded, spread)

    def _normalised(self, s: Scalars, grad: Any, mean: Any, rms: Any, times: Product) -> jax.Array:
        numerator = times(mean, s.ahead) + times(grad, s.one_minus_b1) if self.nesterov else mean
        return numerator / (self._spread(s, rms, times) + s.eps)

    def why_no_feedback(self, known: Mapping[str, float]) -> str | None:
        return "with a first beta of 0 there is no momentum" if known.get("b1") == 0 else None

    def reach(self, s: Any) -> tuple[Any, Any, Any]:
        reach = s.b1 / s.one_minus_b1 * (s.ahead if self.nesterov else 1)
        of_noise = jnp.sqrt(s.one_minus_b1 / (1 + s.b1))
        # Without gradients the root decays too, so the momentum moves the weight for longer.
        idle = 1 if self.amsgrad else jnp.maximum(jnp.sqrt(s.b2) - s.b1, 0) / s.one_minus_b1
        return reach, of_noise, idle

    def payback(
        self, s: Any, owed: Any, grad: jax.Array, moments: Moments, is_coded: bool, times: Product
    ) -> Any:
        spread = self._spread(s, moments[-1], times)
        divisor, is_idle = spread + s.eps, jnp.abs(grad) * _IDLE_BELOW < spread
        if is_coded and not self.reads_factors:
            # A mean is coded as a multiple of its root. If that is far below eps, the multiple
            # would be so large as to spoil its group's scale.
            divisor = jnp.minimum(divisor, 4 * spread)
        payback = divisor * owed.share
        return jnp.where(is_idle, payback * owed.idle, payback)

    def why_not_coded(self) -> str | None:
        reason = "AMSGrad's maximum would keep the largest noise of rounding, and shrink every step"
        return reason if self.amsgrad else None

    def caution(self, known: Mapping[str, float], dtypes: Sequence[np.dtype]) -> str | None:
        rms = dtypes[1]
        if self.amsgrad and rms.itemsize < 4 and known.get("b2", 1) > _NOISE_MATTERS_ABOVE:
            return (
                f"AMSGrad keeps the largest second moment so far, and so the largest noise of "
                f"rounding it to {rms}: in a long run steps become several percent too "
                "small. Leave state_dtype out."
            )
        return None
