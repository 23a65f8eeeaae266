"""`state_dtype="int8"` in JAX."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jax_opt
from bench import _outliers
from tests.helpers import DATA, assert_same_bits, normal, repeat, update_then_apply
from tests.jax_opt.test_against_reference import IN_JAX, LR, moments_of, reference_for
from tests.reference import int8
from tests.reference.rounding import assert_rounded_from, wide

NAMES = ["damped", "adamw", "lion"]
SHAPE = (9, 576)
WEIGHT, GRAD = normal(0, SHAPE, "bfloat16"), normal(1, SHAPE, "bfloat16")


def make(name, **options):
    rule, own = IN_JAX[name]
    return getattr(jax_opt, f"sr_{rule}")(LR, **{**own, "state_dtype": "int8", **options})


@pytest.mark.parametrize("name", [*NAMES, pytest.param("nadamw", marks=pytest.mark.slow)])
def test_against_the_reference(name, backend):
    tx, weight = make(name, backend=backend), WEIGHT
    state, take_step = tx.init(weight), jax.jit(functools.partial(jax_opt.step, tx))
    for t in range(3):
        grad, old = normal([t, 1], SHAPE, "bfloat16"), int8.decode(moments_of(state))
        exact, *moments = reference_for(name, weight.dtype)(t, wide(grad), wide(weight), *old)
        weight, state = take_step(grad, state, weight)
        assert_rounded_from(weight, exact, 1e-5 * np.abs(exact) + 5e-7)
        if t:  # Adam's first ratios are all equal
            int8.assert_coded_from(moments_of(state), moments)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("take_step", [jax_opt.step, update_then_apply])
@pytest.mark.slow
def test_the_cpu_kernel_and_xla_agree(name, take_step):
    shapes = [((2, 65, 576), "bfloat16"), ((64, 64), "float16"), ((7, 640), "float32")]
    params, grads = ([normal([i, n], *x) for n, x in enumerate(shapes)] for i in range(2))
    with jax.default_device(jax.devices("cpu")[0]):
        txs = (make(name, backend=each, skip_nonfinite=True) for each in ("cpu", "xla"))
        assert_same_bits(*(repeat(tx, grads, params, 3, take_step=take_step) for tx in txs))


def test_which_leaves_are_quantised_and_what_they_take():
    shapes = {"wide": (8, 576), "deep": (2, 32, 64), "small": (63, 64), "ragged": (99, 100)}
    params = {k: jnp.ones(shape) for k, shape in {**shapes, "vector": (8192,)}.items()}
    state = make("adamw").init(params)
    kinds = {k: [str(x.dtype) for x in jax.tree.leaves(v)] for k, v in state.mu.items()}
    assert kinds["wide"] == kinds["deep"] == ["int8", "bfloat16"]
    assert kinds["small"] == kinds["ragged"] == kinds["vector"] == ["bfloat16"]
    assert state.nu_sqrt["wide"].scales.shape == (8, 9)
    assert jax_opt.sr_sgd(0.1, state_dtype="int8").init(params).momentum is None


@pytest.mark.parametrize(("name", "size"), [("adamw", 6.0625), ("lion", 5.03125)])
def test_a_donated_step_takes_no_temporaries(name, size):
    tx, params = make(name), [jax.ShapeDtypeStruct((4096, 576), jnp.bfloat16)] * 2
    take_step = jax.jit(lambda p, s, g: jax_opt.step(tx, g, s, p), donate_argnums=(0, 1))
    compiled = take_step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    memory, count = compiled.memory_analysis(), 2 * params[0].size
    assert memory.argument_size_in_bytes / count == pytest.approx(size, abs=1e-3)
    assert memory.temp_size_in_bytes / count < 0.01


@pytest.mark.parametrize("kind", _outliers.KINDS)
def test_steps_stay_near_those_of_float64_adam(kind):
    tx, weight = jax_opt.sr_adam(1.0, state_dtype="int8"), jnp.zeros(_outliers.SHAPE)
    state, update = tx.init(weight), jax.jit(tx.update)

    def direction(grad):
        nonlocal state
        step, state = update(grad, state, weight)
        return step

    cosine, size, worst = _outliers.fidelity(direction, kind, 3000)
    assert cosine >= 0.99
    assert size == pytest.approx(1, abs=0.03)
    assert worst <= 1.2


@pytest.mark.parametrize("name", NAMES)
def test_a_weight_with_no_gradient_never_moves(name):
    grad = (1000 * GRAD).at[:, ::7].set(0)
    weight, _ = repeat(make(name, weight_decay=0), grad, WEIGHT, 300)
    assert_same_bits(weight[:, ::7], WEIGHT[:, ::7])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_an_inf_or_nan_spoils_no_neighbour(name, backend):
    tx, poison = make(name, backend=backend), jnp.array([jnp.inf, jnp.nan, -jnp.inf])
    grad = GRAD.at[:3, 0].set(poison.astype(GRAD.dtype))
    got, expected = (repeat(tx, x, WEIGHT, 3)[0].astype("float32") for x in (grad, GRAD))
    np.testing.assert_allclose(got[:, 1:], expected[:, 1:], atol=3 * LR, rtol=2**-6)
    tx = make(name, backend=backend, skip_nonfinite=True)
    start = repeat(tx, GRAD, WEIGHT, 1)
    weight, state = repeat(tx, grad, start[0], 1, start[1])
    assert_same_bits((weight, state._replace(skipped=start[1].skipped)), start)


def test_a_gradient_whose_square_overflows_spoils_no_neighbour():
    tx = make("adamw")
    got, expected = (repeat(tx, x, WEIGHT, 5)[0] for x in (GRAD.at[0, 0].set(1e30), GRAD))
    np.testing.assert_allclose(wide(got)[0, 1:], wide(expected)[0, 1:], atol=LR, rtol=2**-6)


@pytest.mark.parametrize("name", NAMES)
def test_conversion_to_and_from_bfloat16(name):
    narrow, plain = make(name), make(name, state_dtype="bfloat16")
    _, state = repeat(plain, GRAD, WEIGHT, 2)
    quantised = jax_opt.adopt_state(narrow, state, WEIGHT)
    chex.assert_trees_all_equal_shapes_and_dtypes(quantised, narrow.init(WEIGHT))
    back = jax_opt.adopt_state(plain, quantised, WEIGHT)
    for ours, exact, decoded in zip(
        moments_of(back), moments_of(state), int8.decode(moments_of(quantised)), strict=True
    ):
        np.testing.assert_allclose(wide(ours), decoded, rtol=2**-8)
        assert np.linalg.norm(decoded - wide(exact)) < 0.02 * np.linalg.norm(wide(exact))
    # An explicit state_dtype converts as it steps. Without one the state's own is kept.
    for tx, start, expected in [(narrow, state, quantised), (plain, quantised, back)]:
        assert_same_bits(*(jax_opt.step(tx, GRAD, x, WEIGHT) for x in (start, expected)))
    unset = make(name, state_dtype=None)
    assert_same_bits(*(jax_opt.step(tx, GRAD, quantised, WEIGHT) for tx in (unset, narrow)))


def test_from_optax_through_a_chain_and_a_checkpoint(tmp_path):
    tx, theirs = optax.chain(optax.clip(1.0), make("adamw")), optax.adam(LR)
    _, old = theirs.update(GRAD.astype("float32"), theirs.init(WEIGHT.astype("float32")))
    state = jax_opt.adopt_state(tx, old, WEIGHT)
    np.testing.assert_allclose(int8.decode(moments_of(state[1]))[1] ** 2, old[0].nu, 0.07, 1e-11)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "state", tx.init(WEIGHT)), state)


@pytest.mark.parametrize("name", NAMES)
def test_the_released_layout(name):
    stored = pickle.loads((DATA / "int8_jax_1.pkl").read_bytes())[name]
    np.testing.assert_allclose(int8.decode(moments_of(stored["state"])), stored["moments"], 1e-6)
    got, _ = jax_opt.step(make(name), GRAD, stored["state"], WEIGHT)
    np.testing.assert_allclose(wide(got), wide(stored["next"]), rtol=2**-7)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_state_that_rests_in_pinned_host_memory(state_dtype):
    tx, sharding = (
        make("adamw", state_dtype=state_dtype),
        jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("x",)), jax.P()),
    )
    weight = jax.device_put(jnp.copy(WEIGHT), sharding)
    on_device = jax_opt.state_shardings(tx, weight)
    on_host = jax.tree.map(lambda x: x.with_memory_kind("pinned_host"), on_device)

    @jax.jit(donate_argnums=(0, 1))
    def train_step(weight, state):
        weight, state = jax_opt.step(tx, GRAD, jax.device_put(state, on_device), weight)
        return weight, jax.device_put(state, on_host)

    weight, state = train_step(*train_step(weight, jax.device_put(tx.init(weight), on_host)))
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state)} == {"pinned_host"}
    assert_same_bits(jax.device_get((weight, state)), jax.device_get(repeat(tx, GRAD, WEIGHT, 2)))


def test_state_that_does_not_fit_is_refused():
    tx = make("adamw")
    state = tx.init(WEIGHT)
    for fault in [
        {"mu": state.mu._replace(scales=state.mu.scales[:, :1])},
        {"mu": state.nu_sqrt},
        {"nu_sqrt": WEIGHT},
    ]:
        with pytest.raises(ValueError, match="has codes and scales"):
            jax_opt.step(tx, GRAD, state._replace(**fault), WEIGHT)
