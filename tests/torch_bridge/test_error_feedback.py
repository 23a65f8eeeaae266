"""`error_feedback` in torch. The long runs are in JAX's tests, and both give the same bits."""

import copy
import io
import pickle

import jax
import numpy as np
import pytest
import torch

import jax_opt
import torch_bridge
from tests.helpers import assert_same_bits, normal
from tests.reference import feedback
from tests.reference.rounding import neighbours, wide
from tests.torch_bridge.graphs import captured_and_run
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_as_on_the_cpu,
    assert_same_tensors,
    parameters,
    params_of,
    set_grads,
    snapshot,
    to_numpy,
    train,
)
from torch_bridge import SRAdamW

SHAPES = (64, 64), (5, 7), (9,)
RATES = 1e-4, 0.0, 1e-6, 1e-2
SMALL = {"state_dtype": "int8", "factored": True}

each_setting = pytest.mark.parametrize("setting", ["momentum", "int8"])
each_optimizer = pytest.mark.parametrize(
    ("name", "setting"),
    [(name, "momentum") for name in ("sgd", "adamw", "muon")]
    + [(name, "int8") for name in ("sgd", "adamw", "lion", "muon", "kron")],
)


def scheduled(optimizer, steps=(0, 1, 2, 3)):
    for t in steps:
        for group in optimizer.param_groups:
            if torch.is_tensor(group["lr"]):
                group["lr"].fill_(RATES[t])
            else:
                group["lr"] = RATES[t]
        train(optimizer, [t])
    return optimizer


def weights(optimizer):
    return list(map(to_numpy, params_of(optimizer)))


def in_jax(setting, dtype="bfloat16", **options):
    params = [normal(i, shape, dtype) for i, shape in enumerate(SHAPES)]
    options |= {"weight_decay": 0.01, "error_feedback": setting}
    tx = jax_opt.sr_adamw(lambda count: jax.numpy.array(RATES)[count], **options)
    with jax.default_device(jax.devices("cpu")[0]):
        state = tx.init(params)
        for t in range(len(RATES)):
            grads = [normal([t, i, 1], x, "bfloat16").astype(dtype) for i, x in enumerate(SHAPES)]
            params, state = jax_opt.step(tx, grads, state, params)
    return params, state


@each_setting
@pytest.mark.parametrize(
    ("dtype", "options"), [("bfloat16", {}), ("float16", {"state_dtype": "int8"})], ids=str
)
def test_each_route_gives_the_bits_of_jax(any_route, setting, dtype, options):
    params = parameters(SHAPES, dtype)
    optimizer = scheduled(SRAdamW(params, error_feedback=setting, backend=any_route, **options))
    got = weights(optimizer), torch_bridge.to_optax_state(optimizer, params)
    expected = in_jax(setting, dtype, **options)
    if params[0].is_cuda:  # where one weight is rounded the other way, its momentum differs too
        got, expected = got[0], expected[0]
    assert_as_on_the_cpu(got, expected, params[0].device)


@each_setting
def test_a_state_from_jax_goes_on(setting):
    _, state = in_jax(setting, state_dtype="int8")
    optimizer = SRAdamW(params := parameters(SHAPES), error_feedback=setting, state_dtype="int8")
    torch_bridge.load_optax_state(optimizer, params, state)
    assert_same_bits(torch_bridge.to_optax_state(optimizer, params), state)


def ulps_off(make, setting):
    """From float32 weights under the same optimizer, in ulps of a weight of 0.02."""
    generator, pair = torch.Generator("cpu").manual_seed(0), []
    for dtype, its_setting in (torch.bfloat16, setting), (torch.float32, None):
        params = [torch.nn.Parameter((p.detach() / 64).to(dtype)) for p in parameters(SHAPES)]
        pair.append(make(params, error_feedback=its_setting))
    for _ in range(300):
        grads = [torch.randn(x, generator=generator, device="cpu").bfloat16() for x in SHAPES]
        for optimizer in pair:
            for group in optimizer.param_groups:
                group["lr"] = 1e-5
            params = params_of(optimizer)
            own = {g.shape: g for g in grads}
            torch.autograd.backward(params, [own[p.shape].to(p) for p in params])
            optimizer.step()
            optimizer.zero_grad()
    pairs = zip(*map(params_of, pair), strict=True)
    return [(a - b).square().mean().sqrt().item() * 2**13 for a, b in pairs]


