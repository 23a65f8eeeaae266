"""A method that only this file knows runs in both frameworks, on every back end and route.

It divides each row of the momentum by the root of that row's summed squares so far.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_opt
from jax_opt._core.arguments import SharedOptions
from jax_opt._core.elementwise import state_of
from jax_opt._matrix.layers import Layering
from jax_opt._matrix.method import Method
from jax_opt._matrix.optimizer import matrix_optimizer
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.momentum import MOMENTUM_RULE
from tests.helpers import assert_same_bits, normal
from tests.torch_bridge.helpers import parameters, snapshot, to_numpy, train
from torch_bridge._optimizer.matrix import MatrixOptimizer
from torch_bridge._state.settings import Settings

SHAPES = [(5, 7), (3, 5, 7), (4, 64)]  # the second is three layers like the first
HYPER, RATE, STEPS = {"weight_decay": 0.1, "momentum": 0.5, "start": 2.0}, 0.1, 3


@dataclasses.dataclass(frozen=True)
class Rows:
    layering: Layering
    dtype = np.dtype(np.float32)

    @classmethod
    def of(cls, shape):
        return cls(Layering(tuple(shape), tuple(shape[-2:]), tuple(range(len(shape) - 2))))

    @property
    def kind(self):
        return self.layering.axes

    def buffers(self):
        return (Buffer("sums", "row_sums", own_shape=self.layering.shape[:-1]),)


@dataclasses.dataclass(frozen=True)
class RowScaling(Method):
    name, state_field, reads_gradient = "row scaling", "sums", False

    def init(self, plan, layers, hyper):
        return jnp.full((layers, plan.layering.axes[0]), hyper["start"], plan.dtype)

    def takes_blocks(self, plan):
        return False

    def changed_buffers(self, plan, due):
        return (0,)

    def direction(self, context, plan, layer, own, key):
        sums = own[0] + jnp.sum(jnp.square(layer.read(0).momentum), axis=1)
        return (sums,), lambda block: block.momentum / jnp.sqrt(sums)[:, None]


@state_of(RowScaling)
class RowScalingState(NamedTuple):
    count: Any
    skipped: Any
    momentum: Any
    sums: Any


def row_scaling(backend):
    def make_plans(leaves):
        return [Rows.of(param.shape) for param in leaves.arrays]

    options = SharedOptions(None, 0, backend, None, False)
    return matrix_optimizer(RowScaling(), make_plans, RATE, HYPER, None, options)


class TorchRowScaling(MatrixOptimizer):
    _kind, _setting_names, _plan_names = "RowScaling", tuple(HYPER), ()

    def __init__(self, params, backend="auto"):
        unused = dict.fromkeys(("state_dtype", "max_grad_norm", "process_group"))
        shared = {"seed": 0, "maximize": False, "skip_nonfinite": False, "backend": backend}
        super().__init__(params, {"lr": RATE, **HYPER, **shared, **unused})

    @classmethod
    def _parse(cls, group):
        hyper = {name: group[name] for name in HYPER}
        return Settings(group, hyper, MOMENTUM_RULE, ("torch", "triton"), RowScaling())

    def _plan(self, group, param, name=""):
        return Rows.of(param.shape)


def gradient(t, i):
    return normal([t, i, 1], SHAPES[i], "bfloat16").astype(jnp.float32)


def assert_as_defined(weights):
    for i, got in enumerate(weights):
        weight, momentum, sums = np.asarray(normal(i, SHAPES[i]), float), 0, HYPER["start"]
        for t in range(STEPS):
            momentum = (momentum + np.asarray(gradient(t, i), float)) / 2
            sums = sums + np.sum(momentum**2, axis=-1, keepdims=True)
            weight = weight - RATE * (momentum / np.sqrt(sums) + HYPER["weight_decay"] * weight)
        np.testing.assert_allclose(got, weight, atol=1e-6)


def test_in_jax(backend):
    tx, params = row_scaling(backend), [normal(i, shape) for i, shape in enumerate(SHAPES)]
    state = tx.init(params)
    for t in range(STEPS):
        params, state = jax_opt.step(tx, [gradient(t, i) for i in range(3)], state, params)
    assert_as_defined(params)


def test_in_torch(any_route):
    train(TorchRowScaling(params := parameters(SHAPES, "float32"), any_route), range(STEPS))
    assert_as_defined(map(to_numpy, params))


def test_its_own_state_is_saved():
    first = train(TorchRowScaling(params := parameters(SHAPES)), [0])
    second = TorchRowScaling([p.detach().clone().requires_grad_() for p in params])
    second.load_state_dict(first.state_dict())
    assert_same_bits(snapshot(train(second, [1])), snapshot(train(first, [1])))


def test_its_own_state_is_checked_and_sharded_by_layer():
    tx, mesh = jax_opt.accumulate(row_scaling("xla"), 2), jax.make_mesh((1,), ("x",))
    like = jax.ShapeDtypeStruct((5, 7), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    assert jax_opt.state_shardings(tx, [like]).inner_state.sums[0].spec == jax.P("x")
    tx, params = row_scaling("xla"), [normal(0, (5, 7))]
    with pytest.raises(ValueError, match=r"state\.sums does not fit params\[0\]"):
        tx.update(params, tx.init(params)._replace(sums=[jnp.ones((1, 6))]), params)
