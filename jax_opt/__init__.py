"""halfstep for JAX: optax optimizers that train in 16 bits with no float32 master weights."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from jax_opt import losses
from jax_opt._accumulate import accumulate
from jax_opt._adam import sr_adam, sr_adamw
from jax_opt._adopt import adopt_state
from jax_opt._average import incremental_update
from jax_opt._lion import sr_lion
from jax_opt._master_weights import master_weights, set_master_weights
from jax_opt._matmul import dot_general, reduced_precision_reduction
from jax_opt._muon.optimizer import sr_muon
from jax_opt._psgd._presets import psgd_kron, psgd_pro, scale_by_psgd_kron
from jax_opt._psgd_plan import psgd_plan
from jax_opt._quantize import dequantize_weights, quantize_weights
from jax_opt._round import stochastic_round
from jax_opt._sgd import sr_sgd
from jax_opt._state_shardings import state_shardings
from jax_opt._step import step
from jax_opt._wrapper import with_stochastic_rounding

__all__ = [
    "accumulate",
    "adopt_state",
    "dequantize_weights",
    "dot_general",
    "incremental_update",
    "losses",
    "master_weights",
    "psgd_kron",
    "psgd_plan",
    "psgd_pro",
    "quantize_weights",
    "reduced_precision_reduction",
    "scale_by_psgd_kron",
    "set_master_weights",
    "sr_adam",
    "sr_adamw",
    "sr_lion",
    "sr_muon",
    "sr_sgd",
    "state_shardings",
    "step",
    "stochastic_round",
    "with_stochastic_rounding",
]


def __getattr__(name: str) -> _ModuleType:
    """`jax_opt.flax` is imported when it is first used, since only it needs Flax."""
    if name != "flax":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module("jax_opt.flax")
