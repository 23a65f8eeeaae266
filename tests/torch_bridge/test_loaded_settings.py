"""What a checkpoint may and may not change, and the norm that a step leaves for logging."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch

from tests.helpers import assert_same_bits
from tests.torch_bridge.helpers import MAKERS, parameters, params_of, snapshot, train
from torch_bridge import PSGDKron, SRAdamW, SRMuon, to_torch_state_dict

ON = {"max_grad_norm": 1.0, "skip_nonfinite": True, "factored": True, "state_dtype": "int8"}
OFF = {"max_grad_norm": None, "skip_nonfinite": False, "factored": False}


def matrix():
    return parameters([(64, 64)])


@pytest.mark.parametrize("name", OFF)
@pytest.mark.parametrize("how", ["argument", "group", "pickled"])
def test_a_setting_that_was_passed_as_off_stays_off(name, how):
    off = {name: OFF[name]}
    optimizer = (
        SRAdamW([{"params": matrix(), **off}]) if how == "group" else SRAdamW(matrix(), **off)
    )
    optimizer = pickle.loads(pickle.dumps(optimizer)) if how == "pickled" else optimizer
    optimizer.load_state_dict(train(SRAdamW(matrix(), **ON), [0]).state_dict())
    group = train(optimizer, [1]).param_groups[0]
    assert {key: group.get(key, False) for key in ON} == ON | off
    (state,) = optimizer.state.values()
    assert ("exp_avg_sq_sqrt_rows" in state) == (name != "factored")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("loads", [False, True])
@pytest.mark.parametrize(("cls", "options"), [(SRAdamW, {"factored": True}), (PSGDKron, {})])
def test_factors_of_another_dtype_are_cast_before_a_kernel_reads_them(cls, options, dtype, loads):
    cast, kept = (train(cls(matrix(), **options), [0]) for _ in range(2))
    for optimizer, back in ((cast, dtype), (kept, torch.float32)):
        (state,) = optimizer.state.values()
        for key in [key for key, x in state.items() if getattr(x, "dtype", 0) == torch.float32]:
            state[key] = state[key].to(dtype).to(back)
    if loads:
        cast.load_state_dict(copy.deepcopy(cast.state_dict()))
    assert_same_bits(*(snapshot(train(x, [1])) for x in (cast, kept)))


@pytest.mark.parametrize("name", ["sgd", "adamw", "lion"])
def test_a_saved_checkpoint_converts_for_torch(name):
    optimizer = train(MAKERS[name](matrix(), state_dtype="int8"), [0])
    got, expected = to_torch_state_dict(optimizer.state_dict()), optimizer.torch_state_dict()
    torch.testing.assert_close(got["state"], expected["state"], rtol=0, atol=0)
    assert got["param_groups"] == expected["param_groups"]
    with pytest.raises(ValueError, match="one of SRAdam"):
        to_torch_state_dict(SRMuon(matrix()).state_dict())


def test_offloaded_state_that_a_trainer_moves_stays_on_the_host():
    optimizer = train(SRAdamW(matrix(), offload=True), [0])
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    (state,) = optimizer.state.values()
    on_host = state["exp_avg"]
    state["exp_avg"] = on_card = mock.Mock(torch.Tensor, to=mock.Mock(return_value=on_host))
    on_card.to.assert_called_once_with(torch.device("cpu"))
    assert state["exp_avg"] is on_host
    assert type(optimizer.state_dict()["state"][0]) is dict


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("limit", [0.1, 1e3, math.inf])
def test_grad_norm(name, limit):
    optimizer = MAKERS[name](parameters(), max_grad_norm=limit)
    assert optimizer.grad_norm is train(MAKERS[name](parameters()), [0]).grad_norm is None
    grads = [p.grad.float() for p in params_of(train(optimizer, [0, 1]))]
    optimizer.zero_grad()
    torch.testing.assert_close(optimizer.grad_norm, torch.nn.utils.get_total_norm(grads))


def test_grad_norm_is_unscaled_and_shows_an_overflow(any_route):
    (p,) = parameters([(8, 8)], "float16")
    optimizer = SRAdamW([p], max_grad_norm=1.0, backend=any_route)
    scaler, norms = torch.amp.GradScaler(p.device.type, 1024, growth_interval=1), []
    for size in (1, 1e3):
        scaler.scale(size * p.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        norms.append(float(optimizer.grad_norm))
    assert norms == pytest.approx([8, math.inf])
