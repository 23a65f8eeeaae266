"""Sums of many micro-batches on two ranks."""

import contextlib

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from torch_bridge import SRSGD
from torch_bridge._distributed import dtensor

COUNT = 400


def model():
    layers = [torch.nn.Linear(64, 16, bias=False, dtype=torch.bfloat16) for _ in range(2)]
    return Sum(*layers)


class Sum(torch.nn.Sequential):
    def forward(self, value):
        return sum(layer(torch.full((64,), value, dtype=torch.bfloat16)).sum() for layer in self)


def assert_steps_by(optimizer, expected):
    params = optimizer.param_groups[0]["params"]
    for param in params:
        param.detach().zero_()
    optimizer.step()
    optimizer.zero_grad()
    means = [-dtensor.whole(p).float().mean().item() for p in params]
    assert means == pytest.approx([expected] * 2, rel=0.01)


@pytest.mark.parametrize("as_view", [False, True])
def test_under_ddp(rank, as_view):
    replica = DistributedDataParallel(model(), gradient_as_bucket_view=as_view)
    optimizer = SRSGD(replica.parameters(), 1.0)
    for count in (2, COUNT, COUNT):
        for number in range(1, count + 1):
            with replica.no_sync() if number < count else contextlib.nullcontext():
                replica(1.0 + 2 * rank).backward()
        assert_steps_by(optimizer, 2 * count)


@pytest.mark.parametrize("as_view", [False, True])
def test_under_ddp_that_averages_every_micro_batch(rank, as_view):
    replica = DistributedDataParallel(model(), gradient_as_bucket_view=as_view)
    optimizer = SRSGD(replica.parameters(), 1.0)

    def accumulate(value):
        for _ in range(COUNT):
            replica(value).backward()

    accumulate(1.0)  # the average of equal sums is exact
    assert_steps_by(optimizer, COUNT)
    with pytest.raises(RuntimeError, match=r"inside model\.no_sync"):
        accumulate(1.0 + 2 * rank)


@pytest.mark.parametrize("synchronises", [True, False])
def test_under_fsdp2(rank, mesh, synchronises):
    fully_shard((sharded := model())[0], mesh=mesh)
    optimizer = SRSGD(fully_shard(sharded, mesh=mesh).parameters(), 1.0)
    for count in (2, COUNT):
        for number in range(1, count + 1):
            sharded.set_requires_gradient_sync(synchronises or number == count)
            sharded(1.0 + 2 * rank).backward()
        assert_steps_by(optimizer, 2 * count)
    assert not torch.nn.modules.module._global_forward_pre_hooks
