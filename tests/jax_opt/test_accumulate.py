import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_opt
from tests.helpers import assert_same_bits, normal, repeat, update_then_apply
from tests.reference import int8
from tests.reference.rounding import wide

WEIGHT, GRAD = normal(0, (64, 64), "bfloat16"), normal(1, (64, 64), "bfloat16")
ADAMW = jax_opt.sr_adamw(0.01)


def run(tx, grads, weight=WEIGHT, state=None, **extra):
    """`grads` and each extra argument have an axis of micro-batches."""

    def body(carry, inputs):
        return jax_opt.step(tx, inputs[0], carry[1], carry[0], **inputs[1]), None

    start = weight, tx.init(weight) if state is None else state
    return jax.lax.scan(body, start, (grads, extra))[0]


@pytest.mark.parametrize(
    "tx",
    [
        ADAMW,
        jax_opt.sr_lion(0.01, state_dtype="int8", backend="xla"),
        optax.chain(optax.clip(0.5), ADAMW),
        pytest.param(jax_opt.psgd_kron(0.01), marks=pytest.mark.slow),
        optax.adam(0.01),
    ],
)
def test_equal_gradients_give_the_bits_of_single_steps(tx):
    accumulating = jax_opt.accumulate(tx, 3)
    expected = repeat(tx, GRAD, WEIGHT, 2)
    weight, state = repeat(accumulating, GRAD, WEIGHT, 8)
    assert_same_bits((weight, state.inner_state), expected)
    assert (state.mini_step, state.mean.dtype) == (2, jnp.bfloat16)
    # An update cannot always land on a weight near zero.
    applied, _ = repeat(accumulating, GRAD, WEIGHT, 4, take_step=update_then_apply)
    assert np.mean(applied != repeat(tx, GRAD, WEIGHT, 1)[0]) < 0.01


def test_in_float32_it_is_multi_steps_and_carries_on_from_it():
    grads, weight = normal(2, (12, 64, 64)), WEIGHT.astype("float32")
    theirs = optax.MultiSteps(optax.adamw(optax.linear_schedule(0.1, 0, 4)), 4)
    ours = jax_opt.accumulate(jax_opt.sr_adamw(optax.linear_schedule(0.1, 0, 4)), 4)
    expected, (halfway, state) = run(theirs, grads, weight)[0], run(theirs, grads[:6], weight)
    np.testing.assert_allclose(run(ours, grads, weight)[0], expected, atol=1e-4)
    resumed, _ = run(ours, grads[6:], halfway, jax_opt.adopt_state(ours, state, halfway))
    np.testing.assert_allclose(resumed, expected, atol=1e-4)


@pytest.mark.parametrize(("dtype", "spread"), [(None, 0.06), ("float32", 0.004)])
def test_late_gradients_of_a_long_window_count(dtype, spread):
    grads = jnp.repeat(jnp.array([1, 2], jnp.bfloat16), 512)[:, None] * jnp.ones(4096, "bfloat16")
    tx = jax_opt.accumulate(jax_opt.sr_sgd(1.0), 1024, dtype=dtype)
    weight = run(tx, grads, 0 * grads[0])[0].astype("float32")
    assert weight.mean() == pytest.approx(-1.5, abs=0.004)
    assert weight.std() < spread


@pytest.mark.parametrize("poison", [jnp.inf, jnp.nan])
@pytest.mark.parametrize("where", [0, 1])
def test_loss_scales_are_undone_and_an_overflow_ends_with_its_window(poison, where):
    scales = jnp.array([1024.0, 1024.0, 512.0, 256.0])
    grads = (scales[:, None] * jnp.array([0.25, 0.5])).astype("float16").at[where, 0].set(poison)
    tx = jax_opt.accumulate(jax_opt.sr_sgd(1.0, skip_nonfinite=True), 2)
    weight, state = run(tx, grads, jnp.zeros(2, "float16"), grad_scale=scales)
    assert weight.tolist() == [-0.25, -0.5]
    assert (state.inner_state.count, state.inner_state.skipped) == (1, 1)
    chex.assert_tree_all_finite(state)


