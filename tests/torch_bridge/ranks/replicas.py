"""Two ranks that hold the same weights."""

import contextlib
import datetime
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.helpers import assert_same_bits
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_same_tensors,
    parameters,
    snapshot,
    train,
)
from tests.torch_bridge.ranks.helpers import (
    TRITON,
    model,
    needs_triton,
)
from torch_bridge import (
    SRAdamW,
    step_in_backward,
)
from torch_bridge._distributed import agreement
from torch_bridge._routes import directions, selection
from torch_bridge._routes.triton import launching
from torch_bridge._routes.triton import route as triton_route


def test_ddp_is_refused_around_weights_that_were_hooked_before_the_group_began(request):
    assert not dist.is_initialized()
    handle = step_in_backward(SRAdamW((early := model()).parameters()))
    request.getfixturevalue("mesh")
    with pytest.raises(ValueError, match="before DistributedDataParallel has averaged"):
        torch.nn.parallel.DistributedDataParallel(early)
    handle.remove()


def test_and_around_weights_that_were_hooked_after_it(mesh):
    replica = torch.nn.parallel.DistributedDataParallel(model())
    handle = step_in_backward(SRAdamW(replica.parameters()))
    with pytest.raises(ValueError, match="before DistributedDataParallel has averaged"):
        replica(torch.ones(5, dtype=torch.bfloat16))
    handle.remove()


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "auto") for name in MAKERS), *(("adamw", x) for x in TRITON)]
)
def test_ddp_replicas_stay_identical(rank, name, backend):
    replica = torch.nn.parallel.DistributedDataParallel(
        model(bias=False), gradient_as_bucket_view=True
    )
    optimizer = MAKERS[name](
        replica.parameters(), **{} if name == "optax" else {"backend": backend}
    )
    torch.manual_seed(rank)
    for _ in range(3):
        optimizer.zero_grad()
        replica(torch.randn(4, 5, dtype=torch.bfloat16)).square().mean().backward()
        optimizer.step()
    copies = [None, None]
    dist.all_gather_object(copies, list(replica.parameters()))
    assert_same_tensors(*copies)
    assert not torch.equal(copies[0][0], model(bias=False)[0].weight)


def test_replicas_share_the_work(rank):
    def run(make, **options):
        optimizer = make(parameters([(5, 7), (7, 6)]), **options)
        with mock.patch.object(directions, "compute", wraps=directions.compute) as spy:
            train(optimizer, range(2))
        return snapshot(optimizer), spy.call_count

    for name in ("kron", "muon"):
        shared, alone = run(MAKERS[name], process_group=dist.group.WORLD), run(MAKERS[name])
        assert (shared[1], alone[1]) == (2, 4)
        assert_same_bits(shared[0], alone[0])
    different = MAKERS["muon"](parameters([(5, 7 + rank)]), process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="the ranks of process_group differ"):
        train(different, [0])


def test_ranks_are_not_taken_for_replicas(rank):
    """After `no_sync`, each rank has gradients of its own, and must get its own directions."""

    def run(wrap):
        replica = wrap(model((5, 7, 6)))
        optimizer = MAKERS["muon"]([p for p in replica.parameters() if p.ndim == 2])
        with getattr(replica, "no_sync", contextlib.nullcontext)():
            replica(torch.full((4, 5), rank - 0.5, dtype=torch.bfloat16)).square().sum().backward()
        optimizer.step()
        return snapshot(optimizer)

    assert_same_bits(run(torch.nn.parallel.DistributedDataParallel), run(lambda plain: plain))


@needs_triton
def test_replicas_take_one_route(rank):
    launch = launching.launch if rank == 0 else lambda *_, **__: None
    with (
        mock.patch.object(triton_route, "_why_unsuited", return_value=None),
        mock.patch.object(launching, "launch", launch),
        mock.patch.object(selection, "_opened", functools.cache(selection._opened.__wrapped__)),
        pytest.warns(RuntimeWarning, match="on rank 1, its kernel failed its check"),
    ):
        got = snapshot(train(SRAdamW(parameters()), [0]))
    assert_same_bits(got, snapshot(train(SRAdamW(parameters(), backend="cpu"), [0])))


def test_a_late_rank(rank):
    """The first rank neither waits for ever, nor lets the other take another route."""
    if rank == 0:
        with (
            mock.patch.object(agreement, "_PATIENCE", datetime.timedelta(seconds=1)),
            pytest.warns(RuntimeWarning, match="goes on without the others"),
        ):
            assert agreement.shared_fault("late", None) is None
    dist.barrier()
    if rank == 1:
        with pytest.raises(RuntimeError, match="the other ranks are using backend='late'"):
            agreement.shared_fault("late", "it is broken")


@pytest.mark.parametrize("guard", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}])
def test_zero_refuses_guards_that_would_see_only_this_ranks_gradients(mesh, guard):
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer gives each rank only some"):
        ZeroRedundancyOptimizer(parameters(), SRAdamW, **guard)
    train(optimizer := ZeroRedundancyOptimizer(parameters(), SRAdamW), [0])
    optimizer.param_groups[0] |= guard
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        train(optimizer, [1])
