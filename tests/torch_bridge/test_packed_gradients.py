"""`grad_dtype="int8"`."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.helpers import assert_same_bits
from tests.reference import int8
from tests.torch_bridge.helpers import MAKERS, assert_as_on_the_cpu, parameters, snapshot, to_numpy
from torch_bridge import SRSGD, SRAdamW, step_in_backward
from torch_bridge._gradients.packed import PackedGradient
from torch_bridge._routes import packing

SHAPES = (70, 128), (16, 64, 3, 3), (5, 7)
OURS = [name for name in MAKERS if name != "optax"]


def backward(params, seed, scale=1.0):
    """Adds a random gradient to each parameter, and returns those."""
    generator = torch.Generator("cpu").manual_seed(seed)
    grads = [torch.randn(p.shape, generator=generator, device="cpu").to(p) * scale for p in params]
    torch.autograd.backward(params, [x.clone() for x in grads])
    return grads


def train(optimizer, steps=2):
    params = optimizer.param_groups[0]["params"]
    for step in range(steps):
        for number in range(2):
            backward(params, 2 * step + number)
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(optimizer)


def distance(got, wanted):
    return ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()


@pytest.fixture
def packed_and_plain():
    """A packed gradient's parameter, and one with the same values in a plain gradient."""
    ours, plain = (nn.Linear(128, 64, bias=False, dtype=torch.bfloat16) for _ in range(2))
    _optimizer = SRSGD(ours.parameters(), grad_dtype="int8")
    backward([ours.weight], 0)
    plain.weight.grad = ours.weight.grad.clone()
    assert (type(ours.weight.grad), type(plain.weight.grad)) == (PackedGradient, torch.Tensor)
    return ours, plain


def test_each_addition_is_rounded_as_the_reference_says():
    _optimizer = SRSGD(params := parameters([(128, 128)]), grad_dtype="int8")
    exact = 0
    for seed in range(2):
        exact = exact + backward(params, seed)[0].double().numpy()
        _, codes, scales, *_ = params[0].grad.packed
        assert codes.nbytes + scales.nbytes == 128 * 128 * 33 / 32
        codes, scales = codes.double().numpy(), to_numpy(scales).reshape(128, 2)
        int8.assert_gradient_coded_from(codes, scales, exact)
        exact = int8.fourth_powers(codes, scales)
        np.testing.assert_allclose(params[0].grad.float().numpy(), exact, rtol=2**-8)


def test_every_route_gives_the_cpu_kernels_bits(any_route):
    def run(backend):
        options = {"state_dtype": "int8", "grad_dtype": "int8", "max_grad_norm": 1.0}
        return train(SRAdamW(parameters(SHAPES), 0.01, backend=backend, **options), 1)

    with torch.device("cpu"):
        expected = run("cpu")
    assert_as_on_the_cpu(run(any_route), expected, torch.empty(0).device)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_step_is_the_one_that_the_decoded_gradient_gives(name, dtype):
    ours, plain, before = (parameters(SHAPES, dtype) for _ in range(3))
    optimizers = [MAKERS[name](ours, grad_dtype="int8", max_grad_norm=9.0)]
    optimizers.append(MAKERS[name](plain, max_grad_norm=9.0))
    backward(ours, 0)
    assert [type(p.grad) for p in ours] == [PackedGradient, PackedGradient, torch.Tensor]
    for p, q in zip(ours, plain, strict=True):
        q.grad = p.grad.clone()
    for optimizer in optimizers:
        optimizer.step()
    for p, q, old in zip(ours, plain, before, strict=True):
        if dtype == "float32":
            assert distance(p - old, q - old) < 1e-3
        torch.testing.assert_close(p, q, rtol=2**-6, atol=1e-3)


