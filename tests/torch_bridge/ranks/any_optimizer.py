"""`with_stochastic_rounding` and `describe` on two ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from tests.torch_bridge.helpers import assert_same_tensors, parameters, train
from tests.torch_bridge.ranks.helpers import distributed, model, train_sharded
from torch_bridge import SRAdamW, describe, stochastic_rounding, with_stochastic_rounding


def test_replicas_stay_identical(mesh, rank):
    net = DistributedDataParallel(model())
    optimizer = with_stochastic_rounding(torch.optim.NAdam(net.parameters()))
    torch.manual_seed(rank)
    for _ in range(3):
        net(torch.randn(4, 5, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
    dist.all_gather_object(replicas := [None, None], [p.detach() for p in net.parameters()])
    assert_same_tensors(*replicas)


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_shards_get_the_unsharded_bits(mesh, placement, options):
    plain = parameters([(7, 33), (1, 5)])
    sharded = [distributed(p.clone(), mesh, placement) for p in plain]
    optimizers = [
        with_stochastic_rounding(torch.optim.AdamW(x, **options)) for x in (sharded, plain)
    ]
    train_sharded(optimizers[0], sharded, range(2))
    train(optimizers[1], range(2))
    assert_same_tensors([p.full_tensor() for p in sharded], plain)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(0),
        lambda x: x.norm(dim=0),
        lambda x: x.mean(0).mul_(3),
        lambda x: x / x.norm(),
        lambda x: x.T @ x,
    ],
)
def test_sums_over_shards(mesh, function):
    whole = parameters([(64, 33)])[0].detach().abs()
    sharded = distributed(whole, mesh, Shard(0)).detach()
    with stochastic_rounding(0):
        got = function(sharded)
    torch.testing.assert_close(got.full_tensor(), function(whole), rtol=0.02, atol=0)


def test_describe_knows_of_ddps_buckets(mesh):
    net = DistributedDataParallel(model((64, 128, 1)))
    assert "will stay in its buckets" in describe(
        optimizer := SRAdamW(net.parameters(), grad_dtype="int8")
    )
    net(torch.ones(4, 64, dtype=torch.bfloat16)).sum().backward()
    assert "gradients 2.00" in describe(optimizer)
    assert "DDP's buckets hold the gradients" in describe(optimizer)
