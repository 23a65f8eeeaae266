"""PSGD as an optax transformation."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jax_opt._core.arguments import Mask, Rate, SharedOptions, check_mask, check_rate
from jax_opt._core.elementwise import state_of
from jax_opt._core.leaves import Leaves
from jax_opt._matrix.optimizer import matrix_optimizer
from jax_opt._psgd._method import Whitening
from jax_opt._psgd._plan import Factoring, Preconditioner
from jax_opt._psgd._settings import check_psgd_hyper
from kernels_pallas.rules.rule import Hyper

MakeFactorings = Callable[[Leaves], list[Factoring]]


@state_of(Whitening)
class PSGDState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken
    skipped: jax.Array  # steps skipped
    momentum: Any
    preconditioners: list[Preconditioner]  # one for each stack: taking them apart compiles slowly


@dataclasses.dataclass(frozen=True)
class PlanningInit:
    """An `init` that can also say what it would allocate."""

    init: optax.TransformInitFn
    make_plans: MakeFactorings

    def __call__(self, params: Any) -> Any:
        return self.init(params)


def psgd_optimizer(
    method: Whitening,
    make_plans: MakeFactorings,
    learning_rate: Rate,
    hyper: Hyper,
    mask: Mask,
    options: SharedOptions,
    decay_method: str = "decoupled",
    writes_weights: bool = True,
) -> optax.GradientTransformationExtraArgs:
    check_rate(learning_rate)
    check_mask(mask)
    check_psgd_hyper(hyper, decay_method)
    arguments = method, make_plans, learning_rate, hyper, mask, options
    tx = matrix_optimizer(*arguments, decay_method=decay_method, writes_weights=writes_weights)
    return optax.GradientTransformationExtraArgs(PlanningInit(tx.init, make_plans), tx.update)
