import copy
import pickle

import pytest
import torch
from torch import nn

from torch_bridge import cast_model

BF16, F32 = torch.bfloat16, torch.float32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pe", torch.arange(48.0).view(6, 8).sin())

    def forward(self, x):
        return x + self.pe


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 8)
        self.register_buffer("inv_freq", 1e4 ** -torch.linspace(0, 1, 8), persistent=False)
        self.register_buffer("freqs_cis", torch.polar(torch.ones(8), torch.arange(8.0)))
        self.register_buffer("mask", torch.full((6, 6), -torch.inf).triu(1))

    def forward(self, x):
        mixed = (x @ x.mT / 8 + self.mask).softmax(-1) @ x
        return self.out(mixed * torch.outer(torch.arange(6.0).to(x.device), self.inv_freq).cos())


class Rotating(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 8)
        self.register_buffer("cos_cached", torch.arange(48.0).view(6, 8).cos())

    def forward(self, x):
        rotated = x * self.cos_cached
        fused = nn.functional.scaled_dot_product_attention(rotated, rotated, x)
        return self.out(fused + (rotated @ rotated.mT / 8).softmax(-1) @ x)


@pytest.mark.slow
def test_the_hooks_compile_into_one_graph_and_survive_checkpointing():
    model, x = cast_model(nn.Sequential(Positions(), Rotating())), torch.randn(2, 6, 8, dtype=BF16)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
    torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()
    assert model[1].out.weight.grad.dtype == BF16
    with pytest.raises(RuntimeError, match="same dtype"):  # nothing stays switched on
        torch.ones(2, 2) @ torch.ones(2, 2, dtype=BF16)


def test_what_a_model_widens_itself_stays_wide():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)
            self.register_buffer("ema_weight", torch.ones(8))

        def forward(self, x):
            return self.layer(x).float() + self.ema_weight

    model = cast_model(Head())
    assert model(torch.ones(8, dtype=BF16)).dtype == model.ema_weight.dtype == F32


def test_running_statistics_keep_moving():
    torch.manual_seed(0)
    norm = cast_model(nn.BatchNorm1d(4, momentum=0.01))
    for _ in range(1000):
        norm(torch.randn(64, 4, dtype=BF16) + 5)
    assert norm.running_mean.tolist() == pytest.approx([5] * 4, abs=0.03)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(6),
        lambda: nn.BatchNorm1d(6, affine=False),
        lambda: nn.BatchNorm1d(6, track_running_stats=False),
        lambda: nn.BatchNorm1d(6).bfloat16(),
        lambda: nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
        lambda: nn.Sequential(nn.LayerNorm(8), nn.GroupNorm(2, 6), nn.Conv1d(6, 6, 1)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.Sequential(Positions(), nn.TransformerEncoderLayer(8, 2, 8, dropout=0)),
        Attention,
        Rotating,
    ],
)
def test_it_still_runs_on_16_bit_inputs(make, dtype, device):
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Linear(8, 8), make(), nn.Linear(8, 8)).to(device)
    model, x = cast_model(copy.deepcopy(wide), dtype), torch.randn(3, 6, 8, device=device)
    wide.float()
    for training in (True, False):
        output = model.train(training)(x.to(dtype))
        assert output.dtype == dtype
        torch.testing.assert_close(output.float(), wide.train(training)(x), rtol=0, atol=0.05)
    output.sum().backward()
    assert model[0].weight.grad.dtype == dtype


def test_tables_keep_their_values_and_the_model_can_be_pickled_and_cast_again():
    model = nn.Sequential(Positions(), Attention())
    tables = {name: x.clone() for name, x in model.named_buffers() if "mask" not in name}
    assert cast_model(model) is model
    model = cast_model(pickle.loads(pickle.dumps(model)), torch.float16)
    torch.testing.assert_close({k: model.get_buffer(k) for k in tables}, tables, rtol=0, atol=0)
    assert model(torch.ones(6, 8).half()).dtype == torch.float16
    assert model.float()(torch.ones(6, 8)).dtype == F32


