"""One gloo rank: RANK COUNT FOLDER. Two ranks check, save and are killed; others resume."""

import contextlib
import datetime
import functools
import os
import signal
import sys
from unittest import mock

import optax
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.card import driver
from tests.helpers import assert_same_bits
from tests.torch_bridge.graphs import Recorder
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_same_tensors,
    parameters,
    params_of,
    set_grads,
    snapshot,
    train,
)
from torch_bridge import (
    SRSGD,
    OptaxOptimizer,
    SRAdamW,
    load_optax_state,
    step_in_backward,
    to_optax_state,
)
from torch_bridge._distributed import agreement, dtensor
from torch_bridge._gradients import backward
from torch_bridge._routes import directions, offload, selection
from torch_bridge._routes.triton import route as triton_route

TRITON = ["triton"] if driver.IS_AVAILABLE else []


def model(widths=(5, 7, 1)):
    """Its layers have 7 rows and 1 row: uneven and empty shards."""
    torch.manual_seed(0)
    layers = (torch.nn.Linear(*widths[i : i + 2], dtype=torch.bfloat16) for i in (0, 1))
    return torch.nn.Sequential(*layers)


def train_sharded(optimizer, params, steps):
    """As `train`, with the gradients cut by torch itself."""
    for t in steps:
        set_grads(plain := parameters([p.shape for p in params]), t)
        for p, source in zip(params, plain, strict=True):
            mesh = p.device_mesh
            everywhere = DTensor.from_local(source.grad, mesh, [Replicate()] * mesh.ndim)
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


def check_ddp(rank):
    for name, backend in [("adamw", "auto"), ("kron", "auto"), *(("adamw", x) for x in TRITON)]:
        replica = torch.nn.parallel.DistributedDataParallel(model(), gradient_as_bucket_view=True)
        optimizer = MAKERS[name](replica.parameters(), backend=backend)
        torch.manual_seed(rank)
        for _ in range(3):
            optimizer.zero_grad()
            replica(torch.randn(4, 5, dtype=torch.bfloat16)).square().mean().backward()
            optimizer.step()
        copies = [None, None]
        dist.all_gather_object(copies, list(replica.parameters()))
        assert_same_tensors(*copies)
        assert not torch.equal(copies[0][0], model()[0].weight)


def check_placements(mesh):
    for backend in ("cpu", "torch", "xla", *TRITON):
        layouts = [
            ((7, 5), Shard(0)),
            ((1, 5), Shard(0)),
            ((6, 301), Shard(1)),
            ((3, 5, 4), Shard(1)),
            ((4,), Replicate()),
        ]
        plain = parameters([shape for shape, _ in layouts])
        sharded = [
            torch.nn.Parameter(distribute_tensor(p.detach(), mesh, [how]))
            for p, (_, how) in zip(plain, layouts, strict=True)
        ]
        check_against_unsharded(sharded, "adamw", backend=backend)
    for name, some in [("kron", sharded), ("muon", sharded[:-1])]:
        with mock.patch.object(directions, "compute", wraps=directions.compute) as spy:
            check_against_unsharded(some, name)
        # Two steps of the plain optimizer take every tensor, and two of the sharded one only some.
        assert 2 * len(some) < sum(len(call.args[1]) for call in spy.mock_calls) < 4 * len(some)


def check_each_rank_keeps_its_share_of_the_factors(mesh):
    plain = parameters([(64, 64), (64, 128), (64,)] * 4)
    sharded = [torch.nn.Parameter(distribute_tensor(p.detach(), mesh, [Shard(0)])) for p in plain]
    ours, whole = (MAKERS["kron"](params, state_dtype="int8") for params in (sharded, plain))

    def held(optimizer):
        buffers = (x for state in optimizer.state.values() for x in state.values())
        return sum(dtensor.local(x).nbytes for x in buffers if torch.is_tensor(x))

    ours.load_state_dict(train(whole, [0]).state_dict())  # as in format 1, with whole factors
    assert held(ours) < 1.15 * held(whole) / mesh.size()
    states = to_optax_state(ours, sharded), to_optax_state(whole, plain)
    assert_same_bits(*states)
    load_optax_state(ours, sharded, states[1])
    for p, source in zip(sharded, plain, strict=True):
        p.detach().copy_(distribute_tensor(source.detach(), mesh, [Shard(0)]))
    train_sharded(ours, sharded, [1])
    assert_matches("kron", sharded, params_of(train(whole, [1])))


def check_replicas_share_the_work(rank):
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


