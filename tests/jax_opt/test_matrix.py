"""What PSGD and Muon share: pieces, blocks, bounded memory and stated precision."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_opt
from bench import matrix_memory
from jax_opt._matrix import layers
from jax_opt._state_shardings import temporary_bytes
from tests.helpers import assert_same_bits, bits, normal, repeat, update_then_apply

pytestmark = pytest.mark.slow

LAST_TWO = optax.contrib.MuonDimensionNumbers(-2, -1)
MAKERS = {
    "psgd": lambda **options: jax_opt.psgd_kron(
        0.01, relative_damping=0.0, stacked=lambda p: [x.ndim == 3 for x in p], **options
    ),
    "muon": functools.partial(jax_opt.sr_muon, 0.01, muon_weight_dimension_numbers=LAST_TWO),
}
each_optimizer = pytest.mark.parametrize("name", MAKERS)


@pytest.fixture
def pieces_of(monkeypatch):
    def set_size(elements):
        monkeypatch.setattr(layers, "PIECE_ELEMENTS", elements)
        jax.clear_caches()

    yield set_size
    jax.clear_caches()


@each_optimizer
@pytest.mark.parametrize("take_step", [jax_opt.step, update_then_apply])
def test_pieces_and_blocks_give_the_step_of_whole_leaves(name, take_step, pieces_of):
    shapes = [(6, 8), (3, 6, 8), (6, 8), (2, 6, 8), (101, 4), (4, 67), (96, 3)]
    params, grads = ([normal([i, n], x, "bfloat16") for n, x in enumerate(shapes)] for i in (0, 1))
    tx = MAKERS[name](weight_decay=0.1)
    expected = repeat(tx, grads, params, 3, take_step=take_step)
    pieces_of(2 * 6 * 8)
    got = repeat(tx, grads, params, 3, take_step=take_step)
    # With the same noise, a difference in the last bit of a direction moves few roundings.
    assert all(np.mean(bits(x) != bits(y)) < 0.02 for x, y in zip(got[0], expected[0], strict=True))
    chex.assert_trees_all_close(*optax.tree.cast((got, expected), "float32"), rtol=0.01, atol=1e-3)


@each_optimizer
def test_a_donated_step_copies_no_weight(name):
    tx, params = MAKERS[name](backend="cpu"), [jax.ShapeDtypeStruct((24, 40), "bfloat16")] * 3
    step = jax.jit(lambda p, s, g: jax_opt.step(tx, g, s, p), donate_argnums=(0, 1))
    with jax.default_device(jax.devices("cpu")[0]):
        program = step.lower(params, jax.eval_shape(tx.init, params), params).compile().as_text()
    assert not re.findall(r"bf16\[(?:1,)?24,40\]\S* copy\(", program)


@each_optimizer
def test_a_leaf_with_no_gradient_is_left_alone(name):
    tx, params = MAKERS[name](), [normal(i, (6, 8)) for i in range(3)]
    params, state = repeat(tx, params, params, 1)
    new, new_state = jax_opt.step(tx, [params[0], None, params[2]], state, params)
    expected, _ = jax_opt.step(tx, params, state, params)
    chex.assert_trees_all_close(new, [expected[0], params[1], expected[2]], atol=1e-6)
    own = [
        (s.momentum[1], [x[1] for x in jax.tree.leaves(getattr(s, "preconditioners", ()))])
        for s in (state, new_state)
    ]
    assert_same_bits(*own)


@each_optimizer
def test_int8_momentum(name):
    params, grads = (
        [jnp.zeros((64, 64)), jnp.zeros((2, 32, 64))],
        [normal(0, (64, 64)), normal(1, (2, 32, 64))],
    )
    wide, (narrow, state) = (
        repeat(MAKERS[name](), grads, params, 5)[0],
        repeat(MAKERS[name](state_dtype="int8"), grads, params, 5),
    )
    assert state.momentum[1].codes.dtype == jnp.int8
    assert optax.tree.norm(optax.tree.sub(narrow, wide)) < 0.1 * optax.tree.norm(wide)
    plain = jax_opt.adopt_state(MAKERS[name](), state, params)
    assert plain.momentum[1].dtype == jnp.float32


@each_optimizer
def test_every_product_states_its_precision(name):
    tx, params = MAKERS[name](), [jax.ShapeDtypeStruct(x, "bfloat16") for x in [(16, 64), (64, 64)]]
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
    products = re.findall(r"dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    narrow = [x for x in products if re.search(r"xbf16>, tensor<\S*xbf16>\) -> tensor<\S*xf32>", x)]
    assert narrow
    assert all("[HIGH" in x for x in products if x not in narrow)


@pytest.mark.parametrize("name", ["psgd_kron", "sr_muon"])
@pytest.mark.parametrize("stacked", [False, True])
def test_temporaries_at_llamas_size(name, stacked):
    params = matrix_memory.llama(matrix_memory.LLAMAS["Llama-1B"], stacked)
    tx = matrix_memory.optimizers(stacked)[name]
    assert temporary_bytes(tx, params) < matrix_memory.elements(params)


def test_a_profile_names_the_phases():
    tx, params = jax_opt.sr_muon(0.1, max_grad_norm=1.0), normal(0, (4, 4))
    step = jax.jit(lambda x: jax_opt.step(tx, x, tx.init(x), x))
    text = step.lower(params).as_text(debug_info=True)
    assert all(f"halfstep_{phase}" in text for phase in ("norm", "elementwise", "directions"))
