"""`SRAdamW(factored=True)`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from kernels_pallas.rules.factored import KEYS
from tests.helpers import assert_same_bits
from tests.reference import factored as reference
from tests.reference.elementwise import unscale_and_clip
from tests.torch_bridge.graphs import captured_and_run
from tests.torch_bridge.helpers import (
    assert_as_on_the_cpu,
    parameters,
    params_of,
    set_grads,
    shifted,
    snapshot,
    train,
)
from tests.torch_bridge.test_packed_gradients import backward, distance
from torch_bridge import SRAdam, SRAdamW, step_in_backward
from torch_bridge._routes import traced

# A ragged matrix, a stack of experts, a convolution's kernel, a vector and a thin matrix.
SHAPES = (101, 50), (3, 20, 128), (16, 64, 3, 3), (5000,), (4, 2048)


def factored(dtype="bfloat16", shapes=SHAPES, **options):
    params = [nn.Parameter(p.to(getattr(torch, dtype))) for p in parameters(shapes)]
    return SRAdamW(params, 0.01, factored=True, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-13)])
@pytest.mark.parametrize(("backend", "at_once"), [("auto", 2**18), ("torch", 1024)])
def test_against_the_reference(dtype, tolerance, backend, at_once, monkeypatch):
    monkeypatch.setitem(traced._BUCKET_ELEMENTS, "torch on a CPU", at_once)
    params = params_of(optimizer := factored(dtype, max_grad_norm=50.0, backend=backend))
    expected = [(p.detach().double().numpy().copy(), *reference.init(p.shape)) for p in params]
    for t in range(3):
        set_grads(params, t)
        grads = unscale_and_clip([p.grad.double().numpy() for p in params], 1, 50.0)
        optimizer.step()
        pairs = zip(grads, expected, strict=True)
        expected = [reference.adamw(t, g, *x, lr=0.01, weight_decay=0.01) for g, x in pairs]
    for param, (wanted, *_) in zip(params, expected, strict=True):
        np.testing.assert_allclose(param.detach().numpy(), wanted, rtol=tolerance, atol=tolerance)


def test_it_takes_one_byte_and_small_leaves_keep_full_moments():
    optimizer = factored(shapes=[(512, 512), (5000,)], state_dtype="int8")
    matrix, vector = (optimizer.state[p] for p in params_of(optimizer))
    assert sum(x.nbytes for x in matrix.values() if torch.is_tensor(x)) / 512**2 < 1.05
    assert vector["exp_avg_sq_sqrt"].shape == (5000,)


def test_every_route_gives_the_cpu_kernels_bits(any_route):
    def run(backend):
        options = {"state_dtype": "int8", "grad_dtype": "int8", "backend": backend}
        backward(params_of(optimizer := factored(shapes=SHAPES[:3], **options)), 0)
        optimizer.step()
        return snapshot(optimizer)

    with torch.device("cpu"):
        expected = run("cpu")
    assert_as_on_the_cpu(run(any_route), expected, torch.empty(0).device)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_packed_gradient_gives_the_factors_of_its_values(backend, monkeypatch):
    monkeypatch.setitem(traced._BUCKET_ELEMENTS, "torch on a CPU", 1024)
    ours, plain = factored("float32", grad_dtype="int8", backend=backend), factored("float32")
    backward(params_of(ours), 0)
    for p, q in zip(params_of(ours), params_of(plain), strict=True):
        q.grad = p.grad.clone()
    ours.step()
    plain.step()
    assert_same_bits(snapshot(ours), snapshot(plain))


def test_rare_rows_take_bounded_steps_and_a_zero_matrix_stays_finite():
    rare, zero = (nn.Parameter(torch.zeros(100, 64)) for _ in range(2))
    optimizer, largest = SRAdamW([rare, zero], 1.0, weight_decay=0, factored=True), 0
    torch.manual_seed(0)
    for t in range(300):
        rare.grad, zero.grad = torch.zeros(2, 100, 64)
        rare.grad[t % 100] = torch.randn(64) ** 3
        before = rare.detach().clone()
        optimizer.step()
        largest = max(largest, (rare - before).abs().max().item())
    assert largest == pytest.approx(3, rel=1e-4)
    assert not zero.any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_matrices_of_many_tiles_in_any_layout_get_the_reference_factors(any_route, dtype):
    shapes = (2, 520, 272), (530, 259), (70, 80), (70, 80)
    params = params_of(optimizer := factored(dtype, shapes, backend=any_route))
    set_grads(params, 0)
    params[2].grad, params[3].grad = params[2].grad.T.contiguous().T, shifted(params[3].grad)
    params[0].grad[0, 0, :2] = torch.tensor([torch.inf, torch.nan])  # which count as zero
    optimizer.step()
    for param in params:
        squares = param.grad.nan_to_num(0, 0).double().square().cpu().numpy()
        rows, columns = (optimizer.state[param][key].double().cpu().numpy() for key in KEYS)
        wanted = 0.001 * reference.estimate(*reference.means(squares))
        np.testing.assert_allclose((rows * columns) ** 2, wanted, rtol=2e-6)


def test_a_captured_step_follows_clipping_and_skipping(card):
    def run(is_captured):
        options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "capturable": True}
        optimizer = train(factored(shapes=SHAPES[:2], backend="triton", **options), [0])
        step = captured_and_run(optimizer.step) if is_captured else optimizer.step
        if not is_captured:
            step()
        before, grad = snapshot(optimizer), params_of(optimizer)[0].grad
        grad[0, 0] = torch.inf
        step()
        assert_same_bits(snapshot(optimizer), before)
        grad[0, 0] = 99
        step()
        return snapshot(optimizer)

    assert_same_bits(run(True), run(False))


def test_a_huge_gradient_does_not_spoil_the_factors():
    (param,) = params_of(optimizer := factored(shapes=[(64, 64)]))
    set_grads([param], 0)
    param.grad[0, 0] = 1e30
    optimizer.step()
    assert all(np.isfinite(x.astype(float)).all() for x in snapshot(optimizer)[1][0].values())
    assert param.isfinite().all()


def test_offload_stepping_in_backward_and_a_resume_give_the_same_bits():
    def run(optimizer, steps):
        for step in steps:
            backward(params_of(optimizer), step)
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    expected = run(factored(state_dtype="int8"), range(2))
    assert_same_bits(run(factored(state_dtype="int8", offload=True), range(2)), expected)
    step_in_backward(optimizer := factored(state_dtype="int8"))
    run(optimizer, [0])
    resumed = SRAdamW(copy.deepcopy(params_of(optimizer)))
    resumed.load_state_dict(optimizer.state_dict())
    assert_same_bits(run(optimizer, [1]), expected)
    assert_same_bits(run(resumed, [1]), expected)


@pytest.mark.parametrize("source", ["torch", None, "int8"])
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_full_checkpoint_is_converted(source, state_dtype):
    params = parameters(SHAPES, "float32")
    full = torch.optim.AdamW(params) if source == "torch" else SRAdamW(params, state_dtype=source)
    (loaded := factored("float32", state_dtype=state_dtype)).load_state_dict(
        train(full, range(3)).state_dict()
    )
    got, wanted = (x.torch_state_dict() for x in (loaded, train(factored("float32"), range(3))))
    assert loaded.param_groups[0]["factored"]
    assert "exp_avg_sq_sqrt_rows" in loaded.state[params_of(loaded)[0]]
    for number in range(len(SHAPES)):
        for key in ("exp_avg", "exp_avg_sq"):
            assert distance(got["state"][number][key], wanted["state"][number][key]) < 0.06
    full = torch.optim.AdamW(params)
    full.load_state_dict(got)
    train(full, [3])


def test_it_can_be_switched_off_and_takes_up_writes_to_torchs_keys():
    (param,) = params_of(optimizer := train(factored("float32", [(64, 64)]), range(2)))
    optimizer.state[param]["exp_avg_sq"] = torch.full((64, 64), 1e4)
    train(optimizer, [2])
    optimizer.param_groups[0]["factored"] = False
    train(optimizer, [3])
    assert optimizer.state[param].keys() == {"step", "exp_avg", "exp_avg_sq_sqrt"}
    assert optimizer.state[param]["exp_avg_sq_sqrt"].mean() == pytest.approx(100, rel=0.01)


def test_what_cannot_be_factored_is_refused():
    with pytest.raises(ValueError, match="omit amsgrad"):
        factored(amsgrad=True)
    with pytest.raises(ValueError, match="use SRAdamW"):
        SRAdam([{"params": parameters(), "factored": True}])
    with pytest.raises(TypeError, match="factored must be True or False"):
        SRAdamW(parameters(), factored="yes")
