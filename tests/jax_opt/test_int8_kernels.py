"""`state_dtype="int8"` for convolutions, and the checkpoints in which it left those out."""

import functools
import pickle
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jax_opt
from tests.helpers import DATA, assert_same_bits, assert_takes_the_saved_step, normal, repeat
from tests.reference.rounding import wide

SHAPES = {"kernel": (16, 64, 2, 2), "matrix": (64, 64)}
PARAMS, GRADS = (
    {name: normal([i, len(shape)], shape, "bfloat16") for name, shape in SHAPES.items()}
    for i in range(2)
)
adamw = functools.partial(jax_opt.sr_adamw, 0.1, state_dtype="int8")


@pytest.mark.slow
def test_a_kernel_has_the_bits_of_its_matrix(backend):
    weight, grad = (normal(i, (17, 64, 3, 3), "bfloat16") for i in range(2))
    got = repeat(adamw(backend=backend), grad, weight, 2)
    assert (got[1].mu.codes.shape, got[1].mu.scales.shape) == (weight.shape, (17, 9))
    expected = repeat(adamw(backend="xla"), grad.reshape(17, -1), weight.reshape(17, -1), 2)
    assert_same_bits(*jax.tree.map(jnp.ravel, (got, expected)))


@pytest.mark.parametrize(
    "make", [jax_opt.sr_muon, pytest.param(jax_opt.psgd_kron, marks=pytest.mark.slow)]
)
def test_matrix_methods_code_a_kernels_momentum(make):
    options = {}
    if make is jax_opt.sr_muon:
        options = {
            "muon_weight_dimension_numbers": optax.contrib.MuonDimensionNumbers((1, 2, 3), 0)
        }
    grad = GRADS["kernel"]
    (got, state), (expected, _) = (
        repeat(make(0.1, state_dtype=x, **options), grad, jnp.zeros(grad.shape), 2)
        for x in ("int8", "float32")
    )
    assert state.momentum.scales.shape == (16, 4)
    assert np.linalg.norm(wide(got) - wide(expected)) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 3, 1, 0)], ids=["equinox", "flax"])
def test_resnet_50_takes_about_two_bytes(order):
    kernels, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        kernels.append((4 * width, inputs, 1, 1))
        for _ in range(blocks):
            kernels += (width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)
            inputs = 4 * width
    shapes = [tuple(x[i] for i in order) for x in kernels] + [x[:1] for x in kernels] * 2
    head = (1000, 2048) if order[0] == 0 else (2048, 1000)
    params = [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in (*shapes, head)]
    state = jax.eval_shape(adamw().init, params)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    # Flax's head has rows of 1,000, which are not whole groups.
    expected = 2.07 if order[0] == 0 else 2.22
    assert size / sum(x.size for x in params) == pytest.approx(expected, abs=0.01)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    shutil.unpack_archive(DATA / "int8_kernels_jax_1.zip", folder)
    return folder


def test_a_pickle_with_16_bit_kernels_is_converted_by_a_step(saved):
    stored = pickle.loads((saved / "state.pkl").read_bytes())
    assert stored["state"].mu["kernel"].dtype == jnp.bfloat16
    got, state = jax_opt.step(adamw(), GRADS, stored["state"], PARAMS)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, adamw().init(PARAMS))
    assert_takes_the_saved_step(PARAMS, got, stored["next"])
    adopted = jax_opt.adopt_state(adamw(), stored["state"], PARAMS)
    assert_same_bits(jax_opt.step(adamw(), GRADS, adopted, PARAMS), (got, state))


def test_orbax_and_flax_restore_it_into_int8_matrices(saved):
    stored, tx = (
        pickle.loads((saved / "state.pkl").read_bytes()),
        adamw(state_dtype="int8_matrices"),
    )
    with ocp.StandardCheckpointer() as checkpointer:
        by_orbax = checkpointer.restore(saved / "orbax", tx.init(PARAMS))
    by_flax = serialization.from_bytes(tx.init(PARAMS), (saved / "state.msgpack").read_bytes())
    for restored in (by_orbax, by_flax):
        assert_same_bits(restored, stored["state"])
    got, state = jax_opt.step(tx, GRADS, by_orbax, PARAMS)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, by_orbax)
    assert_takes_the_saved_step(PARAMS, got, stored["next"])
