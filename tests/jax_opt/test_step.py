"""`jax_opt.step` on transformations that hold halfstep's optimizers among others."""

import functools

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


def test_lookahead_gives_float32s_result():
    def slow_mean(adamw, dtype):
        tx = optax.lookahead(adamw(1e-3), 5, 0.5)
        params = optax.LookaheadParams.init_synced(START.astype(dtype))
        return float(repeat(tx, ONES.astype(dtype), params, 500)[0].slow.mean(dtype="float32"))

    expected = slow_mean(optax.adamw, "float32")
    assert slow_mean(jax_opt.sr_adamw, "bfloat16") == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(
    "tx",
    [
        optax.contrib.schedule_free(ADAMW, 0.01),
        optax.contrib.schedule_free(ADAMW, 0.01, state_dtype=jnp.float32),
        optax.chain(ADAMW, optax.ema(0.999)),
        optax.apply_if_finite(optax.chain(ADAMW, optax.clip(1e-4)), 1),
    ],
)
def test_where_it_cannot_be_right_it_warns(tx):
    with pytest.warns(RuntimeWarning, match="with_stochastic_rounding") as caught:
        jax_opt.step(tx, GRADS, tx.init(PARAMS), PARAMS)
    assert caught[0].filename == __file__
    wide = optax.tree.cast(PARAMS, jnp.float32)
    jax_opt.step(tx, wide, tx.init(wide), wide)  # and here it would be an error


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


def test_optaxs_own_optimizers_round_to_nearest():
    assert mean_after(optax.chain(optax.adamw(1e-3)), 10) == 1.5


def test_under_vmap_with_a_seed_for_each():
    def train(seed):
        tx = optax.chain(jax_opt.sr_sgd(0.01, seed=seed), optax.scale(0.3))
        return repeat(tx, ONES, START, 2)[0]

    first, second = jax.vmap(train)(jnp.arange(2))
    assert_same_bits(second, train(1))
    assert np.mean(first != second) > 0.2


def test_optaxs_norm_overflows_in_float16_as_the_manual_warns():
    start, grads = jnp.ones(4096, jnp.float16), jnp.full(4096, 10, jnp.float16)
    adamw = functools.partial(jax_opt.sr_adamw, 0.01, weight_decay=0, skip_nonfinite=True)
    chained = optax.chain(optax.clip_by_global_norm(1024), adamw())
    assert (repeat(chained, grads, start, 1, grad_scale=1024.0)[0] == 1).all()
    assert (repeat(adamw(max_grad_norm=1.0), grads, start, 1, grad_scale=1024.0)[0] < 1).all()
