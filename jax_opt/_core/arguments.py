"""Checks of the optimizers' arguments, and the ones that they all share."""

import contextlib
import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_opt._backends.selection import BACKEND_NAMES
from jax_opt._core import callers
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.coded import FORMATS, Format
from kernels_pallas.formats.plain import DTYPES
from kernels_pallas.rules.feedback import SETTINGS
from kernels_pallas.rules.rule import Hyper, Range, Rule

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


def _known(hyper: Hyper) -> dict[str, float]:
    return {
        name: float(x)
        for name, x in hyper.items()
        if not (isinstance(x, jax.core.Tracer) or callable(x))
    }


def check_hyper(rule: Rule, hyper: Hyper, spelled: Mapping[str, str] | None = None) -> None:
    """Checks a rule's hyperparameters and the weight decay, by their names or those `spelled`."""
    for name, (limit, closed) in {**rule.hyperparameters, "weight_decay": Range()}.items():
        label, value = (spelled or {}).get(name, name), hyper[name]
        if name == "weight_decay" and callable(value):
            continue
        check_number(label, value, below=math.inf if closed else limit, signed=closed)
        if closed and not 0 <= _known({name: value}).get(name, 0) <= limit:
            raise ValueError(f"{label} must lie in [0, {limit}], got {value}")
    if conflict := rule.conflict(_known(hyper)):
        raise ValueError(conflict)


def check_rate(learning_rate: Rate) -> None:
    if not callable(learning_rate):
        # An injected schedule may end a rounding error below zero.
        check_number("learning_rate", learning_rate, signed=isinstance(learning_rate, jax.Array))


def rate_at(rate: Rate, count: jax.Array, name: str = "learning_rate") -> ArrayLike:
    if not callable(rate):
        return rate
    value = rate(count)
    check_number(f"the value of the {name} schedule", value, signed=True)
    return value


def check_flag(name: str, value: Any, hint: str = "") -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}{hint}")


def check_backend(backend: str, more: tuple[str, ...] = ()) -> None:
    if backend not in (names := (*BACKEND_NAMES, *more)):
        raise ValueError(f"backend must be one of {', '.join(map(repr, names))}, got {backend!r}")


def _injection_hint(name: str) -> str:
    return f"optax.inject_hyperparams calls it as a schedule unless given static_args=({name!r},)"


def check_stacked(stacked: Any) -> None:
    if not isinstance(stacked, str):
        check_mask(stacked, "stacked")
    elif stacked != "leading":
        raise ValueError(f"stacked is {stacked!r}; the only word that it takes is 'leading'")


def check_mask(mask: Mask, name: str = "mask") -> None:
    if isinstance(mask, np.dtype | str | type):
        raise TypeError(f"{name} is {mask!r}; pass a dtype by name, as in mu_dtype={mask!r}")
    # Injection calls a mask's function on the count of steps, which may return one boolean.
    is_flag = isinstance(mask, bool | np.bool_)
    if isinstance(mask, np.ndarray | jax.Array) or (is_flag and callers.is_scheduled(name)):
        raise TypeError(
            f"{name} must be a tree of booleans like the parameters, or a function that returns "
            f"one, got {mask!r}. If you passed a function: {_injection_hint(name)}."
        )


def dtype_name(name: str, value: Any, allowed: Sequence[str]) -> str:
    """The name of a dtype or a format, which must be among those `allowed`."""
    choices = ", ".join(allowed)
    if isinstance(value, jax.Array | np.ndarray):
        raise TypeError(
            f"{name} must be a dtype or its name ({choices}), got an array. "
            f"If you passed a dtype: {_injection_hint(name)}."
        )
    if isinstance(value, str) and value in allowed:
        return value
    with contextlib.suppress(TypeError):
        if value is not None and jnp.dtype(value).name in allowed:
            return jnp.dtype(value).name
    raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def parse_dtype(name: str, value: Any, allowed: tuple[np.dtype, ...]) -> np.dtype:
    return jnp.dtype(dtype_name(name, value, [dtype.name for dtype in allowed]))


