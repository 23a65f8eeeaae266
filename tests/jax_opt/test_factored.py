"""`sr_adamw(factored=True)`."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_opt
from jax_opt._state_shardings import temporary_bytes
from kernels_pallas.rules.factored import Factors
from tests.helpers import (
    DATA,
    assert_same_bits,
    assert_takes_the_saved_step,
    normal,
    repeat,
    update_then_apply,
)
from tests.reference import factored, int8
from tests.reference.elementwise import unscale_and_clip
from tests.reference.rounding import assert_rounded_from, wide

LR, B2 = 0.0123, 0.875  # which is exact in float32
WEIGHT, GRAD = normal(0, (48, 128), "bfloat16"), normal(1, (48, 128), "bfloat16")
make = functools.partial(jax_opt.sr_adamw, LR, b2=B2, weight_decay=0.1, factored=True)
reference = functools.partial(factored.adamw, lr=LR, b2=B2, weight_decay=0.1)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def uneven(seed, shape, dtype):
    """Gradients with heavy tails, of which some reach the bound on a step."""
    return (normal(seed, shape) ** 3).astype(dtype)


def root_of(moment):
    return wide(moment.rows) * wide(moment.columns)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((70, 90), "bfloat16", {"max_grad_norm": 3.0}),
        ((3, 40, 50), "float16", {"nesterov": True, "eps_root": 1e-3}),
        ((32, 16, 3, 3), "float32", {}),
        ((32, 64, 3, 3), "bfloat16", {"state_dtype": "int8"}),
        slow((70, 90), "float64", {}),
        # These are large enough for XLA's loops, and leave a remainder in each.
        ((2, 131, 320), "bfloat16", {"state_dtype": "int8"}),
        slow((301, 300), "bfloat16", {}),
        slow((131, 64, 3, 3), "bfloat16", {"state_dtype": "int8"}),
    ],
    ids=str,
)
def test_against_the_reference(shape, dtype, options):
    with jax.enable_x64(dtype == "float64"):
        tx, weight = make(**options), normal(0, shape, dtype)
        take_step = jax.jit(functools.partial(jax_opt.step, tx, grad_scale=4.0))
        state, (mean, *second) = tx.init(weight), factored.init(shape)
        is_coded, is_double = "state_dtype" in options, dtype == "float64"
        for t in range(3):
            grad = uneven([t, 1], shape, dtype)
            (unscaled,) = unscale_and_clip([wide(grad)], 4.0, options.get("max_grad_norm"))
            exact, mean, *second = reference(t, unscaled, wide(weight), mean, *second, **options)
            weight, state = take_step(grad, state, weight)
            assert_rounded_from(weight, exact, 1e-13 if is_double else 1e-5 * np.abs(exact) + 5e-7)
            expected = np.sqrt(factored.estimate(*second))
            np.testing.assert_allclose(
                root_of(state.nu_sqrt), expected, 1e-13 if is_double else 1e-5
            )
            if is_coded:
                int8.assert_coded_from([state.mu], [mean])
            else:
                assert_rounded_from(state.mu, mean, 1e-5 * np.abs(mean) + 5e-7)
            mean = int8.decode([state.mu])[0] if is_coded else wide(state.mu)
        assert state.nu_sqrt.rows.dtype == ("float64" if is_double else "float32")


def test_which_leaves_are_factored_and_what_they_take():
    full = [(8192,), (63, 64), (8, 1024), (1024, 8), ()]
    rows = {(64, 64): (64, 1), (4, 32, 64): (4, 32, 1), (64, 8, 3, 3): (64, 1, 1, 1)}
    params = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (*full, *rows)]
    found = jax.eval_shape(make().init, params).nu_sqrt
    assert [x.shape for x in found[: len(full)]] == full
    assert [x.rows.shape for x in found[len(full) :]] == list(rows.values())
    large = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    state = jax.eval_shape(make(state_dtype="int8").init, large)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert size / large.size == pytest.approx(1.033, abs=1e-3)


def test_a_step_holds_no_float32_copy():
    params = [jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)] * 2
    assert temporary_bytes(make(), params) / 2**21 < 0.3


def test_a_vector_takes_adams_step_beside_a_matrix():
    params = {"b": normal(0, (8192,), "bfloat16"), "w": WEIGHT}
    (got, state), (expected, full) = (
        repeat(make(factored=x), params, params, 2) for x in (True, False)
    )
    assert_same_bits((got["b"], state.nu_sqrt["b"]), (expected["b"], full.nu_sqrt["b"]))


def test_rare_rows_take_steps_of_at_most_three_times_the_rate():
    tx, weight = make(b2=0.999, weight_decay=0), jnp.zeros((64, 64))
    # The common rows use half of the columns, so the other half's estimate is far too low.
    common = normal(0, (300, 64, 64)).at[:, :, 32:].mul(1e-3)
    is_due = (jnp.arange(300) % 100 == 99)[:, None, None]
    grads = common.at[:, :4].set(jnp.where(is_due, normal(1, (300, 4, 64)), 0))
    _, updates = jax.lax.scan(lambda s, g: tx.update(g, s, weight)[::-1], tx.init(weight), grads)
    assert np.abs(updates).max() == pytest.approx(3 * LR, rel=1e-5)


def test_each_expert_has_its_own_estimate():
    grad, tx = uneven(0, (64, 64), "float32"), make(eps=1e-30)
    stack = jnp.stack([grad, 1e-6 * grad.T, 0 * grad])
    moved, state = repeat(tx, stack, 0 * stack, 3)
    np.testing.assert_allclose(moved[1].T, moved[0], rtol=1e-4, atol=1e-9)
    assert moved[0].all()
    assert not moved[2].any()
    chex.assert_tree_all_finite(state)


def test_a_zero_matrix_stays_finite_and_has_a_derivative():
    tx, zeros = make(eps=0.0), jnp.zeros((64, 64))
    assert not repeat(tx, zeros, zeros, 3)[0].any()
    slope = jax.grad(lambda g: make().update(g, tx.init(zeros), zeros)[0].sum())
    chex.assert_tree_all_finite(jax.jit(slope)(zeros))


def test_a_bad_gradient_spoils_no_other_element_or_is_skipped():
    poison = jnp.array([jnp.inf, jnp.nan, 1e30, 1e19], GRAD.dtype)
    bad, without = GRAD.at[:4, 0].set(poison), GRAD.at[:4, 0].set(0)
    run = jax.jit(lambda grad: repeat(make(), grad, WEIGHT, 2))
    (got, state), (expected, its_state) = run(bad), run(without)
    assert_same_bits((got[:, 1:], state.nu_sqrt), (expected[:, 1:], its_state.nu_sqrt))
    weight, after = repeat(make(skip_nonfinite=True), bad, expected, 1, its_state)
    assert_same_bits((weight, after), (expected, its_state._replace(skipped=jnp.int32(1))))


@pytest.mark.parametrize("state_dtype", [slow(None), "int8"])
def test_conversion_from_and_to_full_moments(state_dtype):
    ours, full = (make(factored=x, state_dtype=state_dtype) for x in (True, False))
    _, old = repeat(full, uneven(0, WEIGHT.shape, "bfloat16"), WEIGHT, 2)

    def values(*moments):
        return int8.decode(moments) if state_dtype else list(map(wide, moments))

    mean, root = values(old.mu, old.nu_sqrt)
    state = jax_opt.adopt_state(ours, old, WEIGHT)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, ours.init(WEIGHT))
    expected = np.sqrt(factored.estimate(*factored.means(root**2)))
    np.testing.assert_allclose(root_of(state.nu_sqrt), expected, rtol=1e-5)
    assert np.linalg.norm(values(state.mu)[0] - mean) < 0.01 * np.linalg.norm(mean)
    # A step converts it too. Without a state_dtype, the momentum keeps its format.
    assert_same_bits(*(jax_opt.step(make(), GRAD, x, WEIGHT) for x in (old, state)))

    back = jax_opt.adopt_state(full, state, WEIGHT)
    new_mean, new_root = values(back.mu, back.nu_sqrt)
    np.testing.assert_allclose(new_root, expected, rtol=0.04)
    assert np.linalg.norm(new_mean - mean) < 0.1 * np.linalg.norm(mean)
    with pytest.raises(ValueError, match="Pass it factored=True, or convert the state"):
        jax_opt.step(full, GRAD, state, WEIGHT)


def test_from_optax_and_then_to_int8():
    theirs, weight = optax.adamw(LR), WEIGHT.astype("float32")
    _, old = theirs.update(GRAD.astype("float32"), theirs.init(weight), weight)
    state = jax_opt.adopt_state(make(), old, WEIGHT)
    expected = np.sqrt(factored.estimate(*factored.means(wide(old[0].nu))))
    np.testing.assert_allclose(root_of(state.nu_sqrt), expected, rtol=1e-5)
    coded = jax_opt.adopt_state(make(state_dtype="int8"), state, WEIGHT)
    assert_same_bits(coded.nu_sqrt, state.nu_sqrt)
    np.testing.assert_allclose(int8.decode([coded.mu])[0], old[0].mu, atol=0.005)


@pytest.mark.slow
def test_accumulate_converts_the_state_inside_it():
    ours, full = (jax_opt.accumulate(make(factored=x), 2) for x in (True, False))
    weight, old = repeat(full, GRAD, WEIGHT, 3)
    adopted = jax_opt.adopt_state(ours, old, weight)
    assert isinstance(adopted.inner_state.nu_sqrt, Factors)
    assert_same_bits(*(jax_opt.step(ours, GRAD, x, weight) for x in (old, adopted)))


@pytest.mark.slow
def test_injected_masked_and_beside_a_frozen_leaf():
    params = {"decays": WEIGHT, "frozen": WEIGHT, "keeps": WEIGHT}
    grads, mask = {**params, "frozen": None}, {"decays": True, "frozen": True, "keeps": False}
    inject = optax.inject_hyperparams(jax_opt.sr_adamw, hyperparam_dtype=jnp.float32)
    tx = inject(LR, b2=B2, weight_decay=0.1, mask=mask, factored=True)
    got, state = repeat(tx, grads, params, 2)
    assert_same_bits(state.inner_state.nu_sqrt["frozen"], make().init(WEIGHT).nu_sqrt)
    assert_same_bits(got["decays"], repeat(make(), WEIGHT, WEIGHT, 2)[0])
    assert_same_bits(got["keeps"], repeat(make(weight_decay=0), grads, params, 2)[0]["keeps"])


def test_the_wrapper_narrows_no_factor():
    tx = jax_opt.with_stochastic_rounding(make(), state_dtype="bfloat16")
    params = {"frozen": WEIGHT, "w": WEIGHT}
    state = repeat(tx, {"frozen": None, "w": GRAD}, params, 2)[1].inner_state
    assert state.mu["w"].dtype == jnp.bfloat16
    expected = repeat(make(), GRAD, WEIGHT, 2)[1].nu_sqrt
    chex.assert_trees_all_close(state.nu_sqrt["w"], expected, rtol=1e-6)


@pytest.mark.slow
def test_in_an_nnx_optimizer():
    tx, model = make(state_dtype="int8"), nnx.Dict(w=nnx.Param(WEIGHT))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    gradient = nnx.grad(lambda m: (m.w[...] * GRAD).sum())
    take_step = nnx.jit(lambda model, optimizer: optimizer.update(model, gradient(model)))
    for _ in range(3):
        take_step(model, optimizer)
    assert_same_bits(model.w[...], repeat(tx, GRAD, WEIGHT, 3, take_step=update_then_apply)[0])


def test_the_released_layout():
    stored = pickle.loads((DATA / "factored_jax_1.pkl").read_bytes())
    tx = jax_opt.accumulate(make(state_dtype="int8"), 2, dtype="int8")
    chex.assert_trees_all_equal_shapes_and_dtypes(stored["state"], tx.init(WEIGHT))
    got, _ = jax_opt.step(tx, GRAD, stored["state"], 0 * WEIGHT)
    assert_takes_the_saved_step(0 * WEIGHT, got, stored["next"])


def test_bad_input():
    with pytest.raises(ValueError, match="factored=True cannot go with amsgrad=True"):
        make(amsgrad=True)
    with pytest.raises(TypeError, match="factored must be True or False"):
        make(factored="rows")
    state = make().init(WEIGHT)
    swapped = state._replace(nu_sqrt=Factors(*state.nu_sqrt[::-1]))
    with pytest.raises(ValueError, match=r"state.nu_sqrt has factors of shapes \(\(1, 128\)"):
        jax_opt.step(make(), GRAD, swapped, WEIGHT)
