"""`stacked`, for Muon and PSGD."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_opt
from tests.helpers import normal

Axes = optax.contrib.MuonDimensionNumbers
PARAMS = {
    "layers": normal(0, (2, 4, 8, 16)),
    "experts": normal(1, (4, 8, 16)),
    "dense": normal(2, (8, 16)),
    "bias": normal(3, (16,)),
}


def stepped(tx, params=PARAMS):
    step, state = jax.jit(lambda *x: jax_opt.step(tx, *x)), tx.init(params)
    for _ in range(2):
        params, state = step(jax.tree.map(jnp.sin, params), state, params)
    return params


def assert_close(got, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-5), got, expected)


def test_muon_on_leading_axes_is_optaxs_on_the_last_two():
    numbers = {"layers": Axes(2, 3), "experts": Axes(1, 2), "dense": Axes(), "bias": None}
    theirs = optax.contrib.muon(0.1, muon_weight_dimension_numbers=numbers)
    assert_close(stepped(jax_opt.sr_muon(0.1, stacked="leading")), stepped(theirs))


def test_dimension_numbers_are_those_of_one_layer():
    params = {"kernels": normal(0, (2, 3, 8, 16)), "norms": normal(1, (2, 16))}
    ours = {"kernels": Axes((0, 1), 2), "norms": None}
    theirs = {"kernels": Axes((1, 2), 3), "norms": None}
    assert_close(
        stepped(jax_opt.sr_muon(0.1, stacked=True, muon_weight_dimension_numbers=ours), params),
        stepped(optax.contrib.muon(0.1, muon_weight_dimension_numbers=theirs), params),
    )


@pytest.mark.slow
def test_psgd_on_leading_axes_is_psgd_on_those_axes():
    axes = {"layers": (0, 1), "experts": 0, "dense": False, "bias": False}
    assert_close(*(stepped(jax_opt.psgd_kron(0.1, stacked=x)) for x in ("leading", axes)))


@pytest.mark.parametrize("make", [jax_opt.sr_muon, jax_opt.psgd_kron])
def test_another_word_is_refused(make):
    with pytest.raises(ValueError, match="'leading'"):
        make(0.1, stacked="first")
