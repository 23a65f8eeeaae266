"""The Triton route. Without a GPU, its real host code and kernels run in Triton's interpreter."""

import copy
import functools

import jax
import numpy as np
import pytest
import torch

import torch_bridge
from kernels_pallas.elementwise.body import Operands, Step
from kernels_pallas.elementwise.indexing import shard_gaps
from tests.helpers import assert_same_bits, bits, run_pytest, run_python
from tests.jax_opt.test_against_reference import OPTIMIZERS
from tests.kernels_pallas.test_indexing import BOXES
from tests.kernels_pallas.test_launch import ADAMW
from tests.torch_bridge.graphs import Recorder, captured_and_run, pretending_to_capture
from tests.torch_bridge.helpers import (
    MAKERS,
    needs_interpreter,
    parameters,
    params_of,
    set_grads,
    snapshot,
    to_numpy,
    train,
)
from tests.torch_bridge.test_cross_framework import torch_twin
from tests.torch_bridge.test_raw_memory import check_between_guards
from torch_bridge import SRSGD, SRAdamW, _round
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import selection, trial
from torch_bridge._routes.route import Member, StepValues, Tensors, Work
from torch_bridge._routes.triton import route as triton_route

CPU = torch.device("cpu")


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=needs_interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    with torch.device(request.param):
        yield torch.empty(0).device


def assert_as_on_the_cpu(got, expected, device):
    """Bit for bit in the interpreter. A GPU's root and division are approximate."""
    if device == CPU:
        assert_same_bits(got, expected)
        return
    for x, y in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        np.testing.assert_allclose(x.astype(float), y.astype(float), rtol=2**-6, atol=1e-5)
        assert x.itemsize > 2 or np.sum(bits(x) != bits(y)) <= 2 + 5e-3 * x.size


def on_both(device, run):
    with torch.device("cpu"):
        expected = run("cpu")
    assert_as_on_the_cpu(run("triton"), expected, device)


def shifted(x, by=1):
    """The same values, at an unaligned address."""
    return torch.cat([x.new_zeros(by), x.flatten()])[by:].view_as(x)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_bits_of_the_cpu_kernel(device, name):
    def run(backend):
        params = [
            *parameters([(1100,), (), (0, 3), (1030,)]),
            *parameters([(1025,)], "float16"),
            *parameters([(33, 32)], "float32"),
        ]
        params[3].data = shifted(params[3].data)
        optimizer = torch_twin(name, params, backend=backend, max_grad_norm=3.0, seed=2**40 + 5)
        for t in range(2):
            set_grads(params, t)
            for p in params if t else ():  # as views of DDP's buckets are
                p.grad = shifted(p.grad, 3)
            optimizer.step()
        return snapshot(optimizer)

    on_both(device, run)


def test_tensors_of_several_programs_and_special_values(device):
    def run(backend):
        params = parameters([(8192,), (5,), (2 * 8192 + 1300,)])
        optimizer = SRAdamW(params, backend=backend, weight_decay=0)
        set_grads(params, 0)
        params[1].data[0], params[1].grad[1] = -torch.inf, torch.nan
        optimizer.step()
        assert params[1][0] == -torch.inf
        assert params[1].isnan().tolist() == [False, True, False, False, False]
        return [to_numpy(p.nan_to_num()) for p in params]

    on_both(device, run)


def test_the_norm_has_the_bits_of_the_cpu_kernels(device):
    def run(backend):
        grads = [p.detach() for p in parameters([(32768 + 2100,), (0,), (9,)])]
        grads += [shifted(grads[0][:3000].half()), grads[0][:1500].float()]
        where, tensors = grads[0].device, Tensors(grads, np.array([g.data_ptr() for g in grads]))
        rows, dtype = range(len(grads)), np.dtype("float32")
        total = next(selection.routes(backend, where)).prepare_squares(rows, grads, dtype)
        return np.float32(float(total(0.3, tensors)))

    with torch.device("cpu"):
        expected = run("cpu")
    assert run("triton") == expected


@pytest.mark.parametrize(("whole", "corner", "box"), [*BOXES, ((40, 90), (3, 45), (30, 45))])
def test_a_shard_gets_the_noise_of_its_place(device, whole, corner, box):
    def run(backend):
        flat = [p.detach().abs() for p in parameters([box, (50,)] * 4)]
        origin, huge = int(np.ravel_multi_index(corner, whole)), np.prod(whole) > 2**32
        places = Place((), origin, shard_gaps(box, whole), bool(huge)), Place(())
        members = [
            Member(i, i, 0, flat[i].numel(), place, Operands(i, 2 + i, (4 + i, 6 + i)))
            for i, place in enumerate(places)
        ]
        work = Work(Step(ADAMW), flat[0].device, members[0].operands.map(lambda _: torch.bfloat16))
        numbers, seeds = np.array([[0.01, 0.1, 0.9, 0.99, 1e-8, 1]]), np.array([[1, 2]], np.uint32)
        selection.route_for(backend, work).prepare(work, members)(
            StepValues(numbers, seeds, np.array([3, 2**33]), np.zeros(2, bool)),
            Tensors(flat, np.array([x.data_ptr() for x in flat])),
        )
        return list(map(to_numpy, flat))

    on_both(device, run)
    if device == CPU:
        with torch.device("cpu"):
            assert_same_bits(run("xla"), run("cpu"))


