"""Tries a GPU kernel on a small step, while there is still time to choose XLA."""

import concurrent.futures
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.elementwise import launch, xla
from kernels_pallas.elementwise.body import Operands, SharedScalars, Step
from kernels_pallas.elementwise.launch import Launcher
from kernels_pallas.formats.int8 import GROUP, SCALE_DTYPE
from kernels_pallas.rules.adam import Adam


def _check(launcher: Launcher, device: Any, int8: bool) -> None:
    body, shape = Step(Adam("decoupled")), (2 * launcher.block,)
    keys = np.array([[1, 2, 0, 0], [3, 4, 0, 0]], np.uint32)
    own = Adam.Scalars(0.9, 0.1, 0.99, 0.01, 1, 1e-8)
    scalars = np.array([*SharedScalars(rate=0.01, decay=1e-3), *own], np.float32)
    values = np.random.default_rng(0).normal(size=(2, 4, *shape)).astype(jnp.bfloat16)
    leaves = [Operands(grad, weight, tuple(moments)) for grad, weight, *moments in values]
    if int8:
        mean, root = values[0, 2:]
        codes = (40 * mean).astype(np.int8), (40 * abs(root)).astype(np.uint8)
        scales = (np.ones(len(mean) // GROUP, SCALE_DTYPE),) * 2
        leaves = [leaf._replace(moments=codes, scales=scales) for leaf in leaves]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("trial",)), jax.P())
    scalars, keys, leaves = jax.device_put((scalars, keys, leaves), sharding)

    step = jax.jit(functools.partial(launch.run, launcher, [body] * 2, [shape] * 2))
    expected = [xla.run(body, shape, scalars, *pair) for pair in zip(keys, leaves, strict=True)]
    got, wanted = (
        np.concatenate(jax.tree.leaves(x), dtype=np.float32)
        for x in (step(scalars, keys, leaves), expected)
    )
    if (share := np.mean(got == wanted)) < 0.99:
        raise RuntimeError(f"it matches XLA in only {share:.0%} of elements")


def check_in_jax(launcher: Launcher, device: Any, int8: bool = False) -> None:
    """Raises unless the kernel gives XLA's results on `device`."""
    # Another thread is outside whatever trace and mesh the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(_check, launcher, device, int8).result()
