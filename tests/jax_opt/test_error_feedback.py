"""`error_feedback`: long runs stay on float32's path, whatever lies around the optimizer."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import jax_opt
from tests.helpers import assert_same_bits, normal, repeat, update_then_apply
from tests.reference import elementwise, feedback
from tests.reference.rounding import assert_rounded_from, neighbours, wide

SHAPE = 64, 64
ULPS = {"bfloat16": 2.0**-13, "float16": 2.0**-16}  # of a weight of 0.02
STEADY = (1e-5,) * 10_000
RESTART = tuple(np.linspace(1e-4, 0, 2000)) * 2
SHORT = (1e-5,) * 1500

adamw = functools.partial(jax_opt.sr_adamw, weight_decay=0.0)
each_setting = pytest.mark.parametrize("setting", ["momentum", "int8"])


def sgd(rate, **options):
    return jax_opt.sr_sgd(lambda count: 0.1 * rate(count), 0.9, **options)


def trained(make, rates, dtype, take_step=jax_opt.step, seen=1.0):
    """On noisy gradients that ignore the weights. A row has one in `seen` of the steps."""
    tx, drift = make(lambda count: jnp.array(rates)[count]), normal(1, SHAPE, scale=0.05)

    def one_step(carry, key):
        has_gradient = jax.random.uniform(key[0], (SHAPE[0], 1)) < seen
        grads = (has_gradient * (drift + jax.random.normal(key[1], SHAPE))).astype("bfloat16")
        return take_step(tx, grads.astype(dtype), carry[1], carry[0]), None

    start = normal(0, SHAPE, "bfloat16", 0.02).astype("float16").astype(dtype)
    keys = jax.random.split(jax.random.key(2), (len(rates), 2))
    return wide(jax.lax.scan(one_step, (start, tx.init(start)), keys)[0][0])


def ulps_from_float32(make, setting, rates, dtype="bfloat16", **options):
    got = trained(functools.partial(make, error_feedback=setting), rates, dtype, **options)
    exact = trained(make, rates, "float32", **options)
    return np.sqrt(np.mean((got - exact) ** 2)) / ULPS[dtype]


# Long runs

FORMS = {
    "adamw": adamw,
    "sgd": sgd,
    "int8 and factored": functools.partial(adamw, state_dtype="int8", factored=True),
    "int8": functools.partial(adamw, state_dtype="int8"),
    "factored": functools.partial(adamw, factored=True),
    "nesterov": functools.partial(adamw, nesterov=True, weight_decay=0.1),
    "amsgrad": functools.partial(jax_opt.sr_adam, amsgrad=True),
}


def test_without_it_errors_add_up():
    assert ulps_from_float32(adamw, None, STEADY) > 9


@each_setting
@pytest.mark.parametrize(
    "form", [pytest.param(x, marks=[pytest.mark.slow] * (i > 0)) for i, x in enumerate(FORMS)]
)
def test_long_runs_stay_near_float32(form, setting):
    assert ulps_from_float32(FORMS[form], setting, STEADY) < 1
    assert ulps_from_float32(FORMS[form], setting, RESTART) < 2.5


@each_setting
def test_a_pause_and_a_new_warm_up(setting):
    cycle = *np.linspace(0, 1e-4, 100), *np.linspace(1e-4, 0, 1000), *[0.0] * 20
    assert ulps_from_float32(adamw, setting, cycle * 2) < 2


@pytest.mark.parametrize(
    "cycle",
    [
        np.linspace(1, 0, 100),
        1 - np.abs(np.linspace(-0.9, 0.9, 40)),
        np.random.default_rng(0).uniform(0.8, 1.2, 50),
        [1, 0.01],
    ],
    ids=["restarts", "triangles", "jitter", "alternating"],
)
def test_a_rate_that_often_rises_loses_no_update(cycle):
    def moved(dtype, **options):
        rates = 1e-5 * jnp.array(cycle)
        tx = adamw(lambda count: rates[count % len(rates)], **options)
        return wide(WEIGHTS) - wide(repeat(tx, jnp.ones(SHAPE), WEIGHTS.astype(dtype), 1000)[0])

    exact = moved("float32")
    got, without = moved("bfloat16", error_feedback="momentum"), moved("bfloat16")
    assert got.mean() == pytest.approx(exact.mean(), rel=0.03)
    assert np.std(got - exact) < 0.6 * np.std(without - exact)


@each_setting
def test_rows_that_seldom_have_a_gradient(setting):
    assert ulps_from_float32(adamw, setting, SHORT * 2, seen=0.01) < 1


@each_setting
def test_float16(setting):
    make, rates = functools.partial(adamw, state_dtype="float32"), (1e-6,) * 1500
    assert ulps_from_float32(make, setting, rates, "float16") < 1


@pytest.mark.parametrize("name", ["sr_lion", "sr_muon", "psgd_kron"])
def test_the_byte_serves_every_optimizer(name):
    make = functools.partial(getattr(jax_opt, name), weight_decay=0.0, state_dtype="float32")
    without, got = (ulps_from_float32(make, x, SHORT[:300]) for x in (None, "int8"))
    assert got < 0.5 < 1 < without


# Chains and wrappers


def injected(rate, **options):
    return optax.inject_hyperparams(lambda learning_rate: adamw(learning_rate, **options))(rate)


def scheduled_later(rate, **options):
    schedule = optax.scale_by_schedule(lambda count: rate(count) / 1e-3)
    return optax.chain(optax.clip_by_global_norm(1e3), adamw(1e-3, **options), schedule)


def decayed_later(rate, **options):
    return optax.chain(adamw(rate, **options), optax.add_decayed_weights(-1e-5))


def if_finite(rate, **options):
    return optax.apply_if_finite(adamw(rate, **options), 3)


@each_setting
@pytest.mark.parametrize("take_step", [jax_opt.step, update_then_apply])
@pytest.mark.parametrize("make", [adamw, injected, scheduled_later, decayed_later, if_finite])
def test_inside_optax(make, take_step, setting):
    rates = tuple(np.linspace(2e-5, 0, 600)) * 2
    assert ulps_from_float32(make, setting, rates, take_step=take_step) < 1.3


@each_setting
def test_under_accumulation(setting):
    def make(rate, **options):
        return jax_opt.accumulate(adamw(rate, **options), 2)

    assert ulps_from_float32(make, setting, SHORT) < 1


def test_a_link_that_does_more_than_scale_is_refused():
    tx = optax.chain(adamw(1e-5, error_feedback="momentum"), optax.clip(1e-5))
    with pytest.raises(ValueError, match="'int8'"):
        jax_opt.step(tx, WEIGHTS, tx.init(WEIGHTS), WEIGHTS)


@pytest.mark.parametrize(
    "make",
    [
        jax_opt.sr_lion,
        jax_opt.psgd_kron,
        jax_opt.sr_sgd,
        functools.partial(jax_opt.sr_adamw, b1=0.0),
    ],
)
def test_where_the_momentum_cannot_serve_the_error_names_the_byte(make):
    with pytest.raises(ValueError, match=r"error_feedback.*'int8'"):
        make(1e-3, error_feedback="momentum")


@pytest.mark.parametrize("setting", [True, "kahan"])
def test_an_unknown_setting(setting):
    with pytest.raises(ValueError, match=r"error_feedback.*'momentum'.*'int8'"):
        adamw(1e-3, error_feedback=setting)


# One step

WEIGHTS, GRADS = normal(0, SHAPE, "bfloat16", 0.02), normal(1, SHAPE, "bfloat16")


@pytest.mark.parametrize("name", ["adamw", "sgd", "nesterov"])
def test_the_momentum_is_the_references(backend, name):
    options = {"state_dtype": "float32", "error_feedback": "momentum", "backend": backend}
    hyper, zeros = {"lr": 1e-3, "momentum": 0.9, "nesterov": name == "nesterov"}, np.zeros(SHAPE)
    if name == "adamw":
        tx = adamw(1e-3, **options)
        got, state = jax_opt.step(tx, GRADS, tx.init(WEIGHTS), WEIGHTS)
        exact, *held = elementwise.adamw(
            0, wide(GRADS), wide(WEIGHTS), zeros, zeros, lr=1e-3, weight_decay=0
        )
        momentum, expected = state.mu, feedback.adam_momentum(0, *held, exact - wide(got), lr=1e-3)
        has_gradient = np.abs(wide(GRADS)) > 0
        momentum, expected = np.asarray(momentum)[has_gradient], expected[has_gradient]
    else:
        tx = jax_opt.sr_sgd(1e-3, 0.9, nesterov=hyper["nesterov"], **options)
        got, state = jax_opt.step(tx, GRADS, tx.init(WEIGHTS), WEIGHTS)
        exact, held = elementwise.sgd(0, wide(GRADS), wide(WEIGHTS), **hyper)
        momentum, expected = state.momentum, feedback.sgd_momentum(held, exact - wide(got), **hyper)
    assert_rounded_from(got, exact, 1e-8)
    np.testing.assert_allclose(momentum, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_weight_and_its_byte_are_the_references(backend, dtype):
    tx = jax_opt.sr_sgd(2.0**-17, error_feedback="int8", backend=backend)
    params = WEIGHTS.astype(dtype)
    got, state = repeat(tx, GRADS, params, 3)
    exact = wide(params) - 3 * 2.0**-17 * wide(GRADS)
    masters = feedback.master_weight(got, state.weight_error)
    np.testing.assert_array_equal(jax_opt.master_weights(state, got), masters)
    low, high = neighbours(np.maximum(np.abs(exact), np.abs(wide(params))) * 1.001 + 1e-9, dtype)
    assert np.all(np.abs(masters - exact) <= 3 / 256 * (high - low))
    assert_rounded_from(got, masters, 0)


@each_setting
@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8", "factored": True}], ids=str)
def test_each_back_end_gives_the_same_bits(setting, options):
    def run(backend):
        tx = adamw(
            optax.linear_schedule(0, 1e-4, 3), error_feedback=setting, backend=backend, **options
        )
        return repeat(tx, GRADS, WEIGHTS, 3)

    with jax.default_device(jax.devices("cpu")[0]):
        assert_same_bits(run("cpu"), run("xla"))
        if jax.default_backend() == "cpu":
            assert_same_bits(run("pallas"), run("xla"))


@each_setting
def test_a_skipped_step_changes_no_error(backend, setting):
    rate = optax.linear_schedule(1e-5, 1e-3, 4)
    tx = adamw(rate, error_feedback=setting, skip_nonfinite=True, backend=backend)
    params, state = repeat(tx, GRADS, WEIGHTS, 2)
    new_params, new = jax_opt.step(tx, GRADS.at[0, 0].set(np.inf), state, params)
    assert new.skipped == 1
    new = new._replace(inner_state=new.inner_state._replace(skipped=state.skipped))
    assert_same_bits((new_params, new), (params, state))


@each_setting
def test_weights_that_are_zero_or_not_finite_stay_so_and_spoil_no_state(backend, setting):
    params = jnp.array([0, -0.0, np.inf, -np.inf, np.nan] * 64, jnp.bfloat16)
    tx = adamw(1e-3, error_feedback=setting, backend=backend)
    got, state = repeat(tx, jnp.zeros_like(params), params, 2)
    np.testing.assert_array_equal(wide(got), wide(params))
    assert not np.any(state.mu)


# The state

TREE = {"kernel": WEIGHTS, "bias": WEIGHTS[0], "norm": WEIGHTS[1].astype("float32")}
TREE_GRADS = {"kernel": GRADS, "bias": GRADS[0], "norm": GRADS[1]}


def test_while_it_is_off_the_state_has_no_other_leaf():
    state = adamw(1e-3, error_feedback=None).init(TREE)
    assert type(state).__name__ == type(adamw(1e-3).init(TREE)).__name__ != "ErrorFeedbackState"
    assert len(jax.tree.leaves(state)) == 2 + 2 * len(TREE)


@each_setting
@pytest.mark.parametrize("make", [adamw, jax_opt.sr_muon])
def test_a_resume_is_bit_for_bit(make, setting):
    tx = make(optax.linear_schedule(1e-5, 1e-3, 4), error_feedback=setting)
    half = repeat(tx, TREE_GRADS, TREE, 2)
    blank = TREE, tx.init(TREE)
    loaded = serialization.from_bytes(blank, serialization.to_bytes(half))
    for params, state in loaded, pickle.loads(pickle.dumps(half)):
        resumed = repeat(tx, TREE_GRADS, params, 2, state)
        assert_same_bits(resumed, repeat(tx, TREE_GRADS, TREE, 4))


@pytest.mark.parametrize("new", [None, "momentum", "int8"])
@pytest.mark.parametrize("old", [None, "momentum", "int8"])
def test_a_state_goes_to_another_setting_and_a_far_higher_rate(old, new):
    grads = jax.tree.map(lambda x: x * 1e-3, TREE_GRADS)
    params, state = repeat(adamw(1e-8, error_feedback=old), grads, TREE, 300)
    tx = adamw(1e-3, error_feedback=new)
    adopted = jax_opt.adopt_state(tx, state, params)
    assert jax.tree.structure(adopted) == jax.tree.structure(tx.init(TREE))
    for each in state, adopted:
        moved, after = jax_opt.step(tx, grads, each, params)
        assert after.count == 301
        assert np.abs(wide(moved["kernel"]) - wide(params["kernel"])).max() < 3e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_float32_weights_go_in_and_come_out_with_8_more_bits(dtype):
    masters = {"a": normal(3, SHAPE, scale=0.02), "b": normal(4, 5)}
    params = {"a": masters["a"].astype(dtype), "b": masters["b"]}
    tx = optax.chain(optax.clip(1.0), adamw(0.0, error_feedback="int8"))
    params, state = jax_opt.set_master_weights(tx.init(params), params, masters)
    params, state = jax_opt.step(tx, params, state, params)
    got = jax_opt.master_weights(state, params)
    low, high = neighbours(masters["a"], dtype)
    assert np.all(np.abs(wide(got["a"]) - wide(masters["a"])) <= (high - low) / 512)
    assert_rounded_from(params["a"], wide(got["a"]), 0)
    assert_same_bits(got["b"], masters["b"])


def test_leaves_that_are_no_arrays_may_be_missing_at_init():
    """As in an Equinox model, which is filtered for `init` alone."""
    tx = adamw(1e-3, error_feedback="momentum")
    state = tx.init({"activation": None, "weight": WEIGHTS})
    params = {"activation": jnp.tanh, "weight": WEIGHTS}
    got, _ = jax_opt.step(tx, {"activation": None, "weight": GRADS}, state, params)
    assert np.mean(got["weight"] != WEIGHTS) > 0.9
