"""The sum of (gradient * factor) ** 2 without a kernel, a bucket at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from jax_opt._for_torch import ONLY_XLA, dispatch
from kernels_pallas.formats.coded import GROUP, Format
from torch_bridge._routes.route import Gradients, Number, Tensors
from torch_bridge._routes.triton.layout import BLOCK, NORM_CHUNK
from torch_bridge._tensors import torch_dtype


def _in_the_kernels_order(squares: torch.Tensor) -> torch.Tensor:
    """Sums in the CPU kernel's order, to get its bits: each column of a chunk in float32, row
    after row, and then the columns in float64."""
    if len(squares) <= BLOCK:
        return squares.sum(dtype=torch.float64)
    length = min(len(squares) + -len(squares) % BLOCK, NORM_CHUNK)
    padded = torch.nn.functional.pad(squares, (0, -len(squares) % length))
    rows = padded.view(-1, length // BLOCK, BLOCK).unbind(1)
    return functools.reduce(torch.add, rows).sum(dtype=torch.float64)


def decode(format: Format, codes: jax.Array, scales: jax.Array) -> jax.Array:
    return format.decode([codes.reshape(-1, GROUP)], [scales[:, None]])[0].ravel()


def _parts(route: Any, grads: Gradients, tensors: Tensors) -> Iterator[torch.Tensor]:
    """The gradients' values, a bucket at a time. `route` is a `TracedRoute`."""
    length = max(route.bucket_elements, NORM_CHUNK)
    for number, row in enumerate(grads.rows):
        parts = tensors.flat[row].view(-1).split(length)
        if not grads.format:
            yield from parts
            continue
        scales = tensors.flat[grads.scale_rows[number]].view(-1).split(length // GROUP)
        for pair in zip(parts, scales, strict=True):
            values = route.run(decode, grads.format, *pair, elementwise=True)
            yield values
            route.finish()


def in_torch(
    route: Any, grads: Gradients, dtype: np.dtype, factor: Number, tensors: Tensors
) -> Number:
    unit = factor.to(route.device) if isinstance(factor, torch.Tensor) else factor
    sums = []
    for part in _parts(route, grads, tensors):
        squares = (part.to(torch_dtype(dtype)) * unit).square_()
        sums.append(_in_the_kernels_order(squares) if part.is_cpu else squares.sum())
    total = torch.stack(sums).sum()
    return float(total) if total.is_cpu else total


def _squares(_: None, unit: jax.Array, grad: jax.Array) -> jax.Array:
    return dispatch.sum_squares(ONLY_XLA, unit, [grad])


def in_jax(
    route: Any, grads: Gradients, dtype: np.dtype, factor: Number, tensors: Tensors
) -> float:
    """It adds in the order that `jax_opt` does, to get its bits."""
    unit = np.array(float(factor), dtype)
    sums = [float(route.run(_squares, None, unit, tensors.flat[row])) for row in grads.rows]
    with np.errstate(over="ignore"):
        return float(np.cumsum(sums, dtype=dtype)[-1])
