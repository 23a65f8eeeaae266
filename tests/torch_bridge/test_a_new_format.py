"""A format that only this file knows runs in both frameworks, on every back end and route."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jax_opt
from jax_opt._backends.selection import device_kind, select
from jax_opt._core.stepping import leaf_keys
from jax_opt._for_torch import dispatch, step_scalars
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Stored, dtypes_of
from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.formats.coded import GROUP, Codec, Format
from kernels_pallas.rules.sgd import Sgd
from tests.helpers import assert_same_bits, normal
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_as_on_the_cpu,
    parameters,
    snapshot,
    to_numpy,
    to_torch,
    train,
)
from torch_bridge import SRSGD, load_optax_state, to_optax_state
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import selection
from torch_bridge._routes.launch import Job, Launcher
from torch_bridge._routes.route import Work

LEVELS = 100
SHAPES = [(3, 7 * GROUP), (2 * GROUP,), (5, 7)]  # int8 would take none of them


@dataclasses.dataclass(frozen=True)
class Linear(Codec):
    def decode(self, code, scale, leader):
        return code.astype(jnp.float32) * (scale * np.float32(1 / LEVELS))

    def measure(self, value, noise, leader):
        return value

    def code(self, measure, scale, noise, times):
        steps = times(measure, np.float32(LEVELS) / jnp.maximum(scale, np.float32(1e-30)))
        fraction = times((noise >> np.uint32(24)).astype(jnp.int32).astype(jnp.float32), 2.0**-8)
        return (steps + (fraction + np.float32(128))).astype(jnp.int32) - np.int32(128)


class Percentages(NamedTuple):
    percents: Any
    peaks: Any


class Percent(Format):
    name = "percent"
    Arrays = Percentages

    @classmethod
    def of(cls, buffers):
        return cls((Linear(),) * len(buffers))

    @staticmethod
    def takes(shape):
        return shape[-1] % GROUP == 0


def in_jax(backend, steps=3):
    tx = jax_opt.sr_sgd(0.01, 0.9, state_dtype="percent", backend=backend)
    params = [normal(i, shape, "bfloat16") for i, shape in enumerate(SHAPES)]
    state = tx.init(params)
    for t in range(steps):
        grads = [normal([t, i, 1], shape, "bfloat16") for i, shape in enumerate(SHAPES)]
        params, state = jax_opt.step(tx, grads, state, params)
    return params, state


def test_it_stores_what_its_codec_says():
    _, state = in_jax("xla", steps=1)
    assert [type(x) is Percentages for x in state.momentum] == [True, True, False]
    percents, peaks = (np.asarray(x, float) for x in state.momentum[0])
    grad = np.asarray(normal([0, 0, 1], SHAPES[0], "bfloat16"), float)
    np.testing.assert_array_equal(peaks, np.abs(grad).reshape(3, 7, GROUP).max(axis=-1))
    assert np.abs(percents - LEVELS * grad / np.repeat(peaks, GROUP, axis=-1)).max() < 1


def test_each_back_end_of_jax_runs_it_itself(backend):
    params, state = in_jax(backend)
    assert_as_on_the_cpu(
        (params, state),
        in_jax("xla"),
        torch.device("cpu" if jax.default_backend() == "cpu" else "cuda"),
    )
    rule, leaf = Sgd("l2", True), Operands(params[0], params[0], (Stored(*state.momentum[0]),))
    body = Step(rule, format=Percent.of(rule.buffers))
    assert select(backend, device_kind()).backend_for(body, leaf).name == backend


def test_each_route_of_torch_runs_it_itself_with_the_bits_of_jax(any_route):
    params = parameters(SHAPES)
    optimizer = train(SRSGD(params, 0.01, 0.9, state_dtype="percent", backend=any_route), range(3))
    got = list(map(to_numpy, params)), to_optax_state(optimizer, params)
    assert_as_on_the_cpu(got, in_jax("xla"), params[0].device)

    rule, (_, codes, scales) = Sgd("l2", True), optimizer.state[params[0]].values()
    dtypes = dtypes_of(Operands(params[0], params[0], (Stored(codes, scales),)))
    work = Work(Step(rule, format=Percent.of(rule.buffers)), params[0].device, dtypes)
    assert selection.route_for(any_route, work, []).name == any_route.replace("auto", "triton")


@pytest.mark.parametrize("name", ["kron", "muon"])
def test_a_method_keeps_its_momentum_in_it(route, name):
    def moved(state_dtype):
        params = parameters(SHAPES[:1], "float32")
        train(MAKERS[name](params, state_dtype=state_dtype, backend=route), range(2))
        return params[0] - parameters(SHAPES[:1], "float32")[0]

    assert 0 < (moved("percent") - moved(None)).norm() < 0.05 * moved(None).norm()


CODED = Percent((Linear(),))
HYPER = {"learning_rate": 0.25, "weight_decay": 0.125, "momentum": 0.5, "dampening": 0.0}
each_coding = pytest.mark.parametrize(
    "slots", [("weight",), ("source", "weight", "moment")], ids="+".join
)


def coded_step(slots):
    """A step of SGD with these slots in the format, and its operands."""

    def operand(seed, name):
        values = np.asarray(normal(seed, (5, 7 * GROUP), "bfloat16"))
        if name not in slots:
            return values
        scales = np.abs(values[:, ::GROUP]) + np.ones((), values.dtype)
        return Stored((30 * values.astype(float)).clip(-LEVELS, LEVELS).astype(np.int8), scales)

    source, weight, moment = map(operand, range(3), names := ("source", "weight", "moment"))
    of_source, of_weight, of_moment = (CODED if name in slots else None for name in names)
    formats = {"format": of_moment, "source_format": of_source, "weight_format": of_weight}
    return Step(Sgd("l2", True), **formats), Operands(source, weight, (moment,))


def coded_step_in_jax(backend, body, operands):
    selection, count = select(backend, device_kind()), jnp.int32(1)
    assert selection.backend_for(body, operands).name == backend
    scalars = step_scalars(body, HYPER, count, GradScaling(1.0, True), np.dtype("float32"))
    keys = leaf_keys(np.zeros(2, np.uint32), count, (0,))
    return dispatch.run(selection, [body], scalars, keys, [operands.map(jnp.asarray)])[0]


def values_in(slot):
    if type(slot) is not Stored:
        return np.asarray(slot, float)
    codes, scales = (np.asarray(x, float) for x in slot)
    return codes * np.repeat(scales, GROUP, axis=-1) / LEVELS


@each_coding
def test_each_back_end_of_jax_steps_a_coded_weight(backend, slots):
    body, operands = coded_step(slots)
    got = coded_step_in_jax(backend, body, operands)
    grad, weight, momentum = map(values_in, (operands.source, operands.weight, *operands.moments))
    exact = weight - 0.25 * (0.5 * momentum + grad + 0.125 * weight)
    errors = (
        (values_in(got.value) - exact)
        * LEVELS
        / np.repeat(got.value.scales, GROUP, -1).astype(float)
    )
    assert np.abs(errors).max() <= 1
    assert abs(errors.mean()) < 0.03
    device = torch.device("cpu" if jax.default_backend() == "cpu" else "cuda")
    assert_as_on_the_cpu(got, coded_step_in_jax("xla", body, operands), device)


@each_coding
def test_each_route_of_torch_steps_a_coded_weight_with_the_bits_of_jax(any_route, slots):
    body, operands = coded_step(slots)
    tensors, (rate, *hyper) = operands.map(to_torch), HYPER.values()
    work = Work(body, tensors.model.device, dtypes_of(tensors))
    assert selection.route_for(any_route, work, []).name == any_route.replace("auto", "triton")
    Launcher()(any_route, [Job(body, tensors, 0, 1, Place(()))], 0, rate, *hyper, 1.0)
    expected = coded_step_in_jax("xla", body, operands)
    assert_as_on_the_cpu(tensors.kept.map(to_numpy), expected, work.device)


def test_checkpoints_keep_it_and_convert_it():
    def loaded(source, **options):
        optimizer = SRSGD(parameters([(64, 64)]), 0.01, 0.9, **options)
        optimizer.load_state_dict(source.state_dict())
        return optimizer

    first = train(SRSGD(params := parameters([(64, 64)]), 0.01, 0.9, state_dtype="percent"), [0])
    assert [*first.state[params[0]]] == [
        "step",
        "momentum_buffer_percents",
        "momentum_buffer_peaks",
    ]
    assert_same_bits(snapshot(loaded(first))[1], snapshot(first)[1])
    wide = loaded(loaded(first, state_dtype="int8"), state_dtype="float32")
    got = snapshot(wide)[1][0]["momentum_buffer"]
    np.testing.assert_allclose(got, params[0].grad.float(), atol=0.08)

    empty = SRSGD(others := parameters([(64, 64)]), 0.01, 0.9)
    load_optax_state(empty, others, to_optax_state(first, params))
    assert_same_bits(snapshot(empty)[1], snapshot(first)[1])
