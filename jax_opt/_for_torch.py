"""All that `torch_bridge` may use of this package besides its public names."""

# ruff: noqa: F401

from jax_opt import _foreign_state as foreign_state
from jax_opt import _loss_checks as loss_checks
from jax_opt import _rl_losses as rl_losses
from jax_opt._backends import dispatch
from jax_opt._backends.backend import DeviceKind
from jax_opt._backends.cpu import backend as cpu_kernel
from jax_opt._backends.selection import ONLY_XLA, Selection, check_not_forked, select
from jax_opt._core import arguments
from jax_opt._core.elementwise import make_state, state_type_of
from jax_opt._core.feedback import ErrorFeedbackState, places_of
from jax_opt._core.leaves import flatten_state
from jax_opt._core.stepping import step_scalars
from jax_opt._core.transform import check_state
from jax_opt._loss_checks import Softmax
from jax_opt._matrix import for_torch as matrix
from jax_opt._matrix import layers
from jax_opt._matrix.method import Method
from jax_opt._matrix.step import DECAY_METHODS
from jax_opt._muon import method as muon
from jax_opt._psgd import _plan as psgd_plans
from jax_opt._psgd import _settings as psgd_settings
from jax_opt._psgd._method import Whitening
from jax_opt._psgd._optimizer import PSGDState
from jax_opt._round import parse_formats
from jax_opt._token_kl import LARGEST_LOG_RATIO
from jax_opt._token_losses import LARGEST_SLOPE, LOWEST, classes_per_chunk