def test_an_elementwise_step_and_clipping_decode_nothing(monkeypatch):
    monkeypatch.delattr(packing.Packed, "decoded")
    optimizer = SRAdamW(params := parameters(SHAPES), grad_dtype="int8", skip_nonfinite=True)
    for foreach in (False, True):
        grads = [a + b for a, b in zip(backward(params, 0), backward(params, 1), strict=True)]
        norm = nn.utils.clip_grad_norm_(params, 1.0, foreach=foreach)
        assert norm.item() == pytest.approx(nn.utils.get_total_norm(grads).item(), rel=0.01)
        assert nn.utils.clip_grad_norm_(params, 1.0).item() == pytest.approx(1, rel=0.01)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def _assign_data(model):
    model.weight.grad.data = model.weight.grad.data * 3


def _in_inference_mode(model):
    with torch.inference_mode():
        return model.weight.grad.reshape(-1).to(torch.float32).contiguous()


USES = {
    "clip by the largest": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1, "inf"),
    "clip values": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.5),
    "clip values together": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.5, foreach=True),
    "zero": lambda m: m.zero_grad(set_to_none=False),
    "scale data": lambda m: m.weight.grad.data.mul_(-0.3),
    "divide": lambda m: m.weight.grad.div_(torch.tensor(4)),
    "mask": lambda m: m.weight.grad.mul_(torch.arange(128) % 2),
    "assign a row": lambda m: m.weight.grad.__setitem__(0, 0),
    "assign by a mask": lambda m: m.weight.grad.__setitem__(m.weight.grad > 0, 0),
    "write to a view's chunk": lambda m: m.weight.grad.t().chunk(2)[1].neg_(),
    "write as out": lambda m: torch.neg(m.weight.grad, out=m.weight.grad),
    "add to itself": lambda m: m.weight.grad.add_(m.weight.grad),
    "assign data": _assign_data,
    "norms of rows": lambda m: m.weight.grad.norm(dim=1),
    "flatten": lambda m: torch.cat([m.weight.grad.view(-1), m.weight.grad.flatten()]),
    "to a list": lambda m: torch.tensor(m.weight.grad[1].tolist()),
    "in inference mode": _in_inference_mode,
    "cast the model": lambda m: m.float().weight.grad,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_is_used_as_a_plain_gradient(packed_and_plain, use):
    results = list(map(use, packed_and_plain))
    for got, wanted in (results, [model.weight.grad for model in packed_and_plain]):
        if wanted is not None:
            assert got.dtype == wanted.dtype
            torch.testing.assert_close(got.clone(), wanted, rtol=0.1, atol=0.01)


def test_it_is_printed_saved_and_copied_as_a_plain_one(packed_and_plain):
    ours, plain = packed_and_plain
    assert repr(ours.weight.grad) == repr(plain.weight.grad)
    torch.save(ours.weight.grad, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), plain.weight.grad)
    assert torch.equal(copy.deepcopy(ours.weight.grad), plain.weight.grad)
    torch.save(twin := copy.deepcopy(ours), io.BytesIO())
    assert torch.equal(twin.weight, ours.weight)
    with pytest.raises(RuntimeError, match="clone"):
        ours.weight.grad.t_()


def test_a_view_of_a_packed_gradient_can_be_stepped():
    optimizer = SRSGD(params := [nn.Parameter(torch.zeros(64, 64))], 1.0, grad_dtype="int8")
    (grad,) = backward(params, 0)
    params[0].grad = params[0].grad.t()
    optimizer.step()
    assert distance(params[0], -grad.t()) < 0.03


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_one_bad_element_skips_the_step_and_no_other(bad, any_route):
    options = {"grad_dtype": "int8", "skip_nonfinite": True, "backend": any_route}
    optimizer = SRAdamW(params := parameters([(64, 64)]), **options)
    before = snapshot(optimizer)
    backward(params, 0)
    (grad := torch.zeros_like(params[0]))[3, 5] = bad
    params[0].backward(grad)
    backward(params, 1)
    assert not params[0].grad.norm().isfinite()
    optimizer.step()
    assert_same_bits(snapshot(optimizer), before)
    optimizer.zero_grad(set_to_none=False)
    backward(params, 2)
    optimizer.step()
    assert (optimizer.state[params[0]]["step"], optimizer.param_groups[0]["skipped_steps"]) == (
        1,
        1,
    )


