"""Runs a Pallas kernel on the sample of `elementwise/trial.py`, while XLA can still be chosen."""

import concurrent.futures
import functools
from typing import Any

import jax
import numpy as np

from kernels_pallas.elementwise import launch, trial
from kernels_pallas.elementwise.body import Body
from kernels_pallas.elementwise.launch import Launcher
from kernels_pallas.elementwise.operands import Operands


def _check(launcher: Launcher, device: Any, body: Body, dtypes: Operands) -> None:
    sample = trial.sample(body, dtypes)
    # All leaves of a launch share their scalars here.
    sample = sample._replace(counts=(sample.counts[1],) * 2)
    shared = list(map(sample.shared_inputs, range(len(sample.leaves))))
    scalars = np.array(shared[0][:-2] or np.zeros(1), np.float32)  # a rounding has none
    keys = [[*x[-2:], origin, 0] for x, origin in zip(shared, sample.origins, strict=True)]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("trial",)), jax.P())
    arrays = jax.device_put((scalars, np.array(keys, np.uint32), sample.leaves), sharding)
    shapes = [leaf.source.shape for leaf in sample.leaves]
    trial.check(
        sample, jax.jit(functools.partial(launch.run, launcher, [body] * 2, shapes))(*arrays)
    )


@functools.cache
def fault_of(launcher: Launcher, device: Any, body: Body, dtypes: Operands) -> str | None:
    """Why this kernel must not run on `device`, if it must not."""
    # Another thread is outside whatever trace and mesh the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(_check, launcher, device, body, dtypes).exception()
    if error is None:
        return None
    return f"the Pallas kernel failed its check: {type(error).__name__}: {error}"
