"""Runs bodies over leaves on the chosen engine, under any JAX transformation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_opt._backends import _cpu, _sharding
from jax_opt._backends._choice import Choice
from jax_opt._backends._per_shard import per_shard
from kernels_pallas import _gram, _launch, _xla
from kernels_pallas._bodies import Arrays, Body, compute_dtype
from kernels_pallas._launch import Launch


def _with_plain_twin(
    choice: Choice, kernel: Callable[..., Any], plain: Callable[..., Any]
) -> Callable[..., Any]:
    """Makes `kernel` batchable and differentiable, given the same function in plain JAX."""
    looped = jax.custom_batching.sequential_vmap(kernel)

    @jax.custom_jvp
    def call(*args: Any) -> Any:
        if not choice.automatic:
            return looped(*args)
        # Tracing cannot see that arrays are committed to another platform than the default.
        platform = "cpu" if choice.engine == "cpu" else "cuda"
        return lax.platform_dependent(*args, default=plain, **{platform: looped})

    call.defjvp(functools.partial(jax.jvp, plain))
    return call


def _run_xla(
    bodies: Sequence[Body], scalars: jax.Array, keys: jax.Array, leaves: Sequence[Arrays]
) -> list[Arrays]:
    return [
        _xla.run(body, scalars, keys[row], inputs)
        for row, (body, inputs) in enumerate(zip(bodies, leaves, strict=True))
    ]


def _run_kernels(
    choice: Choice,
    bodies: Sequence[Body],
    scalars: jax.Array,
    keys: jax.Array,
    leaves: Sequence[Arrays],
) -> list[Arrays]:
    engine, shardable = _cpu.run, True
    if isinstance(launch := choice.engine, Launch):
        engine = functools.partial(_launch.run, launch)
        # The callbacks of Mosaic's interpreter cannot be partitioned.
        shardable = not (launch.interpret and launch.compiler == "mosaic")
    if shardable and _sharding.may_be_sharded(leaves[0][0]):
        return per_shard(engine, bodies, scalars, keys, leaves)
    return engine(bodies, [()] * len(leaves), scalars, keys, leaves)


def run(
    choice: Choice,
    bodies: Sequence[Body],
    scalars: jax.Array,
    keys: jax.Array,
    leaves: Sequence[Arrays],
) -> list[Arrays]:
    """Runs `bodies[i]` on the inputs `leaves[i]` with the key `keys[i]`."""
    # Keeps XLA from folding constants into the elementwise code, which would make its bits
    # depend on what was traced, and from deriving the keys again for each element.
    scalars, keys = lax.optimization_barrier((scalars, keys))
    taken = [choice.takes(body, inputs) for body, inputs in zip(bodies, leaves, strict=True)]
    results: dict[int, Arrays] = {}
    for by_kernel in set(taken):
        rows = [row for row in range(len(leaves)) if taken[row] == by_kernel]
        some_bodies = [bodies[row] for row in rows]
        call: Callable[..., list[Arrays]] = functools.partial(_run_xla, some_bodies)
        if by_kernel:
            kernel = functools.partial(_run_kernels, choice, some_bodies)
            call = _with_plain_twin(choice, kernel, call)
        outputs = call(scalars, keys[np.array(rows)], [leaves[row] for row in rows])
        results.update(zip(rows, outputs, strict=True))
    return [results[row] for row in range(len(leaves))]


def _sum_squares_xla(factor: jax.Array, grads: Sequence[jax.Array]) -> jax.Array:
    wide = (g.astype(compute_dtype(g.dtype)) for g in grads)
    sums = (jnp.sum(jnp.square(g * factor.astype(g.dtype))) for g in wide)
    return sum(sums, jnp.zeros_like(factor))


def sum_squares(choice: Choice, factor: jax.Array, grads: Sequence[jax.Array]) -> jax.Array:
    """The sum of (gradient * factor) ** 2 over all elements of all `grads`."""
    narrow = all(x.dtype != jnp.float64 for x in (factor, *grads))
    if choice.engine == "cpu" and grads and narrow and not _sharding.may_be_sharded(grads[0]):
        return _with_plain_twin(choice, _cpu.sum_squares, _sum_squares_xla)(factor, grads)
    return _sum_squares_xla(factor, grads)


def gram(choice: Choice, x: jax.Array) -> jax.Array:
    """X·Xᵀ."""
    launch = choice.gram_launch(x)
    return x @ x.T if launch is None else _gram.gram(launch, x)