def test_ties_and_identities_are_kept():
    model = nn.ModuleList([nn.Embedding(5, 3), nn.Linear(3, 5), nn.Linear(5, 3)])
    model[1].weight, model[2].weight = model[0].weight, nn.Parameter(model[0].weight.T)
    model[1].bias.grad = torch.ones(5)
    before = list(map(id, model.parameters()))
    cast_model(model)
    assert list(map(id, model.parameters())) == before
    assert {p.dtype for p in model.parameters()} == {model[1].bias.grad.dtype} == {BF16}
    nn.init.normal_(model[1].weight)
    assert torch.equal(model[2].weight.T, model[0].weight)


def test_quantised_lazy_and_meta_layers():
    quantised = nn.Module()
    quantised.weight = nn.Parameter(torch.ones(2, dtype=torch.int8), requires_grad=False)
    quantised.scale = nn.Parameter(torch.ones(2))
    model = cast_model(nn.Sequential(quantised, nn.LazyLinear(2), nn.Linear(2, 2, device="meta")))
    assert [p.dtype for p in model.parameters()] == [torch.int8, F32, *[BF16] * 4]


def test_bad_calls_change_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    nn.init.constant_(model[1].bias, -1e5)
    with pytest.raises(ValueError, match=r"1.bias holds 1e\+05.*torch.bfloat16"):
        cast_model(model, torch.float16)
    with pytest.raises(ValueError, match=r"dtype must be torch\.bfloat16"):
        cast_model(model, torch.int8)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        cast_model(model.parameters())
    assert {p.dtype for p in model.parameters()} == {F32}


class Gate(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.weight, self.name = nn.Parameter(torch.ones(64, 4)), name
        self.register_parameter(name, nn.Parameter(torch.linspace(6.8, 7.05, 64), False))

    def forward(self, x):
        return x @ self.weight.T + getattr(self, self.name)


class Offsets(Gate):
    pass


@pytest.mark.parametrize("make", [lambda: Gate("bias"), lambda: Offsets("shift")])
def test_a_frozen_vector_that_is_really_a_buffer_keeps_its_values(make):
    model = cast_model(nn.Sequential(make(), nn.Linear(64, 2).requires_grad_(False)))
    assert len(getattr(model[0], model[0].name).unique()) == 64
    assert {p.dtype for p in (model[0].weight, *model[1].parameters())} == {BF16}
    assert model(torch.ones(4, dtype=BF16)).dtype == BF16


def test_what_a_diffusers_model_lists_stays_float32():
    model = nn.ModuleDict({"time_embedder": nn.Linear(2, 2), "block": nn.Linear(2, 2)})
    model._keep_in_fp32_modules = ["time_embedder"]
    assert [x.weight.dtype for x in cast_model(model).values()] == [F32, BF16]


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("as_parameter", [False, True])
def test_a_finite_mask_stays_finite(dtype, as_parameter):
    mask, model = torch.tensor([torch.finfo(F32).min, -1e9, -torch.inf, 0]), nn.Module()
    model.mask = nn.Parameter(mask, False) if as_parameter else nn.Buffer(mask)
    assert cast_model(model, dtype).mask.isinf().tolist() == [False, False, True, False]
    assert model.mask[0] == torch.finfo(dtype).min


class TimeFeatures(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape), requires_grad=False)

    def forward(self, t):
        phases = t @ self.weight.view(1, -1)
        return torch.cat([phases.sin(), phases.cos()], -1)


@pytest.mark.parametrize("shape", [(16,), (1, 16)])
def test_frozen_fourier_features_keep_their_phase(shape):
    torch.manual_seed(0)
    model, t = nn.Sequential(TimeFeatures(shape), nn.Linear(32, 8)), torch.tensor([[999.0], [997]])
    expected = model(t)
    torch.testing.assert_close(cast_model(model)(t).float(), expected, rtol=0, atol=0.02)
