import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench import memory
from tests.helpers import assert_same_bits
from tests.torch_bridge.helpers import MAKERS, snapshot
from torch_bridge import SRSGD, SRAdamW, step_in_backward
from torch_bridge._gradients import backward
from torch_bridge._step.plan import Plan, PlannedStep

BF16 = torch.bfloat16


class Net(nn.Module):
    """With tied weights, and a layer that only odd passes use."""

    def __init__(self, reentrant=None, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(70, width), nn.Linear(width, 70)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.head.weight, self.reentrant = self.embed.weight, reentrant
        self.to(BF16)

    def forward(self, t):
        x = self.embed(torch.arange(5) + t)
        for block in self.blocks[: 2 + t % 2]:
            if self.reentrant is not None:
                block = functools.partial(checkpoint, block, use_reentrant=self.reentrant)
            x = block(x).tanh()
        return self.head(x).float().square().mean()


@pytest.fixture(autouse=True)
def _several_launches(monkeypatch):
    monkeypatch.setattr(backward, "_FEWEST_ELEMENTS", 5000)


def holds_memory(param):
    return type(param.grad) is torch.Tensor


def run(make, early, reentrant=None, micro_batches=1, steps=3):
    model = Net(reentrant)
    optimizer = make(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    handle = step_in_backward(optimizer) if early else None
    for t in range(steps):
        optimizer.zero_grad()
        with handle.accumulating() if early else contextlib.nullcontext():
            for micro in range(1, micro_batches):
                model(t + micro).backward()
        model(t).backward()
        if early and micro_batches == 1:
            assert not any(map(holds_memory, model.parameters()))
        optimizer.step()
        schedule.step()
    return snapshot(optimizer)


@pytest.mark.parametrize("name", ["muon", "kron"])
def test_whole_matrices_are_stepped_in_backward_too(name):
    def make(params):
        return MAKERS[name]([p for p in params if p.ndim == 2], state_dtype="int8")

    assert_same_bits(run(make, True, micro_batches=2), run(make, False, micro_batches=2))


@pytest.mark.parametrize("name", ["sgd", "adamw", "lion"])
def test_the_bits_of_an_ordinary_step(route, name):
    make = functools.partial(MAKERS[name], backend=route)
    assert_same_bits(run(make, True), run(make, False))


@pytest.mark.parametrize(
    ("options", "loop"),
    [
        ({}, {"reentrant": False}),
        ({}, {"reentrant": True}),
        ({}, {"micro_batches": 8}),
        ({"state_dtype": "int8"}, {}),
        ({"state_dtype": "int8", "offload": True}, {}),
    ],
)
def test_with_checkpointing_accumulation_and_the_other_savings(options, loop):
    make = functools.partial(MAKERS["adamw"], **options)
    assert_same_bits(run(make, True, **loop), run(make, False, **loop))


def test_few_gradients_are_alive_launches_are_few_and_plans_are_kept():
    model = nn.Sequential(*(nn.Linear(16, 16, dtype=BF16) for _ in range(100)))
    step_in_backward(optimizer := SRAdamW(model.parameters()))
    alive, launch = [], PlannedStep.run_rules

    def counting(*args):
        alive.append(sum(p.numel() for p in model.parameters() if holds_memory(p)))
        launch(*args)

    for plans in (6, 0):
        with (
            mock.patch.object(PlannedStep, "run_rules", counting),
            mock.patch.object(Plan, "__init__", autospec=True, side_effect=Plan.__init__) as spy,
        ):
            model(torch.ones(16, dtype=BF16)).sum().backward()
            optimizer.step()
        assert spy.call_count == plans
    assert len(alive) == 2 * 6
    assert max(alive) < 5000 + 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "in_backward", "most"),
    [("adamw", False, 6.15), ("adamw", True, 4.15), ("lion", True, 3.15)],
)
def test_bytes_a_parameter_at_the_peak(name, in_backward, most):
    model = memory.llama(576, 3, 2048)
    optimizer = MAKERS[name](model.parameters(), state_dtype="int8")
    assert (
        most - 0.15
        < memory.footprint(model, optimizer, in_backward)["largest gradient aside"]
        < most
    )


def test_equal_tensors_get_noise_of_their_own():
    pair = [nn.Parameter(torch.ones(8192, dtype=BF16)) for _ in range(2)]
    step_in_backward(SRSGD(pair, 2**-9))
    (pair[0].sum() + pair[1].sum()).backward()
    assert 0.45 < (pair[0] == pair[1]).float().mean() < 0.55


