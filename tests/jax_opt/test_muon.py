import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers as Axes

import jax_opt
from tests.helpers import assert_same_bits, normal, repeat
from tests.jax_opt.test_from_optax import RATE, train
from tests.reference import muon
from tests.reference.rounding import assert_rounded_from, wide

PARAMS = {
    "b": normal(0, 7),
    "conv": normal(1, (3, 4, 5)),
    "w": normal(2, (6, 20)),
    "x": normal(3, (9, 4)),
}


@pytest.mark.parametrize("nesterov", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_against_the_reference(backend, nesterov):
    options = {"beta": 0.9, "weight_decay": 0.1, "nesterov": nesterov}
    tx, params = jax_opt.sr_muon(0.05, backend=backend, **options), normal(0, (33, 40), "bfloat16")
    state = tx.init(params)
    for t in range(3):
        grad = normal([t, 1], params.shape, "bfloat16")
        with jax.default_matmul_precision("highest"):
            new, new_state = jax_opt.step(tx, grad, state, params)
        g, m = wide(grad), wide(new_state.momentum)
        assert_rounded_from(
            new_state.momentum, muon.new_momentum(g, wide(state.momentum), 0.9), 1e-6
        )
        exact = muon.new_weight(t, g, wide(params), m, lr=0.05, corrects_bias=True, **options)
        assert_rounded_from(new, exact, 2e-5)
        params, state = new, new_state


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "adaptive": True, "consistent_rms": 0.2, "weight_decay": RATE},
        {"ns_coeffs": "dion", "preconditioning": "aol", "adam_learning_rate": 0.1},
        {"ns_steps": 3, "preconditioning": "schatten", "adam_eps_root": 0.1, "adam_b1": 0.5},
        {"preconditioning": "spectral", "ns_coeffs": (1.5, -0.5, 0.0), "adam_weight_decay": 1.0},
        {"weight_decay": 1.0, "weight_decay_mask": lambda p: jax.tree.map(lambda x: len(x) > 6, p)},
        {
            "muon_weight_dimension_numbers": {
                "b": None,
                "conv": Axes((0, 1), 2),
                "w": None,
                "x": Axes(1, 0),
            }
        },
        {"muon_weight_dimension_numbers": {"b": None, "conv": Axes(2, 0), "w": Axes(), "x": None}},
    ],
    ids=lambda options: ",".join(options),
)
def test_it_is_optaxs_in_float32_and_carries_on_from_it(options):
    ours, theirs = jax_opt.sr_muon(RATE, **options), optax.contrib.muon(RATE, **options)
    halfway, state = train(theirs, PARAMS, theirs.init(PARAMS), range(2))
    expected, _ = train(theirs, halfway, state, range(2, 4))
    chex.assert_trees_all_close(
        train(ours, PARAMS, ours.init(PARAMS), range(4))[0], expected, atol=2e-5
    )
    adopted = jax_opt.adopt_state(ours, state, halfway)
    chex.assert_trees_all_close(train(ours, halfway, adopted, range(2, 4))[0], expected, atol=2e-5)


def test_the_gradients_scale_does_not_matter_and_zeros_make_no_nan():
    tx, weight = jax_opt.sr_muon(1.0), PARAMS["w"]
    update = jax.jit(lambda grad: tx.update(grad, tx.init(weight), weight)[0])
    for scale in (1e-10, 1e-25, 1e25):
        np.testing.assert_allclose(update(scale * weight), update(weight), atol=1e-4)
    assert (update(0 * weight) == 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_small_steps_move_bfloat16_weights_as_they_do_float32_ones(state_dtype):
    grad, start = normal(0, (64, 64)), jnp.full((64, 64), 1.5)
    expected = repeat(optax.contrib.muon(1e-3), grad, start, 1000)[0] - start
    tx, narrow = (
        jax_opt.sr_muon(1e-3, state_dtype=state_dtype),
        optax.tree.cast((grad, start), "bfloat16"),
    )
    weight, state = repeat(tx, *narrow, 1000)
    assert np.vdot(wide(weight) - 1.5, expected) / np.vdot(expected, expected) == pytest.approx(
        1, abs=0.03
    )
    assert len(jax.tree.leaves(state.momentum)) == (2 if state_dtype else 1)


@pytest.mark.slow
def test_both_branches_are_clipped_and_skipped_together():
    tx, norm = jax_opt.sr_muon(0.1, max_grad_norm=1.0, skip_nonfinite=True), optax.tree.norm(PARAMS)
    got = repeat(tx, optax.tree.scale(8, PARAMS), PARAMS, 2, grad_scale=8.0)
    clipped = optax.tree.scale(1 / norm, PARAMS)
    chex.assert_trees_all_close(got, repeat(jax_opt.sr_muon(0.1), clipped, PARAMS, 2), atol=1e-5)
    after = jax_opt.step(tx, {**PARAMS, "b": jnp.full(7, jnp.inf)}, got[1], got[0])
    assert_same_bits(after, (got[0], got[1]._replace(skipped=jnp.int32(1))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 1.0}, "beta must lie"),
        ({"adam_b2": 2.0}, "adam_b2 must lie"),
        ({"ns_steps": 2.5}, "ns_steps must be a plain whole number"),
        ({"ns_coeffs": (1, 2)}, "ns_coeffs must be 3 numbers"),
        ({"preconditioning": "none"}, "preconditioning must be one of"),
        ({"muon_weight_dimension_numbers": Axes()}, r"does not fit params\['b'\]"),
        ({"muon_weight_dimension_numbers": True}, "give an optax.contrib.MuonDimensionNumbers"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_opt.sr_muon(0.1, **options).init(PARAMS)
