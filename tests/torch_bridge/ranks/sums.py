"""Sums of many micro-batches on two ranks."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from torch_bridge import SRSGD, step_in_backward
from torch_bridge._distributed import dtensor
from torch_bridge._gradients.spent import SpentGradient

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
    # Noise that repeated from pass to pass would keep the mean, and spread the elements.
    assert all(dtensor.whole(p).float().std() < 0.05 * expected for p in params)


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
    before = {x: set(x._forward_pre_hooks) for x in fully_shard(sharded, mesh=mesh).modules()}
    optimizer = SRSGD(sharded.parameters(), 1.0)
    assert not torch.nn.modules.module._global_forward_pre_hooks
    for count in (2, COUNT):
        for number in range(1, count + 1):
            sharded.set_requires_gradient_sync(synchronises or number == count)
            sharded(1.0 + 2 * rank).backward()
        assert {type(p.grad.to_local()) for p in sharded.parameters()} == {torch.Tensor}
        assert_steps_by(optimizer, 2 * count)
    assert not any(x._forward_pre_hooks.keys() - own for x, own in before.items())


class Checkpointed(torch.nn.Sequential):
    def forward(self, value):
        x = torch.full((64,), value, dtype=torch.bfloat16, requires_grad=True)
        return sum(checkpoint(layer, x, use_reentrant=True).sum() for layer in self)


def test_under_fsdp2_with_reentrant_checkpointing_and_after_an_evaluation(rank, mesh):
    params = list((sharded := fully_shard(Checkpointed(*model()), mesh=mesh)).parameters())
    with torch.no_grad():
        sharded(1.0)  # which leaves the root's weights whole
    optimizer = SRSGD(params, 1.0)
    for _ in range(COUNT):
        sharded(1.0 + 2 * rank).backward()
    assert_steps_by(optimizer, 2 * COUNT)


def test_clipping_after_each_micro_batch_is_not_taken_for_averaging(mesh):
    optimizer = SRSGD((plain := model()).parameters(), 1.0)
    for _ in range(COUNT):
        plain(1.0).backward()
        torch.nn.utils.clip_grad_value_(plain.parameters(), 8)
    assert_steps_by(optimizer, 8)


@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_under_hsdp_that_waits_with_its_all_reduce(rank, mesh, reduce_dtype):
    grid = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    optimizer = SRSGD(
        (sharded := fully_shard(model(), mesh=grid, mp_policy=policy)).parameters(), 1.0
    )
    refusal = pytest.raises(RuntimeError, match=r"reduce_dtype=torch\.float32")
    with contextlib.nullcontext() if reduce_dtype else refusal:
        for number in range(1, COUNT + 1):
            sharded.set_requires_all_reduce(number == COUNT)
            sharded(1.0 + 2 * rank).backward()
        assert_steps_by(optimizer, 2 * COUNT)


def test_under_tensor_parallelism(mesh):
    layer = parallelize_module(model()[0], mesh, ColwiseParallel())
    optimizer = SRSGD(layer.parameters(), 1.0)
    for _ in range(COUNT):
        layer(torch.ones(64, dtype=torch.bfloat16)).sum().backward()
    assert layer.weight.grad.full_tensor().float().mean().item() == pytest.approx(COUNT, rel=0.01)
    optimizer.step()


def test_a_shard_that_is_not_on_its_meshs_device_stays_what_it_is(mesh):
    """As under FSDP2's CPU offload, where the mesh is of GPUs."""
    whole = distribute_tensor(torch.zeros(4, 4), mesh, [Shard(0)])
    spent = SpentGradient(whole.to_local(), torch.ones(()), 1)
    with mock.patch.object(type(mesh), "device_type", "cuda"):
        wrapped = dtensor.with_local(whole, spent)
    assert (wrapped.device.type, type(wrapped.to_local())) == ("cpu", SpentGradient)
    assert dtensor.distribution(wrapped) == dtensor.distribution(whole)


def test_a_sharded_model_that_steps_in_backward_refuses_only_its_own_scaler(mesh):
    sharded, scaler = fully_shard(model(), mesh=mesh), torch.amp.GradScaler("cpu")
    handle = step_in_backward(optimizer := SRSGD(sharded.parameters()))
    sharded(1.0).backward()
    optimizer.step()
    assert scaler.scale(model()(1.0)).requires_grad
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.scale(sharded(1.0))
    references = [weakref.ref(x) for x in (sharded, optimizer)]
    del sharded, optimizer, handle
    gc.collect()
    assert [x() for x in references] == [None, None]
