"""Wrapped optimizers that are rebuilt, interrupted, nested, opaque or stepped in backward."""

import copy
import functools

import pytest
import torch
from torch import nn

from tests.torch_bridge.helpers import assert_same_tensors, parameters, params_of, train
from tests.torch_bridge.test_any_optimizer import assert_moves_as_in_float32, movement
from torch_bridge import (
    SRAdamW,
    _rounding_mode,
    describe,
    step_in_backward,
    stochastic_rounding,
    with_stochastic_rounding,
)
from torch_bridge._routes.launch import Launcher


def weight(dtype=torch.bfloat16):
    return nn.Parameter(torch.full((64, 64), 1.5, dtype=dtype))


def noisy(t, like):
    generator = torch.Generator(like.device).manual_seed(t)
    return (1 + 0.5 * torch.randn(like.shape, generator=generator)).to(like.dtype)


def moved(param):
    return 1.5 - param.detach().double().mean().item()


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_interrupt_inside_the_rounding_leaves_the_old_values(wrapped, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    optimizer = with_stochastic_rounding(torch.optim.SGD([p := weight()], 0.1))
    p.grad = torch.ones_like(p)
    monkeypatch.setattr(Launcher, "add", interrupted)
    with pytest.raises(KeyboardInterrupt), stochastic_rounding(), torch.no_grad():
        optimizer.step() if wrapped else p.sub_(0.1)
    assert (p == 1.5).all()
    monkeypatch.undo()
    optimizer.step()
    assert moved(p) == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("copies", [False, True])
def test_a_wrapped_optimizer_that_is_rebuilt(copies):
    def run(p):
        for t in range(200):
            if t % 5 == 0:
                p = copy.deepcopy(p) if copies else p
                optimizer = with_stochastic_rounding(torch.optim.AdamW([p], 1e-4, weight_decay=0))
            p.grad = noisy(t, p)
            optimizer.step()
        return p

    ours, exact = run(weight()), run(weight(torch.float32))
    assert moved(ours) == pytest.approx(moved(exact), rel=0.05)
    assert (ours == 1.5).float().mean() < (0.3 if copies else 0.15)  # and 0.08 with ideal noise


@pytest.mark.parametrize("is_constant", [False, True])
def test_one_seed_at_every_entry_of_the_block(is_constant):
    x = weight().detach()
    for t in range(200):
        with stochastic_rounding(seed=42):
            x.mul_(1.0).sub_(1 if is_constant else noisy(t, x), alpha=2e-4)
    assert moved(x) == pytest.approx(0.04, rel=0.05)
    assert x.float().std() < 0.03


@pytest.mark.parametrize("wrapped", [False, True])
def test_decay_alone_in_an_optimizer_that_is_rebuilt(wrapped):
    p = weight()
    p.grad = torch.zeros_like(p)
    for _ in range(200):
        cls = torch.optim.AdamW if wrapped else SRAdamW
        optimizer = with_stochastic_rounding(cls([p], weight_decay=0.1))
        for _ in range(5):
            optimizer.step()
    assert p.double().mean().item() == pytest.approx(1.357, abs=0.003)
    assert 1.2 < p.min() < p.max() < 1.49


def test_the_seed_of_a_rebuilt_optimizer_is_saved_and_one_of_the_users_is_kept():
    train(SRAdamW(params := parameters()), [0])
    assert SRAdamW(params, seed=7).param_groups[0]["seed"] == 7
    rebuilt = train(SRAdamW(params), [1])
    (resumed := SRAdamW(copy.deepcopy(params))).load_state_dict(rebuilt.state_dict())
    assert_same_tensors(*(params_of(train(x, [2, 3])) for x in (rebuilt, resumed)))


@torch.library.custom_op("halfstep_tests::descend", mutates_args=("weights",))
def descend(weights: torch.Tensor, grad: torch.Tensor, rate: float) -> None:
    weights.sub_(grad, alpha=rate)


def through_a_pointer(weights, grad, rate):
    values = (weights.float() - rate * grad.float()).to(weights.dtype)
    weights.view(torch.int16).numpy()[:] = values.view(torch.int16).numpy()


class Opaque(torch.optim.Optimizer):
    def __init__(self, params, write, has_state=False):
        super().__init__(params, {"lr": 4e-4})
        self.write, self.has_state = write, has_state

    @torch.no_grad()
    def step(self, closure):
        closure()
        for p in params_of(self):
            if self.has_state:
                self.write(self.state[p].setdefault("moment", torch.zeros_like(p)), p.grad, 1.0)
            self.write(p.detach(), p.grad, 4e-4)


def test_another_librarys_operations_are_rounded():
    assert_moves_as_in_float32(functools.partial(Opaque, write=descend))


def test_a_step_that_compiles_itself_is_rounded():
    def descend(weights, grad, rate):
        weights.copy_(weights.float() - rate * grad.float())

    write = torch.compile(descend, fullgraph=True, backend="eager")
    assert_moves_as_in_float32(functools.partial(Opaque, write=write))


@pytest.mark.parametrize("has_state", [False, True])
def test_writes_that_cannot_be_seen_are_refused(has_state):
    make = functools.partial(Opaque, write=through_a_pointer, has_state=has_state)
    with torch.device("cpu"), pytest.raises(RuntimeError, match="does not write its weights with"):
        movement(make, torch.bfloat16, with_stochastic_rounding, steps=2 if has_state else 40)


class SlowToStart(torch.optim.SGD):
    """As Prodigy is at a rate of zero: it makes state, and writes nothing."""

    def step(self):
        for p in params_of(self):
            self.state[p]["last"] = p.grad * 2
        if self.param_groups[0]["lr"]:
            super().step()


def test_an_optimizer_may_leave_its_weights_alone():
    optimizer = train(with_stochastic_rounding(SlowToStart([p := weight()], 0.0)), range(40))
    optimizer.param_groups[0]["lr"], p.grad = 1e-3, torch.ones_like(p)
    optimizer.step()
    assert moved(p) == pytest.approx(1e-3, rel=0.15)


class SharpnessAware(torch.optim.Optimizer):
    """After Foret and others (2021): the gradient is taken a short way up the slope."""

    def __init__(self, params, inner):
        super().__init__(params, {})
        self.inner = inner(self.param_groups, lr=4e-4)

    @torch.no_grad()
    def first_step(self):
        for p in params_of(self):
            self.state[p]["old"] = p.detach().clone()
            p.add_(p.grad, alpha=0.05)

    @torch.no_grad()
    def second_step(self):
        for p in params_of(self):
            p.data = self.state[p]["old"]
        self.inner.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


@pytest.mark.parametrize("inner", [torch.optim.SGD, SRAdamW])
@pytest.mark.parametrize("in_two_calls", [False, True])
def test_an_optimizer_around_another(inner, in_two_calls):
    def run(p):
        optimizer = with_stochastic_rounding(SharpnessAware([p], inner))
        for t in range(100):
            p.grad = noisy(t, p)
            if in_two_calls:
                optimizer.first_step()
                optimizer.second_step()
            else:
                optimizer.step(closure=int)
        return moved(p)

    assert run(weight()) == pytest.approx(run(weight(torch.float32)), rel=0.05)


def test_a_wrapper_that_shares_its_groups_is_described_as_rounding():
    outer = SharpnessAware([weight()], torch.optim.SGD)
    outer.optimizer, outer.param_groups = outer.inner, outer.inner.param_groups
    assert "updates are lost" in describe(outer)
    assert "updates are lost" not in describe(with_stochastic_rounding(outer))


def test_any_optimizer_steps_in_backward():
    def run(dtype, early):
        params, calls = [weight(dtype) for _ in range(20)], []  # which take several batches
        groups = [{"params": params[:3], "lr": 1e-4}, {"params": params[3:]}]
        optimizer = with_stochastic_rounding(torch.optim.Adafactor(groups, 3e-4))
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        _handle = early and step_in_backward(optimizer)
        for t in range(30):
            sum((p * noisy(t, p)).sum() for p in params).backward()
            assert (type(params[0].grad) is torch.Tensor) != early
            optimizer.step()
            optimizer.zero_grad()
        assert len(calls) == 30
        assert len(optimizer.state) == len(params)
        return [moved(torch.cat(x)) for x in (params[:3], params[3:])]

    assert run(torch.bfloat16, True) == pytest.approx(run(torch.float32, False), rel=0.05)


class Counting(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1


@pytest.mark.parametrize("cls", [torch.optim.LBFGS, Counting])
def test_one_that_does_not_step_each_parameter_alone_is_refused_in_backward(cls):
    optimizer = with_stochastic_rounding(cls([weight()]))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(TypeError, match="each parameter by itself"):
        step_in_backward(optimizer)
    assert optimizer.state_dict() == before


def test_a_dtype_that_is_asked_for_holds_inside_the_block():
    x = parameters([(8, 8)])[0].detach()
    expected = torch._foreach_norm([x], 2, torch.float32), x.sum(dtype=torch.float32)
    with stochastic_rounding():
        got = torch._foreach_norm([x], 2, torch.float32), x.sum(dtype=torch.float32)
    torch.testing.assert_close(got, expected)


def test_a_products_out_dtype_and_a_copy_that_does_not_wait():
    calls = []

    class AsOnAGpu(_rounding_mode.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.dtype:
                assert args[0].dtype == torch.bfloat16
                return args[0].float() @ args[1].float()
            if (kwargs or {}).get("non_blocking"):
                calls.append(args[0].dtype)
            return func(*args, **kwargs or {})

    x = weight().detach()
    with AsOnAGpu(), stochastic_rounding():
        assert torch.mm(x, x, out_dtype=torch.float32).dtype == torch.float32
        torch.full((4,), 1.001).to("cpu", torch.bfloat16, non_blocking=True)
    assert calls == [torch.bfloat16]  # It was rounded before it left.