def parse_state_dtype(value: Any) -> str | None:
    names = [*(dtype.name for dtype in DTYPES), *FORMATS]
    return None if value is None else dtype_name("state_dtype", value, names)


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


def why_no_feedback(rule: Rule, hyper: Hyper) -> str | None:
    return rule.why_no_feedback(_known(hyper))


def feedback_refusal(obstacle: str) -> ValueError:
    return ValueError(
        f"error_feedback='momentum' cannot work here: {obstacle}. Use error_feedback='int8'."
    )


@dataclasses.dataclass(frozen=True)
class SharedOptions:
    """The keyword arguments of every optimizer, checked."""

    state_dtype: DTypeLike | None
    seed: ArrayLike
    backend: str
    max_grad_norm: ArrayLike | None
    skip_nonfinite: bool
    # optax's arguments for the dtype of one buffer, as (the argument, the buffer, its value).
    own_dtypes: tuple[tuple[str, str, DTypeLike | None], ...] = ()
    error_feedback: str | None = None

    @functools.cached_property
    def format_type(self) -> type[Format] | None:
        """The format that `state_dtype` names, unless it names a floating-point dtype."""
        return FORMATS.get(parse_state_dtype(self.state_dtype) or "")

    @property
    def plain_state_dtype(self) -> DTypeLike | None:
        """Parameters that a format does not take keep their moments in bfloat16."""
        return jnp.bfloat16 if self.format_type else self.state_dtype

    def format_for(self, buffers: Sequence[Buffer], shape: Sequence[int]) -> Format | None:
        """The format of a parameter's new moments, or None if they are plain."""
        chosen = self.format_type
        return chosen.of(buffers) if chosen and buffers and chosen.takes(shape) else None

    def plain_dtype(self, buffer: Buffer, weight_dtype: np.dtype) -> np.dtype:
        """The dtype of a new buffer that is not coded."""
        own = [x for _, name, x in self.own_dtypes if name == buffer.jax_name and x is not None]
        return buffer.dtype(weight_dtype, own[0] if own else self.plain_state_dtype)

    def check_format(self, rule: Rule) -> None:
        if self.format_type and (obstacle := rule.why_not_coded()):
            raise ValueError(
                f"state_dtype cannot be {self.format_type.name!r} here: {obstacle}; use a "
                "floating-point one"
            )

    def check_feedback(self, rule: Rule, hyper: Hyper) -> None:
        if self.error_feedback == "momentum" and (obstacle := why_no_feedback(rule, hyper)):
            raise feedback_refusal(obstacle)

    def __post_init__(self) -> None:
        if not (isinstance(self.error_feedback, str | None) and self.error_feedback in SETTINGS):
            raise ValueError(
                f"error_feedback must be one of {SETTINGS}, got {self.error_feedback!r}"
            )
        parse_state_dtype(self.state_dtype)
        for argument, _, dtype in self.own_dtypes:
            if dtype is not None:
                parse_dtype(argument, dtype, DTYPES)
            if dtype is not None and self.format_type:
                raise ValueError(
                    f"state_dtype={self.format_type.name!r} codes all moments together; omit "
                    f"{argument}"
                )
        seed_words(self.seed)
        check_backend(self.backend)
        unlimited = isinstance(self.max_grad_norm, float) and self.max_grad_norm == math.inf
        if self.max_grad_norm is not None and not unlimited:
            check_number("max_grad_norm", self.max_grad_norm, positive=True)
        check_flag("skip_nonfinite", self.skip_nonfinite)


def warn_of_formats(
    rule: Rule, hyper: Hyper, options: SharedOptions, weight_dtypes: Iterable[np.dtype]
) -> None:
    """Warns if the rule's moments for such weights will not train as float32 ones do."""
    for dtype in weight_dtypes:
        dtypes = [options.plain_dtype(buffer, dtype) for buffer in rule.buffers]
        if caution := rule.caution(_known(hyper), dtypes):
            warnings.warn(caution, stacklevel=2)
            return
