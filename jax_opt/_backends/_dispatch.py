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
    batchable = jax.custom_batching.sequential_vmap(kernel)
    if choice.automatic:
        # A loop over a batch would gather it if it is sharded, so XLA takes that too.
        @batchable.def_vmap
        def batched(size: int, is_batched: Any, *args: Any) -> Any:
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
            results = jax.vmap(plain, axes, axis_size=size)(*args)
            return results, jax.tree.map(lambda _: True, results)

    @jax.custom_jvp
    def call(*args: Any) -> Any:
        if not choice.automatic:
            return batchable(*args)
        if not _sharding.is_simple(args):
            return plain(*args)
        # Tracing cannot see that arrays are committed to another platform than the default.
        platform = "cpu" if choice.engine == "cpu" else "cuda"
        return lax.platform_dependent(*args, default=plain, **{platform: batchable})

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
        if _sharding.varying_axes((scalars, keys, leaves)):
            raise ValueError(
                "backend='pallas' cannot take arrays that vary along the axes of a shard_map that "
                "checks them; use backend='auto', or pass check_vma=False to shard_map"
            )
        engine = functools.partial(_launch.run, launch)
        # The callbacks of Mosaic's interpreter cannot be partitioned.
        shardable = not (launch.interpret and launch.compiler == "mosaic")
    if shardable and not _sharding.is_local(leaves):
        results = per_shard(engine, bodies, scalars, keys, leaves)
    else:
        results = engine(bodies, [()] * len(leaves), scalars, keys, leaves)
    return [
        _varying_like(outputs, (scalars, keys, inputs))
        for outputs, inputs in zip(results, leaves, strict=True)
    ]


def _varying_like(results: Any, inputs: Any) -> Any:
    """Inside `shard_map`, JAX cannot tell that a kernel's results differ where its inputs do."""
    missing = _sharding.varying_axes(inputs) - _sharding.varying_axes(results)
    return lax.pcast(results, tuple(missing), to="varying") if missing else results


def _placed_alike(inputs: Arrays) -> Arrays:
    """A leaf's inputs, all with the explicit sharding of its weight, or else of its moments."""
    kept = inputs[1:] or inputs
    model = next((x for x in kept if any(jax.typeof(x).sharding.spec)), kept[0])
    return tuple(_sharding.placed_like(x, model) for x in inputs)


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
        outputs = call(scalars, keys[np.array(rows)], [_placed_alike(leaves[row]) for row in rows])
        results.update(zip(rows, outputs, strict=True))
    return [
        tuple(map(_sharding.placed_like, results[row], inputs[1:] or inputs))
        for row, inputs in enumerate(leaves)
    ]


def _sum_squares_xla(factor: jax.Array, grads: Sequence[jax.Array]) -> jax.Array:
    wide = (g.astype(compute_dtype(g.dtype)) for g in grads)
    sums = (jnp.sum(jnp.square(g * factor.astype(g.dtype))) for g in wide)
    return sum(sums, jnp.zeros_like(factor))


def sum_squares(choice: Choice, factor: jax.Array, grads: Sequence[jax.Array]) -> jax.Array:
    """The sum of (gradient * factor) ** 2 over all elements of all `grads`."""
    narrow = all(x.dtype != jnp.float64 for x in (factor, *grads))
    plain_types = _sharding.is_local(grads) and not _sharding.varying_axes((factor, grads))
    if choice.engine == "cpu" and grads and narrow and plain_types:
        return _with_plain_twin(choice, _cpu.sum_squares, _sum_squares_xla)(factor, grads)
    return _sum_squares_xla(factor, grads)


def gram(choice: Choice, x: jax.Array) -> jax.Array:
    """X·Xᵀ."""
    launch = choice.gram_launch(x)
    return x @ x.T if launch is None else _gram.gram(launch, x)
