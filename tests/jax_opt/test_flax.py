"""`jax_opt.flax`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

import jax_opt
from tests.helpers import assert_same_bits, normal, run_python

OPTIMIZERS = {
    "adamw": jax_opt.sr_adamw(0.01),
    "int8": jax_opt.sr_adamw(0.01, state_dtype="int8"),
    "fed back": jax_opt.sr_adamw(0.01, error_feedback="momentum"),
    "byte": jax_opt.sr_adamw(0.01, state_dtype="int8", error_feedback="int8"),
    "optax's": optax.adam(1e-4),
}
WIDTH = 256


def stepped(tx, params, grads):
    state, step = tx.init(params), jax.jit(lambda *x: jax_opt.step(tx, *x))
    for _ in range(2):
        params, state = step(grads, state, params)
    return params


def linear():
    return nnx.Linear(WIDTH, WIDTH, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))


def gradients(params):
    return jax.tree.map(lambda x: normal(1, x.shape, "bfloat16"), params)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_optimizer_takes_the_fused_step(name):
    model, tx = linear(), OPTIMIZERS[name]
    grads = gradients(params := nnx.state(model, nnx.Param))
    expected = stepped(tx, *nnx.as_pure((params, grads)))
    optimizer = jax_opt.flax.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer, grads):
        optimizer.update(model, grads)

    if name != "optax's":
        memory = train_step.lower(model, optimizer, grads).compile().memory_analysis()
        assert memory.temp_size_in_bytes < WIDTH**2 / 8
    for _ in range(2):
        train_step(model, optimizer, grads)
    assert isinstance(optimizer, nnx.Optimizer)
    assert optimizer.step[...] == 2
    assert_same_bits(nnx.as_pure(nnx.state(model)), expected)


def test_the_optimizer_passes_its_keywords_on_and_returns_the_change():
    optimizer = jax_opt.flax.Optimizer(model := linear(), jax_opt.sr_sgd(1.0), wrt=nnx.Param)
    grads = jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param))
    assert set(optimizer.update(model, grads, grad_scale=4.0)["bias"].tolist()) == {-0.25}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_train_state_takes_the_fused_step(name):
    grads = gradients(
        params := {"w": normal(0, (WIDTH, WIDTH), "bfloat16"), "b": normal(2, (WIDTH,), "bfloat16")}
    )
    expected = stepped(tx := OPTIMIZERS[name], params, grads)
    state = jax_opt.flax.TrainState.create(
        apply_fn=None, params=jax.tree.map(jnp.array, params), tx=tx
    )
    train_step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads), donate_argnums=0)
    if name != "optax's":
        assert (
            train_step.lower(state, grads).compile().memory_analysis().temp_size_in_bytes
            < WIDTH**2 / 8
        )
    state = train_step(train_step(state, grads), grads)
    assert isinstance(state, train_state.TrainState)
    assert state.step == 2
    assert_same_bits(state.params, expected)


def test_the_train_state_overwrites_float8_scales_as_flax_does():
    params = {"params": {"w": jnp.ones(3)}, OVERWRITE_WITH_GRADIENT: {"scale": jnp.ones(())}}
    grads, fields = (
        jax.tree.map(lambda x: 3 * x, params),
        {"apply_fn": None, "params": params, "tx": optax.sgd(0.5)},
    )
    classes = jax_opt.flax.TrainState, train_state.TrainState
    assert_same_bits(*(cls.create(**fields).apply_gradients(grads=grads).params for cls in classes))


def test_the_package_needs_no_flax():
    code = "import sys; from jax_opt import *; print('flax' in sys.modules)"
    assert run_python("-c", code).stdout.strip() == "False"