@needs_interpreter
@pytest.mark.parametrize("layout", ["dense", "unaligned", "transposed", "strided"])
def test_between_guard_cells(layout):
    shapes = [(33, 33), (0,), (3,)]
    specs = [(shape, torch.bfloat16, layout, "unaligned", "dense") for shape in shapes]
    check_between_guards("triton", specs, "float", through_checkpoint=False, clips=True)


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
def test_one_launch_for_each_dtype_across_groups_and_no_wait(device, options, launches, waits):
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
    on_both(device, run)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_grad_scaler_makes_it_wait_once(device, max_grad_norm):
    (param,) = parameters([(9,)], "float16")
    optimizer = train(SRAdamW([param], backend="triton", max_grad_norm=max_grad_norm), [0])
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(8.0), torch.tensor(0.0)
    with Recorder().recording() as recorder:
        optimizer.step()
    assert (recorder.waits, optimizer.state[param]["step"]) == (1, 2)


@pytest.mark.parametrize("name", ["sgd", "adamw", "lion"])
def test_a_replay_is_a_true_step(device, name):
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


def test_an_empty_float64_parameter_does_not_widen_the_factor(device):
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


def test_a_capturable_optimizer_resumes_and_is_copied(device):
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


@needs_interpreter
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
    with pytest.raises(ValueError, match="runs on CPU, CUDA and ROCm tensors; move this one"):
        optimizer.step()
    assert torch.equal(params[0], parameters()[0])


def test_where_triton_cannot_be_named(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs CUDA or ROCm tensors"):
        triton_route.Triton.open("triton", CPU)
    with pytest.raises(ValueError, match="backend must be one of"):
        torch_bridge.PSGDKron(parameters(), backend="triton")


@pytest.fixture
def auto_takes_triton(monkeypatch):
    """As it does on a GPU."""
    monkeypatch.setattr(triton_route, "_why_unsuited", lambda *_: None)
    monkeypatch.setattr(selection, "_opened", functools.cache(selection._opened.__wrapped__))
    monkeypatch.setattr(_round, "_triton_on", _round._triton_on.__wrapped__)
    monkeypatch.setattr(trial, "faults", {})


@needs_interpreter
@pytest.mark.usefixtures("auto_takes_triton")
@pytest.mark.parametrize(
    ("launch", "reason"),
    [(lambda *_, **__: None, "matches the CPU in only"), (lambda *_, **__: 1 / 0, "ZeroDivision")],
)
def test_a_kernel_that_fails_its_check_is_not_used(monkeypatch, launch, reason):
    monkeypatch.setattr(triton_route, "launch", launch)
    with pytest.warns(RuntimeWarning, match=f"slower back end than 'triton'.*{reason}"):
        got = snapshot(train(SRAdamW(parameters()), [0, 1]))
    assert_same_bits(got, snapshot(train(SRAdamW(parameters(), backend="cpu"), [0, 1])))
    with pytest.raises(RuntimeError, match=f"backend='triton' cannot run.*{reason}"):
        train(SRAdamW(parameters(), backend="triton"), [0])


@pytest.mark.parametrize("given", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_stochastic_round_has_the_bits_of_the_cpu(device, given, dtype, request):
    def rounded(x):
        generator = torch.Generator().manual_seed(1)
        result = torch_bridge.stochastic_round(
            x, dtype, generator=generator, out_dtype=torch.float32
        )
        return to_numpy(result.nan_to_num(-7.0, torch.inf, -torch.inf))

    special = [torch.nan, torch.inf, -torch.inf, -0.0, 1e300, 3e-6]
    x = torch.cat([torch.randn(1100), torch.tensor(special, dtype=torch.float64)]).to(given)
    expected = rounded(x.cpu())
    request.getfixturevalue("auto_takes_triton")
    with Recorder().recording() as recorder:
        got = rounded(x)
    assert len(recorder.launches) == 2  # the trial, and the rounding
    assert_same_bits(got, expected)


@needs_interpreter
def test_it_starts_no_jax_client_and_needs_no_cpp_compiler(tmp_path):
    program = """
import torch, torch_bridge
param = torch.nn.Parameter(torch.ones(3))
param.grad = torch.ones(3)
torch_bridge.SRLion([param], lr=0.5, max_grad_norm=1.0, backend="triton").step()
print(param[0].item())
"""
    bare = {"JAX_PLATFORMS": "there_is_none", "CXX": "missing", "HALFSTEP_CACHE_DIR": tmp_path}
    assert run_python("-c", program, **bare).stdout == "0.5\n"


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


@pytest.mark.parametrize(
    "which",
    [
        "adamw-bf16",
        pytest.param("sm_ and not adamw-bf16", marks=pytest.mark.slow),
        pytest.param("gfx and not adamw-bf16", marks=pytest.mark.slow),
    ],
)
def test_it_compiles_for_each_card(which, subtests):
    run_pytest(subtests, "-k", which, "tests/torch_bridge/for_each_card.py", TRITON_INTERPRET=0)