@pytest.mark.parametrize("around", [lambda tx: tx, optax.chain])
def test_it_takes_2_bytes_a_parameter_and_no_temporaries(around):
    tx, params = (
        around(jax_opt.accumulate(ADAMW, 4)),
        [jax.ShapeDtypeStruct((1024,) * 2, "bfloat16")] * 2,
    )
    take_step = jax.jit(lambda p, s, g: jax_opt.step(tx, g, s, p), donate_argnums=(0, 1))
    compiled = take_step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().argument_size_in_bytes / 2**21 == pytest.approx(10, abs=0.01)
    assert compiled.memory_analysis().temp_size_in_bytes / 2**21 < 0.1


def test_before_a_later_link_and_beside_a_frozen_leaf():
    tx = optax.chain(jax_opt.accumulate(jax_opt.sr_adamw(1e-3), 2), optax.scale(0.1))
    params = {"w": jnp.full(4096, 1.5, jnp.bfloat16), "ids": jnp.arange(3)}
    new, _ = repeat(tx, {"w": jnp.ones(4096, jnp.bfloat16), "ids": None}, params, 2000)
    assert new["w"].mean(dtype="float32") == pytest.approx(1.4, abs=0.003)


def test_an_int8_mean_against_the_reference(backend):
    tx = jax_opt.accumulate(jax_opt.sr_sgd(1.0, backend=backend), 3, dtype="int8")
    shapes = {"kernel": (16, 64, 2, 2), "matrix": (9, 576), "vector": (70,)}
    params = {name: jnp.zeros(shape) for name, shape in shapes.items()}
    state, means = tx.init(params), dict.fromkeys(("kernel", "matrix"), 0)
    assert state.mean["vector"].dtype == jnp.bfloat16
    take_step, seen = jax.jit(functools.partial(jax_opt.step, tx, grad_scale=2.0)), []
    for t in range(3):
        seen.append({name: normal([t, len(x)], x, "bfloat16") for name, x in shapes.items()})
        new, state = take_step(seen[t], state, params)
        for name in means if t < 2 else ():
            assert_same_bits(new, params)
            exact = (t * means[name] + wide(seen[t][name]) / 2) / (t + 1)
            int8.assert_gradient_coded_from(*state.mean[name], exact)
            means[name] = int8.fourth_powers(*state.mean[name])
    for name in shapes:
        exact = -np.mean([wide(grads[name]) for grads in seen], axis=0) / 2
        assert np.linalg.norm(new[name] - exact) < 0.03 * np.linalg.norm(exact)
    assert_same_bits(state.mean, tx.init(params).mean)


def test_an_int8_mean_shows_an_overflow_to_its_own_window_alone():
    tx = jax_opt.accumulate(jax_opt.sr_sgd(1.0, skip_nonfinite=True), 2, dtype="int8")
    grads = jnp.ones((8, 64, 64), "bfloat16").at[0, 0, 0].set(jnp.nan).at[3, 1, 1].set(jnp.inf)
    weight, state = run(tx, grads.at[4, 2, 2].set(-jnp.inf), 0 * WEIGHT)
    assert (state.inner_state.count, state.inner_state.skipped) == (1, 3)
    assert np.all(weight == -1)


def test_an_int8_mean_carries_on_from_multi_steps():
    grads, weight = normal(2, (4, 64, 64)), jnp.zeros((64, 64))
    theirs = optax.MultiSteps(optax.sgd(1.0), 4)
    ours = jax_opt.accumulate(jax_opt.sr_sgd(1.0), 4, dtype="int8")
    state = jax_opt.adopt_state(ours, run(theirs, grads[:3], weight)[1], weight)
    assert state.mean.codes.dtype == jnp.int8
    error = run(ours, grads[3:], weight, state)[0] + grads.mean(axis=0)
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(grads.mean(axis=0))


def test_bad_arguments():
    make = functools.partial(jax_opt.accumulate, ADAMW)
    for every in (0, 2.0, True):
        with pytest.raises(ValueError, match="every must be a whole number"):
            make(every)
    with pytest.raises(ValueError, match="dtype must be one of"):
        make(2, dtype="int16")
    with pytest.raises(TypeError, match="tx must be an optax transformation"):
        jax_opt.accumulate(jax_opt.sr_adamw, 2)
