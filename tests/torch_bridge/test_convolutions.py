"""int8 state for the kernels of convolutions."""

import jax
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as by_name

import jax_opt
import torch_bridge
from tests.helpers import ROOT, assert_same_bits
from tests.torch_bridge.helpers import (
    MAKERS,
    jax_on_torchs_device,
    parameters,
    set_grads,
    snapshot,
    to_numpy,
    train,
)
from tests.torch_bridge.test_packed_gradients import distance

KERNELS = (16, 64, 3, 3), (64, 64, 1, 1), (32, 64, 2)


@pytest.mark.parametrize("name", ["adamw", "lion", "muon", "kron"])
def test_kernels_are_coded_and_move_as_with_plain_state(name):
    ours, plain, before = (parameters(KERNELS, "float32") for _ in range(3))
    options = {"stacked": False} if name == "muon" else {}
    optimizer = train(MAKERS[name](ours, state_dtype="int8", **options), range(3))
    train(MAKERS[name](plain, **options), range(3))
    for p, q, old in zip(ours, plain, before, strict=True):
        assert any(key.endswith("_codes") for key in optimizer.state[p])
        assert distance(p - old, q - old) < 0.15


def test_channels_last_gives_the_same_bits():
    def run(layout):
        params = [nn.Parameter(p.contiguous(memory_format=layout)) for p in parameters(KERNELS[:1])]
        optimizer = torch_bridge.SRAdamW(params, state_dtype="int8", grad_dtype="int8")
        params[0].square().sum().backward()
        optimizer.step()
        return snapshot(optimizer)

    assert_same_bits(run(torch.channels_last), run(torch.contiguous_format))


@pytest.mark.parametrize("factored", [False, True])
def test_the_state_goes_to_jax_and_back(factored):
    options = {"weight_decay": 0.01, "state_dtype": "int8", "factored": factored}
    optimizer = train(torch_bridge.SRAdamW(params := parameters(KERNELS), **options), range(2))
    with jax_on_torchs_device():
        state, weights = torch_bridge.to_optax_state(optimizer, params), list(map(to_numpy, params))
        set_grads(params, 2)
        grads = [to_numpy(p.grad) for p in params]
        weights, state = jax_opt.step(jax_opt.sr_adamw(1e-3, **options), grads, state, weights)
    optimizer.step()
    for ours, theirs in zip(params, weights, strict=True):
        assert (to_numpy(ours) != theirs).mean() <= 1e-3 * factored  # their sums differ in order
    torch_bridge.load_optax_state(optimizer, params, state)
    assert_same_bits(*map(jax.tree.leaves, (torch_bridge.to_optax_state(optimizer, params), state)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("through_dcp", [False, True])
def test_a_checkpoint_whose_kernels_have_16_bits_opens(tmp_path, through_dcp):
    saved = old = torch.load(ROOT / "tests/data/int8_convolution_torch_1.pt")
    model = nn.Conv2d(64, 16, 2, dtype=torch.bfloat16)
    state_dtype = "int8_matrices" if through_dcp else "int8"
    optimizer = torch_bridge.SRAdamW(model.parameters(), state_dtype=state_dtype, grad_dtype="int8")
    if through_dcp:
        dcp.save(old, checkpoint_id=tmp_path)
        dcp.load(
            saved := by_name.get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path
        )
    by_name.set_optimizer_state_dict(model, optimizer, saved)
    optimizer.param_groups[0]["state_dtype"] = "int8"
    model.weight.grad = torch.zeros_like(model.weight)
    optimizer.step()
    assert (state := optimizer.state[model.weight])["step"] == 4
    assert state["exp_avg_codes"].dtype == torch.int8
    mean = optimizer.torch_state_dict()["state"][0]["exp_avg"]
    assert distance(mean, 0.9 * old["state"]["weight"]["exp_avg"]) < 0.02
