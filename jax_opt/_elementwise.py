"""What SGD and Adam share: their state's life, and one step from arguments to kernels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jax_opt import _guard
from jax_opt._arguments import (
    Common,
    Mask,
    Rate,
    check_mask,
    check_number,
    check_rate,
    is_zero,
    rate_at,
)
from jax_opt._backends import _dispatch
from jax_opt._backends._choice import Choice
from jax_opt._backends._sharding import sharded_like
from jax_opt._guard import Verdict
from jax_opt._leaves import Leaves
from jax_opt._transform import Request, check_state, transformation
from kernels_pallas._bodies import Arrays, Decay, Step, compute_dtype
from kernels_pallas._noise import derive_key
from kernels_pallas._rules import Rule, Scalars

Hyper = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """The part of an elementwise optimizer that is fixed at compile time."""

    rule: Rule
    decay: Decay
    state_type: Any  # a NamedTuple of count, skipped and then the moments
    moments: tuple[str, ...]  # those in use; the others are None
    scalars: Callable[[Hyper, jax.Array], Scalars]  # from hyperparameters and steps taken


def leaf_keys(seed: Any, count: jax.Array, positions: Any, stream: Any = 0) -> jax.Array:
    """A key for each leaf at this step. `stream` tells apart several uses for one leaf."""
    return derive_key([seed[0], seed[1], count, stream, positions])


def pack(scalars: Scalars, verdict: Verdict, dtype: np.dtype) -> jax.Array:
    """The vector that kernels take."""
    scalars = scalars._replace(grad_factor=verdict.grad_factor, active=verdict.active)
    values = [jnp.asarray(x, dtype) for x in scalars]
    # Stacking fails if only some values are under a vmap over a sharded batch. This puts all
    # of them there, and compiles to nothing.
    anchor = sum(values)
    return jnp.stack([jnp.where(False, anchor, x) for x in values])


def step_scalars(
    algorithm: Algorithm, hyper: Hyper, count: jax.Array, verdict: Verdict, dtype: np.dtype
) -> jax.Array:
    """Every scalar of one step. PyTorch's come from here too, so that the bits agree."""
    hyper = _guard.opaque(hyper, dtype)
    decay = hyper["weight_decay"]
    if algorithm.decay == "decoupled":
        decay = decay * hyper["learning_rate"]
    return pack(algorithm.scalars(hyper, count)._replace(decay=decay), verdict, dtype)


def run_steps(
    choice: Choice,
    bodies: Sequence[Step],
    scalars_in: Callable[[np.dtype], jax.Array],
    keys: jax.Array,
    leaves: Sequence[Arrays],
) -> list[Arrays]:
    """Steps each leaf, with scalars in the precision that its weight is stepped in."""
    dtypes = [compute_dtype(inputs[1].dtype) for inputs in leaves]
    results: dict[int, Arrays] = {}
    for dtype in dict.fromkeys(dtypes):
        rows = [row for row in range(len(leaves)) if dtypes[row] == dtype]
        outputs = _dispatch.run(
            choice,
            [bodies[row] for row in rows],
            scalars_in(dtype),
            keys[np.array(rows)],
            [leaves[row] for row in rows],
        )
        results.update(zip(rows, outputs, strict=True))
    return [results[row] for row in range(len(leaves))]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    algorithm: Algorithm,
    decaying: tuple[bool, ...],
    request: Request,
    hyper: Hyper,
    count: jax.Array,
    skipped: jax.Array,
    moments: list[list[jax.Array]],
) -> tuple[list[Arrays], tuple[jax.Array, jax.Array]]:
    verdict = request.verdict()
    body = Step(algorithm.rule, algorithm.decay, request.emits_update, request.skip_nonfinite)
    results = run_steps(
        request.choice,
        [body if decays else dataclasses.replace(body, decay="none") for decays in decaying],
        functools.partial(step_scalars, algorithm, hyper, count, verdict),
        leaf_keys(request.seed, count, request.positions),
        list(zip(request.grads, request.params, *moments, strict=True)),
    )
    return results, _guard.tally(count, skipped, verdict.active)


def zero_count() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def zero_moment(leaves: Leaves, common: Common) -> Any:
    return leaves.unflatten(
        sharded_like(jnp.zeros_like(p, common.moment_dtype(p.dtype)), p) for p in leaves.arrays
    )


def elementwise_optimizer(
    algorithm: Algorithm,
    learning_rate: Rate,
    weight_decay: ArrayLike,
    mask: Mask,
    hyper: Hyper,
    common: Common,
) -> optax.GradientTransformationExtraArgs:
    check_rate(learning_rate)
    check_number("weight_decay", weight_decay)
    check_mask(mask)
    unused = [name for name in algorithm.state_type._fields[2:] if name not in algorithm.moments]

    def make_state(counts: Sequence[jax.Array], moments: Sequence[Any]) -> Any:
        return algorithm.state_type(*counts, *moments, *(None for _ in unused))

    def init(leaves: Leaves) -> Any:
        leaves.select(mask)
        moments = [zero_moment(leaves, common) for _ in algorithm.moments]
        return make_state((zero_count(), zero_count()), moments)

    def advance(
        leaves: Leaves, request: Request, state: Any, _: Any
    ) -> tuple[list[jax.Array], Any]:
        check_state(state, algorithm.state_type)
        for name in unused:
            if jax.tree.leaves(getattr(state, name)):
                raise ValueError(
                    f"state.{name} is set, but this optimizer's arguments leave it unused and it "
                    f"would be lost. Restore the arguments, or pass state._replace({name}=None)."
                )
        moments = [leaves.state_buffer(name, getattr(state, name)) for name in algorithm.moments]
        decaying = tuple(selected and not is_zero(weight_decay) for selected in leaves.select(mask))
        rate = rate_at(learning_rate, state.count)
        values = {**hyper, "learning_rate": rate, "weight_decay": weight_decay}
        results, counts = _step(
            algorithm, decaying, request, values, state.count, state.skipped, moments
        )
        new_moments = [leaves.unflatten(r[i + 1] for r in results) for i in range(len(moments))]
        return [r[0] for r in results], make_state(counts, new_moments)

    return transformation(common, init, advance)
