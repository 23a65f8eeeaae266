"""`quantize_weights` in JAX."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, serialization

import jax_opt
from jax_opt import dequantize_weights, quantize_weights
from tests.helpers import assert_same_bits, normal, repeat
from tests.reference import elementwise, feedback, weights
from tests.reference.rounding import wide

SHAPE = 64, 128
WEIGHT = normal(0, SHAPE, "bfloat16", 0.02)
TREE = {"embed": WEIGHT, "mlp": {"kernel": WEIGHT, "bias": WEIGHT[0]}}
GRADS = jax.tree.map(lambda x: normal(1, x.shape, "bfloat16"), TREE)
adamw = functools.partial(jax_opt.sr_adamw, weight_decay=0.0)


def quantized(weight):
    return quantize_weights(weight, True)


def test_it_takes_the_nearest_values_of_the_grid():
    sizes = jnp.exp2(jnp.linspace(-100, 100, 64))[:, None].at[3].set(0)
    weight = (WEIGHT * sizes).astype("bfloat16")
    got = dequantize_weights(coded := quantized(weight))
    np.testing.assert_array_equal(wide(got), weights.nearest(wide(weight)))
    assert sum(x.nbytes for x in coded) == weight.size * 33 / 32
    assert_same_bits(quantized(got), coded)


def test_it_takes_the_hidden_matrices_of_a_flax_model():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, ids):
            hidden = linen.Embed(128, 64)(ids)
            hidden = linen.Dense(64)(linen.Dense(256)(linen.LayerNorm()(hidden)))
            return linen.Dense(128, name="head")(hidden)

    ids = jnp.arange(32)
    params = quantize_weights(optax.tree.cast(Model().init(jax.random.key(0), ids), "bfloat16"))
    coded = [name for name, x in params["params"].items() if hasattr(x.get("kernel"), "codes")]
    assert coded == ["Dense_0", "Dense_1"]

    def loss(params):
        return jax_opt.losses.cross_entropy(Model().apply(params, ids), ids[::-1]).mean()

    @jax.jit
    def train_step(params, state):
        return jax_opt.step(tx, jax.grad(loss)(dequantize_weights(params)), state, params)

    tx = jax_opt.sr_adamw(3e-3, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p))
    carry = params, tx.init(params)
    for _ in range(20):
        carry = train_step(*carry)
    assert jax.tree.structure(carry[0]) == jax.tree.structure(params)
    assert loss(dequantize_weights(carry[0])) < 0.1 * loss(dequantize_weights(params))


def test_a_step_is_the_references(backend):
    params, grads = quantized(WEIGHT), GRADS["embed"]
    tx = jax_opt.sr_sgd(1e-3, 0.9, state_dtype="float32", backend=backend)
    got, state = jax_opt.step(tx, grads, tx.init(params), params)
    hyper, values = {"lr": 1e-3, "momentum": 0.9}, wide(dequantize_weights(got))
    exact, held = elementwise.sgd(0, wide(grads), wide(dequantize_weights(params)), **hyper)
    errors = (values - exact) / weights.spacing(values)
    assert np.abs(errors).max() < 1
    assert abs(errors.mean()) < 0.015
    assert abs(np.mean(errors * np.sign(exact))) < 0.015
    assert errors.var() == pytest.approx(1 / 6, rel=0.05)  # as from one stochastic rounding
    expected = feedback.sgd_momentum(held, exact - values, **hyper)
    np.testing.assert_allclose(state.momentum, expected, rtol=1e-4, atol=1e-5)


def test_the_values_alone_always_give_the_codes_back():
    tx, params = adamw(1e-3), quantized(normal(0, (1024, 64), "bfloat16", 0.02))
    params, _ = repeat(tx, normal(1, (1024, 64), "bfloat16"), params, 20)
    assert_same_bits(quantized(dequantize_weights(params)), params)


def test_a_gradient_that_is_not_finite_shows_in_its_group_alone(backend):
    tx, params = adamw(1e-3, backend=backend), quantized(WEIGHT)
    params, _ = jax_opt.step(tx, GRADS["embed"].at[0, 0].set(np.inf), tx.init(params), params)
    is_nan = np.isnan(wide(dequantize_weights(params)))
    assert is_nan.sum() == is_nan[0, :64].sum() == 64


def scheduled_later(rate):
    return optax.chain(optax.clip(9.0), adamw(1.0), optax.scale_by_schedule(rate))


def partitioned(rate):
    labels = {"embed": "other", "mlp": "ours"}
    return optax.partition({"ours": adamw(rate), "other": optax.adam(1e-3)}, labels)


FORMS = {
    "adamw": adamw,
    "smallest": functools.partial(adamw, state_dtype="int8", factored=True, skip_nonfinite=True),
    "with the byte": functools.partial(adamw, error_feedback="int8"),
    "sgd": lambda rate: jax_opt.sr_sgd(lambda count: 0.1 * rate(count), 0.9),
    "chained": lambda rate: optax.chain(optax.clip_by_global_norm(1e3), adamw(rate)),
    "injected": optax.inject_hyperparams(lambda learning_rate: adamw(learning_rate)),
    "scheduled later": scheduled_later,
    "partitioned": partitioned,
    "accumulated": lambda rate: jax_opt.accumulate(adamw(rate), 2, dtype="int8"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_run_with_a_restart_ends_about_one_step_of_the_grid_from_float32(form):
    tx = FORMS[form](lambda count: 1e-4 * (1 - count % 1000 / 1000))

    def one_step(carry, key):
        noise = (jax.random.normal(key, SHAPE) + 0.1 * GRADS["embed"]).astype("bfloat16")
        grads = {"embed": noise, "mlp": {"kernel": noise, "bias": noise[0]}}
        return jax_opt.step(tx, grads, carry[1], carry[0]), None

    def trained(params):
        keys = jax.random.split(jax.random.key(0), 2000)
        params, _ = jax.lax.scan(one_step, (params, tx.init(params)), keys)[0]
        return wide(dequantize_weights(params)["mlp"]["kernel"])

    params = quantize_weights(TREE)
    exact = trained(optax.tree.cast(dequantize_weights(params), "float32"))
    distance = np.sqrt(np.mean(((trained(params) - exact) / weights.spacing(exact)) ** 2))
    assert distance < 1.3, distance


def test_a_resume_is_bit_for_bit_also_through_plain_weights():
    tx, params = FORMS["smallest"](1e-4), quantize_weights(TREE)
    half, blank = repeat(tx, GRADS, params, 2), (params, tx.init(params))
    for loaded, state in (
        serialization.from_bytes(blank, serialization.to_bytes(half)),
        pickle.loads(pickle.dumps(half)),
        (quantize_weights(dequantize_weights(half[0])), half[1]),
    ):
        assert_same_bits(repeat(tx, GRADS, loaded, 2, state), repeat(tx, GRADS, params, 4))


def test_frozen_weights_stay_quantized():
    params = quantize_weights(TREE)
    tx = optax.partition({"a": adamw(0.1), "b": optax.set_to_zero()}, {"embed": "a", "mlp": "b"})
    assert_same_bits(repeat(tx, GRADS, params, 1)[0]["mlp"], params["mlp"])


def test_a_donated_step_makes_no_decoded_copy():
    tx, grads = adamw(1e-3, backend="cpu"), normal(1, (512, 512), "bfloat16")
    params = quantized(grads)
    for each in tx, optax.chain(tx):
        step = jax.jit(lambda p, s, g, tx=each: jax_opt.step(tx, g, s, p), donate_argnums=(0, 1))
        with jax.default_device(jax.devices("cpu")[0]):
            arguments = jax.device_put((params, each.init(params), grads), jax.devices("cpu")[0])
            assert step.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < 2**15


@pytest.mark.parametrize(
    "tx",
    [
        jax_opt.sr_lion(1e-3),
        jax_opt.sr_sgd(1e-3),
        jax_opt.sr_muon(1e-3),
        jax_opt.psgd_kron(1e-3),
        jax_opt.with_stochastic_rounding(optax.adam(1e-3)),
        optax.adam(1e-3),
        optax.sgd(1e-3),
        optax.apply_if_finite(adamw(1e-3), 3),
    ],
)
def test_other_optimizers_refuse(tx):
    params = quantize_weights(TREE)
    with pytest.raises(ValueError, match=r"\['kernel'\] has been quantized.*dequantize_weights"):
        jax_opt.step(tx, GRADS, tx.init(params), params)


def test_bad_calls():
    params, tx = quantize_weights(TREE), adamw(1e-3)
    with pytest.raises(ValueError, match=r"use jax_opt\.step"):
        tx.update(GRADS, tx.init(params), params)
    with pytest.raises(TypeError, match="call dequantize_weights before casting"):
        dequantize_weights(jax.tree.map(lambda x: x.astype("bfloat16"), params))
    with pytest.raises(TypeError, match="cast it to bfloat16"):
        quantize_weights(optax.tree.cast(TREE, "float32"))
    with pytest.raises(ValueError, match=r"mask chooses params\['mlp'\]\['bias'\]"):
        quantize_weights(TREE, True)
    with pytest.raises(ValueError, match="no hidden matrix"):
        quantize_weights({"embed": WEIGHT})


def test_a_link_with_state_of_its_own_starts_from_decoded_weights():
    def make(**options):
        return optax.chain(optax.trace(0.5), adamw(1e-3, **options))

    params, tx = quantize_weights(TREE), make(error_feedback="momentum")
    with pytest.raises(ValueError, match=r"tx\.init\(dequantize_weights\(params\)\)"):
        repeat(make(), GRADS, params, 1)
    got, _ = repeat(tx, GRADS, params, 20, tx.init(dequantize_weights(params)))
    moves = wide(dequantize_weights(got)["mlp"]["kernel"]) - wide(WEIGHT)
    assert np.mean(moves * np.sign(wide(GRADS["embed"]))) == pytest.approx(-0.02, rel=0.1)
