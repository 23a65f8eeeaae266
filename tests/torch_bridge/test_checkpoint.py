import io

import numpy as np
import optax
import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

import torch_bridge
from tests.helpers import assert_same_bits
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_same_tensors,
    parameters,
    params_of,
    snapshot,
    train,
)
from torch_bridge import PSGDKron, SRAdam, SRAdamW


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def copies(optimizer):
    return [torch.nn.Parameter(p.detach().clone()) for p in params_of(optimizer)]


@pytest.mark.parametrize("name", MAKERS)
def test_resumes_bit_for_bit_with_dtypes_kept(route, name):
    options = {} if name == "optax" else {"backend": route, "state_dtype": torch.float32, "seed": 5}
    first = train(MAKERS[name](parameters(), **options), range(5))
    before = snapshot(first)
    resumed = MAKERS[name](copies(first), **({"backend": route} if options else {}))
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert_same_bits(snapshot(first), before)
    assert_same_bits(snapshot(train(resumed, range(5, 10))), snapshot(train(first, range(5, 10))))


@pytest.mark.parametrize("name", MAKERS)
def test_loading_shares_no_memory(name):
    source = train(MAKERS[name](parameters()), [0])
    before, other = snapshot(source), MAKERS[name](copies(source))
    other.load_state_dict(source.state_dict())
    train(other, [1])
    assert_same_bits(snapshot(source), before)


def test_numpy_rates_are_saved_as_plain_numbers_and_load_hooks_run():
    optimizer, seen = SRAdamW(parameters()), []
    optimizer.param_groups[0]["lr"] = np.float64(0.5)
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state)))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert (seen, optimizer.param_groups[0]["lr"]) == ([2, 2], 0.5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("SGD", {}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {"amsgrad": True}),
    ],
    ids=str,
)
def test_continues_from_torch_optim_and_back(name, options):
    theirs, ours = getattr(torch.optim, name), getattr(torch_bridge, f"SR{name}")
    straight = train(theirs(parameters(dtype="float32"), lr=0.05, **options), range(3))
    middle = ours(copies(straight))
    middle.load_state_dict(through_a_file(straight.state_dict()))
    last = theirs(copies(train(middle, range(3, 6))))
    last.load_state_dict(through_a_file(middle.torch_state_dict()))
    expected = params_of(train(straight, range(3, 9)))
    torch.testing.assert_close(params_of(train(last, range(6, 9))), expected, rtol=0, atol=3e-6)


def test_a_float32_torch_checkpoint_is_narrowed_for_16_bit_weights():
    source = train(torch.optim.AdamW(parameters(dtype="float32")), [0])
    optimizer = SRAdamW(params := parameters(dtype="float16"))
    optimizer.load_state_dict(source.state_dict())
    root = source.state_dict()["state"][0]["exp_avg_sq"].sqrt().bfloat16()
    assert_same_tensors(optimizer.state[params[0]]["exp_avg_sq_sqrt"], root)


def test_lion_exchanges_checkpoints_with_other_lions_and_refuses_adams():
    ours = train(MAKERS["lion"](parameters()), [0])
    theirs, other = ours.torch_state_dict(), torch_bridge.SRLion(copies(ours))
    assert theirs["state"][0].keys() == {"exp_avg"}
    other.load_state_dict(theirs)
    assert_same_bits(snapshot(other), snapshot(ours))
    with pytest.raises(ValueError, match="not from SRLion"):
        other.load_state_dict(train(torch.optim.AdamW(parameters()), [0]).state_dict())


def test_what_others_keep_in_groups_and_state_is_left_as_it_is():
    extras = {"names": ["a", "b"], "dtype": torch.float16, "masks": [torch.ones(2)]}
    optimizer = SRAdamW([{"params": parameters(), **extras}], betas=[0.9, 0.99])
    other = torch.ones(1)
    optimizer.state.update({"calls": 3, "notes": {"a": 1}, other: {"slow": 2}})
    saved = train(optimizer, [0]).state_dict()
    assert (saved["state"]["calls"], saved["state"]["notes"]) == (3, {"a": 1})
    assert optimizer.state[other] == {"slow": 2}
    assert {key: saved["param_groups"][0][key] for key in extras} == extras
    assert saved["param_groups"][0]["betas"] == [0.9, 0.99]


def test_settings_from_numpy_are_taken_and_saved_as_plain_values():
    optimizer = SRAdamW(parameters(), np.float32(0.5), np.array([0.5, 0.75]), seed=np.int64(3))
    (group,) = through_a_file(train(optimizer, [0]).state_dict())["param_groups"]
    assert (group["lr"], group["betas"], group["seed"]) == (0.5, (0.5, 0.75), 3)


def newer_format():
    saved = SRAdamW(parameters()).state_dict()
    saved["param_groups"][0]["halfstep_format"] += 1
    return saved


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (
            lambda: SRAdamW(parameters([(5, 7), (4,)]), lr=9).state_dict(),
            r"parameter 1 of group 0 has shape \(4,\)",
        ),
        (lambda: SRAdamW(parameters([(5, 7)])).state_dict(), r"groups of \[1\] parameters"),
        (lambda: PSGDKron(parameters()).state_dict(), "from PSGDKron, not SRAdamW"),
        (lambda: SRAdam(parameters()).state_dict(), "from SRAdam, not SRAdamW"),
        (lambda: torch.optim.Adam(parameters()).state_dict(), "not from SRAdamW"),
        (lambda: torch.optim.RMSprop(parameters()).state_dict(), "not from SRAdamW"),
        (lambda: torch.nn.Linear(1, 1).state_dict(), "pass an optimizer's state_dict"),
        (newer_format, "upgrade halfstep"),
    ],
)
def test_a_wrong_checkpoint_changes_nothing(checkpoint, message):
    optimizer = train(SRAdamW(parameters()), [0])
    before = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint())
    assert_same_bits(snapshot(optimizer), before[0])
    assert optimizer.state_dict()["param_groups"] == before[1]


def test_the_state_of_another_transformation_is_refused():
    saved = torch_bridge.OptaxOptimizer(parameters(), optax.adam).state_dict()
    with pytest.raises(ValueError, match="use the make_tx"):
        torch_bridge.OptaxOptimizer(parameters(), optax.lion).load_state_dict(saved)


def test_distributed_get_state_dict_takes_no_step():
    model = torch.nn.Linear(3, 3)
    optimizer = torch_bridge.PSGDPro(model.parameters(), weight_decay_method="independent")
    before = snapshot(optimizer)
    assert get_state_dict(model, optimizer)[1]["state"]["weight"]["step"] == 0
    assert_same_bits(snapshot(optimizer), before)
