import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jax_opt import step, with_stochastic_rounding
from tests.helpers import assert_same_bits, normal, repeat, update_then_apply
from tests.reference.rounding import assert_rounded_from, wide

INNER = {
    "muon": optax.contrib.muon(1e-3),
    "lion": optax.lion(1e-3),
    "chain": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3), optax.scale(0.5)),
}


@pytest.mark.parametrize("name", INNER)
def test_rounds_the_float32_result(backend, name):
    params = {
        "w": normal(0, (40, 30), "bfloat16"),
        "h": normal(1, 1100, "float16"),
        "f": normal(2, 3),
    }
    grads = jax.tree.map(jnp.cos, params)
    params32, grads32 = optax.tree.cast((params, grads), "float32")
    exact, exact_state = step(INNER[name], grads32, INNER[name].init(params32), params32)

    tx = with_stochastic_rounding(INNER[name], backend=backend)
    got, state = step(tx, optax.tree.scale(256, grads), tx.init(params), params, grad_scale=256)
    chex.assert_trees_all_equal_dtypes((got, state.inner_state), (params, exact_state))
    chex.assert_trees_all_close(state.inner_state, exact_state, rtol=1e-5)
    for leaf in params:
        assert_rounded_from(got[leaf], wide(exact[leaf]), 1e-6)


@pytest.mark.parametrize("take_step", [step, update_then_apply])
def test_scaling_inside_the_wrapper_keeps_small_updates(take_step):
    ones = jnp.ones(4096, "bfloat16")
    tx = with_stochastic_rounding(optax.chain(optax.sgd(2e-4), optax.scale(0.5)))
    params, _ = repeat(tx, ones, ones, 200, take_step=take_step)
    assert wide(params).mean() == pytest.approx(0.98, abs=1e-3)


def test_bfloat16_moments_neither_stall_nor_share_noise():
    params = dict.fromkeys("ab", jnp.ones(4096, "bfloat16"))
    tx = with_stochastic_rounding(optax.adam(1e-3, b1=0.999), state_dtype="bfloat16")
    adam = repeat(tx, params, params, 1000)[1].inner_state[0]
    moments = np.stack([wide(x) for x in jax.tree.leaves((adam.mu, adam.nu))])
    np.testing.assert_allclose(moments.mean(axis=1), 0.632, rtol=0.01)
    assert np.abs(np.corrcoef(moments) - np.eye(4)).max() < 0.08


def test_only_state_of_a_parameters_own_shape_is_narrowed():
    params = {
        "w": jnp.ones((8, 8), "bfloat16"),
        "b": jnp.ones(8, "bfloat16"),
        "s": jnp.ones((), "bfloat16"),
    }
    inner = optax.inject_hyperparams(
        optax.adafactor, static_args=("min_dim_size_to_factor", "dtype_momentum")
    )
    tx = with_stochastic_rounding(inner(1e-3, min_dim_size_to_factor=4), state_dtype="bfloat16")
    state = repeat(tx, params, params, 2)[1].inner_state
    factored = state.inner_state[0]
    assert factored.v["b"].dtype == jnp.bfloat16
    assert factored.v_row["w"].shape == params["b"].shape
    for leaf in (factored.v_row["w"], factored.v["s"], state.hyperparams["learning_rate"]):
        assert leaf.dtype == jnp.float32


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_a_bad_step_changes_nothing(state_dtype):
    tx = with_stochastic_rounding(optax.adam(0.1), state_dtype=state_dtype, skip_nonfinite=True)
    params = normal(0, 50, "float16")
    params, state = step(tx, params, tx.init(params), params)
    got = step(tx, params.at[3].set(jnp.inf), state, params)
    assert_same_bits(got, (params, state._replace(skipped=jnp.int32(1))))


def test_clips_and_passes_extra_arguments_on():
    inner = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau())
    tx = with_stochastic_rounding(inner, max_grad_norm=1.0)
    params, state = repeat(tx, jnp.full(4, 8, "bfloat16"), jnp.zeros(4, "bfloat16"), 1, value=3.0)
    np.testing.assert_array_equal(wide(params), -0.5)
    assert state.inner_state[1].best_value == 3.0
