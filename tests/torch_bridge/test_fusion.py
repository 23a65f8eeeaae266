"""The kernels that join the elementwise work of Muon and PSGD on a GPU."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jax_opt
from bench import _gpu_products
from tests.helpers import assert_same_bits, normal
from tests.reference import muon, psgd
from tests.torch_bridge.helpers import MAKERS, parameters, set_grads, snapshot, to_torch, train
from torch_bridge import SRMuon
from torch_bridge._routes import directions, selection
from torch_bridge._routes.torch_ops import program
from torch_bridge._routes.triton import fused, fusion, launching


@pytest.fixture
def gpu_products(monkeypatch):
    """A CPU multiplies in bfloat16, as a GPU does."""
    monkeypatch.setattr(program, "_platform", lambda _: "cuda")
    monkeypatch.setattr(program, "_program", functools.cache(program._program.__wrapped__))


def both_ways(device, function, *arrays):
    """The results with kernels, those of torch's operations, and the number of kernels."""
    inputs = [to_torch(x).to(device) if np.ndim(x) else x for x in arrays]
    run = functools.partial(program.run, lambda _, *x: function(*x), None, device, *inputs)
    with mock.patch.object(launching, "start", wraps=launching.start) as spy:
        return run(rewrite=fusion.fuse), run(), spy.call_count


CASES = {
    "broadcast and transposed": (
        lambda x, y, n: (x.mT * n + y[:, None] * x.sum(2)[:, None]).astype(jnp.bfloat16),
        [(3, 70, 80), (3, 70)],
        1,
    ),
    "two norms": (
        lambda x, n: x / jnp.sqrt(jnp.square(x / jnp.abs(x * n).max()).sum((1, 2), keepdims=True)),
        [(2, 65, 130)],
        3,
    ),
    "rows and columns": (lambda x, n: [(x * n).sum(0), jnp.abs(x).max(1)], [(70, 5000)], 2),
    "a vector and a scalar": (lambda x, n: [(x * x).sum() * n + 1, -x * n], [(4100,)], 3),
    "a leading axis": (lambda x, n: (x * n).sum((0, 2)), [(3, 5, 7)], 1),
    "behind a reshape and a slice": (
        lambda x, n: (x * n + 1).reshape(6, 20)[1:, 3:] * 2 - 1,
        [(4, 30)],
        2,
    ),
    "a lone call stays torch's": (lambda x, n: (x * n) @ x.T, [(4, 30)], 0),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_torchs_results(card, name):
    function, shapes, kernels = CASES[name]
    arrays = [normal(i, shape) for i, shape in enumerate(shapes)]
    got, expected, launched = both_ways(card, function, *arrays, np.float32(16))
    torch.testing.assert_close(
        got, expected, rtol=2**-7 if "transposed" in name else 1e-5, atol=1e-3
    )
    assert launched == kernels


def test_nan_negative_zero_and_each_rounding_are_kept(card):
    def function(x):
        rounded_twice = (x.astype(jnp.bfloat16) * 3 + 1).astype(jnp.float32) / 7
        return jnp.abs(x).max(1), -jnp.abs(x), jnp.minimum(x, 1) * 2, rounded_twice * 1

    x = np.array(normal(0, (3, 40)))
    x[0, 7], x[1] = np.nan, 0
    got, expected, _ = both_ways(card, function, x)
    torch.testing.assert_close(got, expected, rtol=5e-7, atol=0, equal_nan=True)
    assert got[1][1].signbit().all()


def test_float64_stays_with_torch(card):
    got, expected, launched = both_ways(card, lambda x: x * x + 1, np.linspace(0, 1, 9))
    assert (launched, got.dtype, got.tolist()) == (0, torch.float64, expected.tolist())


def found_directions(optimizer, steps):
    """Those of the last step, with its inputs."""
    seen, compute = [], directions.compute
    with mock.patch.object(directions, "compute", lambda *x: seen.append(compute(*x)) or seen[-1]):
        train(optimizer, steps)
    return seen[-1][0].double().cpu().numpy()


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.usefixtures("auto_takes_triton", "gpu_products")
class TestAsOnAGpu:
    @pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
    def test_muon_is_as_near_the_reference_as_torchs(self, card, scale):
        (param,), (theirs,) = (parameters([(96, 40)]) for _ in range(2))
        set_grads([param], 0)
        exact = muon.orthogonalise(param.grad.double().cpu().numpy()) * (96 / 40) ** 0.5
        theirs.detach().zero_()
        theirs.grad = param.grad.clone()
        torch.optim.Muon([theirs], 1.0).step()
        param.detach().zero_()
        param.grad *= scale
        SRMuon([param], 1.0).step()
        ours, torchs = (
            relative_error(-x.detach().double().cpu().numpy(), exact) for x in (param, theirs)
        )
        assert 1e-3 < ours < 1.2 * torchs

    def test_psgd_applies_its_factors_as_the_reference_does(self, card):
        optimizer = MAKERS["kron"](params := parameters([(200, 24)]), max_update_rms=0)
        (got,), state = found_directions(optimizer, range(2)), optimizer.state[params[0]]
        momentum, *factors = (
            state[key].double().cpu().numpy() for key in ("exp_avg", "factor_0", "factor_1")
        )
        assert 1e-3 < relative_error(got, psgd.precondition(factors, momentum)) < 6e-3


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("muon", [(64, 128)] * 2, {"state_dtype": "int8"}),
        pytest.param("kron", [(200, 24)], {}, marks=pytest.mark.slow),
        pytest.param(
            "kron", [(20, 24), (20, 24), (33,), (), (6, 5, 9, 9)], {}, marks=pytest.mark.slow
        ),
        pytest.param("muon", [(3, 48, 8)], {"stacked": True, "split": 3}, marks=pytest.mark.slow),
    ],
)
def test_steps_match_those_without_kernels(card, auto_takes_triton, name, shapes, options):
    def run(backend):
        optimizer = MAKERS[name](parameters(shapes, "float32"), backend=backend, **options)
        with jax.default_matmul_precision("highest"):
            return snapshot(train(optimizer, range(2)))

    with mock.patch.object(fused.FusedKernel, "__call__", autospec=True) as never:
        expected = run("torch")
    assert not never.called
    assert selection.route_for_directions("auto", card).rewrite
    got = run("auto")
    assert_same_bits(run("auto"), got)
    for x, y in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        np.testing.assert_allclose(
            x.astype(float), y.astype(float), 2e-4, 1 if x.itemsize == 1 else 2e-5
        )


