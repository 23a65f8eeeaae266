"""Fits and applies the factors of all leaves, those of one shape in one compiled loop."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_opt._backends._choice import Choice
from jax_opt._psgd import _fit
from jax_opt._psgd._apply import clip_factor, precondition
from jax_opt._psgd._norms import rms
from jax_opt._psgd._plan import Plan, Preconditioner
from kernels_pallas._noise import advance_key

_BATCH_ELEMENTS = 2**22  # worked on at once, which bounds the float32 temporaries


class _Batch:
    """Leaves whose layers have the same factors, concatenated along an axis of layers."""

    def __init__(self, plans: Sequence[Plan], rows: list[int]) -> None:
        self.rows, self.axes = rows, plans[rows[0]].axes
        self._layers = [plans[row].layers for row in rows]
        self._counts = [math.prod(layers) for layers in self._layers]

    def join(self, trees: Sequence[Any]) -> Any:
        """From one tree for each leaf of the model, with the leaf's layers in front."""

        def concatenate(*arrays: jax.Array) -> jax.Array:
            pairs = zip(arrays, self._layers, strict=True)
            return jnp.concatenate([x if layers else x[None] for x, layers in pairs])

        return jax.tree.map(concatenate, *(trees[row] for row in self.rows))

    def split(self, tree: Any) -> dict[int, Any]:
        starts = itertools.accumulate(self._counts, initial=0)
        return {
            row: jax.tree.map(
                lambda x, at=slice(start, start + layers[0]) if layers else start: x[at], tree
            )
            for row, start, layers in zip(self.rows, starts, self._layers, strict=False)
        }

    def layer_keys(self, keys: jax.Array) -> jax.Array:
        layers = np.concatenate([np.arange(count) for count in self._counts])
        offsets = (layers * math.prod(self.axes)).astype(np.uint32)
        return advance_key(keys[np.repeat(self.rows, self._counts)], jnp.asarray(offsets))

    def map(self, function: Callable[..., Any], *joined: Any) -> Any:
        total = sum(self._counts)
        most = max(_BATCH_ELEMENTS // math.prod(self.axes), 1)
        # A divisor, since a remainder would be compiled separately.
        size = max(n for n in range(1, min(most, total) + 1) if total % n == 0)
        if size == total:
            return jax.vmap(function)(*joined)
        return lax.map(lambda args: function(*args), joined, batch_size=size)


def _batches(plans: Sequence[Plan], preconditioners: Sequence[Preconditioner]) -> list[_Batch]:
    rows = collections.defaultdict(list)
    for row, (plan, preconditioner) in enumerate(zip(plans, preconditioners, strict=True)):
        if plan.axes:
            rows[plan.axes, plan.dense, preconditioner.lipschitz.dtype].append(row)
    return [_Batch(plans, alike) for alike in rows.values()]


def _as_planned(plans: Sequence[Plan], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    pairs = zip(plans, arrays, strict=True)
    return [x.reshape(plan.layers + plan.axes) if plan.axes else x for plan, x in pairs]


def fit_all(
    choice: Choice,
    scale_free: bool,
    plans: Sequence[Plan],
    settings_in: Callable[[np.dtype], _fit.FitSettings],
    keys: jax.Array,
    grads: Sequence[jax.Array],
    momenta: Sequence[jax.Array],
    preconditioners: Sequence[Preconditioner],
) -> list[Preconditioner]:
    def fit_layer(old: Preconditioner, momentum: jax.Array, grad: jax.Array, key: jax.Array) -> Any:
        dtype = old.lipschitz.dtype
        args = (
            choice,
            settings_in(dtype),
            old,
            momentum.astype(dtype),
            _fit.draw_noise(key, old.factors),
        )
        return _fit.fit_scale_free(*args, jnp.any(grad != 0)) if scale_free else _fit.fit(*args)

    trees = preconditioners, _as_planned(plans, momenta), _as_planned(plans, grads)
    results = dict(enumerate(preconditioners))
    for batch in _batches(plans, preconditioners):
        results |= batch.split(
            batch.map(fit_layer, *map(batch.join, trees), batch.layer_keys(keys))
        )
    return list(results.values())


def precondition_all(
    plans: Sequence[Plan],
    max_update_rms: Any,
    momenta: Sequence[jax.Array],
    preconditioners: Sequence[Preconditioner],
) -> list[jax.Array]:
    """Each leaf's direction: its momentum, preconditioned and clipped layer by layer."""

    def precondition_layer(preconditioner: Preconditioner, momentum: jax.Array) -> Any:
        dtype = preconditioner.lipschitz.dtype
        direction = precondition(preconditioner.factors, momentum.astype(dtype))
        size = rms(direction)
        # A first gradient that comes between fits gets the scale that a fit would give it.
        unfitted = (preconditioner.lipschitz[0] == 0) & (size > 0)
        scale = jnp.where(unfitted, 1 / size, 1)
        return direction, scale * clip_factor(size * scale, jnp.asarray(max_update_rms, dtype))

    trees = preconditioners, _as_planned(plans, momenta)
    results = dict(enumerate(momenta))
    for batch in _batches(plans, preconditioners):
        directions, scales = batch.map(precondition_layer, *map(batch.join, trees))
        # Scaled out here, XLA does it in the pass that splits the batch.
        results |= batch.split(directions * scales.reshape(-1, *(1,) * len(batch.axes)))
    return [x.reshape(m.shape) for x, m in zip(results.values(), momenta, strict=True)]
