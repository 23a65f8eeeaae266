"""State that comes from elsewhere: other libraries' checkpoints, malformed ones, and edits."""

import copy

import pytest
import torch

from tests.helpers import DATA, assert_same_bits
from tests.torch_bridge.helpers import MAKERS, parameters, params_of, set_grads, snapshot, train
from torch_bridge import SRSGD, SRAdamW


@pytest.mark.parametrize("name", MAKERS)
def test_guards_that_were_asked_for_outlast_a_checkpoint_without_them(name):
    optimizer = MAKERS[name](params := parameters(), max_grad_norm=1.0, skip_nonfinite=True)
    optimizer.load_state_dict(train(MAKERS[name](parameters()), [0]).state_dict())
    assert optimizer.param_groups[0]["max_grad_norm"] == 1
    set_grads(params, 0)
    params[0].grad[0] = torch.nan
    optimizer.step()
    assert all(p.isfinite().all() for p in params)
    (plain := MAKERS[name](parameters())).load_state_dict(optimizer.state_dict())
    assert plain.param_groups[0]["skip_nonfinite"]


def test_a_parameter_without_saved_state_starts_afresh_as_in_torch():
    ends = []
    for cls in (SRAdamW, torch.optim.AdamW):
        optimizer = train(cls(params := parameters(dtype="float32"), 0.1), range(2))
        del (saved := optimizer.state_dict())["state"][1]
        optimizer.load_state_dict(saved)
        train(optimizer, [2])
        ends.append(params)
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["state"], [], "'state' is a list"),
        (["state", 0], "moments", "the state of parameter 0 is a str"),
        (["state", 0, "step"], "two", "'step' of parameter 0"),
        (["param_groups"], {}, "'param_groups' is a dict"),
        (["param_groups", 0], None, "group 0 is missing"),
        (["param_groups", 0], {}, "'params' of group 0 is missing"),
        (["param_groups", 0, "params"], 2, "'params' of group 0 is a int"),
        (["param_groups", 0, "skipped_steps"], None, "'skipped_steps' of group 0"),
        (["param_groups", 0, "halfstep_format"], "1", "'halfstep_format' of group 0"),
        (["param_groups", 0, "lr"], "fast", "lr must be one real number"),
    ],
)
def test_a_malformed_checkpoint_is_named_and_changes_nothing(path, value, message):
    optimizer = train(SRAdamW(parameters()), [0])
    before, saved = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    parent = saved
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.load_state_dict(saved)
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("keys", [("exp_avg", "exp_avg_sq"), ("exp_avg_sq",), ("exp_avg",)])
def test_moments_written_under_torchs_keys_are_taken_up(state_dtype, steps_before, keys):
    def next_step(cls, **options):
        optimizer = train(cls(parameters([(64, 64)], "float32"), 0.1, **options), [0])
        (param,) = params_of(train(optimizer, [0] * steps_before))
        if not steps_before:
            optimizer.state[param]["step"] *= 0
        optimizer.state[param] |= {key: torch.full_like(param, 2**-6) for key in keys}
        before = param.detach().clone()
        return train(optimizer, [1]).state[param], param.detach() - before

    (state, got), (_, wanted) = (
        next_step(SRAdamW, state_dtype=state_dtype),
        next_step(torch.optim.AdamW),
    )
    assert "exp_avg_sq" not in state
    assert (got - wanted).norm() < (0.1 if state_dtype else 1e-4) * wanted.norm()


def test_a_warm_start_in_another_dtype_is_kept():
    optimizer = SRAdamW(params := parameters([(4,)]), 0.5, weight_decay=0)
    optimizer.state[params[0]] |= {"exp_avg": torch.ones(4), "exp_avg_sq": torch.ones(4)}
    params[0].grad = torch.zeros_like(params[0])
    optimizer.step()
    assert (optimizer.state[params[0]]["exp_avg"] > 0.89).all()


@pytest.mark.parametrize("name", ["AdamW32bit", "AdamW8bit"])
def test_a_run_of_bitsandbytes_carries_on(name):
    stored = torch.load(DATA / "bitsandbytes_0.51.pt", weights_only=True)[name]
    optimizer = SRAdamW(params := [torch.nn.Parameter(x.clone()) for x in stored["weights"]])
    optimizer.load_state_dict(stored["saved"])
    train(optimizer, [3])
    torch.testing.assert_close(params, stored["next"], rtol=0, atol=2e-5)
    with pytest.raises(ValueError, match="not from SRSGD"):
        SRSGD(params).load_state_dict(stored["saved"])