def test_kernels_that_fail_their_check_leave_the_work_to_torch(
    card, auto_takes_triton, untried, monkeypatch
):
    monkeypatch.setitem(fused.ELEMENTWISE, torch.square, "{0} * {0} * 1.001")
    monkeypatch.setattr(program, "_program", functools.cache(program._program.__wrapped__))
    with pytest.warns(RuntimeWarning, match="slower back end than 'fused triton'"):
        assert selection.route_for_directions("auto", card).rewrite is None


def test_the_benchmarks_simulation_has_the_roundings_of_a_gpu(gpu_products):
    grad = normal(0, (48, 48), "bfloat16")

    def in_jax():
        tx = jax_opt.sr_muon(1.0, beta=0.0, nesterov=False, mu_dtype=jnp.bfloat16, backend="xla")
        zeros = jnp.zeros(grad.shape)
        return np.asarray(jax_opt.step(tx, grad, tx.init(zeros), zeros)[0])

    param = torch.nn.Parameter(torch.zeros(grad.shape))
    param.grad = to_torch(grad).float()
    SRMuon([param], 1.0, momentum=0.0, nesterov=False, state_dtype="bfloat16").step()
    with _gpu_products.gpu_products():
        simulated = in_jax()
    errors = [relative_error(x, param.detach().numpy()) for x in (simulated, in_jax())]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("kind", ["no memory", "negated"])
def test_no_kernel_reads_a_gradient_that_is_not_at_its_address(card, auto_takes_triton, kind):
    def moved(is_plain):
        optimizer = train(SRMuon(params := parameters([(8, 16)], "float32")), [0])
        (zeros,) = torch.autograd.grad(torch.sgn(params[0]).sum(), params)
        grad = zeros if kind == "no memory" else params[0].grad._neg_view()
        params[0].grad = torch.empty_like(params[0]).copy_(grad) if is_plain else grad
        optimizer.step()
        return snapshot(optimizer)

    assert_same_bits(moved(False), moved(True))
