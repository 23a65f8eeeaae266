import jax
import jax.numpy as jnp
import optax
import pytest

import jax_opt

PARAMS = {"layer": {"w": jnp.ones((2, 3), "bfloat16")}}
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b1": 1.0}, r"b1 must lie in \[0, 1\)"),
        ({"b2": -0.1}, r"b2 must lie in \[0, 1\)"),
        ({"b2": 1 - 1e-12}, "b2 must lie"),
        ({"b2": float("nan")}, "b2 must lie"),
        ({"b1": (0.9, 0.99)}, "b1 must be one real number"),
        ({"eps": -1e-8}, "eps must lie"),
        ({"learning_rate": -1}, "learning_rate must lie"),
        ({"learning_rate": "1e-3"}, "learning_rate must be one real number"),
        ({"weight_decay": -1}, "weight_decay must lie"),
        ({"backend": "cuda"}, "backend must be one of 'auto', 'xla', 'pallas', 'cpu'"),
        ({"state_dtype": "uint8"}, "state_dtype must be one of bfloat16"),
        ({"state_dtype": "int8", "amsgrad": True}, "cannot be 'int8' here: AMSGrad"),
        ({"state_dtype": "int8", "mu_dtype": "float32"}, "omit mu_dtype"),
        ({"state_dtype": "bf16"}, "state_dtype must be one of bfloat16"),
        ({"seed": KEY}, "seed must be one integer"),
        ({"seed": -1}, "seed must lie"),
        ({"max_grad_norm": 0}, "max_grad_norm must lie"),
        ({"amsgrad": "no"}, "amsgrad must be True or False"),
    ],
)
def test_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_opt.sr_adamw(**{"learning_rate": 1e-3, **arguments})


def test_arguments_of_sgd_and_the_wrapper():
    with pytest.raises(ValueError, match="nesterov=True needs momentum"):
        jax_opt.sr_sgd(0.1, nesterov=True)
    with pytest.raises(ValueError, match="dampening must lie"):
        jax_opt.sr_sgd(0.1, 0.9, dampening=2)
    with pytest.raises(ValueError, match="state_dtype must be bfloat16 or float32"):
        jax_opt.with_stochastic_rounding(optax.adam(0.1), state_dtype="float16")
    with pytest.raises(TypeError, match="tx must be an optax transformation"):
        jax_opt.with_stochastic_rounding(optax.adam)


def test_optaxs_positions_are_refused_where_they_differ():
    with pytest.raises(TypeError, match="nesterov=True by name"):
        jax_opt.sr_sgd(0.01, 0.9, True)
    with pytest.raises(TypeError, match="after momentum need names"):
        jax_opt.sr_sgd(0.01, 0.9, False, jnp.float32)
    with pytest.raises(TypeError, match="after eps need their names"):
        jax_opt.sr_adamw(0.01, 0.9, 0.999, 1e-8, 0.0, None, 0.1)
    with pytest.raises(TypeError, match="mu_dtype="):
        jax_opt.sr_adam(0.01, 0.9, 0.999, 1e-8, 0.0, jnp.float32)


@pytest.mark.parametrize("leaf", [jnp.ones(2, "int32"), jnp.ones(2, "complex64"), KEY, "text"])
@pytest.mark.parametrize(
    "tx",
    [jax_opt.sr_adam(0.1), jax_opt.with_stochastic_rounding(optax.adam(0.1)), jax_opt.psgd_kron(1)],
)
def test_a_gradient_for_a_leaf_that_cannot_be_trained(leaf, tx):
    params = {**PARAMS, "odd": leaf}
    with pytest.raises(TypeError, match=r"params\['odd'\] is .*optax.partition"):
        tx.update(params, tx.init(params), params)


def test_mismatched_calls():
    tx = jax_opt.sr_adam(0.1)
    state, other = tx.init(PARAMS), {"layer": {"w": jnp.ones((3, 2))}}
    with pytest.raises(ValueError, match=r"params is missing.*update\(grads, state, params\)"):
        tx.update(PARAMS, state)
    with pytest.raises(ValueError, match=r"lacks grads\['layer'\]\['w'\]"):
        tx.update({"layer": {"v": 1.0}}, state, PARAMS)
    with pytest.raises(ValueError, match=r"grads\['layer'\]\['w'\] has shape \(3, 2\)"):
        tx.update(other, state, PARAMS)
    with pytest.raises(ValueError, match=r"state.mu\['layer'\]\['w'\] has shape \(3, 2\).*init"):
        tx.update(PARAMS, tx.init(other), PARAMS)
    with pytest.raises(TypeError, match=r"order of arguments is \(grads, state, params\)"):
        tx.update(PARAMS, PARAMS, PARAMS)
    with pytest.raises(ValueError, match=r"state.max_nu_sqrt is set.*would be lost"):
        tx.update(PARAMS, jax_opt.sr_adam(0.1, amsgrad=True).init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match="grad_scale must lie"):
        tx.update(PARAMS, state, PARAMS, grad_scale=0)
    with pytest.raises(ValueError, match="mask must have the structure of params"):
        jax_opt.sr_adamw(0.1, mask={"other": True}).init(PARAMS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": jnp.arange(3)}, "x is int32"),
        ({"dtype": "float32"}, "dtype must be one of bfloat16"),
        ({"out_dtype": "float16"}, "out_dtype, to hold every bfloat16 value"),
        ({"key": 0}, "key must be one PRNG key"),
        ({"key": jax.random.split(KEY)}, "key must be one PRNG key"),
        ({"backend": "gpu"}, "backend must be one of"),
    ],
)
def test_stochastic_round(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_opt.stochastic_round(**{"x": 1.0, "dtype": "bfloat16", "key": KEY, **arguments})
