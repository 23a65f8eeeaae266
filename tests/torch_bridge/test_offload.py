"""`offload=True`. Without a GPU the same staging runs between CPU tensors."""

from unittest import mock

import pytest
import torch

from tests.helpers import assert_same_bits
from tests.torch_bridge.helpers import MAKERS, parameters, params_of, set_grads, snapshot, train
from torch_bridge import SRAdamW
from torch_bridge._routes import offload

SHAPES = [(33, 576), (7,), (0, 3), (5000,), (), (64, 64)]
BUCKET = 4096


class LateQueue:
    """Runs each copy as late as a GPU may: only once something waits for it."""

    most_under_way = 0

    def __init__(self, device):
        self.waiting, self.done = [], 0

    def copy(self, pairs, after=None):
        self.waiting.append((pairs, after))
        LateQueue.most_under_way = max(LateQueue.most_under_way, len(self.waiting) - self.done)
        return self, len(self.waiting)

    def wait(self, mark):
        queue, end = mark
        for pairs, after in queue.waiting[queue.done : end]:
            if after:
                self.wait(after)
            for target, source in pairs:
                target.copy_(source)
            queue.done += 1

    def finish(self):
        self.wait((self, len(self.waiting)))


@pytest.fixture(params=["cpu", "late", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(offload, "BUCKET_ELEMENTS", BUCKET)
    if request.param == "late":
        monkeypatch.setattr(offload, "CopyQueue", LateQueue)
    return "cuda" if request.param == "cuda" else "cpu"


def on_both(device, run):
    """Offload steps on the CPU, so even a GPU's weights must get the CPU's bits."""
    with torch.device(device):
        got = snapshot(run(offload=True))
    assert_same_bits(got, snapshot(run()))


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize(
    ("name", "dtype"), [("adamw", "bfloat16"), ("lion", "float16"), ("sgd", "float32")]
)
def test_the_bits_of_a_step_without_it(device, name, dtype, state_dtype):
    def run(**options):
        optimizer = MAKERS[name](parameters(SHAPES, dtype), state_dtype=state_dtype, **options)
        return train(optimizer, range(3))

    on_both(device, run)


def test_in_a_loop_that_changes_things(device):
    def run(**options):
        params = parameters(SHAPES)
        params[1].requires_grad_(False)
        params[5].data = params[5].data.T.contiguous().T
        optimizer = SRAdamW(params, 0.01, max_grad_norm=1.0, skip_nonfinite=True, **options)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 / (1 + t))
        for t in range(4):
            params[0].detach().mul_(-1)  # as when weights are loaded
            set_grads(params, t)
            params[1].grad, params[3].grad = None, None if t == 1 else params[3].grad
            params[0].grad[0, 0] = torch.inf if t == 2 else 1
            optimizer.step()
            schedule.step()
        return optimizer

    on_both(device, run)


def test_without_the_cpu_kernel(device):
    on_both(device, lambda **x: train(SRAdamW(parameters(SHAPES), backend="xla", **x), range(2)))


def test_buckets_are_bounded_and_overlap(monkeypatch):
    monkeypatch.setattr(offload, "BUCKET_ELEMENTS", BUCKET)
    monkeypatch.setattr(offload, "CopyQueue", LateQueue)
    monkeypatch.setattr(LateQueue, "most_under_way", 0)
    optimizer = train(SRAdamW(parameters([(40 * BUCKET,)]), offload=True), [0])
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == 3 * 2 * 2 * BUCKET
    assert LateQueue.most_under_way >= 2


def test_the_moments_are_on_the_host_wherever_the_weights_are():
    params = [torch.nn.Parameter(torch.empty(64, 64, device="meta"))]
    for state_dtype in (None, "int8"):
        (state,) = SRAdamW(params, offload=True, state_dtype=state_dtype).state.values()
        assert {x.device.type for x in state.values() if torch.is_tensor(x)} == {"cpu"}


def test_the_moments_never_travel_and_so_are_not_pinned(monkeypatch):
    """torch would round each one up to a power of two, and the system could not page it out."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    with mock.patch.object(torch, "empty_like", wraps=torch.empty_like) as allocate:
        SRAdamW(parameters(SHAPES[:1]), offload=True)
    assert [call.kwargs.get("pin_memory", False) for call in allocate.mock_calls] == [False] * 2


@pytest.mark.gpu
def test_no_state_is_on_the_gpu_even_after_a_load():
    with torch.device("cuda"):
        optimizer = SRAdamW(parameters(SHAPES[:1]), offload=True)
        optimizer.load_state_dict(train(SRAdamW(parameters(SHAPES[:1])), [0]).state_dict())
        (state,) = train(optimizer, [1]).state.values()
    assert all(x.is_cpu and not x.is_pinned() for x in state.values() if torch.is_tensor(x))


def test_it_belongs_to_the_machine_and_not_to_the_checkpoint():
    plain = train(SRAdamW(parameters()), [0])
    offloaded = SRAdamW(params_of(plain), offload=True)
    offloaded.load_state_dict(plain.state_dict())
    plain.load_state_dict(offloaded.state_dict())
    assert [x.param_groups[0]["offload"] for x in (plain, offloaded)] == [False, True]
    assert "offload" not in offloaded.torch_state_dict()["param_groups"][0]
    with pytest.raises(ValueError, match="omit capturable"):
        SRAdamW(parameters(), offload=True, capturable=True)
    with pytest.raises(TypeError, match="offload must be True or False"):
        SRAdamW(parameters(), offload="cpu")
