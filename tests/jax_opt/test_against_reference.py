"""Every back end against the float64 reference, step by step, jitted and not."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized

import jax_opt
from tests.helpers import assert_same_bits, bits, normal, update_then_apply
from tests.reference import elementwise
from tests.reference.rounding import assert_rounded_from, wide

LR = 0.0123
OPTIMIZERS = {
    "sgd": ("sgd", {}),
    "damped": ("sgd", {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    "nesterov": ("sgd", {"momentum": 0.9, "nesterov": True}),
    "adam_l2": ("adam", {"weight_decay": 0.1, "b1": 0.8, "eps": 1e-3}),
    "adamw": ("adamw", {"weight_decay": 0.3}),
    "amsgrad": ("adamw", {"weight_decay": 0.1, "amsgrad": True, "b2": 0.5}),
    # These betas are exact in float32, so that a blend near zero has one sign in any precision.
    "lion": ("lion", {"weight_decay": 0.2, "b1": 0.75, "b2": 0.875}),
}
IN_JAX = {
    **OPTIMIZERS,
    "nadamw": ("adamw", {"weight_decay": 0.1, "nesterov": True, "eps_root": 0.25}),
}
MIXED = [
    ((41, 53), "bfloat16"),
    ((3, 7, 53), "float16"),
    ((1030,), "float32"),
    ((5, 3), "float64"),
    ((), "bfloat16"),
    ((0, 4), "float16"),
]
BACKENDS = ["xla", "cpu", "pallas"]


def moments_of(state):
    return [moment for moment in state[2:] if moment is not None]


def reference_for(name, dtype):
    rule, options = IN_JAX[name]
    if rule != "sgd" and dtype != jnp.float64:
        # The step holds b2 in float32. That moves 1 - b2 by 1e-5, which millions of roundings show.
        options = {**options, "b2": float(np.float32(options.get("b2", 0.999)))}
    return functools.partial(getattr(elementwise, rule), lr=LR, **options)


def check_steps(name, backend, leaves, jit, grad_dtype=None, grad_scale=1.0, **common):
    rule, options = IN_JAX[name]
    tx = getattr(jax_opt, f"sr_{rule}")(LR, **options, backend=backend, **common)
    take_step = jit(lambda *args: jax_opt.step(tx, *args, grad_scale=grad_scale))
    params = [normal(i, *leaf) for i, leaf in enumerate(leaves)]
    state = tx.init(params)
    for t in range(3):
        grads = [
            normal([t, i, 1], p.shape, grad_dtype or p.dtype, grad_scale)
            for i, p in enumerate(params)
        ]
        new_params, new_state = take_step(grads, state, params)
        chex.assert_trees_all_equal_shapes_and_dtypes((params, state), (new_params, new_state))
        unscaled = elementwise.unscale_and_clip(
            map(wide, grads), grad_scale, common.get("max_grad_norm")
        )
        for i, grad in enumerate(unscaled):
            old = [wide(tree[i]) for tree in (params, *moments_of(state))]
            new = [tree[i] for tree in (new_params, *moments_of(new_state))]
            results = reference_for(name, new[0].dtype)(t, grad, *old)
            for stored, exact in zip(new, results, strict=True):
                # The absolute part allows for cancellation.
                slack = 1e-13 if stored.dtype == jnp.float64 else 1e-5 * np.abs(exact) + 5e-7
                assert_rounded_from(stored, np.asarray(exact), slack)
        params, state = new_params, new_state
    assert (state.count, state.skipped) == (3, 0)


class MixedTreeTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(itertools.product(IN_JAX, BACKENDS))
    def test_step(self, name, backend):
        device = jax.devices("cpu" if backend == "cpu" else None)[0]
        with jax.enable_x64(True), jax.default_device(device):
            check_steps(name, backend, MIXED, self.variant)


@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "state_dtype"),
    [
        ("bfloat16", "float32", "float32"),
        ("float16", None, "float16"),
        ("float32", "bfloat16", "bfloat16"),
    ],
)
def test_other_gradient_and_state_dtypes(backend, dtype, grad_dtype, state_dtype):
    check_steps(
        "amsgrad", backend, [((1100,), dtype)], jax.jit, grad_dtype, state_dtype=state_dtype
    )


@pytest.mark.parametrize("max_grad_norm", [2.0, 1e4])
@pytest.mark.parametrize("name", ["damped", "adamw"])
def test_scaled_fp16_gradients_with_clipping(backend, name, max_grad_norm):
    leaves = [((1100,), "float16"), ((7, 9), "float16")]
    common = {"max_grad_norm": max_grad_norm, "skip_nonfinite": True}
    check_steps(name, backend, leaves, jax.jit, grad_scale=1024.0, **common)


@pytest.mark.parametrize("name", ["nesterov", "adamw"])
@pytest.mark.slow
def test_leaves_large_enough_for_threads_and_ordering(name):
    for backend in ("auto", "xla"):
        check_steps(
            name,
            backend,
            [((513, 1031), "bfloat16"), ((70_001,), "float16")],
            jax.jit,
            max_grad_norm=50.0,
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_auto_on_gpu(name):
    check_steps(
        name,
        "auto",
        [((2049, 2051), "bfloat16"), ((2**22,), "float16"), ((77,), "float32")],
        jax.jit,
    )


@pytest.mark.parametrize("name", ["damped", "adamw"])
def test_update_lands_where_step_does(backend, name):
    rule, options = OPTIMIZERS[name]
    tx = getattr(jax_opt, f"sr_{rule}")(LR, **options, backend=backend)
    params = [normal(i, 2100, dtype) for i, dtype in enumerate(["bfloat16", "float16", "float32"])]
    grads = [normal(9, p.shape, p.dtype) for p in params]
    targets, state = jax_opt.step(tx, grads, tx.init(params), params)
    updates, update_state = tx.update(grads, tx.init(params), params)
    chex.assert_trees_all_equal_dtypes(updates, params)
    assert_same_bits(update_state, state)
    landed = optax.apply_updates(params, updates)
    for p, update, got, target in list(zip(params, updates, landed, targets, strict=True))[:2]:
        difference = wide(target) - wide(p)
        representable = wide(difference.astype(p.dtype)) == difference
        assert 0.9 < representable.mean() < 1
        np.testing.assert_array_equal(wide(got)[representable], wide(target)[representable])
        assert (
            np.abs(wide(got) - wide(target)) <= np.abs(wide(update)) * float(jnp.finfo(p.dtype).eps)
        ).all()
    np.testing.assert_allclose(landed[2], targets[2], rtol=3e-7, atol=1e-8)


def test_back_ends_differ_in_few_elements(backend):
    params, grads = normal(0, 4100, "bfloat16"), normal(1, 4100, "bfloat16")
    results = []
    for tx in (jax_opt.sr_adamw(LR, backend=name) for name in (backend, "xla")):
        results.append(jax.tree.leaves(jax_opt.step(tx, grads, tx.init(params), params)))
    for x, y in zip(*results, strict=True):
        distance = np.abs(bits(x).astype(int) - bits(y))
        assert distance.max() <= 1
        assert distance.mean() < 2e-3


@pytest.mark.parametrize("name", ["adamw", "lion"])
def test_float32_follows_optax(name):
    params, mask = {"w": normal(0, (20, 5)), "b": normal(1, 5)}, {"w": True, "b": False}
    rate = optax.cosine_decay_schedule(0.1, 10)
    results = []
    for make in (getattr(jax_opt, f"sr_{name}"), getattr(optax, name)):
        tx = make(rate, weight_decay=0.5, mask=mask)
        p, state = params, tx.init(params)
        for _ in range(10):
            p, state = update_then_apply(tx, jax.tree.map(jnp.sin, p), state, p)
        results.append(p)
    chex.assert_trees_all_close(*results, atol=1e-5)


def test_lion_rests_without_a_gradient_and_passes_a_nan_on(backend):
    tx, params = (
        jax_opt.sr_lion(0.5, weight_decay=0, mu_dtype="float32", backend=backend),
        jnp.ones(1024, "bfloat16"),
    )
    new, state = jax_opt.step(tx, (0 * params).at[0].set(jnp.nan), tx.init(params), params)
    np.testing.assert_array_equal(wide(new), [np.nan, *[1] * 1023])
    assert state.mu.dtype == jnp.float32
