"""halfstep for PyTorch: optimizers that train in 16 bits with no float32 master weights."""

import importlib.util as _util
import sys as _sys

if _util.find_spec("torch") is None:
    _NEEDS = "torch_bridge needs PyTorch 2.11 or later: install halfstep with its [{}] extra"
    if "torch_bridge.demo" in _sys.orig_argv:  # which Python starts only after this import
        _sys.exit(f"error: {_NEEDS.format('demo-torch')}")
    raise ModuleNotFoundError(_NEEDS.format("torch"), name="torch")

from torch_bridge import hf, losses
from torch_bridge._adam import SRAdam, SRAdamW
from torch_bridge._any_optimizer import with_stochastic_rounding
from torch_bridge._average import get_ema_multi_avg_fn
from torch_bridge._cast import cast_model
from torch_bridge._convert import load_optax_state, to_optax_state
from torch_bridge._describe import describe
from torch_bridge._export import to_torch_state_dict
from torch_bridge._in_backward import step_in_backward
from torch_bridge._lion import SRLion
from torch_bridge._matmul import reduced_precision_reduction
from torch_bridge._muon import SRMuon
from torch_bridge._optax import OptaxOptimizer
from torch_bridge._psgd_presets import PSGDKron, PSGDPro
from torch_bridge._quantize import dequantize_weights, quantize_weights
from torch_bridge._round import stochastic_round
from torch_bridge._rounding_mode import stochastic_rounding
from torch_bridge._sgd import SRSGD

__all__ = [
    "SRSGD",
    "OptaxOptimizer",
    "PSGDKron",
    "PSGDPro",
    "SRAdam",
    "SRAdamW",
    "SRLion",
    "SRMuon",
    "cast_model",
    "dequantize_weights",
    "describe",
    "get_ema_multi_avg_fn",
    "hf",
    "load_optax_state",
    "losses",
    "quantize_weights",
    "reduced_precision_reduction",
    "step_in_backward",
    "stochastic_round",
    "stochastic_rounding",
    "to_optax_state",
    "to_torch_state_dict",
    "with_stochastic_rounding",
]
