"""`jax_opt.step` on transformations that hold halfstep's optimizers among others."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_opt
from tests.helpers import assert_same_bits, normal, repeat, update_then_apply

PARAMS = {"b": normal(0, 7, "bfloat16"), "w": normal(1, (8, 140), "bfloat16")}
GRADS = {"b": normal(2, 7, "bfloat16"), "w": normal(3, (8, 140), "bfloat16")}
ADAMW = jax_opt.sr_adamw(0.01)
INJECTED = optax.inject_hyperparams(jax_opt.sr_adamw, hyperparam_dtype=jnp.float32)(0.01)
TRANSPARENT = {
    "chain": optax.chain(optax.identity(), ADAMW, optax.identity()),
    "named chain": optax.named_chain(("adamw", ADAMW)),
    "partition": optax.partition({0: ADAMW, 1: ADAMW}, {"b": 0, "w": 1}),
    "masked": optax.masked(ADAMW, {"b": True, "w": True}),
    "injected": INJECTED,
    "all": optax.chain(optax.partition({0: optax.chain(INJECTED), 1: ADAMW}, {"b": 1, "w": 0})),
}
START, ONES = jnp.full(4096, 1.5, jnp.bfloat16), jnp.ones(4096, jnp.bfloat16)


def temporaries(tx):
    """Bytes a parameter."""
    params = dict.fromkeys(PARAMS, jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16))
    take_step = jax.jit(lambda p, s, g: jax_opt.step(tx, g, s, p), donate_argnums=(0, 1))
    compiled = take_step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 2**21


def mean_after(tx, steps=2000, start=START, **extra):
    return float(repeat(tx, ONES.astype(start.dtype), start, steps, **extra)[0].mean(dtype="f4"))


@pytest.mark.parametrize("name", TRANSPARENT)
def test_it_stays_fused(name):
    tx = TRANSPARENT[name]
    assert temporaries(tx) < 0.1
    assert_same_bits(repeat(tx, GRADS, PARAMS, 3)[0], repeat(ADAMW, GRADS, PARAMS, 3)[0])


def test_eager_calls_and_calls_without_jit():
    tx = optax.partition({0: optax.apply_if_finite(ADAMW, 1), 1: ADAMW}, {"b": 0, "w": 1})
    expected = repeat(ADAMW, GRADS, PARAMS, 1)[0]
    assert_same_bits(jax_opt.step(tx, GRADS, tx.init(PARAMS), PARAMS)[0], expected)
    tx = optax.chain(optax.apply_if_finite(jax_opt.sr_sgd(1.0, backend="xla"), 1))
    with jax.disable_jit():
        assert (jax_opt.step(tx, ONES, tx.init(START), START)[0] == 0.5).all()


def test_an_earlier_link_keeps_only_its_own_result():
    assert temporaries(optax.chain(optax.clip(1.0), ADAMW)) < 2.1


def test_leaves_that_a_later_link_leaves_alone_stay_fused():
    tx = optax.chain(ADAMW, optax.freeze({"b": True, "w": False}))
    expected = {**repeat(ADAMW, GRADS, PARAMS, 3)[0], "b": PARAMS["b"]}
    assert_same_bits(repeat(tx, GRADS, PARAMS, 3)[0], expected)


@pytest.mark.parametrize(
    "around",
    [
        lambda tx: optax.chain(tx, optax.scale(0.1)),
        lambda tx: optax.chain(tx, optax.scale_by_schedule(lambda _: 0.1)),
        lambda tx: optax.chain(tx, optax.clip(1e-4)),  # which is not linear
        lambda tx: optax.chain(tx, optax.scale(0.1), optax.trace(0.0, accumulator_dtype="float32")),
        lambda tx: optax.apply_if_finite(optax.chain(tx, optax.scale(0.1)), 1),
        lambda tx: optax.chain(optax.MultiSteps(tx, 1), optax.scale(0.1)),
        lambda tx: optax.chain(tx._replace(update=jax.jit(tx.update)), optax.scale(0.1)),
    ],
)
def test_a_later_link_loses_nothing(around):
    assert mean_after(around(jax_opt.sr_adamw(1e-3))) == pytest.approx(1.3, abs=0.003)


@pytest.mark.parametrize(
    "tx",
    [
        jax_opt.sr_lion(1e-3, weight_decay=0),
        jax_opt.with_stochastic_rounding(optax.sgd(1e-3)),
        jax_opt.psgd_kron(1e-3),
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_optimizer_gives_a_later_link_the_unrounded_update(tx, dtype):
    tx, start = optax.chain(tx, optax.clip(1e-5)), START.astype(dtype)
    assert mean_after(tx, 500, start) == pytest.approx(1.495, abs=0.0005)


def test_after_reduce_on_plateau():
    plateau = optax.contrib.reduce_on_plateau(factor=0.125, patience=1, min_scale=0.125)
    tx = optax.chain(jax_opt.sr_adamw(1e-3), plateau)
    assert mean_after(tx, value=jnp.bfloat16(1)) == pytest.approx(1.249, abs=0.003)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.lookahead(jax_opt.sr_adamw(1e-3), 5, 0.5),
        lambda: optax.lookahead(optax.adamw(1e-3), 5, 0.5),
        lambda: jax_opt.with_stochastic_rounding(
            optax.lookahead(optax.adamw(1e-3), 5, 0.5), state_dtype="bfloat16"
        ),
    ],
)
def test_lookahead_gives_float32s_result(make):
    def slow_mean(tx, dtype):
        params = optax.LookaheadParams.init_synced(START.astype(dtype))
        return float(repeat(tx, ONES.astype(dtype), params, 500)[0].slow.mean(dtype="float32"))

    expected = slow_mean(optax.lookahead(optax.adamw(1e-3), 5, 0.5), "float32")
    assert slow_mean(make(), "bfloat16") == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(
    "around",
    [
        lambda tx: optax.contrib.schedule_free(tx, 1e-4),
        lambda tx: optax.contrib.schedule_free(tx, 1e-4, state_dtype=jnp.float32),
        lambda tx: optax.chain(tx, optax.ema(0.999)),
        lambda tx: optax.chain(optax.scale_by_rms(0.999), tx),
        lambda tx: optax.apply_if_finite(optax.chain(tx, optax.clip(5e-5)), 1),
    ],
)
def test_links_with_state_or_in_a_branch_give_float32s_result(around):
    expected = mean_after(around(optax.sgd(1e-4)), start=START.astype("float32"))
    assert mean_after(around(jax_opt.sr_sgd(1e-4))) == pytest.approx(expected, abs=0.004)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adam(1e-4),
        optax.sgd(1e-4),  # whose state has no count
        optax.sgd(1e-5, 0.9),
        optax.apply_if_finite(optax.adamw(1e-4, mu_dtype="bfloat16"), 1),
        optax.MultiSteps(optax.lion(2e-4), 2),
        optax.inject_hyperparams(optax.sgd)(1e-4),
        jax_opt.accumulate(optax.adam(2e-4), 2),
        optax.partition({0: optax.adam(1e-4), 1: ADAMW}, lambda _: 0),
    ],
)
def test_optaxs_own_optimizers_give_float32s_result(tx):
    expected = mean_after(tx, start=START.astype("float32"))
    assert mean_after(tx) == pytest.approx(expected, abs=0.004)


def test_their_moments_do_not_stall():
    _, (state, _) = repeat(optax.adam(1e-4), ONES, START, 1000)
    assert state.nu.dtype == jnp.bfloat16
    assert state.nu.mean(dtype="float32") == pytest.approx(0.632, rel=0.01)


def test_state_that_no_rounding_can_save_is_refused():
    half = START.astype("float16")
    with pytest.raises(ValueError, match=r"state\[0\]\.[mn]u is float16"):
        mean_after(optax.adam(1e-4), 1, half)
    cured = repeat(optax.adam(1e-4), half, half, 100, optax.adam(1e-4).init(half.astype("f4")))
    assert cured[0].mean(dtype="float32") == pytest.approx(1.49, abs=1e-3)
    assert mean_after(optax.sgd(1e-5, 0.9), 100, half) == pytest.approx(1.491, abs=1e-3)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        mean_after(optax.inject_hyperparams(optax.adam)(1e-4), 1)


def test_multi_steps_recovers_from_an_overflow():
    tx = optax.MultiSteps(jax_opt.sr_sgd(0.5, skip_nonfinite=True), 2)
    weight, state = repeat(tx, ONES * jnp.inf, START, 2)
    assert (repeat(tx, ONES, weight, 2, state)[0] == 1).all()


def test_the_cure_for_schedule_free_works():
    tx = optax.contrib.schedule_free(optax.adamw(1e-4, b1=0.0), 1e-4)
    expected = mean_after(tx, start=START.astype("float32"))
    assert mean_after(jax_opt.with_stochastic_rounding(tx)) == pytest.approx(expected, abs=0.003)


def test_a_link_that_only_reads_the_update_sees_the_update():
    def record(updates, state, params=None):
        return updates, jnp.abs(updates).max().astype("float32")

    recorder = optax.GradientTransformation(lambda _: jnp.float32(0), record)
    _, state = repeat(optax.chain(jax_opt.sr_sgd(1e-3), recorder), ONES, START, 1)
    assert state[1] == pytest.approx(1e-3)


def test_an_update_that_is_moved_to_another_leaf_is_not_taken_for_a_weight():
    tx = optax.chain(jax_opt.sr_sgd(1.0), optax.stateless(lambda updates, _: updates[::-1]))
    first, second = repeat(tx, [ONES, 0 * ONES], [START, 2 * START], 1)[0]
    assert (first[0], second[0]) == (1.5, 2.0)


def test_a_link_that_cannot_be_traced():
    tx = optax.chain(jax_opt.sr_sgd(1.0), optax.stateless(lambda u, _: u * float(u[0])))
    assert (jax_opt.step(tx, ONES, tx.init(START), START)[0] == 2.5).all()


def test_a_jitted_update_is_not_changed_for_later_callers():
    tx = jax_opt.sr_sgd(1e-3)
    jitted = tx._replace(update=jax.jit(tx.update))
    jax_opt.step(optax.chain(jitted, optax.scale(0.5)), ONES, (tx.init(START), ()), START)
    results = [update_then_apply(each, ONES, tx.init(START), START) for each in (tx, jitted)]
    assert_same_bits(*results)


def test_under_vmap_with_a_seed_for_each():
    def train(seed):
        tx = optax.chain(jax_opt.sr_sgd(0.01, seed=seed), optax.scale(0.3))
        return repeat(tx, ONES, START, 2)[0]

    first, second = jax.vmap(train)(jnp.arange(2))
    assert_same_bits(second, train(1))
    assert np.mean(first != second) > 0.2


def test_optaxs_norm_of_float16_gradients_does_not_overflow():
    start, grads = jnp.ones(4096, jnp.float16), jnp.full(4096, 10, jnp.float16)
    tx = optax.chain(optax.clip_by_global_norm(64), jax_opt.sr_sgd(0.5))
    assert (repeat(tx, grads, start, 1)[0] == 0.5).all()
