"""Sums of many micro-batches, with no recipe."""

import copy
import gc
import io

import pytest
import torch
from torch import nn

from tests.torch_bridge.helpers import MAKERS
from torch_bridge import SRSGD
from torch_bridge._gradients.sums import LONG


def weights(count=1, dtype=torch.bfloat16, shape=(32, 32)):
    return [nn.Parameter(torch.zeros(shape, dtype=dtype)) for _ in range(count)]


def accumulate(params, count, value=1.0):
    for _ in range(count):
        sum((p * value).sum() for p in params).backward()


def mean(tensor):
    return tensor.detach().float().mean().item()


@pytest.mark.parametrize("name", MAKERS)
def test_a_long_sum_loses_nothing_and_takes_no_more_memory(name):
    optimizer = MAKERS[name](params := weights())
    accumulate(params, 1)
    address = params[0].grad.data_ptr()
    accumulate(params, 1023)
    assert mean(params[0].grad) == pytest.approx(1024, rel=0.01)
    assert params[0].grad.data_ptr() == address
    optimizer.step()
    assert mean(params[0]) < 0


def test_on_every_route(any_route):
    optimizer = SRSGD(params := weights(), 1.0, backend=any_route)
    accumulate(params, LONG, 64.0)
    accumulate(params, 4)  # each a sixteenth of the sum's last place
    optimizer.step()
    assert mean(params[0]) == pytest.approx(-64 * LONG - 4, abs=1)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_short_sums_keep_torchs_tensors_and_bits_also_after_a_long_one(set_to_none):
    ours, plain = weights(), weights()
    optimizer = SRSGD(ours, 0.0)
    for count in (LONG - 1, 2 * LONG, LONG - 1, LONG - 1):
        for params in (ours, plain):
            accumulate(params, count, 0.3)
        is_built_in = type(ours[0].grad) is torch.Tensor and torch.equal(
            ours[0].grad, plain[0].grad
        )
        assert is_built_in == (count < LONG)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        plain[0].grad = None


def test_passes_whose_gradients_are_dropped_make_no_long_sum():
    _optimizer = SRSGD(params := weights())
    for _ in range(2 * LONG):
        params[0].grad = None
        accumulate(params, 1)
    assert type(params[0].grad) is torch.Tensor


def hooked(params):
    return sum(bool(p._post_accumulate_grad_hooks) for p in params)


def test_each_parameter_has_one_hook_which_ends_with_the_optimizer():
    optimizer = SRSGD(params := weights(20))
    accumulate(params, 2)
    optimizer.step()
    optimizer.zero_grad()
    assert [len(p._post_accumulate_grad_hooks) for p in params] == [1] * 20
    accumulate(params, 400)
    assert [mean(p.grad) for p in params] == pytest.approx([400] * 20, rel=0.01)
    del optimizer
    gc.collect()
    assert hooked(params) == 0


def test_parameters_that_take_turns_are_all_watched():
    optimizer = SRSGD(params := weights(2))
    for param in params:
        accumulate([param], 1)
        optimizer.step()
        optimizer.zero_grad()
    accumulate(params[1:], 400)
    assert mean(params[1].grad) == pytest.approx(400, rel=0.01)


def test_each_window_and_parameter_has_its_own_noise_and_a_resume_has_the_same():
    def window(optimizer):
        accumulate(params := optimizer.param_groups[0]["params"], 300)
        sums = [p.grad.clone() for p in params]
        optimizer.step()
        optimizer.zero_grad()
        return sums

    first = window(optimizer := SRSGD(weights(2), 0.0))
    (resumed := SRSGD(weights(2), 0.0)).load_state_dict(optimizer.state_dict())
    second = window(optimizer)
    assert not any(torch.equal(first[0], x) for x in (first[1], second[0]))
    assert all(map(torch.equal, window(resumed), second))


def test_a_float16_sum_still_overflows():
    _optimizer = SRSGD(params := weights(dtype=torch.float16))
    accumulate(params, 2 * LONG, 1500.0)
    assert params[0].grad.isinf().all()


def test_a_long_sum_is_used_as_any_other():
    model = nn.Linear(32, 32, bias=False, dtype=torch.bfloat16)
    optimizer, scaler = SRSGD(model.parameters(), 1.0), torch.amp.GradScaler("cpu", 1.0)
    scaler.scale(torch.ones(()))
    accumulate([model.weight], 2 * LONG)
    grad = model.weight.grad
    assert type(grad) is torch.Tensor
    for foreach in (False, True):
        assert nn.utils.clip_grad_norm_(model.parameters(), 1e9, foreach=foreach) == 2048
    nn.utils.clip_grad_value_(model.parameters(), 32)
    grad.data.mul_(0.25)
    grad[0] = 0
    assert grad.tolist()[:2] == [[0] * 32, [8] * 32]
    assert "8., 8." in repr(grad)
    torch.save(grad, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(grad))
    torch.save(copy.deepcopy(model), io.BytesIO())
    torch.autograd.grad(model.weight.sum(), model.weight)
    before = mean(model.weight)
    scaler.step(optimizer)
    assert mean(model.weight) == pytest.approx(before - 7.75, abs=0.01)
