"""Stepping in backward when gradients come from other streams, as FSDP2's do."""

import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from tests.torch_bridge.helpers import assert_same_tensors
from torch_bridge import SRSGD, step_in_backward
from torch_bridge._gradients import backward, streams


class LateStream:
    """Does its work as late as a GPU may: only once something waits for it."""

    device = "a card"

    def __init__(self):
        self.work = []

    def synchronize(self):
        while self.work:
            self.work.pop(0)()

    def wait_stream(self, other):
        other.synchronize()


@pytest.fixture
def two_late_gradients(monkeypatch):
    """Two parameters, the streams that will make their gradients, and a backward pass."""
    params = [torch.nn.Parameter(torch.zeros(3)) for _ in range(2)]
    default, *makers = (LateStream() for _ in range(3))
    current = mock.Mock(return_value=default)
    monkeypatch.setattr(torch.cuda, "current_stream", current)

    def queue_the_gradient(param):
        current.return_value = maker = makers[param is params[1]]
        grad = param.grad.fill_(torch.nan)
        maker.work.append(lambda: grad.fill_(1))

    for param in params:
        param.register_post_accumulate_grad_hook(queue_the_gradient)
    step_in_backward(SRSGD(params, lr=1.0))
    for param in params:
        param.register_post_accumulate_grad_hook(
            lambda _: current.configure_mock(return_value=default)
        )
    return params, default, sum(params).sum().backward


def test_a_step_on_the_host_waits_for_the_copy(two_late_gradients, monkeypatch):
    params, _, run_backward = two_late_gradients
    monkeypatch.setattr(streams, "_card_of", lambda _: LateStream.device)
    run_backward()
    assert torch.cat(params).tolist() == [-1] * 6


def test_a_step_on_a_card_follows_each_stream_and_keeps_its_memory(two_late_gradients, monkeypatch):
    (params, default, run_backward), readers = two_late_gradients, []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, x: readers.append(x), raising=False
    )
    run_backward()
    assert torch.cat(params).tolist() == [-1] * 6
    assert readers == [default] * 2


@pytest.mark.parametrize(("mesh", "expected"), [("cuda", torch.device("cuda")), ("cpu", None)])
def test_a_shard_on_the_host_comes_from_its_meshs_card(monkeypatch, mesh, expected):
    monkeypatch.setattr(streams.dtensor, "is_sharded", lambda _: True)
    grad = types.SimpleNamespace(is_cuda=False, device_mesh=types.SimpleNamespace(device_type=mesh))
    assert streams._card_of(grad) == expected


@pytest.fixture
def one_rank():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("offloads", [False, True], ids=["ignored_params", "offload"])
def test_under_fsdp2_on_a_gpu(monkeypatch, offloads):
    monkeypatch.setattr(backward, "_FEWEST_ELEMENTS", 3 * 2**21)

    def run(early):
        torch.manual_seed(0)
        like = {"device": "cuda", "dtype": torch.bfloat16}
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, **like) for _ in range(6)))
        ignored = set() if offloads else {layer.bias for layer in model}
        policy = CPUOffloadPolicy() if offloads else OffloadPolicy()
        for module in (*model, model):
            fully_shard(module, offload_policy=policy, ignored_params=ignored)
        optimizer = SRSGD(model.parameters(), lr=1e-3, momentum=0.9)
        if early:
            step_in_backward(optimizer)
        for _ in range(3):
            model(torch.randn(2**15, 2048, **like)).float().square().sum(1).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [streams.dtensor.local(p) for p in model.parameters()]

    assert_same_tensors(run(True), run(False))
