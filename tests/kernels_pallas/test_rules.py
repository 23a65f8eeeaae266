"""A rule is written once, and every back end derives its kernel from that."""

import dataclasses
import importlib
import inspect
import itertools
import operator
import pkgutil
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import jax_opt
from jax_opt._backends.selection import device_kind, select
from jax_opt._core.arguments import SharedOptions
from jax_opt._core.elementwise import elementwise_optimizer, state_of
from kernels_pallas import rules
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.elementwise.printer import fits_a_kernel
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.powers import one_minus_power
from kernels_pallas.rules.rule import Range, Rule
from tests.helpers import normal


@dataclasses.dataclass(frozen=True)
class Squashing(Rule):
    """A rule that no kernel was written for: it steps along a squashed sum of gradients."""

    by_tanh: bool = False  # an operation that the printer lacks

    hyperparameters: ClassVar = {"bound": Range()}
    buffers = (Buffer("total", "total"),)

    class Scalars(NamedTuple):
        bound: Any

    def scalars(self, hyper, count, times):
        return hyper["learning_rate"], self.Scalars(hyper["bound"])

    def direction(self, s, grad, moments, times):
        total = moments[0] + grad
        clipped = jnp.minimum(jnp.abs(total), s.bound) * jnp.where(total < 0, -1.0, 1.0)
        return (jnp.tanh(total) if self.by_tanh else clipped), (total,)

    def squash(self, x):
        return np.tanh(x) if self.by_tanh else np.clip(x, -0.5, 0.5)


@state_of(Squashing)
class SquashingState(NamedTuple):
    count: Any
    skipped: Any
    total: Any


@pytest.mark.parametrize("by_tanh", [False, True])
def test_an_unknown_rule_runs_as_itself(backend, by_tanh):
    rule, options = Squashing("l2", by_tanh), SharedOptions(None, 0, backend, None, False)
    tx = elementwise_optimizer(rule, 0.1, {"bound": 0.5, "weight_decay": 0}, None, options)
    start, grad = normal(0, 1100), normal(1, 1100)
    params, state = start, tx.init(start)
    for _ in range(2):
        params, state = jax_opt.step(tx, grad, state, params)
    expected = start - 0.1 * (rule.squash(grad) + rule.squash(2 * grad))
    np.testing.assert_allclose(params, expected, atol=1e-6)
    runner = select(backend, device_kind()).backend_for(Step(rule), Operands(grad, start, (grad,)))
    assert runner.name == ("xla" if by_tanh else backend)


def every_variant_of_the_rules():
    for module in pkgutil.iter_modules(rules.__path__, f"{rules.__name__}."):
        for cls in vars(importlib.import_module(module.name)).values():
            if inspect.isclass(cls) and cls.__module__ == module.name and Rule in cls.__bases__:
                flags = [x.name for x in dataclasses.fields(cls) if x.type is bool]
                for decay, *values in itertools.product(
                    ("l2", "decoupled"), *[(0, 1)] * len(flags)
                ):
                    yield cls(decay, **dict(zip(flags, map(bool, values), strict=True)))


@pytest.mark.parametrize("rule", list(every_variant_of_the_rules()), ids=repr)
def test_no_rule_of_ours_uses_an_operation_that_kernels_lack(rule):
    each = jnp.dtype("bfloat16")
    factors = (jnp.dtype("float32"),) * 2 * rule.reads_factors
    assert fits_a_kernel(Step(rule), Operands(each, each, (each,) * len(rule.buffers), factors))


def test_one_minus_a_power_is_accurate_for_every_beta_and_count():
    betas = np.float32([0, 1e-30, 0.3, 0.5, 0.7071, 0.7072, *(1 - np.logspace(-7, -0.1, 300))])
    steps = np.float32(np.round(np.logspace(0, 9.3, 200)))[:, None]
    got = one_minus_power(jnp.asarray(betas), jnp.asarray(steps), operator.mul)
    with np.errstate(divide="ignore"):
        exact = -np.expm1(np.float64(steps) * np.log(np.float64(betas)))
    np.testing.assert_allclose(got, exact, rtol=6e-7)
