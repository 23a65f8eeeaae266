"""PSGD against the float64 reference, and against NVIDIA's PSGDPro."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_opt
from jax_opt._core.leaves import Leaves
from jax_opt._core.stepping import leaf_keys
from jax_opt._matrix.layers import stacks
from jax_opt._matrix.step import METHOD_STREAM
from jax_opt._psgd._fit import draw_noise
from tests.helpers import DATA, normal
from tests.reference import psgd
from tests.reference.rounding import assert_rounded_from, wide

LR, DECAY, BETA_LIP = 0.05, 0.1, 0.8


@pytest.fixture(autouse=True)
def full_precision_on_gpu():
    with jax.default_matmul_precision("highest"):
        yield


def relative_error(got, expected):
    return np.linalg.norm(wide(got) - wide(expected)) / np.linalg.norm(wide(expected))


def skewed(state):
    """Non-symmetric factors, so that the rotation has work to do."""

    def skew(q):
        return q + normal(7, q.shape, q.dtype, 0.3 / q.shape[-1] ** 0.5) if q.ndim == 3 else q

    return state._replace(preconditioners=jax.tree.map(skew, state.preconditioners))


def check_step(t, position, grad, old, new, *, kron, method, tolerance):
    """One leaf's step. `old` and `new` are (weight, momentum, factors, lipschitz)."""
    p, m, factors, lipschitz = jax.tree.map(wide, old)
    exact = psgd.new_momentum(wide(grad), p, m, momentum=0.9, weight_decay=DECAY, method=method)
    assert_rounded_from(new[1], exact, tolerance / 10)

    (key,) = leaf_keys(np.zeros(2, np.uint32), t, (position,), METHOD_STREAM)
    z, probes = map(wide, draw_noise(key, new[2]))
    m = wide(new[1]).reshape(z.shape)
    rate = 0.3 if kron else max(0.3 / np.sqrt(1 + t / 2), 0.22)
    settings = {"rate": rate, "beta_lip": BETA_LIP, "damping": 0.05, "scale_free": kron}
    factors, lipschitz = psgd.fit(factors, lipschitz, m, z, probes, **settings)
    for got, expected in zip([*new[2], new[3]], [*factors, lipschitz], strict=True):
        assert np.asarray(got).dtype == jnp.promote_types(np.asarray(new[0]).dtype, "float32")
        assert relative_error(got, expected) < tolerance
    exact = psgd.new_weight(
        p, m, factors, lr=LR, weight_decay=DECAY, method=method, max_update_rms=0.7
    )
    assert_rounded_from(new[0], exact, tolerance)


def options_for(kron, method):
    shared = {
        "weight_decay": DECAY,
        "weight_decay_method": method,
        "precond_lr": 0.3,
        "beta_lip": BETA_LIP,
        "max_update_rms": 0.7,
    }
    pro = {"damping_noise_scale": 0.05, "warmup_steps": 2, "min_precond_lr": 0.22}
    return shared | ({"relative_damping": 0.05} if kron else pro)


def check_steps(kron, method, leaves, backend="auto", tolerance=2e-5):
    make = jax_opt.psgd_kron if kron else jax_opt.psgd_pro
    tx = make(LR, backend=backend, **options_for(kron, method))
    params = [normal(i, *leaf) for i, leaf in enumerate(leaves)]
    state = skewed(tx.init(params))

    def own_factors(state):
        plans = tx.init.make_plans(Leaves(params))
        return {
            row: jax.tree.map(operator.itemgetter(i), jax.device_get(stacked))
            for batch, stacked in zip(stacks(plans), state.preconditioners, strict=True)
            for i, row in enumerate(batch.rows)
        }

    for t in range(4):
        grads = [normal([t, i, 1], p.shape, p.dtype) for i, p in enumerate(params)]
        new_params, new_state = jax_opt.step(tx, grads, state, params)
        for i, grad in enumerate(grads):
            old = params[i], state.momentum[i], *own_factors(state)[i]
            new = new_params[i], new_state.momentum[i], *own_factors(new_state)[i]
            bound = 1e-11 if grad.dtype == jnp.float64 else tolerance
            check_step(t, i, grad, old, new, kron=kron, method=method, tolerance=bound)
        params, state = new_params, new_state


@pytest.mark.parametrize(
    ("kron", "method", "leaves"),
    [
        (False, "decoupled", [((9, 20), "bfloat16"), ((9, 20), "float16"), ((), "float32")]),
        (False, "l2", [((4, 3, 5), "float64"), ((6,), "bfloat16")]),
        (True, "independent", [((5, 21), "float16"), ((5, 21), "float32"), ((7,), "bfloat16")]),
        (True, "palm", [((3, 3, 10, 12), "float64")]),
    ],
)
@pytest.mark.slow
def test_each_step(x64, kron, method, leaves):
    check_steps(kron, method, leaves)


@pytest.mark.slow
def test_each_back_end(backend):
    uses_tf32 = backend == "pallas" and (
        jax.default_backend() == "gpu" or jax.__version_info__ >= (0, 11, 2)
    )
    check_steps(True, "decoupled", [((33, 40), "bfloat16")], backend, 2e-3 if uses_tf32 else 2e-5)


@pytest.mark.parametrize("case", ["vector", "matrix", "matrix_l2", "matrix_clipped", "tensor"])
@pytest.mark.slow
def test_psgd_pro_follows_nvidias(case):
    with np.load(DATA / "psgd_pro_trajectories.npz") as file:
        data = {name.split("/")[1]: file[name] for name in file if name.startswith(f"{case}/")}
    tx = jax_opt.psgd_pro(
        0.01,
        0.05,
        damping_noise_scale=0,
        warmup_steps=10,
        weight_decay_method=str(data["weight_decay_method"]),
        max_update_rms=float(data["max_update_rms"]),
    )
    params, state = data["param"], tx.init(data["param"])
    for grad in data["grads"]:
        params, state = jax_opt.step(tx, grad, state, params)
    assert relative_error(params - data["param"], data["final"] - data["param"]) < 2e-3
    for axis, q in enumerate(state.preconditioners[0].factors):
        assert relative_error(q[0], data[f"Q{axis}"]) < 2e-3


@pytest.mark.slow
def test_bfloat16_follows_float32_and_float64(x64):
    def five_steps(dtype):
        tx, draw = (
            jax_opt.psgd_pro(0.01),
            functools.partial(normal, shape=(12, 8), dtype="bfloat16"),
        )
        params = draw(0).astype(dtype)
        state = skewed(tx.init(params))
        for t in range(1, 6):
            params, state = jax_opt.step(tx, draw(t).astype(dtype), state, params)
        return params, state.preconditioners[0].factors

    params, factors = five_steps("bfloat16")
    for dtype in ("float32", "float64"):
        wide_params, wide_factors = five_steps(dtype)
        assert relative_error(params, wide_params) < 2e-2
        for q, wide_q in zip(factors, wide_factors, strict=True):
            assert (q.dtype, wide_q.dtype) == (jnp.float32, dtype)
            assert relative_error(q, wide_q) < 5e-3


def test_the_damping_noise_is_standard_normal():
    z = wide(draw_noise(jnp.array([1, 2], "uint32"), [jnp.ones(300), jnp.ones(400)]).damping)
    np.testing.assert_allclose([np.mean(z**k) for k in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.08)
