"""Fits and applies the factors of all leaves, those of one shape in one compiled loop.

The state holds the factors batch by batch too: taking them apart at every step made a
300-leaf model compile several times slower.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_opt._backends.selection import Selection
from jax_opt._backends.sharding import spread_rows
from jax_opt._psgd import _fit
from jax_opt._psgd._apply import clip_factor, precondition
from jax_opt._psgd._norms import rms
from jax_opt._psgd._plan import Factoring, Preconditioner
from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.noise import starting_at

_BATCH_ELEMENTS = 2**22  # worked on at once, which bounds the float32 temporaries


class Batch:
    """Leaves whose layers have the same factors, as one stacked leaf with the plan `plan`."""

    def __init__(self, plans: Sequence[Factoring], rows: list[int]) -> None:
        self.rows = rows
        self._counts = [math.prod(plans[row].layers) for row in rows]
        self.plan = dataclasses.replace(plans[rows[0]], layers=(sum(self._counts),))

    def join(self, arrays: Sequence[jax.Array]) -> jax.Array:
        """From one array for each leaf of the model."""
        return jnp.concatenate([arrays[row].reshape(-1, *self.plan.axes) for row in self.rows])

    def spans(self) -> dict[int, slice]:
        """Each leaf's layers."""
        bounds = itertools.pairwise(itertools.accumulate(self._counts, initial=0))
        return {row: slice(*pair) for row, pair in zip(self.rows, bounds, strict=True)}

    def split(self, joined: jax.Array) -> dict[int, jax.Array]:
        return dict(zip(self.rows, lax.split(joined, self._counts), strict=True))

    def layer_keys(self, keys: jax.Array) -> jax.Array:
        layers = np.array(list(itertools.chain(*map(range, self._counts))), np.uint64)
        origins = layers * math.prod(self.plan.axes)
        origin = Index(origins.astype(np.uint32), (origins >> 32).astype(np.uint32))
        return starting_at(keys[np.repeat(self.rows, self._counts)], origin)

    def map(self, function: Callable[..., Any], *joined: Any) -> Any:
        total = len(jax.tree.leaves(joined)[0])
        most = max(_BATCH_ELEMENTS // math.prod(self.plan.axes), 1)
        # A divisor, since a remainder would be compiled separately.
        size = max(n for n in range(1, min(most, total) + 1) if total % n == 0)
        if size == total:
            return jax.vmap(function)(*joined)
        return lax.map(lambda args: function(*args), joined, batch_size=size)


def batches(plans: Sequence[Factoring]) -> list[Batch]:
    """In the order of each batch's first leaf. Empty leaves are in none."""
    rows = collections.defaultdict(list)
    for row, plan in enumerate(plans):
        if plan.axes:
            rows[dataclasses.replace(plan, layers=())].append(row)
    return [Batch(plans, alike) for alike in rows.values()]


def fit_batch(
    batch: Batch,
    selection: Selection,
    scale_free: bool,
    settings: _fit.FitSettings,
    keys: jax.Array,
    grads: jax.Array,
    momenta: jax.Array,
    preconditioners: Preconditioner,
) -> Preconditioner:
    def fit_layer(old: Preconditioner, momentum: jax.Array, grad: jax.Array, key: jax.Array) -> Any:
        noise = _fit.draw_noise(key, old.factors)
        args = selection, settings, old, momentum.astype(batch.plan.dtype), noise
        return _fit.fit_scale_free(*args, jnp.any(grad != 0)) if scale_free else _fit.fit(*args)

    return spread_rows(
        functools.partial(batch.map, fit_layer),
        preconditioners,
        momenta,
        grads,
        batch.layer_keys(keys),
    )


def precondition_batch(
    batch: Batch, max_update_rms: Any, momenta: jax.Array, preconditioners: Preconditioner
) -> dict[int, jax.Array]:
    """Each leaf's direction: its momentum, preconditioned and clipped layer by layer."""
    dtype = batch.plan.dtype

    def precondition_layer(preconditioner: Preconditioner, momentum: jax.Array) -> Any:
        direction = precondition(preconditioner.factors, momentum.astype(dtype))
        size = rms(direction)
        # A first gradient that comes between fits gets the scale that a fit would give it.
        unfitted = (preconditioner.lipschitz[0] == 0) & (size > 0)
        scale = jnp.where(unfitted, 1 / size, 1)
        return direction, scale * clip_factor(size * scale, jnp.asarray(max_update_rms, dtype))

    directions, scales = batch.map(precondition_layer, preconditioners, momenta)
    # Scaled out here, XLA does it in the pass that splits the batch.
    return batch.split(directions * scales.reshape(-1, *(1,) * len(batch.plan.axes)))
