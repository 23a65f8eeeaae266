"""What users of torch.optim rely on."""

import copy
import logging
import pickle

import jax
import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import torch_bridge
from tests.helpers import assert_same_bits, run_python
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_same_tensors,
    parameters,
    params_of,
    set_grads,
    snapshot,
    train,
)
from torch_bridge import SRSGD, SRAdamW
from torch_bridge._routes import devices, exchange, traced


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def test_groups_have_their_own_settings_and_can_be_added(make):
    params, alone = parameters(), parameters()
    optimizer = make([{"params": params[:1], "lr": 0.0}])
    optimizer.add_param_group({"params": params[1:], "lr": 0.5, "maximize": True})
    assert optimizer.state[params[1]]["step"] == 0
    train(optimizer, [0])
    assert_same_tensors(params[0], alone[0])
    assert ((params[1] - alone[1]) * params[1].grad > 0).all()


def test_closures_and_hooks(make):
    (param,), events = parameters([(5, 7)]), []
    optimizer = make([param])
    optimizer.register_step_pre_hook(lambda *_: events.append("pre"))
    optimizer.register_step_post_hook(lambda *_: events.append("post"))

    def closure():
        events.append("closure")
        param.sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert events == ["pre", "closure", "post"]
    assert optimizer.state[param]["step"] == 1


def test_a_parameter_without_a_gradient_waits(make):
    optimizer = train(make(params := parameters()), [0])
    weights, states = snapshot(optimizer)
    params[1].grad = None
    optimizer.step()
    new_weights, new_states = snapshot(optimizer)
    assert_same_bits((new_weights[1], new_states[1]), (weights[1], states[1]))
    assert (new_weights[0] != weights[0]).any()


def test_a_frozen_parameter_has_no_state_until_it_thaws(any_route):
    params, expected = parameters(), parameters()
    params[0].requires_grad_(False)
    optimizer = SRAdamW(params, backend=any_route)
    assert params[0] not in optimizer.state
    train(optimizer, [0])
    train(SRAdamW(expected, backend=any_route), [0])
    assert_same_tensors(params, expected)


def test_a_model_cast_after_the_optimizer_was_made():
    model = torch.nn.Linear(3, 3)
    optimizer = SRAdamW(model.parameters())
    model.to(torch.bfloat16)
    assert train(optimizer, [0]).state[model.weight]["exp_avg"].dtype == torch.bfloat16


def test_tied_weights(route):
    shared = torch.zeros(300_000)
    first, second = torch.nn.Parameter(shared), torch.nn.Parameter(shared)
    first.grad, second.grad = torch.ones_like(shared), 2 * torch.ones_like(shared)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = SRSGD([first, second, first], lr=1.0, backend=route)
    optimizer.step()
    assert (shared == -3).all()


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "sliced": lambda x: x.repeat_interleave(2, dim=-1)[..., 1::2],
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["adamw", "kron"])
def test_any_layout_gives_the_contiguous_result_in_place(route, name, layout):
    (plain,) = parameters([(8, 4, 16, 32)])
    odd = torch.nn.Parameter(LAYOUTS[layout](plain.detach()))
    where = odd.data_ptr(), odd.stride()
    set_grads([plain], 0)
    odd.grad = LAYOUTS[layout](plain.grad)
    for param in (plain, odd):
        MAKERS[name]([param], backend=route).step()
    assert_same_tensors(odd, plain)
    assert (odd.data_ptr(), odd.stride()) == where


def test_views_of_one_buffer_with_expanded_and_negated_gradients(any_route):
    buffer = torch.zeros(10, dtype=torch.float32)
    params = [torch.nn.Parameter(view) for view in (buffer[1:4], buffer[4:5])]
    params[0].grad = torch.ones(()).expand(3)
    params[1].grad = torch.tensor([2j]).conj().imag
    assert params[1].grad.is_neg()
    SRSGD(params, lr=1.0, backend=any_route).step()
    assert buffer.tolist() == [0, -1, -1, -1, 2, 0, 0, 0, 0, 0]


