"""Packed gradients, factored state and coded convolutions on two ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from tests.torch_bridge.helpers import MAKERS, assert_same_tensors, parameters, train
from tests.torch_bridge.ranks.helpers import (
    TRITON,
    check_against_unsharded,
    distributed,
    model,
    train_sharded,
)
from tests.torch_bridge.test_packed_gradients import distance
from torch_bridge import SRAdamW, step_in_backward
from torch_bridge._gradients.packed import PackedGradient


def micro_batches(net, rank):
    for number in range(3):
        torch.manual_seed(2 * number + rank)
        net(torch.randn(8, 64, dtype=torch.bfloat16)).square().sum().backward()


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_fsdp2_packs_its_shards(mesh, rank, name):
    ours, plain = (fully_shard(model((64, 131, 1), name != "muon"), mesh=mesh) for _ in range(2))
    optimizer = MAKERS[name](ours.parameters(), grad_dtype="int8", max_grad_norm=1.0)
    micro_batches(ours, rank)
    micro_batches(plain, rank)
    big, *small = (p.grad.to_local() for p in ours.parameters())
    assert type(big) is PackedGradient
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in small)
    assert distance(*(x[0].weight.grad.full_tensor() for x in (ours, plain))) < 0.05
    norms = [
        torch.nn.utils.clip_grad_norm_(x.parameters(), 1.0).full_tensor() for x in (ours, plain)
    ]
    assert distance(*norms) < 0.01
    assert optimizer._gradient_norm(1.0).item() == pytest.approx(1, rel=0.01)
    before = ours[0].weight.full_tensor()
    optimizer.step()
    assert ((ours[0].weight.full_tensor() - before) * plain[0].weight.grad.full_tensor()).sum() < 0


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_under_ddp_gradients_stay_in_the_buckets(rank, mesh, optimizer_first):
    def run(grad_dtype):
        net = model((64, 128, 1))
        replica = None if optimizer_first else DistributedDataParallel(net)
        _optimizer = SRAdamW(net.parameters(), grad_dtype=grad_dtype)
        micro_batches(replica or DistributedDataParallel(net), rank)
        return [p.grad for p in net.parameters()]

    assert_same_tensors(run("int8"), run(None))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_packed_gradient_can_be_reduced_by_hand(rank, mesh, is_async):
    _optimizer = SRAdamW(params := parameters([(64, 64)]), grad_dtype="int8")
    (params[0] * (1 + rank)).sum().backward()
    if work := dist.all_reduce(params[0].grad, async_op=is_async):
        work.wait()
    assert params[0].grad.float().mean().item() == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
@pytest.mark.parametrize("backend", ["cpu", "torch", *TRITON])
def test_factored_shards_take_the_unsharded_update(mesh, placement, backend):
    plain = parameters([(101, 51), (1, 70, 70), (17, 32, 3, 3)], "float32")
    sharded = [distributed(p.clone(), mesh, placement) for p in plain]
    options = {"lr": 0.01, "factored": True, "max_grad_norm": 1.0}
    train_sharded(optimizer := SRAdamW(sharded, backend=backend, **options), sharded, range(2))
    whole = train(SRAdamW(plain, **options), range(2))
    torch.testing.assert_close([p.full_tensor() for p in sharded], plain, rtol=1e-6, atol=1e-6)
    (full := SRAdamW(sharded)).load_state_dict(optimizer.torch_state_dict())
    optimizer.load_state_dict(full.state_dict())
    for p, q in zip(sharded, plain, strict=True):
        key = "exp_avg_sq_sqrt_columns"
        torch.testing.assert_close(optimizer.state[p][key], whole.state[q][key])


def test_factored_state_in_backward_under_fsdp2(mesh, rank):
    def run(is_early):
        net = fully_shard(model((64, 131, 1)), mesh=mesh)
        optimizer = SRAdamW(net.parameters(), 0.01, factored=True, state_dtype="int8")
        if is_early:
            step_in_backward(optimizer)
        net(torch.full((64,), 1.0 + rank, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
        return [p.full_tensor() for p in net.parameters()]

    assert_same_tensors(run(True), run(False))


def test_a_convolution_is_coded_by_outputs_and_no_sharding_is_refused(mesh):
    (kernel,) = parameters([(17, 64, 3, 3)])
    check_against_unsharded(
        [distributed(kernel.clone(), mesh, Shard(0))], "adamw", state_dtype="int8"
    )
    by_inputs = [distributed(kernel, mesh, Shard(1))]
    train_sharded(optimizer := SRAdamW(by_inputs, state_dtype="int8"), by_inputs, range(2))
    assert optimizer.state[by_inputs[0]]["exp_avg"].dtype == torch.bfloat16
