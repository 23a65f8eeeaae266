"""Checks of PSGD's arguments, for both frameworks."""

import math
import numbers
from typing import Any

import jax

from jax_opt._core.arguments import check_number
from jax_opt._matrix.step import DECAY_METHODS
from kernels_pallas.rules.rule import Hyper

KRON_MAX_DENSE_SIZE = 8192
PRO_MAX_DENSE_SIZE = 16384  # a factor of 1 GiB

_BELOW_ONE = ("momentum", "beta_lip", "precond_lr", "min_precond_lr")
_POSITIVE = ("warmup_steps", "precond_init_scale")
_STEP_COUNTS = ("precond_interval", "precond_ramp_steps")


def check_psgd_hyper(hyper: Hyper, weight_decay_method: str) -> None:
    for name, value in hyper.items():
        if name == "weight_decay" and callable(value):
            continue
        # A step of 1 can zero a factor, from which it never recovers.
        below = 1 if name in _BELOW_ONE else 2**31 if name in _STEP_COUNTS else math.inf
        check_number(name, value, below=below, positive=name in _POSITIVE + _STEP_COUNTS)
        if name in _STEP_COUNTS and not isinstance(value, jax.core.Tracer) and value % 1:
            raise ValueError(f"{name} must be a whole number of steps, got {value}")
    if weight_decay_method not in DECAY_METHODS:
        raise ValueError(
            f"weight_decay_method must be one of {', '.join(map(repr, DECAY_METHODS))}, "
            f"got {weight_decay_method!r}"
        )


def shape_limit(name: str, value: Any, default: float | None = None) -> Any:
    """Checks a limit on the factors' sizes. Such arguments default to None so that
    `optax.inject_hyperparams` leaves them alone."""
    if value is None:
        return default
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ValueError(
            f"{name} sets the state's shapes, so it must be a plain number, 0 or more; got "
            f"{value!r}. With optax.inject_hyperparams, pass static_args=({name!r},)."
        )
    return value
