"""`stochastic_rounding`."""

import collections
import contextlib

import pytest
import torch

from bench._memory import torch_peak_bytes
from torch_bridge import stochastic_rounding
from torch_bridge._routes import launch, selection
from torch_bridge._routes.launch import Launcher

BF16, SIZE, SMALL = torch.bfloat16, 2**16, 2.0**-13


def small(x):
    return torch.full_like(x, SMALL)


def first(x, function):
    function([x])
    return x


WAYS = {
    "in place": lambda x: x.add_(SMALL),
    "a new tensor": lambda x: x + small(x),
    "a float32 scalar": lambda x: x + torch.tensor(SMALL),
    "a float32 operand": lambda x: x.add_(small(x).float()),
    "out": lambda x: torch.add(x, small(x), out=x.new_empty(0)),
    "a transposed view": lambda x: x.view(256, -1).T.mul_(1 + SMALL),
    "foreach": lambda x: torch._foreach_add([x, x.float()], SMALL)[0],
    "foreach in place": lambda x: first(
        x, lambda xs: torch._foreach_addcmul_(xs, xs, xs, torch.tensor([SMALL], device="cpu"))
    ),
    "a cast": lambda x: (x.float() + SMALL).to(x.dtype),
    "a copy": lambda x: x.copy_(x.double() + SMALL),
    "a sum": lambda x: torch.stack([x, small(x)]).sum(0),
    "a product of matrices": lambda x: torch.stack([x, small(x)], 1) @ x.new_ones(2, 1),
    "index_add": lambda x: x.index_add_(0, torch.arange(SIZE), small(x)),
}


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("way", WAYS)
def test_a_small_change_is_kept_on_average(way, dtype, context):
    assert (WAYS[way](torch.ones(SIZE, dtype=dtype)) == 1).all()
    with context(), stochastic_rounding(0):
        result = WAYS[way](torch.ones(SIZE, dtype=dtype))
    assert result.dtype == dtype
    assert result.unique().tolist() == [1, 1 + torch.finfo(dtype).eps]
    assert result.double().mean().item() - 1 == pytest.approx(SMALL, rel=0.1)


def test_all_else_is_untouched():
    def run():
        torch.manual_seed(0)
        x, wide = torch.randn(64, 8, dtype=BF16), torch.randn(64, 8)
        x.T[0].zero_()
        special = torch.tensor([torch.inf, -torch.inf, torch.nan], dtype=BF16)
        results = [
            x,
            x * wide,
            wide / 3,
            x > 0.3,
            x.sum(dtype=torch.float32),
            x.max(0).values,
            -x,
            special * 2,
        ]
        return (
            *results,
            x.clone().bernoulli_(0.5),
            torch.arange(9) * 2,
            x.to("meta").mul(3).shape,
            torch.get_rng_state(),
        )

    expected = run()
    with stochastic_rounding():
        got = run()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def nudged(seed, size=SIZE, shape=(-1,)):
    with stochastic_rounding(seed):
        return torch.ones(size, dtype=BF16).view(shape).add_(torch.full((1,), 0.004)).flatten()


def test_the_noise_is_new_in_each_block_and_operation_unless_it_is_seeded():
    assert torch.equal(nudged(1), nudged(1))
    assert not torch.equal(nudged(1), nudged(2))
    assert not torch.equal(nudged(None), nudged(None))
    with stochastic_rounding(1):
        x = torch.ones(SIZE, dtype=BF16)
        assert not torch.equal(x + 0.004, x + 0.004)


def test_a_large_tensor_goes_in_chunks_with_the_same_noise():
    with torch.device("cpu"):
        x, expected = torch.ones(2**22 + 5, dtype=BF16), nudged(1, 2**22 + 5)
    with stochastic_rounding(1):
        peak = torch_peak_bytes(lambda: x.add_(0.004), "cpu")
    assert torch.equal(x, expected)
    assert peak < x.nbytes / 2


def test_a_large_result_is_made_in_chunks_too():
    with torch.device("cpu"):
        x, expected = torch.ones(2**22 + 5, dtype=BF16), nudged(1, 2**22 + 5)
    results = []
    with stochastic_rounding(1):
        peak = torch_peak_bytes(lambda: results.append(x + 0.004), "cpu")
        signs, (mantissas, exponents) = x.signbit(), x.frexp()
    assert torch.equal(results[0], expected)
    assert peak < 1.5 * x.nbytes
    assert (signs.dtype, mantissas.dtype, exponents.dtype) == (torch.bool, BF16, torch.int32)


def test_gradients_flow_and_writes_are_seen_by_autograd():
    x = torch.full((4,), 3.0, dtype=BF16, requires_grad=True)
    with stochastic_rounding():
        (y := x * x).sum().backward(retain_graph=True)
        x.detach().add_(1)
    assert x.grad.tolist() == [6] * 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_bad_seed():
    with pytest.raises((TypeError, ValueError), match="seed"), stochastic_rounding(0.5):
        pass


def test_every_route_rounds_alike(any_route, monkeypatch):
    with torch.device("cpu"):
        expected = nudged(1, 3001)
    route_for = selection.route_for
    monkeypatch.setattr(selection, "route_for", lambda _, *work: route_for(any_route, *work))
    monkeypatch.setattr(launch, "_launchers", collections.defaultdict(Launcher))
    assert torch.equal(nudged(1, 3001).cpu(), expected)
