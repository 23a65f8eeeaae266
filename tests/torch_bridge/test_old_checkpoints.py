"""Checkpoints of every released format must load whole, and continue as they did then."""

import functools
import io
import pickle

import jax
import pytest
import torch

import torch_bridge
from tests.helpers import DATA, assert_takes_the_saved_step
from tests.torch_bridge.helpers import parameters, params_of, rounded_lion, to_numpy, train

OPTIMIZERS = {
    "SRSGD": {"momentum": 0.9},
    "SRAdam": {"amsgrad": True},
    "SRAdamW": {},
    "PSGDKron": {},
    "PSGDPro": {"damping_noise_scale": 0.0},
    "OptaxOptimizer": {"make_tx": rounded_lion},
}


def make(name, **options):
    cls = functools.partial(getattr(torch_bridge, name), **OPTIMIZERS[name])
    return cls(parameters([(5, 7)]), **options)


def assert_continues(optimizer, expected):
    before = list(map(to_numpy, params_of(optimizer)))
    got, expected = jax.tree.map(to_numpy, (params_of(train(optimizer, [2])), expected))
    assert_takes_the_saved_step(before, got, expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_format_1(name):
    stored, optimizer = (
        torch.load(DATA / "checkpoints_torch_1.pt", weights_only=True)[name],
        make(name),
    )
    optimizer.load_state_dict(stored["saved"])
    torch.testing.assert_close(
        optimizer.state_dict()["state"], stored["saved"]["state"], rtol=0, atol=0
    )
    (param,) = params_of(optimizer)
    param.detach().copy_(stored["weight"])
    assert_continues(optimizer, stored["next"])


@pytest.mark.parametrize("name", [*OPTIMIZERS, "SRLion"])
def test_pickles_of_format_1(name):
    file = "lion_torch_1.pkl" if name == "SRLion" else "pickles_torch_1.pkl"
    stored = pickle.loads((DATA / file).read_bytes())[name]
    optimizer, expected = pickle.loads(stored["pickle"]), stored["state_dict"]
    assert type(optimizer) is getattr(torch_bridge, name)
    saved = optimizer.state_dict()
    torch.testing.assert_close(saved["state"], expected["state"], rtol=0, atol=0)
    for group, old in zip(saved["param_groups"], expected["param_groups"], strict=True):
        assert group.items() >= old.items()
    assert_continues(optimizer, stored["next"])
    optimizer.add_param_group({"params": parameters([(2,)])})
    assert train(optimizer, [3]).state[params_of(optimizer)[-1]]["step"] == 1


@pytest.mark.parametrize("name", ["SRAdamW", "SRMuon"])
def test_factored_state_and_muon_with_adamw(name):
    stored = torch.load(DATA / "factored_and_mixed_torch_1.pt", weights_only=True)[name]
    optimizer = getattr(torch_bridge, name)([x.requires_grad_() for x in stored["weights"]])
    optimizer.load_state_dict(stored["saved"])
    torch.testing.assert_close(
        optimizer.state_dict()["state"], stored["saved"]["state"], rtol=0, atol=0
    )
    assert_continues(optimizer, stored["next"])


@pytest.mark.parametrize("name", ["momentum", "int8", "quantized"])
def test_error_feedback_and_quantized_weights(name):
    stored = torch.load(DATA / "feedback_and_quantized_torch_1.pt", weights_only=True)[name]
    saved = torch.load(io.BytesIO(stored["saved"]), weights_only=True)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64, dtype=torch.bfloat16))
    if name == "quantized":
        torch_bridge.quantize_weights(model)
    model.load_state_dict(saved["model"])
    (loaded := torch_bridge.SRAdamW(model.parameters())).load_state_dict(saved["optimizer"])
    for its_model, optimizer in (model, loaded), pickle.loads(stored["pickle"]):
        got = its_model.state_dict(), optimizer.state_dict()["state"], optimizer.master_weights()
        expected = saved["model"], saved["optimizer"]["state"], saved["masters"]
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        assert_continues(optimizer, stored["next"])
