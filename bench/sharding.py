"""Each device's share of the state, and the bytes in a step's collectives, on host devices."""

import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_opt
from bench._contenders import count
from bench._options import Options
from bench._table import Row, Table
from bench.psgd_time import blocks

_COLLECTIVE = re.compile(r"= (.+?) (?:all-[\w-]+|collective-permute|reduce-scatter)\(")


def _collective_bytes(hlo: str) -> int:
    """The sizes of the collectives' results on one device."""
    return sum(
        int(bits) // 8 * math.prod(int(n) for n in sizes.split(",") if n)
        for shapes in _COLLECTIVE.findall(hlo)
        for bits, sizes in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", shapes)
    )


def _measure(name: str, devices: int, width: int) -> Row:
    tx, shapes = getattr(jax_opt, name)(1e-3), [*blocks(width)] * 4
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], ("x",)), jax.P("x"))
    params = [jnp.zeros(shape, "bfloat16", device=sharding) for shape in shapes]
    state = jax.jit(tx.init, out_shardings=jax_opt.state_shardings(tx, params))(params)

    def step(params: Any, state: Any, grads: Any) -> Any:
        return jax_opt.step(tx, grads, state, params)

    same = jax.tree.map(lambda x: x.sharding, (params, state))
    hlo: Any = jax.jit(step, out_shardings=same).lower(params, state, params).compile().as_text()
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    sizes = {"state": held, "traffic": _collective_bytes(hlo)}
    return {"name": name, "devices": devices, **{k: v / count(shapes) for k, v in sizes.items()}}


def run(options: Options) -> Iterator[Table]:
    # The number of host devices is fixed when JAX starts.
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    command = [sys.executable, "-m", "bench.sharding", *["--small"] * options.small]
    output = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    title = "Eight blocks of width 384, sharded by rows: bytes on each device, a parameter"
    yield Table(title, json.loads(output))


if __name__ == "__main__":
    cases = [(name, n, 384) for name in ("sr_adamw", "psgd_kron", "sr_muon") for n in (1, 8)]
    print(
        json.dumps([_measure(*case) for case in ([("sr_adamw", 2, 8)] if sys.argv[1:] else cases)])
    )