def test_gradients_may_be_cleared_at_once_and_autograd_sees_the_write(route):
    param = torch.nn.Parameter(torch.ones(2**21))
    stale = (param * param).sum()
    optimizer, param.grad = SRSGD([param], lr=1.0, backend=route), torch.ones_like(param)
    optimizer.step()
    param.grad.zero_()
    assert (param == 0).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_deepcopy_and_pickle(make, clone):
    optimizer = train(make(parameters()), [0])
    twin = clone(optimizer)
    assert_same_bits(snapshot(train(twin, [1])), snapshot(train(optimizer, [1])))


def test_inside_and_beside_torch_compile():
    results = []
    for compiled in (lambda f: f, lambda f: torch.compile(f, backend="aot_eager")):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
        optimizer = SRAdamW(model.parameters(), lr=0.1)
        forward, step = compiled(model), compiled(lambda optimizer=optimizer: optimizer.step())
        for _ in range(3):
            forward(torch.ones(4, dtype=torch.bfloat16)).square().sum().backward()
            step()
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, [lambda t: np.cos(t / 100), lambda t: 1 / (1 + t)]),
    lambda o: lr_scheduler.OneCycleLR(o, [0.1, 0.01], total_steps=101),
    lambda o: lr_scheduler.CyclicLR(o, 0.001, [0.1, 0.05], step_size_up=30),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 40),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)], [5]
    ),
]


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_schedulers_steer_each_group(route, schedule):
    results = []
    for cls, extra in ((torch.optim.AdamW, {}), (SRAdamW, {"backend": route})):
        results.append(params := parameters(dtype="float32"))
        optimizer = cls([{"params": params[:1], "lr": 0.02}, {"params": params[1:]}], **extra)
        scheduler = schedule(optimizer)
        for t in range(100):
            train(optimizer, [t])
            scheduler.step()
    torch.testing.assert_close(*results, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in MAKERS), ("adamw", {"backend": "xla"})]
)
def test_new_rates_compile_nothing(name, options, caplog):
    params = parameters([(3, 11)] * 2)
    optimizer = train(MAKERS[name]([{"params": [p]} for p in params], **options), [0])
    with caplog.at_level(logging.WARNING), jax.log_compiles():
        for t in range(100):
            for i, group in enumerate(optimizer.param_groups):
                group["lr"] = (0, np.float64(t / 1000), torch.tensor(0.01))[(t + i) % 3]
            optimizer.step()
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
    assert "Compiling" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trainer_may_unscale_wider_gradients_itself_and_skips_are_still_counted(dtype):
    param = torch.nn.Parameter(torch.ones(2, dtype=dtype))
    optimizer, scaler = torch_bridge.SRSGD([param], 0.5), torch.amp.GradScaler("cpu", 8)
    assert not optimizer._step_supports_amp_scaling
    for slope in (1.0, torch.inf):
        scaler.scale(param.sum() * slope).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert (param.tolist(), optimizer.param_groups[0]["skipped_steps"]) == ([0.5, 0.5], 1)


