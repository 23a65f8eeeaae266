import functools
import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_opt
from jax_opt._matrix import loop
from jax_opt._psgd._method import Whitening
from tests import h100
from tests.helpers import assert_same_bits, normal, repeat
from tests.reference import psgd
from tests.reference.rounding import wide

pytestmark = pytest.mark.slow


def run(tx, grads, params, state=None):
    """A step for each slice of `grads`."""

    def body(carry, grad):
        return jax_opt.step(tx, grad, carry[1], carry[0]), None

    return jax.lax.scan(body, (params, tx.init(params) if state is None else state), grads)[0]


@pytest.mark.parametrize(
    "tx",
    [
        jax_opt.psgd_kron(0.0, momentum=0.0, precond_lr=0.01, precond_interval=1, max_dense_skew=2),
        jax_opt.psgd_pro(0.0, momentum=0.0, damping_noise_scale=1e-6, warmup_steps=30),
    ],
    ids=["kron", "pro"],
)
def test_it_whitens_a_kronecker_covariance(tx):
    random = np.random.default_rng(0)
    left, right = (
        np.linalg.qr(random.normal(size=(n, n)))[0] * np.geomspace(0.3, 3, n) for n in (6, 8)
    )
    grads = (left @ random.normal(size=(8000, 6, 8)) @ right.T).astype(np.float32)
    (first,), (second,) = map(wide, run(tx, grads, jnp.zeros((6, 8)))[1].preconditioners[0].factors)
    before, after = np.kron(left, right), np.kron(first.T @ first @ left, second.T @ second @ right)
    assert np.linalg.cond(before @ before.T) > 9000
    assert np.abs(np.linalg.eigvalsh(after @ after.T) - 1).max() < 0.5
    assert np.linalg.norm(after @ after.T - np.eye(48)) / np.sqrt(48) < 0.2


def test_results_do_not_depend_on_the_gradients_scale():
    tx = jax_opt.psgd_kron(0.01, precond_ramp_steps=5)
    grads = [normal(i, (40, *shape)) for i, shape in enumerate([(6, 6), (5,), (), (4, 9)])]
    grads[3] = grads[3].at[:21].set(0)  # its first gradient comes between fits
    params = [jnp.zeros(g.shape[1:]) for g in grads]
    train = jax.jit(lambda scale: run(tx, optax.tree.scale(scale, grads), params)[0])
    for scale in (1e-20, 1e-5, 1e6, 1e20):
        chex.assert_trees_all_close(train(scale), train(1.0), atol=5e-4)


@pytest.mark.parametrize("make", [jax_opt.psgd_kron, jax_opt.psgd_pro])
def test_it_learns_after_a_rest(make):
    tx, target = make(0.03, weight_decay=0.0), normal(0, (8, 6))
    start = jnp.zeros((8, 6), "bfloat16")
    params, state = repeat(tx, start, start, 100)
    assert_same_bits(params, start)
    for _ in range(200):
        params, state = jax_opt.step(tx, params - target, state, params)
    chex.assert_tree_all_finite(state)
    assert psgd.rms(wide(params - target)) < 0.1


def test_weights_stop_and_factors_rest_when_gradients_do():
    tx, zeros = jax_opt.psgd_kron(0.01), jnp.zeros((8, 6))
    params, state = run(tx, normal(0, (20, 8, 6)), zeros)
    later, later_state = repeat(tx, zeros, params, 1000, state)
    assert_same_bits(later_state.preconditioners, state.preconditioners)
    assert psgd.rms(wide(later - params)) < 0.01 * 1.1 * 10  # what the momentum had left


def test_it_survives_a_jump_in_the_gradients_scale():
    grads = normal(0, (60, 8, 6)) * jnp.repeat(jnp.array([1e-15, 1e12]), 30)[:, None, None]
    tx = jax_opt.psgd_kron(0.01)
    params, state = run(tx, grads, jnp.zeros((8, 6)))
    assert 0.003 < psgd.rms(wide(tx.update(grads[-1], state, params)[0])) < 0.0111


def test_odd_shapes_step():
    params = [
        jnp.ones(shape, "bfloat16") for shape in [(), (1,), (0, 4), (1, 50), (256, 128, 4, 4)]
    ]
    grads = [normal(0, p.shape, p.dtype) for p in params]
    for tx in (jax_opt.psgd_kron(0.5), jax_opt.psgd_pro(0.5)):
        new, state = jax_opt.step(tx, grads, tx.init(params), params)
        chex.assert_tree_all_finite((new, state))
        chex.assert_trees_all_equal_shapes_and_dtypes(new, params)
        for p, g in zip(new, grads, strict=True):
            assert p.size == 0 or np.sum((wide(p) - 1) * wide(g)) < 0


