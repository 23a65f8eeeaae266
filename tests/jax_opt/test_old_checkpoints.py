"""Checkpoints of every released format must load whole, and continue as they did then."""

import pickle

import chex
import optax
import pytest
from flax import serialization

import jax_opt
from tests.helpers import DATA, assert_same_bits, assert_takes_the_saved_step, normal

OPTIMIZERS = {
    "sr_sgd": jax_opt.sr_sgd(0.1, 0.9),
    "sr_adam": jax_opt.sr_adam(0.1, amsgrad=True),
    "sr_adamw": jax_opt.sr_adamw(0.1),
    "psgd_kron": jax_opt.psgd_kron(0.1),
    "psgd_pro": jax_opt.psgd_pro(0.1, damping_noise_scale=0.0),
    "wrapper": jax_opt.with_stochastic_rounding(optax.adam(0.1), state_dtype="bfloat16"),
}
PARAMS = {"a": normal(0, (2, 9), "bfloat16"), "b": normal(1, (2, 9), "float32")}
GRADS = {"a": normal(2, (2, 9), "bfloat16"), "b": normal(3, (2, 9), "float32")}


def assert_has_todays_form(tx, params, state):
    """AMSGrad's roots were bfloat16. A step widens them, and so does `adopt_state`."""
    blank = PARAMS, tx.init(PARAMS)
    if getattr(state, "max_nu_sqrt", None) is not None:
        chex.assert_trees_all_equal_dtypes(jax_opt.step(tx, GRADS, state, params), blank)
        old, state = state, jax_opt.adopt_state(tx, state, params)
        chex.assert_trees_all_equal(state, old)
    chex.assert_trees_all_equal_shapes_and_dtypes((params, state), blank)


def assert_continues(tx, params, state, expected):
    assert_takes_the_saved_step(params, jax_opt.step(tx, GRADS, state, params)[0], expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_format_1(name):
    tx, file = OPTIMIZERS[name], (DATA / "checkpoints_jax_1.msgpack").read_bytes()
    stored, blank = serialization.msgpack_restore(file)[name], (PARAMS, tx.init(PARAMS))
    params, state = serialization.from_state_dict(blank, stored["saved"])
    assert_has_todays_form(tx, params, state)
    assert_same_bits(serialization.to_state_dict((params, state)), stored["saved"])
    assert_continues(tx, params, state, stored["next"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pickles_of_format_1(name):
    tx, stored = OPTIMIZERS[name], pickle.loads((DATA / "pickles_jax_1.pkl").read_bytes())[name]
    assert_has_todays_form(tx, *stored["saved"])
    assert_continues(tx, *stored["saved"], stored["next"])


def test_lion_of_format_1():
    stored = pickle.loads((DATA / "lion_jax_1.pkl").read_bytes())
    assert_continues(jax_opt.sr_lion(0.1), *stored["saved"], stored["next"])


@pytest.mark.parametrize(
    ("name", "tx"),
    [("muon", jax_opt.sr_muon(0.1)), ("accumulate", jax_opt.accumulate(jax_opt.sr_adamw(0.1), 3))],
)
def test_muon_and_accumulation_of_format_1(name, tx):
    stored = pickle.loads((DATA / "muon_and_accumulate_jax_1.pkl").read_bytes())[name]
    assert_continues(tx, *stored["saved"], stored["next"])


@pytest.mark.parametrize("name", ["momentum", "int8", "quantized"])
def test_error_feedback_and_quantized_weights(name):
    stored = pickle.loads((DATA / "feedback_and_quantized_jax_1.pkl").read_bytes())[name]
    (params, state), tx = stored["saved"], jax_opt.sr_adamw(1e-2, **stored["options"])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    assert_same_bits(jax_opt.master_weights(state, params), stored["masters"])
    grads = {"kernel": normal(2, (64, 64), "bfloat16"), "bias": normal(3, 64, "bfloat16")}
    pair = params, jax_opt.step(tx, grads, state, params)[0]
    assert_takes_the_saved_step(*jax_opt.dequantize_weights(pair), stored["next"])