def test_grad_scaler_unscales_clips_and_skips(any_route):
    param = torch.nn.Parameter(torch.zeros(4, dtype=torch.float16))
    optimizer = SRSGD([param], lr=1.0, momentum=0.5, max_grad_norm=1.0, backend=any_route)
    scaler = torch.amp.GradScaler(param.device.type, init_scale=2048)

    def step(slope):
        optimizer.zero_grad()
        scaler.scale((param.float() * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    before = snapshot(optimizer)
    step(100.0)  # overflows fp16
    assert_same_bits(snapshot(optimizer), before)
    assert (scaler.get_scale(), optimizer.param_groups[0]["skipped_steps"]) == (1024, 1)
    step(2.0)  # a norm of 4, clipped to 1
    assert param.tolist() == [-0.5] * 4
    step(0.25)  # not clipped
    assert param.tolist() == [-1.0] * 4


def test_clipping_and_skipping_span_all_groups(make):
    params = parameters()
    optimizer = train(
        make([{"params": [p]} for p in params], skip_nonfinite=True, max_grad_norm=1.0), [0]
    )
    before = snapshot(optimizer)
    params[1].grad[0] = torch.inf
    optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_replicas_agree_whatever_torchs_seed(make):
    results = []
    for seed in (1, 2):
        generator_state = torch.manual_seed(seed).get_state()
        results.append(snapshot(train(make(parameters()), range(2))))
        assert torch.equal(torch.get_rng_state(), generator_state)
    assert_same_bits(*results)


def test_the_bits_do_not_depend_on_the_thread_count():
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(
                snapshot(train(SRAdamW(parameters([(700, 701)]), max_grad_norm=1.0), [0]))
            )
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)


def test_the_dlpack_route_never_imports_more_than_a_bucket(monkeypatch):
    sizes, to_jax = [], exchange.to_jax
    monkeypatch.setattr(exchange, "to_jax", lambda x: sizes.append(x.numel()) or to_jax(x))
    monkeypatch.setattr(traced, "_BUCKET_ELEMENTS", dict.fromkeys(traced._BUCKET_ELEMENTS, 2**16))
    train(SRAdamW(parameters([(300, 701), *[(100,)] * 300]), backend="xla"), [0])
    assert max(sizes) == 2**16
    assert len(sizes) <= 4 * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"capturable": True, "backend": "xla"}, "capturable=True is not supported with"),
        ({"differentiable": True}, "differentiable=True is not supported"),
        ({"betas": (0.9, 1.0)}, r"betas\[1\] must lie"),
        ({"lr": -1}, "lr must lie"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"state_dtype": torch.int16}, "state_dtype must be one of"),
        ({"params": [torch.ones(2, dtype=torch.int32)]}, "parameter 0 of group 0 is torch.int32"),
        (
            {"params": [("z", torch.ones(2, dtype=torch.complex64))]},
            "parameter 'z' is torch.complex64",
        ),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SRAdamW(**{"params": parameters(), **arguments})


def test_a_bad_group_is_not_added():
    optimizer = SRAdamW(parameters())
    with pytest.raises(ValueError, match="max_grad_norm applies to all groups"):
        optimizer.add_param_group({"params": parameters(), "max_grad_norm": 1.0})
    assert len(optimizer.param_groups) == 1


def test_a_sparse_gradient_stops_the_step_before_any_change(make):
    params = parameters()
    optimizer = train(make([{"params": [p]} for p in params]), [0])
    before, params[1].grad = snapshot(optimizer), params[1].grad.to_sparse()
    with pytest.raises(TypeError, match="gradient of parameter 0 of group 1 is sparse"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.slow
def test_importing_changes_no_setting():
    program = """
import os, jax, torch, torch._dynamo
before = dict(os.environ), dict(jax.config.values)
import torch_bridge
assert all(jax.config.values[name] == value for name, value in before[1].items())
print(dict(os.environ) == before[0])
"""
    assert run_python("-c", program).stdout == "True\n"


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a JAX without CUDA")
def test_the_hint_when_jax_lacks_cuda():
    with pytest.raises(RuntimeError, match=r'pip install "jax\[cuda1\d\]"'):
        devices.jax_device(torch.device("cuda", 0))


@pytest.mark.gpu
def test_cuda_streams_and_memory():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    param = torch.nn.Parameter(torch.zeros(2**25, device=device))
    optimizer, param.grad = SRSGD([param], lr=1.0), torch.zeros_like(param)
    optimizer.step()
    busy = torch.ones(8192, 8192, device=device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        for _ in range(5):
            param.grad.fill_(1).mul_((busy @ busy)[0, 0] / 8192)  # ready only after a long product
            optimizer.step()
            param.grad.zero_()
        assert (param == -5).all()
    pool = devices.jax_device(device).memory_stats()["pool_bytes"]
    assert pool < torch.cuda.get_device_properties(device).total_memory / 4
    assert params_of(optimizer)[0].device == device


def test_a_lazy_module_is_refused_with_the_cure():
    with pytest.raises(ValueError, match="parameter 0 of group 0 has no shape yet; run the model"):
        torch_bridge.SRAdamW(torch.nn.LazyLinear(2).parameters())
