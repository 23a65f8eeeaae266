"""Runs any back end of JAX on copies or views that go through DLPack. It supports everything."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jax_opt._for_torch import ONLY_XLA, Selection, dispatch, leaf_keys, step_scalars
from kernels_pallas.elementwise.block import Kernel
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.noise import count_for_jax
from kernels_pallas.elementwise.verdict import Verdict
from kernels_pallas.formats.plain import compute_dtype
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import buckets, exchange
from torch_bridge._routes.buckets import Piece
from torch_bridge._routes.devices import running_on, selection_for
from torch_bridge._routes.route import (
    Launch,
    Member,
    Number,
    Route,
    StepValues,
    SumSquares,
    Tensors,
    Work,
)
from torch_bridge._tensors import jax_dtype


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scalars_and_hashes(
    body: Step, positions: int, numbers: Any, words: Any
) -> tuple[jax.Array, jax.Array]:
    """Numbers come packed, as each argument is a transfer to the device: `numbers` is a group's
    row of `StepValues`, and `words` has the seed and the step count."""
    *values, grad_factor = numbers
    hyper, count = dict(zip(body.hyperparameters, values, strict=True)), words[-1].astype(jnp.int32)
    scalars = step_scalars(body, hyper, count, Verdict(grad_factor, True), numbers.dtype)
    return scalars, leaf_keys(words, count, jnp.arange(positions))[:, :2]


@jax.jit
def _squares_of_each(unit: jax.Array, stacked: jax.Array) -> jax.Array:
    # A loop sums each leaf in the order that `jax_opt` does; vmap would not.
    return jax.lax.map(lambda grad: dispatch.sum_squares(ONLY_XLA, unit, [grad]), stacked)


def _sum_squares(rows: Sequence[int], dtype: np.dtype, factor: Number, tensors: Tensors) -> float:
    unit = dtype.type(float(factor))
    grads, alike = [tensors.flat[row] for row in rows], collections.defaultdict(list)
    for row, grad in enumerate(grads):
        alike[grad.dtype, grad.shape].append(row)
    sums, device = np.zeros(len(grads), unit.dtype), grads[0].device
    with running_on(device, unit.dtype == np.float64):
        for (_, shape), same in alike.items():
            most = buckets.BUCKET_ELEMENTS[device.type] // max(shape.numel(), 1)
            for batch in exchange.batches(same, most):
                stacked = exchange.stack([grads[row] for row in batch])
                sums[batch] = exchange.call(functools.partial(_squares_of_each, unit), stacked)
    with np.errstate(over="ignore"):
        return float(np.cumsum(sums)[-1])  # in the order in which JAX adds them


@dataclasses.dataclass(frozen=True)
class DLPack(Route):
    selection: Selection

    name: ClassVar[str] = "xla"
    backends: ClassVar[tuple[str, ...]] = ("triton", "cpu", "pallas", "xla")
    purpose: ClassVar[str] = "it reaches any device that JAX has, through DLPack"

    @classmethod
    def open(cls, backend: str, device: torch.device) -> Self | None:
        # Results need new memory here anyway, which leaves the in-place kernels no advantage.
        return cls(selection_for("pallas" if backend == "pallas" else "xla", device))

    def supports(self, work: Work, places: Sequence[Place]) -> bool:
        return True

    def step_pieces(
        self, kernel: Kernel, scalars: np.ndarray, pieces: list[Piece], written: set[int]
    ) -> None:
        buckets.step(self.selection, kernel, scalars, pieces, written)

    def prepare(self, work: Work, members: Sequence[Member]) -> Launch:
        precision = compute_dtype(jax_dtype(work.dtypes.weight))
        # Keys are made for a round number of positions, so that few sizes are compiled.
        key_count = 1 << max(max(member.position for member in members).bit_length(), 10)

        def launch(step: StepValues, tensors: Tensors) -> None:
            alike = collections.defaultdict(list)
            for member in members:
                kernel = Kernel(work.body, member.place.gaps, member.place.huge)
                alike[kernel, step.groups[member.group], step.counts[member.row]].append(member)
            with running_on(work.device, torch.float64 in work.dtypes.flat):
                for (kernel, (low, high, *numbers), count), same in alike.items():
                    words = np.array([low, high, count_for_jax(count)], np.uint32)
                    scalars, hashes = jax.device_get(
                        _scalars_and_hashes(
                            work.body, key_count, np.array(numbers, precision), words
                        )
                    )
                    pieces = [
                        Piece(
                            x.row, hashes[x.position], x.place.origin, 0, tensors.of(x).map(_flat)
                        )
                        for x in same
                    ]
                    self.step_pieces(kernel, scalars, pieces, step.written)

        return launch

    def prepare_squares(
        self, rows: Sequence[int], grads: Sequence[torch.Tensor], dtype: np.dtype
    ) -> SumSquares | None:
        return functools.partial(_sum_squares, rows, dtype)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim == 1 else tensor.view(-1)
