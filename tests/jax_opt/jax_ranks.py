"""One process of a jax.distributed run: RANK COUNT ADDRESS FOLDER. Two save and are killed."""

import os
import signal
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

import jax_opt

OPTIMIZERS = {
    "adamw": jax_opt.sr_adamw(0.01),
    "psgd": jax_opt.psgd_kron(0.01, state_dtype="float32"),
}


def start(mesh):
    """The same weights on any mesh."""
    values = np.random.default_rng(0).normal(size=(2, 12, 36)).astype(jax.numpy.bfloat16)
    sharding = jax.NamedSharding(mesh, jax.P(None, "x"))
    return [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in values]


def train(tx, carry, steps):
    step = jax.jit(lambda params, state: jax_opt.step(tx, params[::-1], state, params))
    for _ in range(steps):
        carry = step(*carry)
    return carry


def mesh_over(devices):
    return jax.sharding.Mesh(devices, ("x",))


def save_and_die(rank, count, address, folder):
    jax.distributed.initialize(address, count, rank, coordinator_bind_address=address)
    params = start(mesh_over(jax.devices()))
    with ocp.StandardCheckpointer() as checkpointer:
        for name, tx in OPTIMIZERS.items():
            init = jax.jit(tx.init, out_shardings=jax_opt.state_shardings(tx, params))
            checkpointer.save(f"{folder}/{name}", train(tx, (params, init(params)), 2))
    multihost_utils.sync_global_devices("saved")
    os.kill(os.getpid(), signal.SIGKILL)


def resume(folder):
    for name, tx in OPTIMIZERS.items():
        params = start(mesh_over(jax.devices()[:1]))
        expected = jax.device_get(train(tx, (params, tx.init(params)), 4))
        for count in (1, 3):
            params = start(mesh_over(jax.devices()[:count]))
            shardings = [p.sharding for p in params], jax_opt.state_shardings(tx, params)
            target = jax.tree.map(
                lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
                (params, jax.eval_shape(tx.init, params)),
                shardings,
            )
            with ocp.StandardCheckpointer() as checkpointer:
                got = train(tx, checkpointer.restore(f"{folder}/{name}", target), 2)
            tolerance = 0 if name == "adamw" else 2**-6
            for x, y in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
                assert x.dtype == y.dtype
                np.testing.assert_allclose(
                    *(np.asarray(z, np.float32) for z in (x, y)), tolerance, tolerance / 10
                )


if __name__ == "__main__":
    rank, count, address, folder = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
    if count > 1:
        save_and_die(rank, count, address, folder)
    else:
        resume(folder)
