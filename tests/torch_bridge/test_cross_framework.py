"""torch against the NumPy reference, against JAX bit for bit, and against torch.optim."""

import inspect

import jax
import numpy as np
import optax
import pytest
import torch

import jax_opt
import torch_bridge
from tests.helpers import assert_same_bits, normal
from tests.jax_opt import test_psgd_reference as psgd
from tests.jax_opt.test_against_reference import LR, MIXED, OPTIMIZERS, moments_of, reference_for
from tests.reference.rounding import assert_rounded_from, wide
from tests.torch_bridge.helpers import (
    jax_on_torchs_device,
    parameters,
    set_grads,
    to_numpy,
    to_torch,
    train,
)
from torch_bridge._routes import traced


def torch_twin(name, params, **common):
    rule, options = OPTIMIZERS[name]
    options = dict(options)
    if rule != "sgd":
        options["betas"] = options.pop("b1", 0.9), options.pop("b2", 0.999)
    (cls,) = (name for name in torch_bridge.__all__ if name.lower() == f"sr{rule}")
    return getattr(torch_bridge, cls)(params, LR, **options, **common)


def buffers(optimizer, param):
    state = optimizer.state[param]
    return [to_numpy(x) for x in (param, *(state[key] for key in state if key != "step"))]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_elementwise_against_the_reference(any_route, name):
    with jax.enable_x64(True):
        params = [torch.nn.Parameter(to_torch(normal(i, *leaf))) for i, leaf in enumerate(MIXED)]
    optimizer = torch_twin(name, params, backend=any_route)
    for t in range(3):
        before = [buffers(optimizer, p) for p in params]
        train(optimizer, [t])
        for p, old in zip(params, before, strict=True):
            results = reference_for(name, old[0].dtype)(t, wide(to_numpy(p.grad)), *map(wide, old))
            for stored, exact in zip(buffers(optimizer, p), results, strict=True):
                slack = 1e-13 if p.dtype == torch.float64 else 1e-5 * np.abs(exact) + 5e-7
                assert_rounded_from(stored, np.asarray(exact), slack)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("kron", [True, False])
@pytest.mark.slow
def test_psgd_against_the_reference(route, kron):
    with jax.enable_x64(True):
        dtypes = ["bfloat16", "bfloat16", "float64", *(["float16"] if kron else ["float32"])]
        params = [torch.nn.Parameter(to_torch(normal(i, (9, 20), d))) for i, d in enumerate(dtypes)]
    cls = torch_bridge.PSGDKron if kron else torch_bridge.PSGDPro
    optimizer = cls(params, psgd.LR, backend=route, **psgd.options_for(kron, "l2"))

    def read(p):
        weight, momentum, *factors, lipschitz = buffers(optimizer, p)
        return weight, momentum, factors, lipschitz

    for t in range(3):
        before = list(map(read, params))
        train(optimizer, [t])
        for i, p in enumerate(params):
            tolerance = 1e-11 if p.dtype == torch.float64 else 5e-3 if p.is_cuda else 2e-5
            with jax.enable_x64(True), jax_on_torchs_device():
                psgd.check_step(
                    t,
                    i,
                    to_numpy(p.grad),
                    before[i],
                    read(p),
                    kron=kron,
                    method="l2",
                    tolerance=tolerance,
                )


def assert_same_as_jax(name, backend, leaves, **common):
    backend = "xla" if backend == "auto" else backend  # on a GPU each framework has its own choice
    if backend == "torch" and torch.get_default_device().type != "cpu":
        pytest.skip("a GPU's root and division differ between the frameworks")
    rule, options = OPTIMIZERS[name]
    in_jax = "cpu" if backend == "torch" else backend
    tx = getattr(jax_opt, f"sr_{rule}")(LR, **options, backend=in_jax, seed=3, **common)
    with jax_on_torchs_device():
        arrays = [normal(i, *leaf) for i, leaf in enumerate(leaves)]
        params = [torch.nn.Parameter(to_torch(x)) for x in arrays]
        groups = [{"params": params[:1]}, {"params": params[1:]}]
        optimizer, state = (
            torch_twin(name, groups, backend=backend, seed=3, **common),
            tx.init(arrays),
        )
        take_step = jax.jit(lambda *args: jax_opt.step(tx, *args))
        for t in range(3):
            train(optimizer, [t])
            arrays, state = take_step([to_numpy(p.grad) for p in params], state, arrays)
    for i, p in enumerate(params):
        assert_same_bits(buffers(optimizer, p), [tree[i] for tree in (arrays, *moments_of(state))])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_same_bits_as_jax(route, name, monkeypatch):
    monkeypatch.setattr(traced, "_BUCKET_ELEMENTS", dict.fromkeys(traced._BUCKET_ELEMENTS, 2**16))
    leaves = [
        ((41, 53), "bfloat16"),
        ((7,), "bfloat16"),
        ((300, 701), "bfloat16"),
        ((90_001,), "float16"),
        ((1030,), "float32"),
    ]
    assert_same_as_jax(name, route, leaves)


