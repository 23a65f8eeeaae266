"""`SRMuon`, and what it shares with PSGD."""

import copy
import pickle

import pytest
import torch

from tests.helpers import DATA, assert_same_bits
from tests.reference import muon
from tests.reference.rounding import assert_rounded_from, wide
from tests.torch_bridge.helpers import (
    parameters,
    params_of,
    snapshot,
    to_numpy,
    train,
)
from tests.torch_bridge.test_old_checkpoints import assert_continues
from torch_bridge import PSGDKron, SRMuon

SHAPES = [(6, 20), (9, 4)]
slow = pytest.mark.slow


@pytest.mark.parametrize("shape", [(33, 40), pytest.param((40, 3, 2, 2), marks=slow)])
def test_against_the_reference(route, shape):
    (param,) = params = parameters([shape])
    optimizer = SRMuon(params, 0.05, 0.1, 0.9, backend=route)
    options = {"lr": 0.05, "beta": 0.9, "weight_decay": 0.1, "nesterov": True}

    def matrix(tensor):
        return to_numpy(tensor).reshape(len(tensor), -1).T

    for t in range(2):
        p, old = map(wide, map(matrix, (param, optimizer.state[param]["momentum_buffer"])))
        g = wide(matrix(params_of(train(optimizer, [t]))[0].grad))
        m = matrix(optimizer.state[param]["momentum_buffer"])
        assert_rounded_from(m, muon.new_momentum(g, old, 0.9), 1e-6)
        exact = muon.new_weight(t, g, p, wide(m), corrects_bias=False, **options)
        assert_rounded_from(matrix(param), exact, 2e-3 if param.is_cuda else 2e-5)


@slow
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_it_follows_torchs_own_and_they_exchange_checkpoints(options):
    ours, theirs = (
        cls(parameters(SHAPES, "float32"), 0.1, **options) for cls in (SRMuon, torch.optim.Muon)
    )
    assert theirs.defaults.items() <= ours.defaults.items()
    for t in range(4):
        # torch iterates in bfloat16.
        torch.testing.assert_close(
            *(params_of(train(x, [t])) for x in (ours, theirs)), rtol=0, atol=0.015
        )
        saved = copy.deepcopy(theirs.state_dict()), ours.torch_state_dict()
        torch.testing.assert_close(saved[0]["state"], saved[1]["state"])
        ours.load_state_dict(saved[0])
        theirs.load_state_dict(saved[1])


@slow
def test_the_buffer_is_the_momentum_and_the_scale_of_gradients_does_not_matter():
    def stepped(scale, dtype):
        (param,) = params = parameters([(64, 64)], dtype)
        optimizer = SRMuon(params, 0.1, 0.0, momentum=0.9, nesterov=False)
        param.grad = torch.full_like(param, scale)
        optimizer.step()
        return param, optimizer.state[param]["momentum_buffer"].float()

    assert stepped(1.0, "bfloat16")[1].mean().item() == pytest.approx(0.1, rel=1e-3)
    assert torch.equal(stepped(0.0, "bfloat16")[0], parameters([(64, 64)])[0])
    # In float32, since the rounding noise depends on the gradient.
    assert torch.equal(stepped(2.0**-33, "float32")[0], stepped(1.0, "float32")[0])


@slow
@pytest.mark.parametrize("cls", [SRMuon, PSGDKron])
def test_int8_momentum_resumes_and_converts(cls):
    def make(state_dtype):
        return cls(parameters([(64, 64), (5, 7)], "float32"), 0.01, state_dtype=state_dtype)

    narrow, plain = train(make("int8"), range(2)), train(make(None), range(2))
    assert (
        sum(
            x.dtype == torch.int8
            for x in narrow.state[params_of(narrow)[0]].values()
            if torch.is_tensor(x)
        )
        == 1
    )
    torch.testing.assert_close(params_of(narrow), params_of(plain), rtol=0, atol=3e-3)
    copied = pickle.loads(pickle.dumps(narrow))
    assert_same_bits(*(snapshot(train(x, [2])) for x in (narrow, copied)))
    (converted := make("float32")).load_state_dict(narrow.state_dict())
    assert (
        converted.state[params_of(converted)[0]].keys() == plain.state[params_of(plain)[0]].keys()
    )


def test_the_released_checkpoint_and_pickle():
    stored = pickle.loads((DATA / "muon_torch_1.pkl").read_bytes())
    optimizer = pickle.loads(stored["pickle"])
    torch.testing.assert_close(
        optimizer.state_dict()["state"], stored["state_dict"]["state"], rtol=0, atol=0
    )
    optimizer.load_state_dict(stored["state_dict"])
    assert_continues(optimizer, stored["next"])


def test_bad_arguments():
    for options in ({"adjust_lr_fn": "other"}, {"ns_steps": 100}, {"momentum": 1}, {"eps": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            SRMuon(parameters(SHAPES), **options)
