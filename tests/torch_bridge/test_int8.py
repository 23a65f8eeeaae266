"""`state_dtype="int8"` in torch."""

import copy
import pickle

import jax
import numpy as np
import pytest
import torch

import jax_opt
import torch_bridge
from tests.helpers import DATA, assert_same_bits, normal
from tests.jax_opt.test_int8 import NAMES, make
from tests.torch_bridge.helpers import (
    assert_as_on_the_cpu,
    parameters,
    params_of,
    snapshot,
    to_numpy,
    train,
)
from tests.torch_bridge.test_cross_framework import torch_twin

SHAPES = [(9, 576), (7,), (2, 33, 64)]


def twin(name, params=None, **options):
    return torch_twin(name, params or parameters(SHAPES), **{"state_dtype": "int8", **options})


def loaded(optimizer, source):
    with torch.no_grad():
        torch._foreach_copy_(params_of(optimizer), params_of(source))
    optimizer.load_state_dict(source.state_dict())
    return optimizer


def as_jax(optimizer):
    params = params_of(optimizer)
    return list(map(to_numpy, params)), torch_bridge.to_optax_state(optimizer, params)


@pytest.mark.parametrize("name", NAMES)
def test_the_bits_of_jax(route, name):
    optimizer = train(twin(name, backend=route), range(2))
    with jax.default_device(jax.devices("cpu")[0]):
        tx, params = make(name), [normal(i, shape, "bfloat16") for i, shape in enumerate(SHAPES)]
        state = tx.init(params)
        for t in range(2):
            grads = [normal([t, i, 1], shape, "bfloat16") for i, shape in enumerate(SHAPES)]
            params, state = jax_opt.step(tx, grads, state, params)
    if (device := params_of(optimizer)[0].device).type == "cpu":
        assert_same_bits(as_jax(optimizer), (params, state))
    assert_as_on_the_cpu(as_jax(optimizer)[0], jax.device_get(params), device)


@pytest.mark.parametrize("name", NAMES)
def test_checkpoints_pickles_and_optax_states_resume_bit_for_bit(name, tmp_path):
    optimizer = train(twin(name), range(2))
    torch.save(optimizer.state_dict(), tmp_path / "saved.pt")
    fresh = [twin(name, copy.deepcopy(params_of(optimizer)), state_dtype=None) for _ in range(2)]
    fresh[0].load_state_dict(torch.load(tmp_path / "saved.pt", weights_only=True))
    torch_bridge.load_optax_state(fresh[1], params_of(fresh[1]), as_jax(optimizer)[1])
    others = [*fresh, pickle.loads(pickle.dumps(optimizer))]
    expected = snapshot(train(optimizer, [2]))
    for other in others:
        assert_same_bits(snapshot(train(other, [2])), expected)


@pytest.mark.parametrize("name", NAMES)
def test_an_explicit_dtype_converts_a_checkpoint_as_jax_does(name):
    for old, new in [("bfloat16", "int8"), ("int8", "float32"), ("float32", "bfloat16")]:
        source = train(twin(name, state_dtype=old), range(2))
        params, state = as_jax(source)
        expected = jax_opt.adopt_state(make(name, state_dtype=new), state, params)
        target = loaded(twin(name, state_dtype=new), source)
        assert_same_bits(as_jax(target)[1], expected)
        assert target.param_groups[0]["state_dtype"] == new
        if "int8" in (old, new):  # the same happens if the setting changes during a run
            source.param_groups[0]["state_dtype"] = new
            assert_same_bits(*(to_numpy(params_of(train(x, [2]))[0]) for x in (source, target)))


def test_to_and_from_torchs_own():
    theirs = train(torch.optim.AdamW(parameters(SHAPES, "float32")), range(3))
    ours = loaded(torch_bridge.SRAdamW(parameters(SHAPES), state_dtype=torch.int8), theirs)
    assert sum(x.nbytes for x in ours.state[params_of(ours)[0]].values() if torch.is_tensor(x)) == (
        9 * 576 * 2.0625
    )
    back, expected = ours.torch_state_dict(), theirs.state_dict()["state"][0]
    for key in ("exp_avg", "exp_avg_sq"):
        assert (back["state"][0][key] - expected[key]).norm() < 0.04 * expected[key].norm()
    theirs.load_state_dict(back)
    assert train(theirs, [3]).state[params_of(theirs)[0]]["step"] == 4


@pytest.mark.parametrize("name", NAMES)
def test_the_released_layout(name):
    stored = torch.load(DATA / "int8_torch_1.pt", weights_only=True)[name]
    optimizer = twin(name, parameters(SHAPES[:1]), state_dtype=None)
    optimizer.load_state_dict(stored["saved"])
    saved = optimizer.state_dict()["state"]
    torch.testing.assert_close(saved, stored["saved"]["state"], rtol=0, atol=0)
    torch.testing.assert_close(params_of(train(optimizer, [2])), stored["next"], rtol=2**-7, atol=0)


def test_other_layouts_and_dtypes():
    def run(stored_as):
        params = [*parameters([(64, 128)]), *parameters([(64, 64)], "float64")]
        params[0].data = stored_as(params[0].data)
        return snapshot(train(twin("adamw", params), range(2)))

    got = run(lambda x: x.T.contiguous().T)
    assert_same_bits(got, run(lambda x: x))
    assert got[1][1]["exp_avg_codes"].dtype == np.int8


def test_what_cannot_be_right_is_refused():
    with pytest.raises(ValueError, match="cannot be 'int8' here: AMSGrad"):
        twin("amsgrad")
    optimizer = train(twin("adamw"), [0])
    before = snapshot(optimizer)
    for change in (lambda x: x[:, :1], lambda x: x.float(), lambda _: None):
        for target in (optimizer, twin("adamw", state_dtype="bfloat16")):
            saved = copy.deepcopy(optimizer.state_dict())
            saved["state"][0]["exp_avg_scales"] = change(saved["state"][0]["exp_avg_scales"])
            with pytest.raises(ValueError, match="exp_avg_scales"):
                target.load_state_dict(saved)
    assert_same_bits(snapshot(optimizer), before)
