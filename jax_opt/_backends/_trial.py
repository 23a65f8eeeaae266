"""Tries a GPU kernel on a small step, while there is still time to choose XLA."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas import _launch, _xla
from kernels_pallas._bodies import Step
from kernels_pallas._launch import Launch
from kernels_pallas._rules import Adam, Scalars


def check(launch: Launch, run: Callable[[Step, np.ndarray, np.ndarray, list[Any]], Any]) -> None:
    """Raises unless `run(body, scalars, keys, leaves)` returns the outputs that XLA does."""
    body, keys = Step(Adam(), "decoupled"), np.array([[1, 2], [3, 4]], np.uint32)
    scalars = np.array(Scalars(0.01, 1e-3, 1, 1, 0.9, 0.1, 0.99, 0.01, 1, 1e-8), np.float32)
    values = np.random.default_rng(0).normal(size=(2, 4, 2 * launch.block)).astype(jnp.bfloat16)
    leaves = list(map(tuple, values))
    got = np.array(run(body, scalars, keys, leaves), np.float32)
    expected = [_xla.run(body, scalars, *pair) for pair in zip(keys, leaves, strict=True)]
    if (share := np.mean(got == np.array(expected, np.float32))) < 0.99:
        raise RuntimeError(f"it matches XLA in only {share:.0%} of elements")


def check_in_jax(launch: Launch, device: Any) -> None:
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("trial",)), jax.P())

    def run(body: Step, scalars: np.ndarray, keys: np.ndarray, leaves: list[Any]) -> Any:
        step = functools.partial(_launch.run, launch, [body] * len(leaves), [()] * len(leaves))
        return jax.jit(step)(*jax.device_put((scalars, keys, leaves), sharding))

    # Another thread is outside whatever trace and mesh the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(check, launch, run).result()
