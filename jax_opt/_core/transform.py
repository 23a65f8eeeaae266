"""Makes an optax transformation of an optimizer that can also write the weights itself."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jax_opt._backends.selection import Selection, device_kind, select
from jax_opt._core.arguments import SharedOptions, check_number, seed_words
from jax_opt._core.guard import reach_verdict
from jax_opt._core.leaves import Leaves
from kernels_pallas.elementwise.verdict import Limits, Verdict
from kernels_pallas.formats.plain import compute_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepCall:
    """One call's checked arguments, as a pytree for the optimizer's jitted part."""

    grads: list[jax.Array]
    params: list[jax.Array]
    seed: jax.Array
    limits: Limits
    positions: np.ndarray
    selection: Selection = dataclasses.field(metadata={"static": True})
    skip_nonfinite: bool = dataclasses.field(metadata={"static": True})
    emits_update: bool = dataclasses.field(metadata={"static": True})

    def verdict(self) -> Verdict:
        """How to scale these gradients, and whether to take the step."""
        dtypes = (compute_dtype(p.dtype) for p in self.params)
        widest = max(dtypes, default=jnp.dtype(jnp.float32))
        return reach_verdict(self.selection, self.limits, self.skip_nonfinite, self.grads, widest)

    def unscaled(self, verdict: Verdict) -> list[jax.Array]:
        """The gradients unscaled and clipped, in the precision of each parameter's step."""
        pairs = zip(self.grads, (compute_dtype(p.dtype) for p in self.params), strict=True)
        return [g.astype(dtype) * verdict.grad_factor.astype(dtype) for g, dtype in pairs]


class Advance(Protocol):
    """Returns each leaf's update, or its new value if not `call.emits_update`; and the state."""

    def __call__(
        self, leaves: Leaves, call: StepCall, state: Any, extra: dict[str, Any], /
    ) -> tuple[list[jax.Array], Any]: ...


# The fused step is a method of `update` and not an attribute of it, so that replacing or
# wrapping `update`, even with functools.wraps, cannot leave a stale one behind.
class _Update:
    def __init__(self, options: SharedOptions, advance: Advance) -> None:
        self._options, self._advance = options, advance

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        return self.run(updates, state, params, extra, emits_update=True)

    def run(
        self, grads: Any, state: Any, params: Any, extra: dict[str, Any], emits_update: bool
    ) -> tuple[Any, Any]:
        if params is None:
            raise ValueError(
                "params is missing: stochastic rounding needs the weights. "
                "Call update(grads, state, params)."
            )
        options = self._options
        leaves = Leaves(params)
        call = StepCall(
            grads=leaves.gradients(grads),
            params=leaves.arrays,
            seed=seed_words(options.seed),
            limits=Limits(_checked_scale(extra.pop("grad_scale", 1.0)), options.max_grad_norm),
            positions=np.array(leaves.positions, np.uint32),
            selection=select(options.backend, device_kind(*leaves.arrays[:1])),
            skip_nonfinite=bool(options.skip_nonfinite),
            emits_update=emits_update,
        )
        results, state = self._advance(leaves, call, state, extra)
        return leaves.unflatten(results), state


def _checked_scale(grad_scale: Any) -> ArrayLike:
    if isinstance(grad_scale, jax.Array | np.ndarray | np.generic) and grad_scale.itemsize < 4:
        grad_scale = grad_scale.astype("float32")  # a loss scale is exact in 16 bits
    check_number("grad_scale", grad_scale, positive=True)
    return float(grad_scale) if isinstance(grad_scale, int) else grad_scale


def transformation(
    options: SharedOptions, init: Callable[[Leaves], Any], advance: Advance
) -> optax.GradientTransformationExtraArgs:
    def init_fn(params: Any) -> Any:
        return init(Leaves(params))

    return optax.GradientTransformationExtraArgs(init_fn, _Update(options, advance))


def check_state(state: Any, expected: type) -> None:
    if not isinstance(state, expected):
        raise TypeError(
            f"state is a {type(state).__name__}, not the {expected.__name__} that this optimizer's "
            "init returns. The order of arguments is (grads, state, params)."
        )


def step(
    tx: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra: Any
) -> tuple[Any, Any]:
    """Takes one optimizer step and returns `(params, state)`.

    For halfstep's own optimizers this is one pass over memory, in place when `state` and
    `params` are donated. For any other transformation, a chain included, it is `tx.update`
    followed by `optax.apply_updates`.

    Have the jitted function take `params` and `state` in the order in which it returns them.
    JAX pairs donated arrays with results by order, and copies them all if the orders differ.

    Args:
      tx: any optax transformation.
      grads: the gradients, a tree like `params`.
      state: from `tx.init` or the last step.
      params: the weights.
      **extra: passed to `tx.update`. halfstep's optimizers take `grad_scale`, the loss scale.

    Example:
      >>> import functools, jax, jax.numpy as jnp, jax_opt
      >>> tx = jax_opt.sr_adamw(1e-3)
      >>> params = {"w": jnp.ones(8, jnp.bfloat16)}
      >>> @functools.partial(jax.jit, donate_argnums=(0, 1))
      ... def train_step(params, state):
      ...     grads = jax.grad(lambda p: jnp.sum(p["w"] ** 2))(params)
      ...     return jax_opt.step(tx, grads, state, params)
      >>> params, state = train_step(params, tx.init(params))
    """
    if isinstance(tx.update, _Update):
        return tx.update.run(grads, state, params, extra, emits_update=False)
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state
