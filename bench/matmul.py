"""The error and time of 16-bit products, with narrow sums allowed and not."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_opt
from bench._options import Options
from bench._table import Row, Table
from bench._timing import Contender, Timing, on_gpu, race, torch_device, wait_for_torch

# (batch, rows, terms, columns)
_SHAPES = {"scores": (4, 512, 64, 512), "values": (4, 512, 512, 64), "long sum": (1, 16, 65536, 16)}
_ON_GPU = {
    "scores": (64, 2048, 128, 2048),
    "values": (64, 2048, 2048, 128),
    "long sum": (1, 64, 2**20, 64),
}
_CHECKED_ROWS = 16


def _error(got: np.ndarray, a: np.ndarray, b: np.ndarray) -> Row:
    exact = a[0, :_CHECKED_ROWS].astype(np.float64) @ b[0].astype(np.float64)
    return {"error": float(np.linalg.norm(got.astype(np.float64) - exact) / np.linalg.norm(exact))}


def _in_jax(a: np.ndarray, b: np.ndarray, allow: bool) -> Contender:
    product = jax.jit(partial(jax_opt.dot_general, dimension_numbers=(((2,), (1,)), ((0,), (0,)))))
    args = jnp.asarray(a), jnp.asarray(b)
    with jax_opt.reduced_precision_reduction(allow):
        compiled = product.lower(*args).compile()
    result = [compiled(*args)]

    def step() -> None:
        result[0] = compiled(*args)

    return Contender(
        step,
        lambda: jax.block_until_ready(result),
        _error(np.asarray(result[0][0, :_CHECKED_ROWS]), a, b),
    )


def _in_torch(a: np.ndarray, b: np.ndarray, allow: bool) -> Contender:
    import torch

    import torch_bridge

    device, dtype = torch_device(), getattr(torch, a.dtype.name)
    left, right = (torch.tensor(x.view(np.int16), device=device).view(dtype) for x in (a, b))

    def step() -> Any:
        with torch_bridge.reduced_precision_reduction(allow):
            return left @ right

    error = _error(step()[0, :_CHECKED_ROWS].float().cpu().numpy(), a, b)
    return Contender(step, wait_for_torch, error)


def run(options: Options) -> Iterator[Table]:
    shapes = {"tiny": (1, 4, 64, 4)} if options.small else _ON_GPU if on_gpu() else _SHAPES
    frameworks: dict[str, Callable[..., Contender]] = {"JAX": _in_jax}
    if importlib.util.find_spec("torch"):
        frameworks["torch"] = _in_torch
    table: list[Row] = []
    for (name, (batch, rows, terms, columns)), dtype in itertools.product(
        shapes.items(), ("bfloat16", "float16")
    ):
        keys = jax.random.split(jax.random.key(0, impl="rbg"))
        a = np.asarray(jax.random.normal(keys[0], (batch, rows, terms), dtype))
        b = np.asarray(jax.random.normal(keys[1], (batch, terms, columns), dtype))
        for framework, make in frameworks.items():
            row: Row = {"name": f"{name}, {dtype}, {framework}"}
            for setting, result in race(
                {"off": partial(make, a, b, False), "on": partial(make, a, b, True)}, 5
            ).items():
                if isinstance(result, Timing):
                    row |= {
                        f"error {setting}": result.facts["error"],
                        f"ms {setting}": 1000 * result.seconds,
                    }
                else:
                    row["note"] = result
            table.append(row)
    yield Table("16-bit products with reduced_precision_reduction off and on", table)
