"""Four ranks, with FSDP2 over tensor parallelism."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.torch_bridge.ranks.helpers import (
    TRITON,
    check_against_unsharded,
    model,
)
from torch_bridge._distributed import dtensor


@pytest.mark.usefixtures("mesh")
def test_fsdp_over_tensor_parallelism():
    mesh, both = (
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor")),
        model((6, 12, 4)),
    )
    parallelize_module(both, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    params = list(fully_shard(both, mesh=mesh["data"]).parameters())
    for p in params:
        assert torch.equal(p.full_tensor()[dtensor.locate(p).box], p.to_local())
    # A seed that has already stepped these weights would be replaced, and not so for their copies.
    for seed, backend in enumerate(("auto", *TRITON), start=1):
        check_against_unsharded(params, "sgd", backend=backend, seed=seed)
    check_against_unsharded(params[:1], "kron")
