"""Accelerate in one process, and everything that takes two ranks."""

import math

import pytest
import torch
from accelerate import Accelerator

import torch_bridge
from tests.helpers import assert_ended_with, run_ranks
from tests.stacks.helpers import weights_of


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_an_overflow_is_reported_and_pauses_the_schedule(dtype):
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", 8)  # which it makes itself only for a GPU
    model = torch.nn.Linear(2, 2, dtype=dtype)
    optimizer = torch_bridge.SRAdamW(model.parameters(), 0.1, max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    for factor in (1.0, math.inf, 1.0):
        before = weights_of(model)
        accelerator.backward(model(torch.ones(2, dtype=dtype)).float().sum() * factor)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        assert accelerator.optimizer_step_was_skipped == (factor == math.inf)
        assert torch.equal(model.weight, before[0]) == (factor == math.inf)
    assert optimizer.param_groups[0]["lr"] == 0.025


def test_prepare_does_not_copy_the_state():
    model = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
    optimizer = torch_bridge.SRAdamW(model.parameters())
    moment = optimizer.state[model.weight]["exp_avg"]
    _, optimizer = Accelerator(cpu=True).prepare(model, optimizer)
    assert optimizer.state[model.weight]["exp_avg"] is moment


@pytest.mark.parametrize(
    "part",
    [
        "torch",
        "accelerate",
        "trainer",
        "muon",
        "quantized",
        "long_sums",
        "small_gradients",
        "fused_loss",
    ],
)
def test_two_ranks(tmp_path, part):
    assert_ended_with(0, run_ranks("tests.stacks.two_ranks", 2, tmp_path, part))


def test_deepspeed_on_two_ranks(tmp_path):
    assert_ended_with(0, run_ranks("tests.stacks.deepspeed_ranks", 2, tmp_path))
