"""What a working optax recipe may hold: its arguments, frozen leaves, averages and checkpoints."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jax_opt
from tests.helpers import assert_same_bits, normal, repeat, update_then_apply

PARAMS = {"b": normal(0, 7), "w": normal(1, (8, 140))}
NARROW = optax.tree.cast(PARAMS, jnp.bfloat16)
RATE, DECAY = optax.linear_schedule(0.02, 0.001, 10), optax.linear_schedule(0.0, 2.0, 5)


def train(tx, params, state, steps):
    take_step = jax.jit(functools.partial(jax_opt.step, tx))
    for t in steps:
        grads = {name: normal([t, x.size], x.shape) for name, x in params.items()}
        params, state = take_step(grads, state, params)
    return params, state


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd", "lion"])
def test_every_argument_of_optax_is_taken(name):
    theirs = inspect.signature(getattr(optax, name)).parameters
    arguments = {key: each.default for key, each in theirs.items()} | {"learning_rate": 0.01}
    txs = getattr(jax_opt, f"sr_{name}")(**arguments), getattr(optax, name)(**arguments)
    got, expected = (train(tx, PARAMS, tx.init(PARAMS), range(3))[0] for tx in txs)
    chex.assert_trees_all_close(got, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("adam", {"nesterov": True, "eps_root": 0.5, "mu_dtype": jnp.float32}),
        ("adamw", {"weight_decay": DECAY, "mask": True}),
        ("adamw", {"weight_decay": 1.0, "mask": False}),
        ("lion", {"weight_decay": DECAY, "mask": {"b": False, "w": True}}),
        ("sgd", {"momentum": None, "nesterov": True}),
        ("sgd", {"momentum": 0.9, "nesterov": True, "accumulator_dtype": "float32"}),
    ],
)
def test_arguments_mean_what_they_do_in_optax(name, arguments):
    txs = getattr(jax_opt, f"sr_{name}")(RATE, **arguments), getattr(optax, name)(RATE, **arguments)
    got, expected = (train(tx, PARAMS, tx.init(PARAMS), range(8))[0] for tx in txs)
    chex.assert_trees_all_close(got, expected, atol=2e-6)


def test_a_buffers_own_dtype():
    state = jax_opt.sr_adamw(0.1, mu_dtype=jnp.float32).init(NARROW)
    assert (state.mu["w"].dtype, state.nu_sqrt["w"].dtype) == (jnp.float32, jnp.bfloat16)
    state = jax_opt.sr_sgd(0.1, 0.9, accumulator_dtype=jnp.bfloat16).init(PARAMS)
    assert state.momentum["w"].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "tx",
    [
        jax_opt.sr_adamw(0.1, weight_decay=1.0, max_grad_norm=1.0),
        jax_opt.with_stochastic_rounding(optax.lion(0.1), skip_nonfinite=True),
        optax.chain(optax.clip(1.0), jax_opt.sr_lion(0.1), optax.scale(0.5)),
    ],
)
def test_leaves_without_gradients_are_left_alone(tx):
    params = {**NARROW, "ids": jnp.arange(500, dtype=jnp.int8), "key": jax.random.key(0)}
    grads = {**NARROW, "ids": None, "key": None}
    params, state = jax_opt.step(tx, grads, tx.init(params), params)
    assert all(x.shape != (500,) for x in jax.tree.leaves(state))
    new, new_state = jax_opt.step(tx, {**grads, "b": None}, state, params)
    assert all(new[name] is params[name] for name in ("b", "ids", "key"))
    assert (new["w"] != params["w"]).any()
    moments = [[x for x in jax.tree.leaves(s) if x.shape == (7,)] for s in (state, new_state)]
    assert moments[0]
    assert_same_bits(*moments)
    assert tx.update({**grads, "b": None}, state, params)[0]["b"] is None


def test_the_gradient_that_jax_gives_an_integer():
    params, tx = {"w": jnp.ones(3, jnp.bfloat16), "n": jnp.arange(3)}, jax_opt.sr_sgd(1.0)
    grads = jax.grad(lambda p: (p["w"] * p["n"]).sum(), allow_int=True)(params)
    for take_step in (jax_opt.step, update_then_apply):
        new, _ = take_step(tx, grads, tx.init(params), params)
        assert (new["w"].tolist(), new["n"].tolist()) == ([1, 0, -1], [0, 1, 2])


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "bfloat16"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_frozen_base_costs_no_memory(dtype, wrapped):
    adamw = optax.adamw(0.1) if wrapped else jax_opt.sr_adamw(0.1)
    tx = optax.selective_transform(adamw, freeze_mask={"base": True, "w": False})
    tx = jax_opt.with_stochastic_rounding(tx) if wrapped else tx
    params = {"base": jnp.ones((1024, 1024), dtype), "w": NARROW["w"]}
    state = tx.init(params)
    assert sum(x.nbytes for x in jax.tree.leaves(state)) < 10_000
    take_step = jax.jit(lambda p, s, g: jax_opt.step(tx, g, s, p), donate_argnums=(0, 1))
    memory = take_step.lower(params, state, params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 50_000
    for stepper in (jax_opt.step, update_then_apply):
        new, _ = stepper(tx, params, state, params)
        assert_same_bits(new["base"], params["base"])
        assert (new["w"] != params["w"]).mean() > 0.9


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_an_average_does_not_stall(dtype):
    new = {"w": jnp.full(4096, 2, dtype), "seen": jnp.int32(7), "none": None}
    start = {"w": jnp.ones(4096, dtype), "seen": jnp.int32(0), "none": None}

    def update(average, key):
        return jax_opt.incremental_update(new, average, 0.001, key), None

    average, _ = jax.lax.scan(update, start, jax.random.split(jax.random.key(0), 1000))
    assert average["w"].mean(dtype="float32") == pytest.approx(2 - 0.999**1000, abs=0.003)
    assert average["seen"] == 7


def test_an_average_is_optaxs_in_float32_and_has_noise_of_its_own_for_each_leaf():
    new, key = jax.tree.map(jnp.sin, PARAMS), jax.random.key(1)
    chex.assert_trees_all_close(
        jax_opt.incremental_update(new, PARAMS, 0.3, key),
        optax.incremental_update(new, PARAMS, 0.3),
        atol=1e-6,
    )
    first, second = jax_opt.incremental_update([new["w"]] * 2, [NARROW["w"]] * 2, 0.01, key)
    assert first.dtype == jnp.bfloat16
    assert 0.1 < (first != second).mean() < 0.6
    with pytest.raises(ValueError, match=r"new\['w'\] has shape \(7,\), but old\['w'\]"):
        jax_opt.incremental_update({**new, "w": new["b"]}, PARAMS, 0.1, key)
    with pytest.raises(TypeError, match="old is complex64"):
        jax_opt.incremental_update(jnp.ones(2, "complex64"), jnp.ones(2, "complex64"), 0.1, key)


def both(make):
    """The recipe with optax's optimizers, and with halfstep's."""
    return make(lambda name: getattr(optax, name)), make(
        lambda name: getattr(jax_opt, f"sr_{name}")
    )


RECIPES = {
    "adamw": both(lambda get: get("adamw")(RATE, weight_decay=DECAY, mask={"b": 0, "w": 1})),
    "lion": both(lambda get: get("lion")(0.01)),
    "momentum": both(lambda get: get("sgd")(RATE, momentum=0.9)),
    "sgd": both(lambda get: get("sgd")(RATE)),
    "injected": both(lambda get: optax.inject_hyperparams(get("adam"))(RATE)),
    "accumulated": both(lambda get: optax.MultiSteps(get("adam")(RATE), 3)),
    "partitioned": both(
        lambda get: optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.partition({0: get("adam")(0.1), 1: get("sgd")(0.1, 0.9)}, {"b": 0, "w": 1}),
            optax.scale_by_schedule(RATE),
        )
    ),
    "folded": (
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE)),
        jax_opt.sr_adamw(RATE, max_grad_norm=1.0),
    ),
    "spelled out": (
        optax.chain(optax.clip(1.0), optax.scale_by_adam(), optax.scale_by_learning_rate(RATE)),
        optax.chain(optax.clip(1.0), jax_opt.sr_adam(RATE)),
    ),
    "wrapped": (optax.rmsprop(RATE), jax_opt.with_stochastic_rounding(optax.rmsprop(RATE))),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_carries_on_from_optaxs_state(name):
    theirs, ours = RECIPES[name]
    params, state = train(theirs, PARAMS, theirs.init(PARAMS), range(4))
    got, _ = train(ours, params, jax_opt.adopt_state(ours, state, params), range(4, 9))
    chex.assert_trees_all_close(got, train(theirs, params, state, range(4, 9))[0], atol=2e-6)


def test_from_a_float32_checkpoint_to_16_bits_and_back(tmp_path):
    theirs, ours = RECIPES["adamw"]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", train(theirs, PARAMS, theirs.init(PARAMS), range(4))[1])
        checkpointer.wait_until_finished()
        old = checkpointer.restore(tmp_path / "old", theirs.init(PARAMS))
    state = jax_opt.adopt_state(ours, old, NARROW)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, ours.init(NARROW))
    np.testing.assert_allclose(state.nu_sqrt["w"].astype("float32") ** 2, old[0].nu["w"], rtol=0.01)
    wide = jax_opt.adopt_state(jax_opt.sr_adamw(RATE, state_dtype="float32"), state, NARROW)
    assert (wide.count, wide.mu["w"].dtype) == (4, jnp.float32)
    assert_same_bits(jax_opt.adopt_state(ours, wide, NARROW), state)
    assert repeat(ours, NARROW, NARROW, 1, state)[1].count == 5


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (optax.lion(0.1).init(PARAMS), "not the state of optax's counterpart"),
        (optax.amsgrad(0.1).init(PARAMS), "with_stochastic_rounding"),
        (optax.chain(optax.adam(0.1), optax.ema(0.9)).init(PARAMS), "not the state"),
        ([optax.adam(0.1).init(PARAMS)[0]._asdict()], "own state as the target"),
        (optax.adam(0.1).init({**PARAMS, "b": jnp.ones(3)}), r"state.mu\['b'\] is \(3,\)"),
        (optax.adam(0.1).init({"w": PARAMS["w"]}), "state.mu is"),
        (jax_opt.sr_adam(0.1, amsgrad=True).init(PARAMS), "state.max_nu_sqrt is"),
    ],
)
def test_state_that_would_be_lost_or_misread_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        jax_opt.adopt_state(jax_opt.sr_adam(0.1), state, NARROW)