@pytest.mark.slow
@each_optimizer
def test_errors_no_longer_add_up(one_route_a_device, name, setting):
    def make(params, **options):
        return MAKERS[name](params, state_dtype="float32", backend=one_route_a_device, **options)

    row = -1 if (name, setting) == ("muon", "momentum") else 0  # only its AdamW part can
    assert ulps_off(make, setting)[row] < 0.55 * ulps_off(make, None)[row]


@each_setting
def test_with_every_way_to_save_memory(one_route_a_device, setting):
    def make(params, **options):
        return SRAdamW(params, grad_dtype="int8", backend=one_route_a_device, **SMALL, **options)

    assert ulps_off(make, setting)[0] < 0.7 < 1 < ulps_off(make, None)[0]


@each_setting
@pytest.mark.parametrize("how", ["offload", "tensor rate", "in backward", "skipped steps"])
def test_other_ways_to_step_give_the_same_weights(one_route_a_device, setting, how):
    def make(rate=1.0, **options):
        return SRAdamW(parameters(SHAPES), rate, error_feedback=setting, **options)

    optimizer = make(
        torch.tensor(1.0) if how == "tensor rate" else 1.0,
        offload=how == "offload",
        skip_nonfinite=how == "skipped steps",
    )
    params = params_of(optimizer)
    if how == "in backward":
        torch_bridge.step_in_backward(optimizer)
    for t, rate in enumerate(RATES):
        if how == "skipped steps":
            optimizer.param_groups[0]["lr"] = 1.0
            torch.autograd.backward(params, [torch.full_like(p, np.inf) for p in params])
            optimizer.step()
            optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] * 0 + rate
        set_grads(sources := parameters(SHAPES), t)
        torch.autograd.backward(params, [p.grad for p in sources])
        optimizer.step()
        optimizer.zero_grad()
    assert_as_on_the_cpu(weights(optimizer), weights(scheduled(make())), params[0].device)


@each_setting
def test_a_cuda_graph_follows_a_rising_rate(card, setting):
    def make():
        options = {"error_feedback": setting, "capturable": True, "backend": "triton"}
        options |= {"backend": "auto"} if card.type == "cuda" else {}
        optimizer = SRAdamW(parameters(SHAPES), torch.tensor(1e-6), **options)
        return train(optimizer, [0])

    eager, graphed = make(), make()
    replay = captured_and_run(graphed.step)
    eager.step()
    for rate in RATES:
        for optimizer, step in (eager, eager.step), (graphed, replay):
            optimizer.param_groups[0]["lr"].fill_(rate)
            step()
    assert_same_bits(snapshot(graphed), snapshot(eager))


@each_optimizer
def test_a_resume_is_bit_for_bit(one_route_a_device, name, setting):
    def make(**options):
        return MAKERS[name](parameters(SHAPES), backend=one_route_a_device, **options)

    first, file = scheduled(make(error_feedback=setting), range(3)), io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    loaded = make()  # The setting comes with the checkpoint.
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for new, old in zip(params_of(loaded), params_of(first), strict=True):
        new.detach().copy_(old)
    for other in loaded, pickle.loads(pickle.dumps(first)), copy.deepcopy(first):
        assert_same_bits(
            snapshot(scheduled(other, [3])), snapshot(scheduled(make(error_feedback=setting)))
        )


def owing(setting, **options):
    """After steps so small that a momentum with errors is thousands of times its root."""
    params = parameters(SHAPES[:1])
    optimizer = SRAdamW(params, 1e-7, error_feedback=setting, **options)
    return train(optimizer, range(200))


def largest_move_at_a_high_rate(optimizer):
    (param,), optimizer.param_groups[0]["lr"] = params_of(optimizer), 0.1
    before = param.detach().clone()
    train(optimizer, [0])
    return (param - before).abs().max().item()


