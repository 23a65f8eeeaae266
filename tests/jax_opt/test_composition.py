"""The optimizers inside optax's wrappers, JAX's transformations and Flax's training loops."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import jax_opt
from tests.helpers import assert_same_bits, normal, repeat, update_then_apply


def wrapped_lion(learning_rate, seed=0, backend="auto"):
    lion = optax.lion(learning_rate)
    return jax_opt.with_stochastic_rounding(
        lion, state_dtype="bfloat16", seed=seed, backend=backend
    )


MAKERS = {
    "sgd": functools.partial(jax_opt.sr_sgd, momentum=0.9),
    "adamw": jax_opt.sr_adamw,
    "wrapper": wrapped_lion,
    "psgd": jax_opt.psgd_kron,
    "muon": jax_opt.sr_muon,
}
PARAMS = {"b": normal(0, 7, "bfloat16"), "w": normal(1, (8, 140), "bfloat16")}
GRADS = {"b": normal(2, 7, "bfloat16"), "w": normal(3, (8, 140), "bfloat16")}


@pytest.fixture(
    params=[
        "sgd",
        "adamw",
        "wrapper",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("psgd", "muon")),
    ]
)
def make(request):
    return MAKERS[request.param]


def weights_after(tx, steps=3, grads=GRADS, **extra):
    return repeat(tx, grads, PARAMS, steps, take_step=update_then_apply, **extra)[0]


@functools.cache
def usual_weights(make):
    return weights_after(make(0.01))


def test_last_in_a_chain_with_a_loss_scale(make):
    chained = weights_after(optax.chain(optax.scale(2.0), make(0.01)), grad_scale=2.0)
    doubled = optax.tree.scale(2.0, GRADS)
    assert_same_bits(chained, weights_after(make(0.01), grads=doubled, grad_scale=2.0))


def test_partition_and_masked_keep_each_leafs_noise(make):
    expected = {"b": PARAMS["b"], "w": usual_weights(make)["w"]}
    labels = {"b": "frozen", "w": "trained"}
    partitioned = optax.partition({"frozen": optax.set_to_zero(), "trained": make(0.01)}, labels)
    assert_same_bits(weights_after(partitioned), expected)
    masked = optax.masked(make(0.01), {"b": False, "w": True})
    assert_same_bits(weights_after(masked)["w"], expected["w"])


@pytest.mark.parametrize("grad_dtype", ["bfloat16", "float32"])
@pytest.mark.slow
def test_multi_steps_and_apply_if_finite_under_scan(make, grad_dtype):
    grads = optax.tree.cast(GRADS, grad_dtype)
    expected = weights_after(make(0.01), 2, grads)
    assert_same_bits(weights_after(optax.MultiSteps(make(0.01), 2), 4, grads), expected)
    tx = make(0.01)
    if grad_dtype == "float32":  # apply_if_finite demands updates of the gradients' dtype
        tx = optax.chain(tx, optax.stateless(lambda u, _: optax.tree.cast(u, jnp.float32)))
    assert_same_bits(weights_after(optax.apply_if_finite(tx, 3), 2, grads), expected)


def test_multi_steps_recovers_from_an_overflow_as_the_manual_says():
    inner = jax_opt.sr_sgd(1.0, skip_nonfinite=True)
    tx = optax.MultiSteps(inner, 2, should_skip_update_fn=optax.skip_not_finite)
    weight = jnp.zeros(2, jnp.float16)
    weight, state = repeat(tx, weight + jnp.inf, weight, 1)
    assert state.skip_state["should_skip"]
    assert repeat(tx, weight + 1, weight, 4, state)[0].tolist() == [-2, -2]


@pytest.mark.slow
def test_inject_hyperparams(make):
    injected = optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)
    rate = optax.linear_schedule(0.02, 0.0, 4)
    assert_same_bits(weights_after(injected(rate, seed=5)), weights_after(make(rate, seed=5)))


def test_inject_hyperparams_refuses_to_narrow_or_to_call_what_is_static():
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        weights_after(optax.inject_hyperparams(jax_opt.sr_adamw)(0.01))
    inject = functools.partial(optax.inject_hyperparams, hyperparam_dtype=jnp.float32)
    statics = {"state_dtype": jnp.float32, "mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)}
    for name, value in statics.items():
        with pytest.raises(TypeError, match=f"static_args=\\('{name}',\\)"):
            weights_after(inject(jax_opt.sr_adamw)(0.01, **{name: value}))
    tx = inject(jax_opt.sr_adamw, static_args=statics)(0.01, **statics)
    assert_same_bits(weights_after(tx), weights_after(jax_opt.sr_adamw(0.01, **statics)))


def test_injected_state_keeps_the_released_form_unless_eps_root_is_given():
    injected = optax.inject_hyperparams(jax_opt.sr_adamw, hyperparam_dtype=jnp.float32)
    names = {"learning_rate", "b1", "b2", "eps", "weight_decay", "seed"}
    assert injected(0.01).init(PARAMS).hyperparams.keys() == names
    assert_same_bits(weights_after(injected(0.01, eps_root=0.0)), usual_weights(jax_opt.sr_adamw))


def test_an_injected_momentum_of_zero_ignores_dampening():
    injected = optax.inject_hyperparams(jax_opt.sr_sgd, hyperparam_dtype=jnp.float32)
    assert_same_bits(
        weights_after(injected(0.1, dampening=0.5)), weights_after(jax_opt.sr_sgd(0.1))
    )


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        pytest.param(*case, marks=() if case[0] == "adamw" else pytest.mark.slow)
        for case in itertools.product(MAKERS, ["xla", "cpu", "pallas"])
    ],
    indirect=True,
)
def test_vmap_over_rates_and_seeds(make, backend):
    interpreted = jax.default_backend() != "gpu" and jax.__version_info__ >= (0, 11, 2)
    if make in (jax_opt.psgd_kron, jax_opt.sr_muon) and backend == "pallas" and interpreted:
        pytest.skip("Mosaic's interpreter cannot run in a vmapped cond; Triton's does on older jax")

    def train(rate, seed):
        return repeat(make(rate, seed=seed, backend=backend), GRADS, PARAMS, 2)

    rates, seeds = jnp.array([0.01, 0.03]), jnp.array([3, 4])
    batched = jax.vmap(train)(rates, seeds)
    got, expected = jax.tree.map(lambda x: x[1], batched), train(0.03, 4)
    if make in (jax_opt.psgd_kron, jax_opt.sr_muon):  # a batched product sums in another order
        chex.assert_trees_all_close(
            *optax.tree.cast((got, expected), "float32"), rtol=0.01, atol=1e-4
        )
    else:
        assert_same_bits(got, expected)


def test_grad_through_a_step(backend):
    def total(rate):
        params, _ = repeat(jax_opt.sr_sgd(rate, backend=backend), GRADS, PARAMS, 1)
        return params["w"].sum(dtype="float32")

    np.testing.assert_allclose(jax.grad(total)(0.01), -GRADS["w"].sum(dtype="float32"), rtol=1e-4)


@pytest.mark.slow
def test_eager_jitted_and_scanned_steps_give_the_same_bits(make, backend):
    tx = make(0.01, backend=backend)
    expected = repeat(tx, GRADS, PARAMS, 2)
    for take_step in (jax_opt.step, jax.jit(jax_opt.step, static_argnums=0)):
        params, state = PARAMS, tx.init(PARAMS)
        for _ in range(2):
            params, state = take_step(tx, GRADS, state, params)
        assert_same_bits((params, state), expected)


def test_step_follows_a_replaced_update():
    tx = jax_opt.sr_sgd(1.0)

    @functools.wraps(tx.update)
    def frozen(grads, state, params):
        return optax.tree.zeros_like(params), state

    assert_same_bits(repeat(tx._replace(update=frozen), GRADS, PARAMS, 1)[0], PARAMS)


@pytest.mark.parametrize(
    "mask",
    [
        {"deep": True, "flat": False, "none": None},
        lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    ],
)
def test_mask_selects_what_decays(mask):
    params = {"deep": [jnp.ones((2, 2))] * 2, "flat": jnp.ones(2), "none": None}
    tx = jax_opt.sr_adamw(0.5, weight_decay=1.0, mask=mask)
    got, _ = repeat(tx, optax.tree.zeros_like(params), params, 1)
    assert [x.mean() for x in jax.tree.leaves(got)] == [0.5, 0.5, 1.0]


def test_optax_tree_utilities_see_the_state(make):
    tx = make(0.01)
    seen = []
    optax.tree.map_params(tx, lambda x: seen.append(x.shape), tx.init(PARAMS))
    assert set(seen) == {(7,), (8, 140)}


def test_no_parameters(make):
    assert repeat(make(0.01), {}, {}, 1)[1].count == 1


def test_flax_train_state(make):
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=make(0.01))
    train_step = jax.jit(lambda state: state.apply_gradients(grads=GRADS))
    # Not under scan, where XLA may round the last bit of Muon's direction in another way.
    plain_step = jax.jit(lambda params, inner: update_then_apply(state.tx, GRADS, inner, params))
    expected = PARAMS, state.opt_state
    for _ in range(3):
        state, expected = train_step(state), plain_step(*expected)
    assert_same_bits(state.params, expected[0])


@pytest.mark.slow
def test_nnx_optimizer(make):
    model = nnx.Linear(4, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, make(0.01), wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(jnp.eye(4)) - 1) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    losses = [train_step(model, optimizer) for _ in range(150)]  # Muon's steps are the shortest
    assert losses[-1] < 0.1 * losses[0]
    assert model.kernel.dtype == jnp.bfloat16


def test_checkpoints_resume_bit_for_bit(make, tmp_path):
    tx = make(0.01)
    two_steps = jax.jit(lambda params, state: repeat(tx, GRADS, params, 2, state))
    blank = PARAMS, tx.init(PARAMS)
    saved, expected = two_steps(*blank), repeat(tx, GRADS, PARAMS, 4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "step", blank)
    from_flax = serialization.from_bytes(blank, serialization.to_bytes(saved))
    for restored in (from_orbax, from_flax):
        assert_same_bits(two_steps(*restored), expected)


def test_an_eager_step_leaves_its_inputs_alone(backend):
    tx = jax_opt.sr_adamw(0.1, backend=backend)
    params = jax.tree.map(jnp.array, PARAMS)
    inputs = params, tx.init(params)
    before = jax.tree.map(np.array, inputs)
    jax.block_until_ready(jax_opt.step(tx, GRADS, inputs[1], params))
    chex.assert_trees_all_equal(inputs, before)
