"""`SRMuon` on a whole model: AdamW for part of it, experts, and fused projections."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.helpers import assert_same_bits
from tests.reference import muon
from tests.torch_bridge.helpers import (
    assert_same_tensors,
    parameters,
    params_of,
    set_grads,
    snapshot,
    to_numpy,
    train,
)
from torch_bridge import PSGDKron, SRAdamW, SRMuon, step_in_backward
from torch_bridge._gradients.packed import PackedGradient

SHAPES = [(64, 64), (64,), (65, 64)]  # a matrix, a vector and an embedding
ADAM = {"adam_lr": 3e-3, "adam_betas": (0.8, 0.9), "adam_eps": 1e-3}


def whole(params=None, **options):
    matrix, vector, table = params or parameters(SHAPES)
    groups = [{"params": [matrix, vector]}, {"params": [table], "use_muon": False}]
    return SRMuon(groups, 0.02, **ADAM, **options)


def moved(optimizer, grads):
    """The change of each parameter in one step."""
    before = [param.detach().clone() for param in params_of(optimizer)]
    for param, grad in zip(params_of(optimizer), grads, strict=True):
        param.grad = grad
    optimizer.step()
    return [param.detach() - old for param, old in zip(params_of(optimizer), before, strict=True)]


def direction(grad, **options):
    params = [nn.Parameter(torch.zeros_like(grad))]
    keys = {"transposed": options.pop("transposed", False)}
    return moved(SRMuon([{"params": params, **keys}], 1.0, 0.0, **options), [grad])[0]


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


@pytest.mark.parametrize(
    "options",
    [{}, {"state_dtype": "int8"}, {"max_grad_norm": 1.0}, {"maximize": True}, {"factored": True}],
    ids=str,
)
def test_the_rest_has_the_bits_of_adamw(route, options):
    ours = train(whole(backend=route, **options), range(3))
    adamw = SRAdamW(parameters(SHAPES), 3e-3, (0.8, 0.9), 1e-3, 0.1, backend=route, **options)
    assert_same_tensors(params_of(ours)[1:], params_of(train(adamw, range(3)))[1:])
    if "max_grad_norm" not in options:
        alone = train(SRMuon(parameters(SHAPES[:1]), 0.02, backend=route, **options), range(3))
        assert_same_tensors(params_of(ours)[0], params_of(alone)[0])


def test_a_group_for_adamw_has_its_own_settings():
    own = {"lr": 0.01, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3}
    ours = SRMuon([{"params": parameters(SHAPES), "use_muon": False, **own}], **ADAM)
    theirs = SRAdamW(parameters(SHAPES), **own)
    assert_same_bits(*(snapshot(train(x, range(3))) for x in (ours, theirs)))


@pytest.mark.parametrize("cycles", [False, True])
def test_a_schedule_drives_both_parts(cycles):
    def run(optimizer):
        schedulers, rates = torch.optim.lr_scheduler, [x["lr"] for x in optimizer.param_groups]
        scheduler = (
            schedulers.OneCycleLR(optimizer, rates, 10)
            if cycles
            else schedulers.LinearLR(optimizer)
        )
        for t in range(5):
            train(optimizer, [t])
            scheduler.step()
        return params_of(optimizer)

    ours = run(whole(parameters(SHAPES, "float32")))
    adamw = torch.optim.AdamW(parameters(SHAPES, "float32"), 3e-3, (0.8, 0.9), 1e-3, 0.1)
    torch.testing.assert_close(ours[1:], run(adamw)[1:])
    torch.testing.assert_close(ours[0], run(SRMuon(parameters(SHAPES[:1], "float32"), 0.02))[0])


@pytest.mark.parametrize("bad", range(len(SHAPES)))
def test_an_overflow_in_either_part_skips_both(bad):
    before = snapshot(optimizer := train(whole(skip_nonfinite=True), [0]))
    params_of(optimizer)[bad].grad[0] = torch.inf
    optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def backward(params, t):
    set_grads(sources := parameters(SHAPES), t)
    torch.autograd.backward([1 * p for p in params], [x.grad for x in sources])


def test_both_parts_step_in_backward():
    step_in_backward(early := whole(state_dtype="int8"))
    for t in range(2):
        backward(params_of(early), t)
        early.step()
    assert_same_bits(snapshot(early), snapshot(train(whole(state_dtype="int8"), range(2))))


def test_both_parts_take_int8_gradients():
    ours, plain = (whole(parameters(SHAPES, "float32"), grad_dtype=x) for x in ("int8", None))
    for optimizer in (ours, plain):
        backward(params_of(optimizer), 0)
    assert [type(p.grad) is PackedGradient for p in params_of(ours)] == [True, False, True]
    changes = (moved(x, [p.grad for p in params_of(x)]) for x in (ours, plain))
    for got, expected in zip(*changes, strict=True):
        assert torch.cosine_similarity(got.flatten(), expected.flatten(), 0) > 0.97


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_both_parts_resume(state_dtype, tmp_path):
    first = train(whole(state_dtype=state_dtype), range(2))
    first.param_groups[0]["lr"] /= 2
    torch.save(first.state_dict(), tmp_path / "saved")
    matrix, vector, table = copy.deepcopy(params_of(first))
    second = SRMuon([{"params": [matrix, vector]}, {"params": [table]}])
    second.load_state_dict(torch.load(tmp_path / "saved", weights_only=True))
    copied, expected = pickle.loads(pickle.dumps(first)), snapshot(train(first, [2]))
    for other in (second, copied):
        assert_same_bits(snapshot(train(other, [2])), expected)


def test_a_checkpoint_whose_use_muon_was_never_read_stays_with_muon():
    saved = (first := train(SRMuon(parameters(SHAPES[:1])), [0])).state_dict()
    saved["param_groups"][0]["use_muon"] = False
    second = SRMuon([{"params": copy.deepcopy(params_of(first)), "use_muon": False}])
    second.load_state_dict(saved)
    assert_same_bits(*(snapshot(train(x, [1])) for x in (second, first)))


@pytest.mark.parametrize(
    ("shape", "stacked"), [((8, 32, 64), True), ((2, 4, 64, 32), "leading"), ((32, 8, 64), 1)]
)
def test_each_expert_has_its_own_update(shape, stacked):
    grad, axis = random(*shape), 1 if stacked is not True and stacked == 1 else 0
    experts, found = (
        x.movedim(axis, 0).flatten(0, -3) for x in (grad, direction(grad, stacked=stacked))
    )
    options = {
        "lr": 1.0,
        "beta": 0.95,
        "weight_decay": 0.0,
        "nesterov": True,
        "corrects_bias": False,
    }
    for expert, got in zip(to_numpy(experts.mT).astype(float), to_numpy(found.mT), strict=True):
        exact = muon.new_weight(0, expert, 0 * expert, 0.05 * expert, **options)
        assert got == pytest.approx(exact, abs=2e-4)


def test_three_axes_need_a_word_on_stacked():
    with pytest.raises(ValueError, match="stacked=True or stacked=False"):
        SRMuon(parameters([(8, 32, 64)]))
    grad = random(8, 4, 3)
    assert torch.equal(direction(grad, stacked=False).flatten(1), direction(grad.flatten(1)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("split", "sizes"), [(3, [16] * 3), ([32, 8, 8], [32, 8, 8])])
def test_each_part_of_a_fused_projection_has_its_own_update(split, sizes, transposed):
    grad = (
        random(2, 48, 16) * torch.logspace(0, 3, 3).repeat_interleave(torch.tensor(sizes))[:, None]
    )
    expected = torch.stack([torch.cat([direction(x) for x in each.split(sizes)]) for each in grad])
    grad, expected = (x.mT.contiguous() if transposed else x for x in (grad, expected))
    options = {"split": split, "transposed": transposed}
    torch.testing.assert_close(direction(grad[0], **options), expected[0], rtol=0, atol=1e-4)
    torch.testing.assert_close(
        direction(grad, stacked=True, **options), expected, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {"split": 5},
        {"split": [4, 4]},
        {"split": 0},
        {"stacked": (0, 1)},
        {"stacked": "all"},
        {"adam_lr": -1},
    ],
    ids=str,
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SRMuon(parameters([(2, 12, 4)]), **{"stacked": True, **options})


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.ones(4, 8, 3))


class Model(nn.Module):
    """Its names mislead on purpose."""

    def __init__(self, tied):
        super().__init__()
        self.token, self.positions = (nn.Parameter(torch.ones(1, n, 8)) for n in (1, 5))
        self.linear, self.embed, self.frozen = nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.experts = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 4, 3, bias=False))
        self.conv, self.up, self.norm = (
            Experts(),
            nn.ConvTranspose2d(8, 4, 2, bias=False),
            nn.LayerNorm((5, 8)),
        )
        self.hidden = nn.Linear(8, 11, bias=False)
        self.frozen.requires_grad_(False)
        if tied:
            self.hidden.weight = self.linear.weight


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("cls", [SRMuon, PSGDKron])
def test_a_model_is_sorted_by_role(cls, tied):
    optimizer = cls(model := Model(tied))
    groups = {
        name: x
        for name, p in model.named_parameters()
        for x in optimizer.param_groups
        if any(p is q for q in x["params"])
    }
    tables = ["positions", "linear.weight", *["hidden.weight"] * (not tied)]
    vectors = [
        "token",
        "embed.bias",
        "norm.weight",
        "norm.bias",
        "frozen.bias",
        "experts.parametrizations.weight.original0",
    ]
    assert {name: group["role"] for name, group in groups.items()} == {
        "embed.weight": "matrices",
        "frozen.weight": "matrices",
        "experts.parametrizations.weight.original1": "kernels",
        "up.weight": "kernels",
        "conv.stack": "experts",
        **dict.fromkeys(tables, "embeddings"),
        tables[-1]: "head",
        **dict.fromkeys(vectors, "vectors"),
    }
    assert [name for name, group in groups.items() if group.get("stacked")] == ["conv.stack"]
    if cls is SRMuon:
        assert {name for name, x in groups.items() if x.get("use_muon") is False} == {
            *tables,
            *vectors,
        }
        assert [name for name, group in groups.items() if group.get("transposed")] == ["up.weight"]
    before = copy.deepcopy(params_of(optimizer))
    assert not any(map(torch.equal, params_of(train(optimizer, [0])), before))
