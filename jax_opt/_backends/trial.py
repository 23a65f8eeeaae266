"""Compares a Pallas kernel with XLA on a sample, while XLA can still be chosen."""

import concurrent.futures
import functools
from typing import Any

import jax
import numpy as np

from jax_opt._backends.xla import Xla
from kernels_pallas.elementwise import launch, trial
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.launch import Launcher
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.formats.coded import GROUP


def _check(launcher: Launcher, device: Any, body: Step, dtypes: Operands) -> None:
    leaves = [trial.sample(body, dtypes, seed) for seed in range(2)]
    scalars = np.array(trial.numbers(body.scalar_count), np.float32)
    keys = np.array([[1, 2, 0, 0], [3, 4, 99 * GROUP, 0]], np.uint32)  # the second is a shard's
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("trial",)), jax.P())
    arrays = jax.device_put((scalars, keys, leaves), sharding)
    work = [body] * 2, [leaf.source.shape for leaf in leaves]
    got = jax.jit(functools.partial(launch.run, launcher, *work))(*arrays)
    wanted = jax.jit(functools.partial(Xla().run, *work))(*arrays)
    for each in zip(leaves, got, wanted, strict=True):
        trial.check(body, *each)


@functools.cache
def fault_of(launcher: Launcher, device: Any, body: Step, dtypes: Operands) -> str | None:
    """Why this kernel must not run on `device`, if it must not."""
    # Another thread is outside whatever trace and mesh the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(_check, launcher, device, body, dtypes).exception()
    if error is None:
        return None
    return f"the Pallas kernel failed its check: {type(error).__name__}: {error}"
