"""Checkpoints of every released format must load whole, and continue as they did then."""

import functools

import pytest
import torch

import torch_bridge
from tests.helpers import DATA
from tests.torch_bridge.helpers import parameters, params_of, rounded_lion, train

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
    train(optimizer, [2])
    # The noise may change between releases, by a unit in the last place.
    torch.testing.assert_close(param, stored["next"], rtol=2**-7, atol=5e-3)
