"""Lets plain JAX stand in for a call that cannot be batched or differentiated, such as a kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax

Function = Callable[..., Any]


def batched_as(plain: Function | None, call: Function) -> Function:
    """`call`, which under `vmap` becomes `plain`, or a loop over the batch if that is None."""

    def batchable(*args: Any) -> Any:
        # JAX marks unbatched leaves with None, which in `Operands` means a slot that is absent.
        leaves, form = jax.tree.flatten(args)
        flat = jax.custom_batching.sequential_vmap(lambda *xs: call(*jax.tree.unflatten(form, xs)))
        if plain is None:
            return flat(*leaves)

        @flat.def_vmap
        def batched(size: int, is_batched: Any, *leaves: Any) -> Any:
            axes = [0 if flag else None for flag in is_batched]
            over_batch = jax.vmap(
                lambda *xs: plain(*jax.tree.unflatten(form, xs)), axes, axis_size=size
            )
            return (results := over_batch(*leaves)), jax.tree.map(lambda _: True, results)

        return flat(*leaves)

    return batchable


def differentiated_as(plain: Function, call: Function) -> Function:
    differentiable = jax.custom_jvp(lambda *args: call(*args))
    differentiable.defjvp(functools.partial(jax.jvp, plain))
    return differentiable