def test_it_takes_up_new_parameters_and_can_be_removed():
    first, second = (nn.Parameter(torch.zeros(2)) for _ in range(2))
    handle = step_in_backward(optimizer := SRSGD([first], 1.0))
    optimizer.add_param_group({"params": [second]})
    for expected in ([-1, -1], [-2, -2]):
        (first + second).sum().backward()
        assert [first[0], second[0]] == expected
        optimizer.step()
    handle.remove()
    first.sum().backward()
    assert (first[0], first.grad[0]) == (-2, 1)
    optimizer.step()
    assert first[0] == -3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda params: SRAdamW(params, max_grad_norm=1.0), "max_grad_norm needs every gradient"),
        (lambda params: SRAdamW(params, skip_nonfinite=True), "skip_nonfinite needs every"),
        (MAKERS["optax"], "must be our SGD"),
        (torch.optim.AdamW, "must be our SGD"),
    ],
)
def test_refused_when_it_is_set_up(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        step_in_backward(make(Net().parameters()))


def test_loops_that_it_cannot_serve_are_never_ignored():
    def start():
        step_in_backward(optimizer := SRAdamW((model := Net()).parameters()))
        return model, optimizer

    model, optimizer = start()
    model(0).backward()
    with pytest.raises(RuntimeError, match=r"handle\.accumulating\(\)"):
        model(0).backward()
    with pytest.raises(RuntimeError, match="too late to skip the step"):
        optimizer.zero_grad()

    model(0).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="change it before backward"):
        optimizer.step()

    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="max_grad_norm"):
        model(0).backward()
    assert_same_bits(snapshot(optimizer), before)

    (model, optimizer), scaler = start(), torch.amp.GradScaler("cpu")
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.scale(model(0)).backward()
    assert_same_bits(snapshot(optimizer), before)
    assert scaler.scale(Net()(0)).requires_grad  # another model may have a scaler


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_finds_the_true_norm_and_raises_if_it_would_have_acted(foreach):
    plain, early = Net(), Net()
    step_in_backward(optimizer := SRAdamW(early.parameters()))
    norms = []
    for model in (plain, early):
        model(0).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e9, foreach=foreach))
    assert norms[0] == norms[1] > 0
    assert early.embed.weight.grad.data.norm(2) == plain.embed.weight.grad.norm()
    with pytest.raises(RuntimeError, match=r"too late to clip.*grad_dtype"):
        nn.utils.clip_grad_norm_(early.parameters(), norms[0] / 2, foreach=foreach)
    with pytest.raises(RuntimeError, match="too late to apply"):
        nn.utils.clip_grad_value_(early.parameters(), 1.0, foreach=foreach)
    with pytest.raises(RuntimeError, match="too late to take any norm but the Euclidean"):
        nn.utils.clip_grad_norm_(early.parameters(), 1e9, torch.inf, foreach=foreach)
    assert copy.deepcopy(early).embed.weight.grad is None
    optimizer.step()
    assert all(p.grad is None for p in early.parameters())


@pytest.mark.parametrize("cls", [SRSGD, torch.optim.SGD])
@pytest.mark.parametrize("early", [False, True])
def test_a_later_optimizer_takes_the_weights_over(cls, early):
    step_in_backward(SRSGD([param := nn.Parameter(torch.zeros(2))], 100.0))
    optimizer = cls([param], 1.0)
    if early and cls is SRSGD:
        step_in_backward(optimizer)
    param.sum().backward()
    optimizer.step()
    assert param.tolist() == [-1, -1]


@pytest.mark.parametrize("starts", [(0, 64, 128), (0, 0, 32)], ids=["apart", "overlapping"])
def test_weights_that_share_a_storage(starts, monkeypatch):
    def run(early):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in starts))
        whole = torch.randn(192, 64, dtype=BF16) / 8
        parts = {f"{i}.weight": whole[start : start + 64] for i, start in enumerate(starts)}
        model.load_state_dict(parts, assign=True)
        optimizer = SRAdamW(model.parameters(), 0.1)
        if early:
            step_in_backward(optimizer)
        for _ in range(2):
            model(torch.ones(64, dtype=BF16)).square().sum().backward()
            version = whole._version
            optimizer.step()
            assert whole._version > version
            optimizer.zero_grad()
        return snapshot(optimizer)

    monkeypatch.setattr(backward, "_FEWEST_ELEMENTS", 1)
    assert_same_bits(run(True), run(False))