@pytest.mark.parametrize("options", [{}, SMALL], ids=str)
@pytest.mark.parametrize("new", [None, "momentum", "int8"])
@pytest.mark.parametrize("old", [None, "momentum", "int8"])
def test_a_checkpoint_loads_with_another_setting(old, new, options):
    optimizer = SRAdamW(parameters(SHAPES[:1]), error_feedback=new, **options)
    keys = [*optimizer.state_dict()["state"][0]]
    optimizer.load_state_dict(owing(old, **options).state_dict())
    assert sorted(optimizer.state_dict()["state"][0]) == sorted(keys)
    assert largest_move_at_a_high_rate(optimizer) < 0.35


@pytest.mark.parametrize("new", [None, "int8"])
def test_the_setting_can_change_between_steps(new):
    optimizer = owing("momentum")
    optimizer.param_groups[0]["error_feedback"] = new
    assert largest_move_at_a_high_rate(optimizer) < 0.35


@each_setting
@pytest.mark.parametrize("options", [{}, SMALL], ids=str)
def test_torchs_adamw_can_use_the_export(setting, options):
    theirs = torch.optim.AdamW(parameters(SHAPES[:1]))
    theirs.load_state_dict(owing(setting, **options).torch_state_dict())
    assert theirs.state_dict()["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert largest_move_at_a_high_rate(theirs) < 0.35


def test_while_it_is_off_a_checkpoint_has_no_word_of_it():
    saved = train(SRAdamW(parameters(), error_feedback=None), [0]).state_dict()
    assert [*saved["state"][0]] == ["step", "exp_avg", "exp_avg_sq_sqrt"]
    assert "error_feedback" not in saved["param_groups"][0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_float32_weights_go_in_and_come_out_with_8_more_bits(one_route_a_device, name, dtype):
    params = parameters(SHAPES, dtype)
    params[0].data = params[0].data.T.contiguous().T
    optimizer = MAKERS[name](params, error_feedback="int8", backend=one_route_a_device)
    masters = [torch.randn(p.shape) for p in params_of(optimizer)]
    optimizer.set_master_weights(masters)
    scheduled(optimizer, [1])  # at a rate of zero
    for param, given, got in zip(
        params_of(optimizer), masters, optimizer.master_weights(), strict=True
    ):
        low, high = neighbours(to_numpy(given), to_numpy(param).dtype)
        assert np.all(np.abs(wide(to_numpy(got)) - wide(to_numpy(given))) <= (high - low) / 512)
        byte = optimizer.state[param]["weight_error"].cpu().numpy()
        np.testing.assert_array_equal(to_numpy(got), feedback.master_weight(to_numpy(param), byte))


def test_masters_of_the_wrong_shape_change_nothing():
    optimizer = SRAdamW(params := parameters(), error_feedback="int8")
    with pytest.raises(ValueError, match=r"shape \(3, 1\) for parameter 1"):
        optimizer.set_master_weights([torch.zeros(5, 7), torch.zeros(3)])
    assert_same_tensors(params, parameters())


@pytest.mark.parametrize(
    "make",
    [
        torch_bridge.SRLion,
        torch_bridge.PSGDKron,
        torch_bridge.SRSGD,
        lambda params, **options: SRAdamW(params, betas=(0.0, 0.9), **options),
    ],
)
def test_where_the_momentum_cannot_serve_the_error_names_the_byte(make):
    with pytest.raises(ValueError, match=r"error_feedback.*'int8'"):
        make(parameters(), lr=1e-3, error_feedback="momentum")


@pytest.mark.parametrize(("setting", "more"), [("momentum", 0), ("int8", 1)])
def test_describe_counts_the_byte(setting, more):
    with torch.device("meta"):
        model = torch.nn.Linear(64, 64, dtype=torch.bfloat16)
    text = str(torch_bridge.describe(SRAdamW(model.parameters(), error_feedback=setting)))
    assert f"{8 + more}.0" in text