def test_scalars_derived_in_a_kernel_have_the_bits_of_xlas():
    random, weight = np.random.default_rng(0), normal(0, 64, scale=1e-6)
    moments = {"mu": normal(1, 64), "nu_sqrt": abs(normal(2, 64))}
    param = torch.nn.Parameter(to_torch(weight))
    param.grad, optimizer = to_torch(normal(3, 64)), torch_bridge.SRAdamW([param], 1.0)

    @jax.jit
    def in_xla(b1, b2, count, grad, weight, moments):
        tx = jax_opt.sr_adamw(1.0, b1, b2, weight_decay=0.01, backend="xla")
        state = tx.init(weight)._replace(count=count, **moments)
        return jax_opt.step(tx, grad, state, weight)[0]

    for _ in range(300):
        betas, count = 1 - 10 ** random.uniform(-6, 0, 2), int(2 ** random.uniform(0, 20)) - 1
        optimizer.param_groups[0]["betas"] = betas
        held = dict(
            zip(("exp_avg", "exp_avg_sq_sqrt"), map(to_torch, moments.values()), strict=True)
        )
        optimizer.state[param] = {"step": count, **held}
        param.detach().copy_(to_torch(weight))
        optimizer.step()
        with jax_on_torchs_device():
            assert_same_bits(to_numpy(param), in_xla(*betas, count, normal(3, 64), weight, moments))


def test_the_same_bits_as_jax_with_clipping(route):
    leaves = [((41, 53), "bfloat16")] * 3 + [((900,), "float32")]
    assert_same_as_jax("adamw", route, leaves, max_grad_norm=1.0, skip_nonfinite=True)


def test_the_same_bits_as_jax_through_pallas():
    with torch.device("cuda" if jax.default_backend() == "gpu" else "cpu"):
        assert_same_as_jax("adamw", "pallas", [((2048,), "bfloat16"), ((32, 32), "bfloat16")])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1, "maximize": True, "dampening": 0.5}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1, "maximize": True, "foreach": False}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.0, 0.9)}),
        ("AdamW", {"amsgrad": True, "betas": (0.8, 0.5), "eps": 1e-2}),
        ("AdamW", {"lr": torch.tensor(0.02)}),
    ],
    ids=str,
)
def test_float32_follows_torch_optim(any_route, name, options):
    results = []
    for cls, extra in (
        (getattr(torch.optim, name), {}),
        (getattr(torch_bridge, f"SR{name}"), {"backend": any_route}),
    ):
        results.append(params := parameters(dtype="float32"))
        optimizer = cls(params, **{"lr": 0.05, **options, **extra})
        for t in range(10):
            set_grads(params, t)
            params[1].grad = None if t % 3 == 0 else params[1].grad  # its step count waits
            optimizer.step()
    torch.testing.assert_close(*results, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("ours", "model"),
    [
        (torch_bridge.SRSGD, torch.optim.SGD),
        (torch_bridge.SRAdam, torch.optim.Adam),
        (torch_bridge.SRAdamW, torch.optim.AdamW),
        (torch_bridge.PSGDKron, jax_opt.psgd_kron),
        (torch_bridge.PSGDPro, jax_opt.psgd_pro),
    ],
)
def test_arguments_and_defaults_match(ours, model):
    ours, model = (inspect.signature(f).parameters for f in (ours, model))
    for name in model.keys() - {"learning_rate", "mask", "stacked"}:
        assert ours[name].default == model[name].default
        if model[name].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD and "params" in model:
            assert list(ours).index(name) == list(model).index(name)


@pytest.mark.parametrize(
    "make_tx",
    [
        optax.contrib.muon,
        lambda rate: optax.chain(
            optax.clip_by_global_norm(1.0), optax.add_noise(0.1, 0.5, key=0), optax.sgd(rate)
        ),
    ],
    ids=["muon", "coupled-and-keyed"],
)
@pytest.mark.slow
def test_an_optax_transformation_runs_as_in_jax(make_tx):
    params = parameters(dtype="float32")
    arrays, tx = list(map(to_numpy, params)), make_tx(0.1)
    optimizer, state = torch_bridge.OptaxOptimizer(params, make_tx, lr=0.1), tx.init(arrays)
    for t in range(3):
        train(optimizer, [t])
        arrays, state = jax_opt.step(tx, [to_numpy(p.grad) for p in params], state, arrays)
    for p, x in zip(params, arrays, strict=True):
        np.testing.assert_allclose(
            to_numpy(p), x, atol=1e-3 if jax.default_backend() == "gpu" else 1e-5
        )
