"""Whole experts on each of two ranks, and Muon's AdamW on shards."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard

from tests.torch_bridge.helpers import MAKERS, assert_same_tensors, parameters, train
from tests.torch_bridge.ranks.helpers import check_against_unsharded, distributed, train_sharded
from torch_bridge._distributed import owners

SHAPES = [(4, 32, 64), (4, 32, 64), (3, 8, 16), (1, 8, 16)]  # even, uneven and empty shards


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("name", ["muon", "kron"])
def test_each_rank_does_its_own_experts(mesh, name, state_dtype):
    sharded = [distributed(p, mesh, Shard(0)) for p in parameters(SHAPES)]
    with mock.patch.object(owners, "_swap") as exchange:
        check_against_unsharded(sharded, name, stacked=True, state_dtype=state_dtype)
    exchange.assert_not_called()


@pytest.mark.parametrize("name", ["muon", "kron"])
def test_experts_that_are_cut_go_to_an_owner(mesh, name):
    sharded = [distributed(p, mesh, Shard(1)) for p in parameters(SHAPES[2:])]
    check_against_unsharded(sharded, name, stacked=True)


def named_state(optimizer):
    """torch.distributed.checkpoint needs keys that are text."""
    saved = optimizer.state_dict()
    saved["param_groups"][0]["params"] = list(map(str, saved["state"]))
    return saved | {"state": {str(key): x for key, x in saved["state"].items()}}


def test_their_factors_resume_on_one_rank_and_on_two(mesh, folder):
    sharded = [distributed(p, mesh, Shard(0)) for p in parameters(SHAPES[2:])]
    train_sharded(first := MAKERS["kron"](sharded, stacked=True), sharded, range(2))
    dcp.save(named_state(first), checkpoint_id=f"{folder}/experts")
    again, plain = (
        copy.deepcopy(sharded),
        [torch.nn.Parameter(p.full_tensor().detach()) for p in sharded],
    )
    others = [MAKERS["kron"](x, stacked=True) for x in (again, plain)]
    for other in others:
        dcp.load(saved := named_state(other), checkpoint_id=f"{folder}/experts")
        other.load_state_dict(saved)
    train_sharded(first, sharded, [2])
    train_sharded(others[0], again, [2])
    train(others[1], [2])
    expected = [p.full_tensor() for p in sharded]
    assert_same_tensors([p.full_tensor() for p in again], expected)
    torch.testing.assert_close(plain, expected, rtol=2**-6, atol=1e-3)


def test_muon_steps_sharded_vectors_and_clips_with_them(mesh):
    sharded = [distributed(p, mesh, Shard(0)) for p in parameters([(9, 8), (9,), (1,)])]
    check_against_unsharded(sharded, "muon", max_grad_norm=1.0, adam_lr=0.1)