def test_a_large_vocabulary():
    params = {"embed": jax.ShapeDtypeStruct((128_000, 768), "bfloat16")}
    tx = jax_opt.psgd_kron(1e-3)
    step = jax.jit(lambda p, s, g: jax_opt.step(tx, g, s, p), donate_argnums=(0, 1))
    memory = step.lower(params, jax.eval_shape(tx.init, params), params).compile().memory_analysis()
    assert memory.argument_size_in_bytes < 6.1 * 128_000 * 768
    assert memory.temp_size_in_bytes < 4 * 128_000 * 768
    with pytest.raises(
        ValueError, match=r"params\['embed'\].*65,536,000,000 bytes.*max_dense_size"
    ):
        jax.eval_shape(jax_opt.psgd_pro().init, params)


def test_the_plan():
    shapes = {
        "conv": (3, 3, 64, 128),
        "heads": (64, 4, 16),
        "layers": (5, 8, 40),
        "none": (0, 4),
        "scalar": (),
        "wide": (200, 200),
    }
    params = {name: jax.ShapeDtypeStruct(shape, "bfloat16") for name, shape in shapes.items()}
    tx = jax_opt.psgd_kron(
        1e-3, max_dense_size=128, stacked={name: name == "layers" for name in shapes}
    )
    *lines, temporaries = jax_opt.psgd_plan(tx, params).splitlines()
    assert re.fullmatch(r"temporaries: [1-9][\d,]{4,} bytes on each device", temporaries)
    assert lines == [
        "params['conv'] (3, 3, 64, 128): dense 9, dense 64, dense 128; 82,244 bytes",
        "params['heads'] (64, 4, 16): dense 64, dense 64; 32,768 bytes",
        "params['layers'] (5, 8, 40): 5 x (dense 8, diagonal 40); 2,080 bytes",
        "params['none'] (0, 4): none; 0 bytes",
        "params['scalar'] (): diagonal 1; 4 bytes",
        "params['wide'] (200, 200): diagonal 200, diagonal 200; 1,600 bytes",
        "total: 118,696 bytes",
    ]


def test_stacked_layers_step_like_separate_leaves(monkeypatch):
    grads = normal(0, (10, 4, 5, 7)) * jnp.array([1, 1e3, 0, 1e-3])[:, None, None]
    make = functools.partial(jax_opt.psgd_kron, 0.01, relative_damping=0.0)
    separate, _ = run(make(), list(grads.swapaxes(0, 1)), list(jnp.zeros((4, 5, 7))))
    monkeypatch.setattr(loop, "_AT_ONCE", 2 * 5 * 7)  # two layers at a time
    stacked, _ = run(make(stacked=lambda _: True), grads, jnp.zeros((4, 5, 7)))
    np.testing.assert_allclose(stacked, jnp.stack(separate), atol=2e-4)


def test_layers_on_another_axis_or_on_several():
    grads, make = normal(0, (4, 2, 3, 5, 7)), functools.partial(jax_opt.psgd_kron, 0.01)
    expected, _ = run(make(stacked=True), grads.reshape(4, 6, 5, 7), jnp.zeros((6, 5, 7)))
    for axes in [(0, 1), (1, 2), (1, -1)]:
        moved = jnp.moveaxis(grads, (1, 2), [1 + axis % 4 for axis in axes])
        got, _ = run(make(stacked={"w": axes}), {"w": moved}, {"w": 0 * moved[0]})
        np.testing.assert_allclose(
            jnp.moveaxis(got["w"], axes, (0, 1)).reshape(6, 5, 7), expected, atol=1e-5
        )
    params = {"w": jax.ShapeDtypeStruct((4096, 32, 14336), "bfloat16")}
    state = jax.eval_shape(make(stacked={"w": 1}).init, params)
    assert [q.shape for q in state.preconditioners[0].factors] == [(32, 4096, 4096), (32, 14336)]
    with pytest.raises(ValueError, match=r"stacked is 3 for params\['w'\]"):
        make(stacked={"w": 3}).init(params)


def test_a_leaf_whose_gradients_miss_the_fits_is_fitted_all_the_same():
    tx, steps = jax_opt.psgd_kron(1.0), jnp.arange(3000)[:, None, None]
    grads = normal(0, (3000, 8, 8)) * jnp.where(steps < 1000, 1, 1 / 30)

    def size_of_a_late_step(parity):
        start = jnp.zeros((8, 8))
        _, state = run(tx, grads * (steps % 2 == parity), start)
        return psgd.rms(wide(tx.update(grads[-7], state, start)[0]))

    assert size_of_a_late_step(1) == pytest.approx(size_of_a_late_step(0), rel=0.25)


