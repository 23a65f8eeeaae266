"""The Triton route's host code: its launches, waits, graphs and streams."""

import copy

import pytest
import torch

import torch_bridge
from tests.helpers import assert_same_bits, run_python
from tests.torch_bridge.graphs import Recorder, captured_and_run, pretending_to_capture
from tests.torch_bridge.helpers import (
    CPU,
    MAKERS,
    on_both,
    parameters,
    params_of,
    set_grads,
    snapshot,
    train,
)
from torch_bridge import SRSGD, SRAdamW
from torch_bridge._routes.triton import route as triton_route


def many_groups(backend, **options):
    params = [*parameters([(9,)] * 4), *parameters([(9,)] * 2, "float32")]
    groups = [
        {"params": [p], "lr": 0.1 / (1 + i), "weight_decay": i % 2, "betas": (0.1 * i, 0.9)}
        | {"seed": i, "maximize": i == 3}
        for i, p in enumerate(params)
    ]
    optimizer = SRAdamW(groups, backend=backend, **options)
    for i, p in enumerate(params):
        optimizer.state[p]["step"] = 3 * i
    return optimizer


STEPS, NORM, COUNT = ["halfstep_kernel"] * 2, ["halfstep_squares"], ["halfstep_count"]


@pytest.mark.parametrize(
    ("options", "launches", "waits"),
    [
        ({}, STEPS, 0),
        ({"max_grad_norm": 1.0}, NORM + STEPS, 0),
        ({"max_grad_norm": 1.0, "skip_nonfinite": True}, NORM + STEPS, 1),
        ({"skip_nonfinite": True, "capturable": True}, NORM + STEPS + COUNT, 0),
    ],
    ids=["plain", "clipped", "skippable", "capturable"],
)
def test_one_launch_for_each_dtype_across_groups_and_no_wait(card, options, launches, waits):
    def run(backend):
        optimizer = many_groups(backend, **options if backend == "triton" else on_cpu)
        optimizer.param_groups[1]["lr"] = torch.tensor(0.25)
        set_grads(params_of(train(optimizer, [0])), 1)
        with Recorder().recording() as recorder:
            optimizer.step()
        if backend == "triton":
            assert (recorder.launches, recorder.waits) == (launches, waits)
        return snapshot(optimizer)

    on_cpu = {**options, "capturable": False}
    on_both(card, run)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_grad_scaler_makes_it_wait_once(card, max_grad_norm):
    (param,) = parameters([(9,)], "float16")
    optimizer = train(SRAdamW([param], backend="triton", max_grad_norm=max_grad_norm), [0])
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(8.0), torch.tensor(0.0)
    with Recorder().recording() as recorder:
        optimizer.step()
    assert (recorder.waits, optimizer.state[param]["step"]) == (1, 2)


@pytest.mark.parametrize("name", ["sgd", "adamw", "lion"])
def test_a_replay_is_a_true_step(card, name):
    rates, results = [0.01, 0.02, 0.005, 0.03, 0.04], []
    for capturable in (True, False):
        params, rate = parameters([(300,), (7,), (0,)]), torch.tensor(0.0)
        guards = {"max_grad_norm": 2.0, "skip_nonfinite": True}
        optimizer = MAKERS[name](params, backend="triton", capturable=capturable, **guards)
        optimizer.param_groups[0]["lr"], step = rate, optimizer.step
        set_grads(params, 0)
        for t in range(5):
            rate.fill_(rates[t])
            if t == 1:  # as in a captured backward pass, the gradients are new
                set_grads(params, 0)
            for p in params:
                p.grad.neg_()
            params[1].grad[0] = torch.inf if t == 3 else t
            if capturable and t == 1:
                step = captured_and_run(step)
            else:
                step()
        saved = optimizer.state_dict()
        assert (saved["state"][2]["step"], saved["param_groups"][0]["skipped_steps"]) == (4, 1)
        assert (
            type(saved["state"][0]["step"])
            is type(saved["param_groups"][0]["skipped_steps"])
            is int
        )
        assert torch.is_tensor(optimizer.state[params[0]]["step"]) == capturable
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


