"""Links after an optimizer and wrappers around it, with optax's own `apply_updates`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import jax_opt
from tests.helpers import assert_same_bits, normal, repeat, update_then_apply

START = {"b": jnp.full(4096, 1.5, jnp.bfloat16), "w": jnp.full((64, 64), 1.5, jnp.bfloat16)}
ONES = optax.tree.ones_like(START)
SCHEDULE = optax.scale_by_schedule(lambda _: 1e-4)
PLATEAU = optax.contrib.reduce_on_plateau(factor=0.125, patience=1, min_scale=0.125)
SCALING = {
    "schedule": lambda adam: optax.chain(adam(1.0), SCHEDULE),
    "named chain": lambda adam: optax.named_chain(("adam", adam(1.0)), ("rate", SCHEDULE)),
    "plateau": lambda adam: optax.chain(adam(1e-3), PLATEAU),
    "inner chain": lambda adam: optax.chain(optax.chain(optax.clip(9), adam(1.0)), SCHEDULE),
    "decay": lambda adam: optax.chain(adam(1.0), optax.add_decayed_weights(-1), SCHEDULE),
    "one leaf": lambda adam: optax.chain(
        adam(1e-3), optax.masked(optax.scale(0.1), {"b": True, "w": False})
    ),
    "partition": lambda adam: optax.chain(
        optax.partition({0: adam(1.0), 1: adam(2.0)}, {"b": 0, "w": 1}), SCHEDULE
    ),
    "in a branch": lambda adam: optax.apply_if_finite(optax.chain(adam(1.0), SCHEDULE), 1),
    "after a branch": lambda adam: optax.chain(optax.MultiSteps(adam(1.0), 2), SCHEDULE),
    "from zero": lambda adam: optax.chain(
        adam(1.0), optax.zero_nans(), optax.scale_by_schedule(optax.linear_schedule(0, 2e-4, 500))
    ),
}


def movement(tx, dtype, steps=500):
    start, grads = optax.tree.cast((START, ONES), dtype)
    end, _ = repeat(tx, grads, start, steps, take_step=update_then_apply, value=jnp.float32(1))
    return [1.5 - float(x.mean(dtype="float32")) for x in end.values()]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in SCALING), ("schedule", "float16")]
)
def test_a_link_that_scales_gives_float32s_movement(name, dtype):
    expected = movement(SCALING[name](optax.adam), "float32")
    assert movement(SCALING[name](jax_opt.sr_adam), dtype) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    "tx",
    [
        jax_opt.psgd_kron(1.0),
        jax_opt.with_stochastic_rounding(optax.lion(1.0, weight_decay=0)),
        jax_opt.accumulate(jax_opt.sr_sgd(2.0), 2),
    ],
)
def test_after_every_kind_of_optimizer(tx):
    tx = optax.chain(tx, SCHEDULE)
    assert movement(tx, "bfloat16") == pytest.approx(movement(tx, "float32"), abs=6e-4)


def test_updates_stay_arrays_of_the_weights_dtype():
    tx = SCALING["schedule"](jax_opt.sr_adam)
    updates, _ = tx.update(ONES, tx.init(START), START)
    assert jax.tree.map(jax.typeof, updates) == jax.tree.map(jax.typeof, START)


@pytest.mark.parametrize(
    "around",
    [
        lambda tx: optax.chain(tx, optax.identity(), optax.keep_params_nonnegative()),
        lambda tx: optax.chain(tx, optax.zero_nans()),
        lambda tx: optax.MultiSteps(tx, 1),
        lambda tx: optax.chain(tx._replace(update=jax.jit(tx.update)), optax.identity()),
    ],
)
def test_links_that_change_no_size_change_no_bit(around):
    tx = jax_opt.sr_adam(1e-3)
    ends = (repeat(x, ONES, START, 3, take_step=update_then_apply)[0] for x in (tx, around(tx)))
    assert_same_bits(*ends)


@pytest.mark.parametrize(
    ("around", "reason"),
    [
        (lambda tx: optax.chain(tx, optax.ema(0.999)), "keeps its updates in its state"),
        (lambda tx: optax.contrib.schedule_free(tx, 1e-3), "keeps its updates in its state"),
        (lambda tx: optax.chain(tx, optax.clip(1e-4)), "does more than scale"),
        (lambda tx: optax.chain(tx._replace(update=jax.jit(tx.update)), SCHEDULE), "does more"),
        (lambda tx: optax.chain(tx, optax.stateless(lambda u, _: float(u["b"][0]))), "be traced"),
    ],
)
def test_what_cannot_be_right_is_refused_for_16_bit_weights(around, reason):
    tx = around(jax_opt.sr_adam(1e-3))
    with pytest.raises(ValueError, match=rf"{reason}.*jax_opt\.step"):
        tx.update(ONES, tx.init(START), START)
    wide = optax.tree.cast(START, jnp.float32)
    tx.update(wide, tx.init(wide), wide)


def test_so_are_lookahead_a_float16_norm_and_a_sum_that_keeps_an_inf():
    tx, params = optax.lookahead(jax_opt.sr_adam(1e-3), 5, 0.5), optax.LookaheadParams(START, START)
    with pytest.raises(ValueError, match="does more than scale"):
        tx.update(ONES, tx.init(params), params)
    tx = optax.chain(optax.clip_by_global_norm(1.0), jax_opt.sr_adam(1e-3))
    with pytest.raises(ValueError, match="a norm in float16"):
        movement(tx, "float16")
    with pytest.raises(ValueError, match="should_skip_update_fn"):
        movement(optax.MultiSteps(jax_opt.sr_adam(1e-3, skip_nonfinite=True), 2), "float16")


@pytest.mark.parametrize(
    ("links", "reason"),
    [
        ((optax.scale_by_adam(), jax_opt.sr_sgd(1e-4)), "where it stalls"),
        ((optax.trace(0.999), jax_opt.sr_sgd(1e-6)), "where it stalls"),
        ((jax_opt.scale_by_psgd_kron(), optax.scale_by_learning_rate(3e-4)), "rounds no weight"),
    ],
)
def test_a_link_that_would_lose_steps_is_refused_and_step_is_the_cure(links, reason):
    tx = optax.chain(*links)
    for wrapped in (tx, optax.MultiSteps(tx, 2)):
        with pytest.raises(ValueError, match=rf"{reason}.*jax_opt\.step"):
            movement(wrapped, "bfloat16")
    end, _ = repeat(tx, ONES, START, 500)
    moved = [1.5 - float(x.mean(dtype="float32")) for x in end.values()]
    assert moved == pytest.approx(movement(tx, "float32"), rel=0.05)


def test_an_optimizer_in_another_branch_does_not_round_for_it():
    directions = optax.chain(jax_opt.scale_by_psgd_kron(), optax.scale(-3e-4))
    tx = optax.partition({0: directions, 1: jax_opt.sr_adam(3e-4)}, {"w": 0, "b": 1})
    with pytest.raises(ValueError, match="rounds no weight"):
        movement(tx, "bfloat16")


def test_directions_may_go_to_an_optimizer_of_halfsteps():
    tx = optax.chain(jax_opt.scale_by_psgd_kron(), jax_opt.sr_sgd(3e-4))
    assert movement(tx, "bfloat16") == pytest.approx(movement(tx, "float32"), rel=0.05)


def test_in_flaxs_train_state():
    state = TrainState.create(apply_fn=None, params=START, tx=SCALING["schedule"](jax_opt.sr_adam))
    state = jax.lax.fori_loop(0, 500, lambda _, x: x.apply_gradients(grads=ONES), state)
    assert state.params["w"].mean(dtype="float32") == pytest.approx(1.45, abs=0.002)


class Weights(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(START["w"])


@nnx.jit
def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda x: x.w[...].astype("float32").sum())(model))


def test_in_an_nnx_optimizer():
    optimizer = nnx.Optimizer(
        model := Weights(), SCALING["schedule"](jax_opt.sr_adam), wrt=nnx.Param
    )
    for _ in range(200):
        nnx_step(model, optimizer)
    assert model.w[...].mean(dtype="float32") == pytest.approx(1.48, abs=0.001)


@pytest.mark.parametrize("make", [jax_opt.sr_adamw, jax_opt.sr_muon])
def test_an_nnx_optimizer_with_int8_state_steps_saves_and_resumes(make):
    def build():
        return (model := Weights()), nnx.Optimizer(model, tx, wrt=nnx.Param)

    tx = make(0.01, state_dtype="int8")
    first, second = build(), build()
    for _ in range(2):
        nnx_step(*first)
    saved = serialization.to_bytes(jax.tree.leaves(nnx.state(first)))
    flat, treedef = jax.tree.flatten(nnx.state(second))
    nnx.update(second, treedef.unflatten(serialization.from_bytes(flat, saved)))
    for pair in (first, second):
        nnx_step(*pair)
    expected = repeat(tx, ONES["w"], START["w"], 3, take_step=update_then_apply)[0]
    assert_same_bits(first[0].w[...], second[0].w[...])
    assert jnp.mean(first[0].w[...] != expected) < 0.01


def test_psgd_takes_a_schedule_for_its_decay_and_injected_hyperparameters():
    weights = normal(0, (2, 4, 4))
    plain = jax_opt.psgd_kron(0.1, weight_decay=0.5, stacked=True)
    scheduled = jax_opt.psgd_kron(0.1, weight_decay=lambda _: 0.5, stacked=True)
    injected = optax.inject_hyperparams(jax_opt.psgd_kron)(0.1, weight_decay=0.5, stacked=True)
    ends = [repeat(tx, weights, weights, 1)[0] for tx in (plain, scheduled, injected)]
    assert_same_bits(ends[1:], ends[:1] * 2)
    with pytest.raises(TypeError, match="static_args"):
        optax.inject_hyperparams(jax_opt.psgd_kron)(0.1, stacked=lambda _: True).init(weights)


@pytest.mark.parametrize("count", [None, 1.5, "3", jnp.zeros(2, int)])
def test_a_malformed_count_is_named(count):
    tx = jax_opt.sr_adam(0.1)
    with pytest.raises(TypeError, match=r"state\.count is"):
        tx.update(ONES, tx.init(START)._replace(count=count), START)
