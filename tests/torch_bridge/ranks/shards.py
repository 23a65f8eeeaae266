"""Two ranks that each hold a part of every weight."""

import contextlib
from unittest import mock

import optax
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)

from tests.torch_bridge.graphs import Recorder
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_same_tensors,
    parameters,
    train,
)
from tests.torch_bridge.ranks.helpers import (
    TRITON,
    assert_matches,
    check_against_unsharded,
    distributed,
    model,
    needs_triton,
    train_sharded,
)
from torch_bridge import (
    SRSGD,
    OptaxOptimizer,
    SRAdamW,
    step_in_backward,
)
from torch_bridge._distributed import dtensor
from torch_bridge._gradients import backward
from torch_bridge._routes import directions

LAYOUTS = [
    ((7, 5), Shard(0)),
    ((1, 5), Shard(0)),
    ((6, 301), Shard(1)),
    ((3, 5, 4), Shard(1)),
    ((4, 2), Replicate()),
]


def in_every_layout(mesh):
    plain = parameters([shape for shape, _ in LAYOUTS])
    return [distributed(p, mesh, how) for p, (_, how) in zip(plain, LAYOUTS, strict=True)]


@pytest.mark.parametrize("backend", ["cpu", "torch", "xla", *TRITON])
def test_every_layout_gives_the_bits_of_whole_tensors(mesh, backend):
    check_against_unsharded(in_every_layout(mesh), "adamw", backend=backend)


@pytest.mark.parametrize(
    ("name", "setting"), [("adamw", "momentum"), ("adamw", "int8"), ("muon", "int8")]
)
def test_error_feedback_gives_the_bits_of_whole_tensors(mesh, name, setting):
    options = {"stacked": False} if name == "muon" else {}
    check_against_unsharded(in_every_layout(mesh), name, error_feedback=setting, **options)


def test_master_weights_are_those_of_whole_tensors(mesh):
    plain = parameters([shape for shape, _ in LAYOUTS])
    pair = [SRAdamW(x, error_feedback="int8") for x in (in_every_layout(mesh), plain)]
    for optimizer in pair:
        optimizer.set_master_weights(
            p.detach().float() / 3 for p in parameters([x.shape for x in plain])
        )
    sharded, whole = (optimizer.master_weights() for optimizer in pair)
    assert_same_tensors([x.full_tensor() for x in sharded], whole)


@pytest.mark.parametrize("name", ["kron", "muon"])
def test_each_rank_works_out_some_of_the_directions(mesh, name):
    with mock.patch.object(directions, "compute", wraps=directions.compute) as spy:
        check_against_unsharded(in_every_layout(mesh), name, stacked=False)
    # Two steps of the plain optimizer take every tensor, and two of the sharded one only some.
    assert 2 * len(LAYOUTS) < sum(len(call.args[1]) for call in spy.mock_calls) < 4 * len(LAYOUTS)


@pytest.mark.parametrize("backend", ["auto", *TRITON])
def test_clipping_and_skipping_see_all_ranks(rank, mesh, backend):
    params = [distributed(torch.zeros(2), mesh, how) for how in (Shard(0), Replicate())]
    optimizer = SRSGD(params, lr=1.0, max_grad_norm=1.0, skip_nonfinite=True, backend=backend)
    params[0].grad = distribute_tensor(torch.tensor([1.0, 7.0]), mesh, [Shard(0)])
    params[1].grad = DTensor.from_local(torch.full((2,), 2.5), mesh, [Partial()])
    optimizer.step()  # a norm of 10
    if rank == 1:
        params[0].grad.to_local().fill_(torch.inf)
    optimizer.step()
    torch.testing.assert_close(
        torch.cat([p.full_tensor() for p in params]), -torch.tensor([0.1, 0.7, 0.5, 0.5])
    )
    assert optimizer.param_groups[0]["skipped_steps"] == 1


def test_a_partial_weight_is_refused(mesh):
    with pytest.raises(TypeError, match=r"placements \(Partial"):
        SRAdamW([torch.nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Partial()]))])


