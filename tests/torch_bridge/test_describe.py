"""`describe`."""

import re

import pytest
import torch

import torch_bridge
from bench.memory import state_bytes
from tests.torch_bridge.helpers import MAKERS, parameters, params_of, train
from torch_bridge import SRAdamW, describe

SHAPES = [(128, 64), (64,), (100, 50)]
INT8 = {"state_dtype": "int8", "grad_dtype": "int8"}


def figures(optimizer):
    """Bytes a parameter of the weights, the gradients and the state."""
    return list(map(float, re.findall(r"\d+\.\d+", describe(optimizer).splitlines()[1])))[:3]


def rows(optimizer):
    return [re.split(r"  +", line) for line in describe(optimizer).splitlines()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((x, {}) for x in MAKERS),
        ("adamw", INT8),
        ("adamw", {"factored": True, **INT8}),
        ("muon", INT8),
        ("kron", INT8),
    ],
    ids=str,
)
def test_its_bytes_are_those_that_are_allocated(name, options):
    before = figures(optimizer := MAKERS[name](params := parameters(SHAPES), **options))
    sum(param.sum() for param in params).backward()
    packed = (getattr(p.grad, "packed", None) for p in params)
    gradients = sum(
        x.codes.nbytes + x.scales.nbytes if x else p.nbytes
        for x, p in zip(packed, params, strict=True)
    )
    optimizer.step()
    size = sum(param.numel() for param in params)
    assert (
        before
        == figures(optimizer)
        == pytest.approx([2, gradients / size, state_bytes(optimizer) / size], abs=0.006)
    )


@pytest.mark.parametrize("name", ["adamw", "muon", "kron"])
def test_a_model_without_memory_has_the_same_figures(name):
    planned = [torch.nn.Parameter(param.to("meta")) for param in parameters(SHAPES)]
    assert figures(MAKERS[name](planned, **INT8)) == figures(
        MAKERS[name](parameters(SHAPES), **INT8)
    )


def test_it_says_what_a_setting_did_not_reach():
    params = [*parameters(SHAPES), *parameters([(64, 64)], "float32")]
    unreached = {
        x[2].split(":")[0]: x[:2]
        for x in rows(SRAdamW(params, factored=True, **INT8))
        if len(x) == 3
    }
    assert unreached == {
        "not reached by": ["tensors", "parameters"],
        "grad_dtype='int8'": ["2", "5,064"],
        "state_dtype='int8'": ["2", "5,064"],
        "factored=True": ["1", "64"],
        "stochastic rounding": ["1", "4,096"],
    }
    assert "not reached" not in describe(SRAdamW(params[:1], factored=True, **INT8))


def test_it_shows_each_groups_role_algorithm_formats_and_route(route):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 64), torch.nn.Linear(64, 64)).bfloat16()
    optimizer = torch_bridge.SRMuon(model, state_dtype="int8", backend=route)
    route = "triton" if route == "auto" else route
    assert rows(optimizer)[4:7] == [
        ["0 matrices", "1", "4,096", "Muon", "bfloat16", "bfloat16", "int8", route],
        ["1 embeddings", "1", "576", "AdamW", "bfloat16", "bfloat16", "bfloat16", route],
        ["2 vectors", "1", "64", "AdamW", "bfloat16", "bfloat16", "bfloat16", route],
    ]


def test_stepping_in_backward_holds_no_gradients():
    torch_bridge.step_in_backward(optimizer := SRAdamW(parameters(SHAPES)))
    assert figures(optimizer) == [2, 0, 4]


def test_another_librarys_optimizer():
    optimizer = torch.optim.Adam(parameters(SHAPES))
    assert "small updates are lost" in describe(optimizer)
    assert "not counted yet" in describe(torch_bridge.with_stochastic_rounding(optimizer))
    assert figures(train(optimizer, [0])) == [2, 2, 4]
    assert "not reached" not in describe(optimizer)
    with pytest.raises(TypeError, match="an instance"):
        describe(params_of(optimizer))