def test_an_empty_float64_parameter_does_not_widen_the_factor(card):
    params = [
        torch.nn.Parameter(torch.zeros(n, dtype=d))
        for n, d in [(4, torch.float32), (0, torch.float64)]
    ]
    optimizer = SRSGD(params, lr=1.0, max_grad_norm=0.25, backend="triton")
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer.grad_scale = torch.tensor(4.0)
    optimizer.step()
    assert params[0].tolist() == [-0.125] * 4


def test_a_capturable_optimizer_resumes_and_is_copied(card):
    def build(**options):
        return SRAdamW(parameters(), backend="triton", **options)

    first, resumed = train(build(capturable=True), [0]), build()
    twin = copy.deepcopy(first)
    resumed.load_state_dict(first.state_dict())
    for param, source in zip(params_of(resumed), params_of(first), strict=True):
        param.data.copy_(source)
    expected = snapshot(train(first, [1]))
    assert_same_bits([snapshot(train(each, [1])) for each in (resumed, twin)], [expected] * 2)
    assert torch_bridge.to_optax_state(first, params_of(first)).count == 2


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("name", "options", "warm", "message"),
    [
        ("adamw", {"backend": "triton"}, True, "pass capturable=True"),
        ("kron", {}, True, "step outside the graph"),
        ("adamw", {"backend": "triton", "capturable": True}, False, "as a warm-up"),
        ("adamw", {"capturable": True}, True, "only backend='triton' can be captured"),
    ],
)
def test_a_capture_that_would_be_wrong_is_refused_before_any_change(name, options, warm, message):
    optimizer = train(MAKERS[name](params := parameters(), **options), range(warm))
    set_grads(params, 1)
    before = snapshot(optimizer)
    with pretending_to_capture(), pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_a_device_that_nothing_supports_is_refused_before_any_change():
    params = [*parameters(), torch.nn.Parameter(torch.empty(3, device="meta"))]
    optimizer = SRAdamW(params)
    for p in params:
        p.grad = torch.ones_like(p)
    with pytest.raises(ValueError, match="on the meta device has no values"):
        optimizer.step()
    assert torch.equal(params[0], parameters()[0])


def test_where_triton_cannot_be_named(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs CUDA or ROCm tensors"):
        triton_route.Triton.open("triton", CPU)
    with pytest.raises(ValueError, match="backend must be one of"):
        torch_bridge.PSGDKron(parameters(), backend="triton")


@pytest.mark.slow
def test_the_interpreter_runs_it_with_no_jax_client_and_no_cpp_compiler(tmp_path):
    pytest.importorskip("triton")
    program = """
import torch, torch_bridge
param = torch.nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
param.grad = torch.ones_like(param)
options = {"weight_decay": 0, "max_grad_norm": 1.0, "state_dtype": "int8"}
torch_bridge.SRAdamW([param], lr=0.5, backend="triton", **options).step()
print(f"{param.float().mean():.3f}")
"""
    bare = {"JAX_PLATFORMS": "there_is_none", "CXX": "missing", "HALFSTEP_CACHE_DIR": tmp_path}
    assert run_python("-c", program, TRITON_INTERPRET=1, **bare).stdout == "0.500\n"


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_of_the_tensors_device_and_never_waits():
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    param = torch.nn.Parameter(torch.zeros(2**22, device=last))
    optimizer, param.grad = SRSGD([param], lr=1.0, max_grad_norm=1e9), torch.zeros_like(param)
    optimizer.step()
    busy, side = torch.ones(8192, 8192, device=last), torch.cuda.Stream(last)
    torch.cuda.synchronize(last)
    with torch.cuda.stream(side), torch.cuda.device(0):
        for _ in range(20):
            product = busy @ busy
        param.grad += product[0, 0] / 8192
        optimizer.step()
        assert not side.query()
        assert (param == -1).all()