def test_optax_refuses_shards(mesh):
    with pytest.raises(TypeError, match="is a DTensor, which is not supported here"):
        OptaxOptimizer(in_every_layout(mesh), optax.adam)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_refused(mesh, use_orig_params):
    old = FullyShardedDataParallel(
        model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    with pytest.raises(TypeError, match="fully_shard"):
        SRAdamW(old.parameters())


@needs_triton
def test_a_sharded_norm_stays_on_the_device(mesh):
    params = list(fully_shard(model(), mesh=mesh).parameters())
    optimizer = SRAdamW(params, backend="triton", max_grad_norm=1.0)
    train_sharded(optimizer, params, [0])
    with Recorder().recording() as recorder:
        optimizer.step()
    assert (recorder.launches, recorder.waits) == (["halfstep_squares", "halfstep_kernel"], 0)


def test_stepping_in_backward(rank, mesh):
    def run(early):
        sharded = model((64, 65, 3))
        for module in (*sharded, sharded):
            fully_shard(module, mesh=mesh)
        optimizer = SRAdamW(sharded.parameters(), state_dtype="int8")
        norms = []
        handle = early and step_in_backward(optimizer)
        for t in range(3):
            x = torch.full((2, 64), 1.0 + t + rank, dtype=torch.bfloat16)
            with handle.accumulating() if early else contextlib.nullcontext():
                sharded(-x).square().sum().backward()
            sharded(x).square().sum().backward()
            assert all(
                (type(p.grad.to_local()) is not torch.Tensor) == early for p in sharded.parameters()
            )
            norms.append(torch.nn.utils.clip_grad_norm_(sharded.parameters(), 1e9).full_tensor())
            optimizer.step()
            optimizer.zero_grad()
        return [*norms, *(p.full_tensor() for p in sharded.parameters())]

    for fewest in (1, 2**16):
        with mock.patch.object(backward, "_FEWEST_ELEMENTS", fewest):
            assert_same_tensors(run(True), run(False))


def test_ranks_that_differ_in_which_gradients_they_have(rank, mesh):
    def sharded_ones():
        params = [distributed(torch.ones(2, 2), mesh, Shard(0)) for _ in "ab"]
        for p in params:
            p.grad = torch.ones_like(p)
        return params

    for missing, norm in [([0], 6**0.5), ([0, 1], 2)]:
        params = sharded_ones()
        for i in missing if rank == 1 else ():
            params[i].grad = None
        SRSGD(params, lr=1.0, max_grad_norm=1.0).step()
        assert params[1].full_tensor()[0, 0].item() == pytest.approx(1 - 1 / norm)

    params = sharded_ones()
    params[1].grad = None if rank == 1 else params[1].grad
    with pytest.raises(ValueError, match="parameter 1 of group 0 has a gradient on some ranks"):
        MAKERS["kron"](params).step()
    assert all((p.full_tensor() == 1).all() for p in params)


def test_collectives_stay_on_the_meshs_device(mesh):
    """With FSDP2's CPU offload in an NCCL-only group, a collective on a shard itself would fail.
    Here a copy stands in for the move to the GPU, and the collectives refuse all else."""
    moved = []

    def reachable(mesh, tensor):
        moved.append(tensor.clone())
        return moved[-1]

    def refusing(function):
        def checked(tensor, *args, **kwargs):
            assert any(tensor is copy for copy in moved)
            return function(tensor, *args, **kwargs)

        return checked

    plain = parameters([(7, 5), (4, 3)])
    sharded = [distributed(p, mesh, Shard(0)) for p in plain]
    with (
        mock.patch.object(dtensor, "_reachable", reachable),
        mock.patch.object(dist, "all_reduce", refusing(dist.all_reduce)),
        mock.patch.object(DTensor, "full_tensor", refusing(DTensor.full_tensor)),
        mock.patch.object(torch.Tensor, "is_pinned", return_value=True),
    ):
        train_sharded(MAKERS["kron"](sharded, max_grad_norm=1.0), sharded, range(2))
    train(MAKERS["kron"](plain, max_grad_norm=1.0), range(2))
    assert_matches("kron", sharded, plain)
