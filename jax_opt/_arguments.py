"""Checks of the optimizers' arguments, and the ones that they all share."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_opt._backends._choice import BACKENDS

WEIGHT_DTYPES = tuple(jnp.dtype(name) for name in ("bfloat16", "float16", "float32", "float64"))

Rate = ArrayLike | Callable[[jax.Array], ArrayLike]
Mask = Any | Callable[[Any], Any] | None


def is_zero(value: Any) -> bool:
    """True for a plain zero. Never for an array, which is traced in some calls and not others."""
    return isinstance(value, numbers.Real) and value == 0


def check_number(
    name: str, value: Any, *, below: float = math.inf, positive: bool = False, signed: bool = False
) -> None:
    """Requires a real scalar of at least 32 bits that, unless traced, lies in [0, `below`)."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if (
        not (is_array or isinstance(value, numbers.Real))
        or np.ndim(value)
        or np.iscomplexobj(value)
    ):
        raise TypeError(f"{name} must be one real number, got {value!r}")
    if is_array and jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4:
        raise TypeError(
            f"{name} arrived as {value.dtype}, which is too coarse (0.999 is 1.0 in bfloat16). "
            "Pass it as a Python float or float32; with optax.inject_hyperparams, pass "
            "hyperparam_dtype=jnp.float32."
        )
    if isinstance(value, jax.core.Tracer):
        return
    number = float(value)
    too_low = number <= 0 if positive else number < 0 and not signed
    if too_low or not number < below or (below == 1 and np.float32(number) == 1):
        low = "(0" if positive else "(-inf" if signed else "[0"
        raise ValueError(f"{name} must lie in {low}, {below}), got {number}")


def check_rate(learning_rate: Rate) -> None:
    if not callable(learning_rate):
        # An injected schedule may end a rounding error below zero.
        check_number("learning_rate", learning_rate, signed=isinstance(learning_rate, jax.Array))


def rate_at(learning_rate: Rate, count: jax.Array) -> ArrayLike:
    if not callable(learning_rate):
        return learning_rate
    rate = learning_rate(count)
    check_number("the value of the learning_rate schedule", rate, signed=True)
    return rate


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {backend!r}"
        )


def _injection_hint(name: str) -> str:
    return f"optax.inject_hyperparams calls it as a schedule unless given static_args=({name!r},)"


def check_mask(mask: Mask, name: str = "mask") -> None:
    if isinstance(mask, bool | np.bool_ | np.ndarray | jax.Array):
        raise TypeError(
            f"{name} must be a tree of booleans like the parameters, or a function that returns "
            f"one, got {mask!r}. If you passed a function: {_injection_hint(name)}."
        )


def parse_dtype(name: str, value: Any, allowed: tuple[np.dtype, ...]) -> np.dtype:
    choices = ", ".join(map(str, allowed))
    if isinstance(value, jax.Array | np.ndarray):
        raise TypeError(
            f"{name} must be a dtype or its name ({choices}), got an array. "
            f"If you passed a dtype: {_injection_hint(name)}."
        )
    try:
        if value is not None and jnp.dtype(value) in allowed:
            return jnp.dtype(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def seed_words(seed: Any) -> Any:
    """A seed's low and high 32 bits, as uint32."""
    dtype = getattr(seed, "dtype", np.dtype(int) if isinstance(seed, int) else np.dtype(object))
    if np.ndim(seed) or not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"seed must be one integer (not a PRNG key), got {seed!r}")
    if isinstance(seed, jax.core.Tracer):
        value: Any = seed
        high = value >> 32 if dtype.itemsize == 8 else jnp.zeros_like(value)
        return jnp.stack([value, high]).astype(jnp.uint32)
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"seed must lie in [0, 2**64), got {seed}")
    return np.array([int(seed) % 2**32, int(seed) >> 32], np.uint32)


@dataclasses.dataclass(frozen=True)
class Common:
    """The keyword arguments of every optimizer, checked."""

    state_dtype: DTypeLike | None
    seed: ArrayLike
    backend: str
    max_grad_norm: ArrayLike | None
    skip_nonfinite: bool

    def __post_init__(self) -> None:
        if self.state_dtype is not None:
            parse_dtype("state_dtype", self.state_dtype, WEIGHT_DTYPES)
        seed_words(self.seed)
        check_backend(self.backend)
        unlimited = isinstance(self.max_grad_norm, float) and self.max_grad_norm == math.inf
        if self.max_grad_norm is not None and not unlimited:
            check_number("max_grad_norm", self.max_grad_norm, positive=True)
        check_flag("skip_nonfinite", self.skip_nonfinite)

    def moment_dtype(self, weight_dtype: DTypeLike) -> np.dtype:
        if self.state_dtype is not None:
            return jnp.dtype(self.state_dtype)
        # In float16 a second moment underflows before the first, and steps blow up.
        return jnp.dtype(jnp.bfloat16 if weight_dtype == jnp.float16 else weight_dtype)
