"""Decides once, over all groups and devices, how to scale the gradients and whether to step."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jax_opt import _guard
from jax_opt._backends import _dispatch
from jax_opt._backends._choice import Choice
from torch_bridge import _direct, _dlpack, _dtensor
from torch_bridge._buckets import BUCKET_ELEMENTS
from torch_bridge._devices import choice_for, running_on

_norm_unit = jax.jit(_guard.norm_unit, static_argnums=1)
_judge = jax.jit(_guard.judge, static_argnums=1)


@jax.jit
def _squares_of_each(unit: jax.Array, stacked: jax.Array) -> jax.Array:
    # A loop sums each leaf in the order that `jax_opt` does; vmap would not.
    return jax.lax.map(lambda g: _dispatch.sum_squares(Choice("xla", False), unit, [g]), stacked)


def _sum_squares_in_xla(unit: np.ndarray, grads: Sequence[torch.Tensor]) -> np.ndarray:
    alike = collections.defaultdict(list)
    for row, grad in enumerate(grads):
        alike[grad.device, grad.dtype, grad.shape].append(row)
    sums = np.zeros(len(grads), unit.dtype)
    for (device, _, shape), rows in alike.items():
        for batch in _dlpack.batches(rows, BUCKET_ELEMENTS[device.type] // max(shape.numel(), 1)):
            stacked = _dlpack.stack([grads[row] for row in batch])
            with running_on(device, unit.dtype == np.float64):
                sums[batch] = _squares_of_each(unit, _dlpack.to_jax(stacked))
    return np.asarray(np.cumsum(sums)[-1])  # in the order in which JAX adds them


def _sum_squares(backend: str, unit: np.ndarray, grads: Sequence[torch.Tensor]) -> float:
    on_cpu = all(grad.is_cpu for grad in grads)
    if on_cpu and unit.dtype == np.float32 and choice_for(backend, grads[0].device).engine == "cpu":
        return _direct.sum_squares(float(unit), grads)
    return float(_sum_squares_in_xla(unit, grads))


def _sum_squares_over_ranks(backend: str, unit: np.ndarray, grads: Sequence[Any]) -> np.ndarray:
    by_mesh = collections.defaultdict(list)
    for grad in grads:
        spread = (grad.device_mesh, _dtensor.replicas(grad)) if _dtensor.is_sharded(grad) else None
        by_mesh[spread].append(_dtensor.local(grad))
    total = 0.0
    for spread, shards in by_mesh.items():
        squares = _sum_squares(backend, unit, shards)
        total += squares if spread is None else _dtensor.sum_over(spread[0], squares) / spread[1]
    with np.errstate(over="ignore"):
        return np.array(total, unit.dtype)


def grad_factor(
    backend: str, limits: _guard.Limits, skip_nonfinite: bool, grads: Sequence[torch.Tensor]
) -> float | None:
    """What to multiply every gradient by, or None if the step is to be skipped."""
    needs_norm = skip_nonfinite or limits.max_grad_norm is not None
    if limits.grad_scale == 1 and not needs_norm:
        return 1.0
    float64 = any(grad.dtype == torch.float64 for grad in grads)
    dtype, device = jnp.dtype("float64" if float64 else "float32"), grads[0].device
    with running_on(device, float64):
        squares = np.zeros((), dtype)
        if needs_norm:
            unit = np.asarray(_norm_unit(limits, dtype))
            squares = _sum_squares_over_ranks(backend, unit, grads)
        verdict = jax.device_get(_judge(limits, skip_nonfinite, squares))
        return float(verdict.grad_factor) if verdict.active else None
