"""Faults met in other low-precision optimizers, each as a small input with the right result."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_opt
from tests.helpers import assert_same_bits, normal, repeat, update_then_apply
from tests.reference.rounding import wide

both_routes = pytest.mark.parametrize("take_step", [jax_opt.step, update_then_apply])


@pytest.fixture
def long_run(backend):
    if (
        backend == "pallas"
        and jax.default_backend() != "gpu"
        and jax.__version_info__ >= (0, 11, 2)
    ):
        pytest.skip("Mosaic's interpreter takes 25 ms a step; Triton's runs this on older jax")


@both_routes
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.usefixtures("long_run")
def test_small_updates_do_not_vanish(backend, dtype, take_step):
    ones = jnp.ones(2048, dtype)
    params, _ = repeat(jax_opt.sr_adam(1e-4, backend=backend), ones, ones, 200, take_step=take_step)
    assert wide(params).mean() == pytest.approx(0.98, abs=1e-3)


@pytest.mark.usefixtures("long_run")
def test_decay_does_not_vanish(backend):
    ones = jnp.ones(1024, "bfloat16")
    params, _ = repeat(
        jax_opt.sr_adamw(1e-3, weight_decay=0.1, backend=backend), 0 * ones, ones, 1000
    )
    assert wide(params).mean() == pytest.approx(0.905, abs=2e-3)


@pytest.mark.usefixtures("long_run")
def test_the_second_moment_does_not_stall(backend):
    ones, tx = jnp.ones(1024, "bfloat16"), jax_opt.sr_adam(1e-3, backend=backend)
    _, state = repeat(tx, ones, ones, 1000)
    assert (wide(state.nu_sqrt) ** 2).mean() == pytest.approx(0.632, rel=0.015)
    _, state = repeat(tx, 0 * ones, ones, 1000, state)
    assert (wide(state.nu_sqrt) ** 2).mean() == pytest.approx(0.233, rel=0.015)


@pytest.mark.parametrize("state_dtype", [None, "float16"])
def test_eps_does_not_underflow(backend, state_dtype):
    params = normal(0, 1100, "float16")
    tx = jax_opt.sr_adam(1e-3, eps=1e-8, backend=backend, state_dtype=state_dtype)
    assert_same_bits(repeat(tx, jnp.zeros_like(params), params, 2)[0], params)


def test_tiny_fp16_gradients_take_steps_of_the_fp32_size(backend):
    present = np.random.default_rng(0).random((40, 1024)) < np.linspace(0.02, 1, 1024)
    grads = normal(1, present.shape, "float16", 1e-6) * present

    def largest_step(tx, dtype):
        zeros = jnp.zeros(1024, dtype)

        def body(state, grad):
            updates, state = tx.update(grad.astype(dtype), state, zeros)
            return state, jnp.abs(updates).max()

        return float(jax.lax.scan(body, tx.init(zeros), grads)[1].max())

    ours = largest_step(jax_opt.sr_adam(1e-3, backend=backend), "float16")
    assert ours == pytest.approx(largest_step(optax.adam(1e-3), "float32"), rel=0.2)


def assert_uncorrelated(samples):
    for a, b in itertools.combinations([wide(x) for x in samples], 2):
        assert abs(np.corrcoef(a, b)[0, 1]) < 5 / np.sqrt(a.size)


def test_noise_is_not_shared(backend):
    ones = jnp.ones(8192, "bfloat16")
    params = {"a": ones, "b": ones}
    samples = []
    for seed, count in [(0, 0), (0, 1), (1, 0), (2**32, 0)]:
        narrow = {"amsgrad": True, "state_dtype": "bfloat16"}
        tx = jax_opt.sr_adam(2e-3, b1=0.3, seed=seed, backend=backend, **narrow)
        state = tx.init(params)._replace(count=jnp.int32(count))
        new, state = jax_opt.step(tx, params, state, params)
        samples += jax.tree.leaves((new, state[2:]))
    assert_uncorrelated([x[1:] for x in samples] + [samples[0][:-1]])


def test_partitions_do_not_share_noise():
    params = dict.fromkeys("ab", jnp.ones(8192, "bfloat16"))
    tx = optax.partition({name: jax_opt.sr_sgd(2e-3) for name in "ab"}, {"a": "a", "b": "b"})
    assert_uncorrelated(repeat(tx, params, params, 1)[0].values())


@both_routes
@pytest.mark.parametrize(("bad", "max_grad_norm"), [(np.inf, None), (np.nan, 1.0)])
def test_a_bad_step_changes_nothing(backend, take_step, bad, max_grad_norm):
    tx = jax_opt.sr_adamw(
        0.1, amsgrad=True, backend=backend, skip_nonfinite=True, max_grad_norm=max_grad_norm
    )
    params = [normal(0, 1100, "bfloat16"), normal(1, 3, "float16")]
    params, state = take_step(tx, params, tx.init(params), params)
    new, new_state = take_step(tx, [params[0], params[1].at[2].set(bad)], state, params)
    assert_same_bits((new, new_state), (params, state._replace(skipped=jnp.int32(1))))


@both_routes
def test_a_bad_step_changes_nothing_in_a_large_xla_leaf(take_step):
    tx = jax_opt.sr_adamw(0.1, backend="xla", skip_nonfinite=True)
    params = normal(0, 2**16, "bfloat16")
    params, state = take_step(tx, params, tx.init(params), params)
    got = take_step(tx, params.at[5].set(np.inf), state, params)
    assert_same_bits(got, (params, state._replace(skipped=jnp.int32(1))))


def test_a_skipped_step_pauses_the_schedule():
    tx = jax_opt.sr_sgd(lambda count: 10.0**count, skip_nonfinite=True)
    params, state = jnp.zeros(()), tx.init(jnp.zeros(()))
    for grad in (1.0, np.inf, 1.0):
        params, state = jax_opt.step(tx, jnp.float32(grad), state, params)
    assert params == pytest.approx(-11)


def test_gradients_whose_squares_overflow_are_clipped_not_skipped(backend):
    tx = jax_opt.sr_sgd(1.0, max_grad_norm=2.0, skip_nonfinite=True, backend=backend)
    params, _ = repeat(tx, jnp.full(4, 1e22), jnp.zeros(4), 1)
    np.testing.assert_allclose(params, -1, rtol=1e-6)


@pytest.mark.parametrize("eps", [1e-20, 0.0])
@pytest.mark.parametrize("count", [0, 10_000])
def test_a_flushed_square_makes_no_huge_step(backend, eps, count):
    tx, params = jax_opt.sr_adam(1.0, eps=eps, backend=backend), jnp.zeros(1024, "bfloat16")
    grads = jnp.repeat(jnp.array([0, 2e-19, 2e-18, 3.3e-18], "bfloat16"), 256)
    state = tx.init(params)._replace(count=jnp.int32(count), mu=grads * (count > 0))
    assert np.abs(wide(jax_opt.step(tx, grads, state, params)[0])).max() <= 1.01


def test_the_noise_goes_on_past_the_last_count():
    tx, ones = jax_opt.sr_adam(2e-3), jnp.ones(8192, "bfloat16")
    state = tx.init(ones)._replace(count=jnp.int32(2**31 - 2), mu=ones, nu_sqrt=ones)
    samples = []
    for _ in range(4):
        new, state = jax_opt.step(tx, ones, state, ones)
        samples.append(new)
        assert wide(new).mean() == pytest.approx(0.998, abs=2e-4)
        assert state.count > 0.99 * 2**31  # so a schedule stays at its end
    assert_uncorrelated(samples)


@pytest.mark.filterwarnings("error")
def test_amsgrads_steps_do_not_shrink_in_a_long_run():
    def peak(dtype):
        tx, params = jax_opt.sr_adam(0.0, amsgrad=True), jnp.zeros(256, dtype)

        def body(state, grad):
            return jax_opt.step(tx, grad.astype(dtype), state, params)[1], None

        state, _ = jax.lax.scan(body, tx.init(params), normal(0, (20_000, 256), "bfloat16"))
        return wide(state.max_nu_sqrt).mean()

    assert peak("bfloat16") == pytest.approx(peak("float32"), rel=1e-3)


@pytest.mark.parametrize("make", [jax_opt.sr_sgd, jax_opt.sr_lion, optax.sgd])
def test_noise_does_not_replay_when_the_state_is_made_anew(make):
    tx, start = make(1e-5), jnp.full(4096, 0.75, "bfloat16")

    def five_steps(weight, grads):
        carry = weight, tx.init(weight)
        return jax.lax.scan(lambda x, g: (jax_opt.step(tx, g, x[1], x[0]), None), carry, grads)[0]

    grads = 1 + normal(0, (200, 5, 4096), "bfloat16", 0.3)
    moved = 0.75 - wide(jax.lax.scan(lambda *x: (five_steps(*x)[0], None), start, grads)[0])
    assert moved.mean() == pytest.approx(0.01, rel=0.05)
    assert np.mean(moved == 0) < 0.2  # 0.08 in an unbroken run
    assert moved.max() < 0.08


def test_a_derivative_through_steps_with_a_zero_gradient():
    def after_two_steps(rate, make):
        tx, grads = make(rate, eps_root=1e-16), jnp.array([1.0, 0.0])
        return repeat(tx, grads, jnp.ones(2), 2)[0].sum()

    slopes = [jax.grad(after_two_steps)(0.1, make) for make in (jax_opt.sr_adam, optax.adam)]
    assert slopes == pytest.approx([-2, -2], abs=1e-4)


def test_amsgrad_warns_of_narrow_moments_where_their_noise_matters():
    params = jnp.zeros(4096, "bfloat16")
    with pytest.warns(UserWarning, match="Leave state_dtype out"):
        jax_opt.sr_adam(1.0, amsgrad=True, state_dtype="bfloat16").init(params)

    def peak(state_dtype):
        tx = jax_opt.sr_adam(0.0, b2=0.95, amsgrad=True, state_dtype=state_dtype)

        def body(state, key):
            return jax_opt.step(tx, jax.random.normal(key, params.shape), state, params)[1], None

        state = jax.lax.scan(body, tx.init(params), jax.random.split(jax.random.key(0), 4000))[0]
        return wide(state.max_nu_sqrt).mean()

    assert peak("bfloat16") == pytest.approx(peak("float32"), rel=0.01)  # so it need not warn


@pytest.mark.parametrize("name", ["auto", "xla", "pallas"])
def test_a_scanned_leaf_of_19_billion_elements_compiles_in_place(name):
    tx, params = (
        jax_opt.sr_adamw(0.1, backend=name),
        jax.ShapeDtypeStruct((80, 8192, 28672), "bfloat16"),
    )
    step = jax.jit(lambda p, s, g: jax_opt.step(tx, g, s, p), donate_argnums=(0, 1))
    memory = step.lower(params, jax.eval_shape(tx.init, params), params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.01 * params.size


@pytest.mark.parametrize("name", ["auto", "xla"])
@pytest.mark.skipif(
    not os.environ.get("HALFSTEP_TEST_HUGE"), reason="takes 9 GiB; set HALFSTEP_TEST_HUGE=1"
)
def test_the_last_of_more_than_2_to_the_31_elements_moves(name):
    tx = jax_opt.sr_sgd(0.5, backend=name)
    params, grads = (jnp.ones(2**31 + 1, "bfloat16") for _ in range(2))
    take_step = jax.jit(lambda p, g: jax_opt.step(tx, g, tx.init(p), p)[0], donate_argnums=0)
    result = np.asarray(take_step(params, grads))
    assert result[0] == result[2**31 - 1] == result[2**31] == 0.5
