"""Guessed roles, overrides, frozen parameters, and the roles of a checkpoint."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.helpers import DATA
from tests.torch_bridge.helpers import assert_same_tensors, set_grads
from torch_bridge import PSGDKron, SRMuon, describe

each_class = pytest.mark.parametrize("cls", [SRMuon, PSGDKron])


def named(**modules):
    torch.manual_seed(0)
    return nn.ModuleDict(modules)


def mlp():
    return named(embed=nn.Embedding(9, 8), hidden=nn.Linear(8, 8), classifier=nn.Linear(8, 8))


def roles_of(optimizer):
    return {name: x["role"] for x in optimizer.param_groups for name in x["param_names"]}


def step(optimizer, model, t):
    set_grads(list(model.parameters()), t)
    for param in model.parameters():
        param.grad = param.grad if param.requires_grad else None
    optimizer.step()


@pytest.mark.parametrize(
    ("layers", "heads"),
    [
        ({"classifier": (8, 8)}, ["classifier"]),
        ({"fc": (8, 3)}, ["fc"]),
        ({"lm_head": (8, 16)}, ["lm_head"]),
        ({"out": (8, 9), "value": (8, 1)}, ["out", "value"]),
        ({"up": (8, 32), "down": (32, 8)}, []),
    ],
)
def test_heads(layers, heads):
    last = {name: nn.Linear(*sizes) for name, sizes in layers.items()}
    optimizer = SRMuon(named(embed=nn.Embedding(9, 8), hidden=nn.Linear(8, 8), **last))
    found = [name for name, role in roles_of(optimizer).items() if role == "head"]
    assert found == [f"{name}.weight" for name in heads]
    assert [x for x in found if x in describe(optimizer)] == found


def test_a_convolutional_nets_only_dense_layer_is_its_head_if_it_comes_last():
    layers = {"conv": nn.Conv2d(3, 8, 3), "fc": nn.Linear(8, 10)}
    assert roles_of(SRMuon(named(**layers)))["fc.weight"] == "head"
    assert roles_of(SRMuon(named(**dict(reversed(layers.items())))))["fc.weight"] == "matrices"


def test_routers_and_depthwise_kernels_take_adamw():
    model = named(
        depthwise=nn.Conv2d(8, 8, 3, groups=8, bias=False),
        gate=nn.Linear(8, 4, bias=False),
        routed_experts=named(gate=nn.Linear(8, 16, bias=False), down=nn.Linear(16, 8, bias=False)),
    )
    assert roles_of(SRMuon(model)) == {
        "depthwise.weight": "other",
        "gate.weight": "other",
        "routed_experts.gate.weight": "matrices",
        "routed_experts.down.weight": "matrices",
    }


def test_vectors_are_not_decayed():
    decays = {x["role"]: x["weight_decay"] for x in SRMuon(mlp()).param_groups}
    assert decays == {"matrices": 0.1, "embeddings": 0.1, "head": 0.1, "vectors": 0}


@each_class
def test_overrides(cls):
    overrides = {"classifier.weight": {"role": "matrices"}, "hidden.*": {"lr": 0.5}, "e*": "other"}
    optimizer = cls(mlp(), overrides=overrides)
    assert [(x["role"], x["lr"], x["param_names"]) for x in optimizer.param_groups] == [
        ("matrices", 0.5, ["hidden.weight"]),
        ("matrices", 1e-3, ["classifier.weight"]),
        ("vectors", 0.5, ["hidden.bias"]),
        ("vectors", 1e-3, ["classifier.bias"]),
        ("other", 1e-3, ["embed.weight"]),
    ]
    assert "guessed" not in describe(optimizer)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hidden": {"lr": 1}}, "matches no parameter"),
        ({"*": "tail"}, "roles are"),
        ({"*": {"splits": 2}}, "'splits'"),
        ({"hidden.weight": {"split": 3}}, "split is 3"),
        (["*"], "must be like"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SRMuon(mlp(), overrides=overrides)
    with pytest.raises(TypeError, match="pass the model itself"):
        SRMuon(mlp().parameters(), overrides=overrides)


@each_class
@pytest.mark.parametrize("name", ["embed", "hidden"])
def test_a_layer_that_is_unfrozen_takes_its_roles_step(cls, name):
    (late := mlp())[name].requires_grad_(False)
    optimizer, early = cls(late), mlp()
    assert not optimizer.state[late[name].weight]
    late.requires_grad_()
    step(optimizer, late, 0)
    step(cls(early), early, 0)
    assert_same_tensors(list(late.parameters()), list(early.parameters()))


def test_an_unfrozen_layer_may_be_given_a_group_of_its_own():
    (model := mlp()).hidden.requires_grad_(False)
    step(optimizer := SRMuon(model), model, 0)
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": [model.hidden.weight, model.embed.weight]})
    assert roles_of(optimizer)["hidden.weight"] == "matrices"
    optimizer.add_param_group({"params": model.hidden.requires_grad_().parameters(), "lr": 0.0})
    assert optimizer.param_groups[-1]["param_names"] == ["hidden.weight", "hidden.bias"]
    step(optimizer, model, 1)
    assert torch.equal(model.hidden.weight, mlp().hidden.weight)


@each_class
def test_a_checkpoint_brings_its_roles(cls):
    first = mlp().bfloat16()
    step(saver := cls(first, overrides={"hidden.weight": "head", "cl*t": "matrices"}), first, 0)
    resumed = cls(second := copy.deepcopy(first))
    broken = copy.deepcopy(saver.state_dict())
    broken["state"][0]["step"] = -1
    with pytest.raises(ValueError, match="step"):
        resumed.load_state_dict(broken)
    assert roles_of(resumed) == roles_of(cls(mlp()))
    resumed.load_state_dict(saver.state_dict())
    assert roles_of(resumed) == roles_of(saver) == roles_of(pickle.loads(pickle.dumps(resumed)))
    step(saver, first, 1)
    step(resumed, second, 1)
    assert_same_tensors(list(first.parameters()), list(second.parameters()))


@each_class
def test_a_checkpoint_without_names_keeps_the_roles_of_its_release(cls):
    stored = torch.load(DATA / "whole_model_torch_1.pt", weights_only=True)[cls.__name__]
    (model := mlp()).embed.requires_grad_(False)
    model.load_state_dict(stored["weights"])
    (optimizer := cls(model)).load_state_dict(stored["saved"])
    assert roles_of(optimizer)["classifier.weight"] == "matrices"
    step(optimizer, model, 2)
    torch.testing.assert_close(model.state_dict(), stored["next"], rtol=0, atol=2e-5)
    model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    with pytest.raises(ValueError, match=r"'embed\.weight' has a gradient.*add_param_group"):
        step(optimizer, model.requires_grad_(), 3)
    optimizer.add_param_group({"params": model.embed.parameters()})
    step(optimizer, model, 3)
    assert optimizer.state[model.embed.weight]["step"] == 1


def test_what_a_checkpoints_groups_cannot_hold_is_refused():
    saved = torch.load(DATA / "whole_model_torch_1.pt", weights_only=True)["SRMuon"]["saved"]
    with pytest.raises(ValueError, match="freeze those that were frozen"):
        SRMuon(mlp()).load_state_dict(saved)
    optimizer = SRMuon(mlp(), overrides={"hidden.bias": {"state_dtype": "float16"}})
    with pytest.raises(ValueError, match="differ in state_dtype"):
        optimizer.load_state_dict(SRMuon(mlp()).state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_changelogs_step_for_a_distributed_checkpoint_without_names(tmp_path):
    stored = torch.load(DATA / "whole_model_torch_1.pt", weights_only=True)["SRMuon"]
    # What `get_optimizer_state_dict` made of that checkpoint.
    saved, names = (
        stored["saved"],
        ["hidden.weight", "classifier.weight", "hidden.bias", "classifier.bias"],
    )
    saved["state"] = {names[key]: state for key, state in saved["state"].items()}
    for group in saved["param_groups"]:
        group["params"] = [names[key] for key in group["params"]]
    dcp.save({"optimizer": saved}, checkpoint_id=tmp_path / "old")

    (model := mlp()).embed.requires_grad_(False)
    model.load_state_dict(stored["weights"])
    dcp_to_torch_save(tmp_path / "old", tmp_path / "whole.pt")
    (optimizer := SRMuon(model)).load_state_dict(torch.load(tmp_path / "whole.pt")["optimizer"])
    step(optimizer, model, 2)
    torch.testing.assert_close(model.state_dict(), stored["next"], rtol=0, atol=2e-5)


@each_class
@pytest.mark.parametrize(("how", "axis"), [((0, (4, -1)), 0), ((1, (-1, 4)), 2)])
def test_experts_side_by_side_in_a_matrix(cls, how, axis, route):
    flat = nn.Parameter(torch.zeros(64, 64))
    stack = nn.Parameter(flat.detach().unflatten(*how).clone())
    for param, more in ((flat, {"unflatten": how}), (stack, {})):
        optimizer = cls([{"params": [param], "stacked": axis, **more}], backend=route)
        param.grad = torch.arange(4096.0).square().sin().view_as(param)
        optimizer.step()
    torch.testing.assert_close(flat, stack.view_as(flat))
