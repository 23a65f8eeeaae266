"""One layer's direction: its factors are fitted if that is due, then applied."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_opt._core import guard
from jax_opt._matrix import products
from jax_opt._matrix.method import Block, Context, Layer, Method, norm
from jax_opt._psgd._apply import clip_factor, for_block, precondition
from jax_opt._psgd._fit import FitSettings, fit
from jax_opt._psgd._plan import Factoring, Preconditioner
from kernels_pallas.rules.rule import Hyper

_SMALLEST_MOMENTUM = 1e-30  # below this, the factors that whiten it would overflow


def _if(condition: Any, change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(condition, bool):
        return change(value) if condition else value
    return lax.cond(condition, change, lambda unchanged: unchanged, value)


@dataclasses.dataclass(frozen=True)
class Whitening(Method):
    scale_free: bool  # psgd_kron, not psgd_pro

    name = "PSGD"
    state_field = "preconditioners"
    shaping_arguments = "max_dense_size, max_dense_skew and stacked"

    @property
    def reads_gradient(self) -> bool:
        return self.scale_free

    def takes_blocks(self, plan: Factoring) -> bool:
        return plan.layering.long_axis is not None and not plan.dense[plan.layering.long_axis]

    def changed_buffers(self, plan: Factoring, due: bool) -> Sequence[int]:
        return range(0 if due else len(plan.dense), len(plan.dense) + 1)

    def init(self, plan: Factoring, layers: int, hyper: Hyper) -> Preconditioner:
        """A scale-free method finds its factors' scale at the first fit, which an L of 0 marks."""
        scale, lipschitz = (1, 0) if self.scale_free else (hyper["precond_init_scale"], 1)
        return plan.initial(layers, scale, lipschitz)

    def is_due(self, hyper: Hyper, count: Any, xp: Any = jnp) -> Any:
        """The steps between fits grow by one every `precond_ramp_steps`, to `precond_interval`."""
        if not self.scale_free:
            return True
        ramp, longest = (xp.int32(hyper[x]) for x in ("precond_ramp_steps", "precond_interval"))
        return count % xp.minimum(1 + count // ramp, longest) == 0

    def _settings(self, context: Context, dtype: np.dtype) -> FitSettings:
        hyper = guard.opaque(context.hyper, dtype)
        if self.scale_free:
            return FitSettings(hyper["precond_lr"], hyper["beta_lip"], hyper["relative_damping"])
        steps = context.count.astype(dtype)
        rate = hyper["precond_lr"] / jnp.sqrt(1 + steps / hyper["warmup_steps"])
        rate = jnp.maximum(rate, hyper["min_precond_lr"])
        return FitSettings(rate, hyper["beta_lip"], hyper["damping_noise_scale"])

    def _fitted(
        self, context: Context, plan: Factoring, layer: Layer, old: Preconditioner, key: jax.Array
    ) -> Preconditioner:
        settings, count = self._settings(context, plan.dtype), math.prod(plan.axes)
        fitting = functools.partial(fit, layer, key, self.scale_free)
        if not self.scale_free:
            return fitting(settings, old)

        # With no gradient since the last fit, the factors rest. They would otherwise grow as fast
        # as the momentum decays, and keep the weights moving at full speed. L has a minus sign for
        # as long as a gradient waits for a fit, which may fall on a step that has none.
        has_gradient = layer.total(lambda block: jnp.max(jnp.abs(block.grad)) != 0, jnp.logical_or)
        waits = has_gradient | jnp.signbit(old.lipschitz[0])

        def refit(old: Preconditioner) -> Preconditioner:
            old = old._replace(lipschitz=jnp.abs(old.lipschitz))
            size = layer.total(lambda block: norm(block.momentum, count), jnp.hypot)
            new = fitting(settings._replace(damping=settings.damping * size), old)
            moves = waits & (size > _SMALLEST_MOMENTUM)
            return jax.tree.map(functools.partial(jnp.where, moves), new, old)

        marked = jnp.where(waits, -jnp.abs(old.lipschitz), old.lipschitz)
        return _if(context.due, refit, old._replace(lipschitz=marked))

    def direction(
        self, context: Context, plan: Factoring, layer: Layer, own: Any, key: jax.Array
    ) -> tuple[Any, Callable[[Block], jax.Array]]:
        fitted = self._fitted(context, plan, layer, Preconditioner(own[:-1], own[-1]), key)
        times = products.for_momentum(layer.is_narrow)

        def whitened(block: Block) -> jax.Array:
            return precondition(for_block(fitted.factors, layer, block), block.momentum, times)

        size = layer.total(lambda block: norm(whitened(block), math.prod(plan.axes)), jnp.hypot)
        # A first gradient that comes between fits gets the scale that a fit would give it.
        scale = jnp.where((fitted.lipschitz[0] == 0) & (size > 0), 1 / size, 1)
        limit = jnp.asarray(context.hyper["max_update_rms"], plan.dtype)
        scale = scale * clip_factor(size * scale, limit)
        return (*fitted.factors, fitted.lipschitz), lambda block: scale * whitened(block)
