import copy
import pickle

import pytest
import torch
from torch.optim import swa_utils

from tests.torch_bridge.helpers import assert_same_tensors
from torch_bridge import SRSGD, cast_model, get_ema_multi_avg_fn

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [lambda t: t, lambda _: None], ids=["counted", "uncounted"])
def test_it_does_not_stall(device, dtype, count):
    average = torch.ones(64, 64, dtype=dtype, device=device)
    weight, update = 2 * average, get_ema_multi_avg_fn(0.999)
    for t in range(1000):
        update([average.T], [weight], count(t))
    assert average.float().mean().item() == pytest.approx(1.632, abs=0.003)
    assert average.float().std() < 0.06  # repeated noise would leave some at 1 and some near 2


def test_nor_if_the_function_and_the_views_are_made_anew_for_each_update():
    average, weight = torch.ones(2, 4096, dtype=torch.bfloat16), torch.full((4096,), 2.0).bfloat16()
    for _ in range(740):
        for row in average:
            get_ema_multi_avg_fn(0.999)([row.detach()], [weight], None)
    assert average.float().mean(1).tolist() == pytest.approx([1.523] * 2, abs=0.003)
    assert average.float().std() < 0.06


def test_it_resumes_and_copies_integer_buffers():
    def averaged():
        update = get_ema_multi_avg_fn(0.9)
        return swa_utils.AveragedModel(model, multi_avg_fn=update, use_buffers=True)

    def advance(*averages):
        model(torch.randn(4, 16, dtype=torch.bfloat16))
        torch.nn.init.normal_(model[0].weight)
        for each in averages:
            each.update_parameters(model)

    model = cast_model(torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16)))
    average, resumed = averaged(), averaged()
    for _ in range(3):
        advance(average)
    resumed.load_state_dict(average.state_dict())
    others = resumed, copy.deepcopy(average), pickle.loads(pickle.dumps(average))
    advance(average, *others)
    for other in others:
        assert_same_tensors(dict(other.state_dict()), dict(average.state_dict()))
    assert average.module[1].num_batches_tracked == 4


def test_in_float32_it_is_built_in():
    weights = [torch.randn(5, 7), torch.randn(3, dtype=torch.complex64)]
    ours, theirs = ([torch.ones_like(x) for x in weights] for _ in range(2))
    get_ema_multi_avg_fn(0.7)(ours, weights, 1)
    swa_utils.get_ema_multi_avg_fn(0.7)(theirs, weights, 1)
    torch.testing.assert_close(ours, theirs)


def test_its_noise_is_its_own_for_each_seed_tensor_and_user():
    def moved(seed):
        averages = [torch.ones(4096, dtype=torch.bfloat16) for _ in range(2)]
        get_ema_multi_avg_fn(1 - 2**-8, seed=seed)(averages, [2 * averages[0]] * 2, 0)
        return averages

    param = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    param.grad = -torch.ones_like(param)
    SRSGD([param], 2**-8).step()
    for other in (moved(0)[1], moved(1)[0], param):
        assert 0.45 < (moved(0)[0] == other).float().mean() < 0.55


def test_bad_calls():
    for decay in (-0.1, 1.1, "0.9"):
        with pytest.raises((TypeError, ValueError), match="decay must"):
            get_ema_multi_avg_fn(decay)
    averages = [torch.ones(2), torch.ones(3)]
    with pytest.raises(ValueError, match=r"averaged tensor 1 has shape \(3,\)"):
        get_ema_multi_avg_fn(0.5)(averages, [torch.zeros(2)] * 2, 1)
    assert (averages[0] == 1).all()