def test_fits_grow_rarer_and_are_not_computed_between():
    hyper = {"precond_ramp_steps": 4, "precond_interval": 3}
    due = [0, 1, 2, 3, 4, 6, 9, 12, 15]
    assert np.flatnonzero(Whitening(scale_free=True).is_due(hyper, jnp.arange(16))).tolist() == due
    tx, params = jax_opt.psgd_kron(0.01, **hyper), jnp.zeros((6, 6))
    state = tx.init(params)
    for t in range(16):
        before, state = state, tx.update(normal(t, (6, 6)), state, params)[1]
        assert (t in due) == bool(
            (before.preconditioners[0].factors[0] != state.preconditioners[0].factors[0]).any()
        )
    compiled = jax.jit(tx.update).lower(params, state, params).compile().as_text()
    assert " conditional(" in compiled


def test_leaves_of_one_shape_share_their_products():
    def products(count):
        params, tx = [jnp.ones((6, 6))] * count, jax_opt.psgd_kron(0.01)
        return (
            jax.jit(tx.update).lower(params, tx.init(params), params).as_text().count("dot_general")
        )

    assert 0 < products(2) == products(40)


@pytest.mark.parametrize("make", [jax_opt.psgd_kron, jax_opt.psgd_pro])
def test_loss_scale_clipping_and_skipping(make):
    params, options = (
        normal(0, (5, 7), "float16"),
        {"weight_decay": 0.1, "weight_decay_method": "l2"},
    )
    grad = jnp.full((5, 7), 0.25, "float16").at[2:].set(0).at[:, 2:].set(0)  # of norm 0.5
    tx = make(0.01, max_grad_norm=0.5, skip_nonfinite=True, **options)
    got = repeat(tx, 4096 * grad, params, 2, grad_scale=1024)
    unclipped = repeat(make(0.01, **options), 4096 * grad, params, 2, grad_scale=4096)
    chex.assert_trees_all_close(got, unclipped, atol=1e-5)
    # The noise depends on the stored gradient, so a run without a loss scale rounds otherwise.
    unscaled = repeat(make(0.01, **options), grad, params, 2)
    np.testing.assert_allclose(got[0], unscaled[0], rtol=2**-9)
    after = jax_opt.step(tx, grad.at[0, 0].set(jnp.inf), got[1], got[0])
    assert_same_bits(after, (got[0], got[1]._replace(skipped=jnp.int32(1))))


def test_the_preconditioner_alone():
    grads, params = normal(0, (5, 6, 8)), normal(1, (6, 8))
    alone = jax_opt.scale_by_psgd_kron()
    chain = optax.chain(alone, optax.add_decayed_weights(0.1), optax.scale_by_learning_rate(0.01))
    expected, _ = run(jax_opt.psgd_kron(0.01, weight_decay=0.1), grads, params)
    np.testing.assert_allclose(run(chain, grads, params)[0], expected, atol=1e-5)
    direction, _ = alone.update(grads[0], alone.init(params))
    np.testing.assert_allclose(
        jax_opt.step(alone, grads[0], alone.init(params), params)[0], params + direction
    )
    full = inspect.signature(jax_opt.psgd_kron).parameters
    for name, argument in inspect.signature(jax_opt.scale_by_psgd_kron).parameters.items():
        assert argument.default == full[name].default


def test_pallas_uses_all_three_kernels_on_an_h100():
    params = [jax.ShapeDtypeStruct((256, 1024), "bfloat16")] * 2
    tx = jax_opt.psgd_kron(1e-3, weight_decay=0.1, backend="pallas")
    args = params, jax.eval_shape(tx.init, params), params
    kernels = h100.compile_for_h100(
        lambda p, s, g: jax_opt.step(tx, g, s, p), *args, donate=(0, 1)
    ).kernels
    assert (
        len({tuple(h100.load_widths(ptx)) for ptx in kernels if "halfstep_elementwise" in ptx}) == 2
    )
    assert all(h100.spilled_bytes(ptx) == 0 for ptx in kernels)


@pytest.mark.parametrize(
    "arguments",
    [
        {"momentum": 1.0},
        {"precond_lr": 1.0},
        {"relative_damping": -1},
        {"precond_interval": 0},
        {"precond_ramp_steps": 0.5},
        {"weight_decay_method": "adamw"},
        {"max_dense_size": jnp.int32(8)},
        {"stacked": jnp.array(True)},
    ],
    ids=str,
)
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))} "):
        jax_opt.psgd_kron(1e-3, **arguments)


def test_state_from_another_plan_is_refused():
    params = {"w": jnp.ones((4, 8))}
    state = jax_opt.psgd_kron(1e-3, max_dense_skew=1).init(params)
    with pytest.raises(ValueError, match=r"does not fit params\['w'\].*max_dense_skew"):
        jax_opt.psgd_kron(1e-3).update(params, state, params)
