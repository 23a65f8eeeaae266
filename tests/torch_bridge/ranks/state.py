"""Sharded state, on any number of ranks. Two ranks save checkpoints, and the others resume them."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    Replicate,
    Shard,
    distribute_tensor,
)

from tests.helpers import assert_same_bits
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_same_tensors,
    parameters,
    params_of,
    train,
)
from tests.torch_bridge.ranks.helpers import (
    TRITON,
    assert_matches,
    check_against_unsharded,
    distributed,
    model,
    train_sharded,
)
from torch_bridge import (
    SRAdamW,
    load_optax_state,
    to_optax_state,
)
from torch_bridge._distributed import dtensor
from torch_bridge._routes import offload

LAYOUTS = [
    ((6, 1024), Shard(0)),
    ((6, 1024), Shard(1)),
    ((1601, 64), Shard(0)),
    ((1, 4096), Shard(0)),
    ((9, 576), Replicate()),
]


def in_every_layout(mesh):
    return [distributed(parameters([shape])[0], mesh, how) for shape, how in LAYOUTS]


@pytest.mark.parametrize(
    "options", [{}, {"offload": True}, *({"backend": x} for x in ("xla", *TRITON))], ids=str
)
def test_int8_gives_the_bits_of_whole_tensors(mesh, options, monkeypatch):
    monkeypatch.setattr(offload, "BUCKET_ELEMENTS", 2048)
    check_against_unsharded(in_every_layout(mesh), "adamw", state_dtype="int8", **options)


def test_shards_that_split_int8s_groups_are_refused(mesh):
    with pytest.raises(ValueError, match="splits int8's groups of 64"):
        SRAdamW([distributed(torch.ones(8, 576), mesh, Shard(1))], state_dtype="int8")


def test_a_checkpoint_is_converted_shard_by_shard_to_the_bits_of_a_whole_one(mesh):
    def converted(params, take_steps):
        take_steps(old := SRAdamW(params), params, range(2))
        for state_dtype in ("int8", "float32"):
            (new := SRAdamW(params, state_dtype=state_dtype)).load_state_dict(old.state_dict())
            old = new
        return [dtensor.whole(state["exp_avg"]) for state in old.state.values()]

    sharded, plain = in_every_layout(mesh), parameters([shape for shape, _ in LAYOUTS])
    expected = converted(plain, lambda optimizer, _, steps: train(optimizer, steps))
    assert_same_tensors(converted(sharded, train_sharded), expected)


def test_each_rank_keeps_its_share_of_the_factors(mesh):
    plain = parameters([(64, 64), (64, 128), (64,)] * 4)
    sharded = [distributed(p, mesh, Shard(0)) for p in plain]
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


@pytest.mark.parametrize("name", ["adamw", "int8", "kron", "muon", "fed back", "byte"])
def test_save_or_resume(name, mesh, folder):
    saving, bias = mesh.size() == 2, name != "muon"
    widths = (64, 65, 1) if name == "int8" else (5, 7, 1)
    options = {
        "int8": {"state_dtype": "int8"},
        "fed back": {"error_feedback": "momentum"},
        "byte": {"error_feedback": "int8"},
    }
    make = MAKERS.get(name) or functools.partial(MAKERS["adamw"], **options[name])
    sharded = fully_shard(model(widths, bias), mesh=mesh)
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
    train(make(plain := list((whole := model(widths, bias)).parameters())), range(4))
    assert_matches(name, params, plain)
    sharded(torch.ones(2, widths[0], dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    with torch.no_grad():  # FSDP2 must gather the weights that the step wrote
        for p, source in zip(plain, params, strict=True):
            p.copy_(source.full_tensor())
        x = torch.ones(widths[0], dtype=torch.bfloat16)
        expected = whole(x)
        assert torch.equal(sharded(x), expected)


@pytest.mark.parametrize("name", ["adamw", "kron", "muon"])
def test_a_flattened_checkpoint_resumes_bit_for_bit(name, mesh, folder):
    def build():
        return (sharded := fully_shard(model((8, 8, 8)), mesh=mesh)), MAKERS[name](
            sharded.parameters() if name == "adamw" else sharded
        )

    flattened = {"options": StateDictOptions(flatten_optimizer_state_dict=True)}
    first, second, path = build(), build(), f"{folder}/flattened {name} {mesh.size()}"
    train_sharded(first[1], params_of(first[1]), range(2))
    dcp.save(dict(zip("mo", get_state_dict(*first, **flattened), strict=True)), checkpoint_id=path)
    state = dict(zip("mo", get_state_dict(*second, **flattened), strict=True))
    dcp.load(state, checkpoint_id=path)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"], **flattened)
    for _, optimizer in (first, second):
        train_sharded(optimizer, params_of(optimizer), range(2, 4))
    assert_same_tensors(*([p.full_tensor() for p in x.parameters()] for x, _ in (first, second)))


@pytest.mark.parametrize("name", ["kron", "muon"])
@pytest.mark.parametrize(("how", "axis"), [((0, (4, -1)), 0), ((1, (-1, 4)), 2)])
def test_experts_side_by_side_in_a_sharded_matrix(name, how, axis, mesh):
    plain = parameters([(24, 16)])
    sharded = [distributed(copy.deepcopy(plain[0]), mesh, Shard(0))]
    ours, whole = (
        MAKERS[name]([{"params": x, "unflatten": how, "stacked": axis}]) for x in (sharded, plain)
    )
    train_sharded(ours, sharded, range(2))
    assert_matches(name, sharded, params_of(train(whole, range(2))))