def test_float16_with_a_scaler():
    params = [nn.Parameter(torch.zeros(64, 64, dtype=torch.float16))]
    optimizer, scaler = SRSGD(params, 1.0, grad_dtype="int8"), torch.amp.GradScaler("cpu", 2.0**16)
    for moved in (0, 1):  # the first gradient overflows
        for _ in range(2):
            scaler.scale(params[0].float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert params[0].float().mean().item() == pytest.approx(-2 * moved, rel=0.01)


def test_a_zero_row_never_moves_and_a_huge_column_hardly_slows_its_neighbours():
    def progress(grad_dtype):
        param, generator = nn.Parameter(torch.zeros(128, 64)), torch.Generator().manual_seed(0)
        optimizer = SRAdamW([param], 1e-3, weight_decay=0, grad_dtype=grad_dtype)
        for _ in range(50):
            for _ in range(8):
                grad = torch.randn(128, 64, generator=generator) + 0.3
                grad[:, 0] *= 1e4
                grad[0] = 0
                param.backward(grad)
            optimizer.step()
            optimizer.zero_grad()
        assert not param[0].any()
        return param[1:, 1:].mean().item()

    assert progress("int8") / progress(None) > 0.95


class Tied(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.reentrant = nn.Embedding(64, 64), reentrant
        self.inner, self.unused = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, ids):
        x = self.embedding(ids)
        for _ in range(2):
            x = checkpoint(self.inner, x, use_reentrant=self.reentrant).tanh()
        return (x @ self.embedding.weight.T).logsumexp(-1).mean()


@pytest.mark.parametrize("reentrant", [False, True])
def test_tied_weights_checkpointing_and_an_unused_parameter(reentrant):
    ours, plain = Tied(reentrant), Tied(reentrant)
    _optimizer = SRAdamW(ours.parameters(), grad_dtype=torch.int8)
    for model in (ours, plain):
        for ids in torch.arange(64).chunk(4):
            model(ids).backward()
    assert ours.unused.weight.grad is None
    for name in ("embedding.weight", "inner.weight"):
        got, wanted = (model.get_parameter(name).grad for model in (ours, plain))
        assert type(got) is PackedGradient
        assert distance(got, wanted) < 0.05


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gradient_with_a_graph_stays_differentiable():
    _optimizer = SRSGD([param := nn.Parameter(torch.ones(64, 64))], grad_dtype="int8")
    param.sum().backward()
    param.pow(3).sum().backward(create_graph=True)
    torch.testing.assert_close(param.grad, torch.full((64, 64), 4.0), rtol=0.01, atol=0)
    assert torch.equal(torch.autograd.grad(param.grad.sum(), param)[0], torch.full((64, 64), 6.0))


def test_offload_and_stepping_in_backward_give_the_same_bits():
    def build(**options):
        return SRAdamW(parameters(SHAPES), 0.01, state_dtype="int8", grad_dtype="int8", **options)

    assert_same_bits(train(build(offload=True)), expected := train(build()))
    handle = step_in_backward(optimizer := build())
    for step in range(2):
        with handle.accumulating():
            backward(params := optimizer.param_groups[0]["params"], 2 * step)
        assert type(params[0].grad) is PackedGradient
        backward(params, 2 * step + 1)
        optimizer.step()
    assert_same_bits(snapshot(optimizer), expected)


def test_the_setting_belongs_to_this_process_and_may_differ_by_group():
    params = parameters([(64, 64)] * 2)
    groups = [{"params": params[:1]}, {"params": params[1:], "grad_dtype": None}]
    optimizer = SRSGD(groups, grad_dtype="int8")
    plain = SRSGD([{"params": [p]} for p in parameters([(64, 64)] * 2)])
    assert optimizer.param_groups[0].keys() == plain.param_groups[0].keys()
    optimizer.load_state_dict(plain.state_dict())
    backward(params, 0)
    assert [type(p.grad) for p in params] == [PackedGradient, torch.Tensor]
    with pytest.raises(ValueError, match="grad_dtype must be one of int8"):
        SRSGD(parameters(), grad_dtype=torch.bfloat16)
