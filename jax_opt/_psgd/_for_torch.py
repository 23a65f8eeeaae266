"""All that torch uses of PSGD."""

from jax_opt._psgd._method import Whitening
from jax_opt._psgd._optimizer import PSGDState
from jax_opt._psgd._plan import Factoring, Preconditioner, plan_all_dense, plan_kron
from jax_opt._psgd._settings import (
    KRON_MAX_DENSE_SIZE,
    PRO_MAX_DENSE_SIZE,
    check_psgd_hyper,
    shape_limit,
)

__all__ = [
    "KRON_MAX_DENSE_SIZE",
    "PRO_MAX_DENSE_SIZE",
    "Factoring",
    "PSGDState",
    "Preconditioner",
    "Whitening",
    "check_psgd_hyper",
    "plan_all_dense",
    "plan_kron",
    "shape_limit",
]