def check_ranks_are_not_taken_for_replicas(rank):
    """After `no_sync`, each rank has gradients of its own, and must get its own directions."""

    def run(wrap):
        replica = wrap(model((5, 7, 6)))
        optimizer = MAKERS["muon"]([p for p in replica.parameters() if p.ndim == 2])
        with getattr(replica, "no_sync", contextlib.nullcontext)():
            replica(torch.full((4, 5), rank - 0.5, dtype=torch.bfloat16)).square().sum().backward()
        optimizer.step()
        return snapshot(optimizer)

    assert_same_bits(run(torch.nn.parallel.DistributedDataParallel), run(lambda plain: plain))


def check_guards(rank, mesh, backend):
    params = [
        torch.nn.Parameter(distribute_tensor(torch.zeros(2), mesh, [how]))
        for how in (Shard(0), Replicate())
    ]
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

    with pytest.raises(TypeError, match=r"placements \(Partial"):
        SRAdamW([torch.nn.Parameter(params[1].grad)])
    with pytest.raises(TypeError, match="is a DTensor, which is not supported here"):
        OptaxOptimizer(params, optax.adam)
    for use_orig_params in (False, True):
        old = FullyShardedDataParallel(
            model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        with pytest.raises(TypeError, match="fully_shard"):
            SRAdamW(old.parameters())


def check_ranks_that_disagree(rank, mesh):
    def sharded_ones():
        params = [
            torch.nn.Parameter(distribute_tensor(torch.ones(2, 2), mesh, [Shard(0)])) for _ in "ab"
        ]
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


def check_collectives_stay_on_the_meshs_device(mesh):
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
    sharded = [torch.nn.Parameter(distribute_tensor(p.detach(), mesh, [Shard(0)])) for p in plain]
    with (
        mock.patch.object(dtensor, "_reachable", reachable),
        mock.patch.object(dist, "all_reduce", refusing(dist.all_reduce)),
        mock.patch.object(DTensor, "full_tensor", refusing(DTensor.full_tensor)),
        mock.patch.object(torch.Tensor, "is_pinned", return_value=True),
    ):
        train_sharded(MAKERS["kron"](sharded, max_grad_norm=1.0), sharded, range(2))
    train(MAKERS["kron"](plain, max_grad_norm=1.0), range(2))
    assert_matches("kron", sharded, plain)


def check_a_sharded_norm_stays_on_the_device(mesh):
    params = list(fully_shard(model(), mesh=mesh).parameters())
    optimizer = SRAdamW(params, backend="triton", max_grad_norm=1.0)
    train_sharded(optimizer, params, [0])
    with Recorder().recording() as recorder:
        optimizer.step()
    assert (recorder.launches, recorder.waits) == (["halfstep_squares", "halfstep_kernel"], 0)


def check_replicas_take_one_route(rank):
    launch = triton_route.launch if rank == 0 else lambda *_, **__: None
    with (
        mock.patch.object(triton_route, "_why_unsuited", return_value=None),
        mock.patch.object(triton_route, "launch", launch),
        mock.patch.object(selection, "_opened", functools.cache(selection._opened.__wrapped__)),
        pytest.warns(RuntimeWarning, match="on rank 1, its kernel failed its check"),
    ):
        got = snapshot(train(SRAdamW(parameters()), [0]))
    assert_same_bits(got, snapshot(train(SRAdamW(parameters(), backend="cpu"), [0])))


def check_a_late_rank(rank):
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


def check_fsdp_over_tensor_parallelism():
    mesh, both = (
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor")),
        model((6, 12, 4)),
    )
    parallelize_module(both, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    params = list(fully_shard(both, mesh=mesh["data"]).parameters())
    for p in params:
        assert torch.equal(p.full_tensor()[dtensor.locate(p).box], p.to_local())
    for backend in ("auto", *TRITON):
        check_against_unsharded(params, "sgd", backend=backend)
    check_against_unsharded(params[:1], "kron")


def check_int8_and_offload(mesh):
    layouts = [((6, 1024), Shard(0)), ((6, 1024), Shard(1)), ((1601, 64), Shard(0))]
    layouts += [((1, 4096), Shard(0)), ((9, 576), Replicate())]
    variants = [{}, {"offload": True}, {"backend": "xla"}, *({"backend": x} for x in TRITON)]
    for options in variants:
        sharded = [
            torch.nn.Parameter(distribute_tensor(parameters([shape])[0].detach(), mesh, [how]))
            for shape, how in layouts
        ]
        with mock.patch.object(offload, "BUCKET_ELEMENTS", 2048):
            check_against_unsharded(sharded, "adamw", state_dtype="int8", **options)
    split = torch.nn.Parameter(distribute_tensor(torch.ones(8, 576), mesh, [Shard(1)]))
    with pytest.raises(ValueError, match="splits int8's groups of 64"):
        SRAdamW([split], state_dtype="int8")

    # A sharded checkpoint is converted shard by shard, to the bits of a whole one.
    def converted(params, take_steps):
        take_steps(old := SRAdamW(params), params, range(2))
        for state_dtype in ("int8", "float32"):
            (new := SRAdamW(params, state_dtype=state_dtype)).load_state_dict(old.state_dict())
            old = new
        return [dtensor.whole(state["exp_avg"]) for state in old.state.values()]

    plain = parameters([p.shape for p in sharded])
    expected = converted(plain, lambda optimizer, _, steps: train(optimizer, steps))
    assert_same_tensors(converted(sharded, train_sharded), expected)


def check_stepping_in_backward(rank, mesh):
    def run(early):
        sharded = model((64, 65, 3))
        for module in (*sharded, sharded):
            fully_shard(module, mesh=mesh)
        optimizer = SRAdamW(sharded.parameters(), state_dtype="int8")
        handle = early and step_in_backward(optimizer)
        for t in range(3):
            x = torch.full((2, 64), 1.0 + t + rank, dtype=torch.bfloat16)
            with handle.accumulating() if early else contextlib.nullcontext():
                sharded(-x).square().sum().backward()
            sharded(x).square().sum().backward()
            assert all((p.grad is None) == early for p in sharded.parameters())
            optimizer.step()
            optimizer.zero_grad()
        return [p.full_tensor() for p in sharded.parameters()]

    for fewest in (1, 2**16):
        with mock.patch.object(backward, "_FEWEST_ELEMENTS", fewest):
            assert_same_tensors(run(True), run(False))

    replica = torch.nn.parallel.DistributedDataParallel(model())
    handle = step_in_backward(SRAdamW(replica.parameters()))
    with pytest.raises(ValueError, match="before DistributedDataParallel has averaged"):
        replica(torch.ones(5, dtype=torch.bfloat16))
    handle.remove()


def save_or_resume(name, mesh, folder, saving):
    widths = (64, 65, 1) if name == "int8" else (5, 7, 1)
    make = functools.partial(MAKERS["adamw"], state_dtype=name) if name == "int8" else MAKERS[name]
    sharded = fully_shard(model(widths), mesh=mesh)
    params = list(sharded.parameters())
    optimizer = make(params)
    if saving:
        train_sharded(optimizer, params, range(2))
    state = dict(zip(("model", "optimizer"), get_state_dict(sharded, optimizer), strict=True))
    if saving:
        dcp.save(state, checkpoint_id=f"{folder}/{name}")
        return
    dcp.load(state, checkpoint_id=f"{folder}/{name}")
    set_state_dict(
        sharded, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train_sharded(optimizer, params, range(2, 4))
    train(make(plain := list(model(widths).parameters())), range(4))
    assert_matches(name, params, plain)
    sharded(torch.ones(2, widths[0], dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    with torch.no_grad():  # FSDP2 must gather the weights that the step wrote
        for p, source in zip(plain, params, strict=True):
            p.copy_(source.full_tensor())
        x = torch.ones(widths[0], dtype=torch.bfloat16)
        expected = torch.nn.functional.linear(torch.nn.functional.linear(x, *plain[:2]), *plain[2:])
        assert torch.equal(sharded(x), expected)


if __name__ == "__main__":
    rank, count, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    hooked_early = step_in_backward(SRAdamW((early := model()).parameters()))
    for_the_whole_run = contextlib.ExitStack()
    if TRITON:
        for_the_whole_run.enter_context(driver.plugged_in())
    dist.init_process_group("gloo", f"file://{folder}/store-{count}", rank=rank, world_size=count)
    mesh = init_device_mesh("cpu", (count,))
    with pytest.raises(ValueError, match="before DistributedDataParallel has averaged"):
        torch.nn.parallel.DistributedDataParallel(early)
    hooked_early.remove()
    if count == 2:
        check_ddp(rank)
        check_replicas_share_the_work(rank)
        check_ranks_are_not_taken_for_replicas(rank)
        check_placements(mesh)
        for backend in ("auto", *TRITON):
            check_guards(rank, mesh, backend)
        if TRITON:
            check_a_sharded_norm_stays_on_the_device(mesh)
            check_replicas_take_one_route(rank)
        check_stepping_in_backward(rank, mesh)
        check_a_late_rank(rank)
        check_ranks_that_disagree(rank, mesh)
        check_collectives_stay_on_the_meshs_device(mesh)
    if count == 4:
        check_fsdp_over_tensor_parallelism()
    if count > 1:
        check_int8_and_offload(mesh)
        check_each_rank_keeps_its_share_of_the_factors(mesh)
    for name in ("adamw", "int8", "kron"):
        save_or_resume(name, mesh, folder, saving=count == 2)
    dist.barrier()
    if count == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()
