import pytest
import torch
from torch.distributed.tensor import (
    DTensor,
    Replicate,
    distribute_tensor,
)

from tests.card import driver
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_same_tensors,
    parameters,
    set_grads,
    train,
)

TRITON = ["triton"] if driver.IS_AVAILABLE else []
needs_triton = pytest.mark.skipif(not TRITON, reason="needs triton")


def distributed(tensor, mesh, placement):
    return torch.nn.Parameter(distribute_tensor(tensor.detach(), mesh, [placement]))


def model(widths=(5, 7, 1), bias=True):
    """Its layers have 7 rows and 1 row: uneven and empty shards."""
    torch.manual_seed(0)
    layers = (torch.nn.Linear(*widths[i : i + 2], bias, dtype=torch.bfloat16) for i in (0, 1))
    return torch.nn.Sequential(*layers)


def train_sharded(optimizer, params, steps):
    """As `train`, with the gradients cut by torch itself."""
    for t in steps:
        set_grads(plain := parameters([p.shape for p in params]), t)
        for p, source in zip(params, plain, strict=True):
            mesh = p.device_mesh
            everywhere = DTensor.from_local(
                source.grad.to(p.dtype), mesh, [Replicate()] * mesh.ndim
            )
            p.grad = everywhere.redistribute(placements=p.placements)
        optimizer.step()


def assert_matches(name, sharded, plain):
    got = [p.full_tensor() for p in sharded]
    if name in ("kron", "muon"):
        torch.testing.assert_close(got, list(plain), rtol=2**-6, atol=1e-3)
    else:
        assert_same_tensors(got, list(plain))


def check_against_unsharded(sharded, name, **options):
    plain = [torch.nn.Parameter(p.full_tensor().detach().clone()) for p in sharded]
    train_sharded(MAKERS[name](sharded, **options), sharded, range(2))
    train(MAKERS[name](plain, **options), range(2))
    assert_matches(name, sharded, plain)
