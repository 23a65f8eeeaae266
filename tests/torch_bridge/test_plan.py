"""The cached plan: what it saves, and that it never goes stale."""

import gc
import weakref

import pytest
import torch

from jax_opt._for_torch import cpu_kernel
from tests.helpers import assert_same_bits, run_python
from tests.kernels_pallas.test_rules import Squashing
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_same_tensors,
    parameters,
    set_grads,
    snapshot,
    train,
)
from torch_bridge import SRSGD, SRAdamW
from torch_bridge._optimizer.elementwise import ElementwiseOptimizer
from torch_bridge._step import checks


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_a_step_on_the_cpu_kernel_never_starts_jax():
    program = """
import torch, torch_bridge
param = torch.nn.Parameter(torch.ones(3, dtype=torch.float16))
optimizer = torch_bridge.SRAdamW([param], lr=0.5, weight_decay=0, max_grad_norm=1.0)
scaler = torch.amp.GradScaler("cpu", init_scale=8)
scaler.scale(param.sum()).backward()
scaler.step(optimizer)
print(round(param[0].item(), 2))
"""
    assert run_python("-c", program, JAX_PLATFORMS="there_is_none").stdout == "0.5\n"


def test_groups_and_step_counts_share_one_launch_and_keep_their_own_values(monkeypatch):
    def build():
        params = parameters([(5, 7)] * 6)
        groups = [
            {"params": [p], "lr": 0.1 / (1 + i), "weight_decay": i % 2, "betas": (0.1 * i, 0.9)}
            | {"seed": i, "maximize": i == 3}
            for i, p in enumerate(params)
        ]
        optimizer = SRAdamW(groups)
        for i, p in enumerate(params):
            optimizer.state[p]["step"] = 3 * i
        return optimizer, params

    launches = counted(monkeypatch, cpu_kernel.runtime(), "halfstep_step_at")
    together = train(build()[0], [0])
    assert len(launches) == 1
    in_turn, params = build()
    for p in params:
        set_grads(params, 0)
        for other in params:
            other.grad = other.grad if other is p else None
        in_turn.step()
    assert_same_bits(snapshot(together), snapshot(in_turn))


def test_only_what_changed_is_checked_again(monkeypatch):
    optimizer = train(SRAdamW(params := parameters([(3,)] * 5)), [0])
    checked = counted(monkeypatch, checks, "check_gradient")
    optimizer.param_groups[0].update(lr=0.5, betas=(0.5, 0.6))
    train(optimizer, [1])  # with gradients at new addresses
    params[0].grad = None
    optimizer.step()
    assert not checked
    params[3].data = params[3].data.clone()
    train(optimizer, [2])
    assert [name for _, _, name in checked] == ["parameter 3 of group 0"]


def test_psgd_checks_again_only_after_a_change(monkeypatch):
    expected = snapshot(train(MAKERS["kron"](parameters()), [0, 1, 2]))
    optimizer = train(MAKERS["kron"](params := parameters()), [0])
    checked = counted(monkeypatch, checks, "check_gradient")
    train(optimizer, [1])
    assert not checked
    state = optimizer.state[params[0]]
    state["factor_0"] = state["factor_0"].T.contiguous().T  # the same values, in another order
    train(optimizer, [2])
    assert len(checked) == 1
    assert_same_bits(snapshot(optimizer), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda group, state: state.update(factor_0=torch.eye(2)), r"has shape \(2, 2\)"),
        (lambda group, state: state["factor_0"].untyped_storage().resize_(0), "memory"),
        (lambda group, state: state.update(step=-1), "steps taken so far"),
        (lambda group, state: group.update(stacked=1), "settings that the state was made with"),
        (lambda group, state: group.update(max_dense_size=1), "settings that the state was"),
    ],
)
def test_psgd_refuses_a_change_between_steps_before_it_writes(change, message):
    optimizer = train(MAKERS["kron"](params := parameters([(2, 5, 7)]), stacked=True), [0, 1])
    state = optimizer.state[params[0]]
    before = [x.clone() for x in (params[0], state["exp_avg"])]
    change(optimizer.param_groups[0], state)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_same_tensors(before, [params[0], state["exp_avg"]])


def test_a_plan_can_run_some_of_its_parameters():
    optimizer, expected = SRAdamW(params := parameters()), SRAdamW(others := parameters())
    set_grads(params, 0)
    set_grads(others, 0)
    others[0].grad = None
    expected.step()
    with torch.no_grad():
        optimizer._take_step([1])
    assert_same_bits(snapshot(optimizer), snapshot(expected))


@pytest.mark.parametrize("name", ["adamw", "kron"])
def test_no_replaced_tensor_is_kept_alive(route, name):
    optimizer = train(MAKERS[name](params := parameters(), backend=route, max_grad_norm=1.0), [0])
    state = optimizer.state[params[0]]
    old = [weakref.ref(state["exp_avg"]), weakref.ref(params[0].grad)]
    state["exp_avg"], params[0].grad = state["exp_avg"].clone(), None
    gc.collect()
    assert [ref() for ref in old] == [None, None]


def test_settings_that_change_in_place_are_followed():
    param = torch.nn.Parameter(torch.zeros(1))
    rate, decay = torch.tensor(1.0), torch.tensor(0.0)
    optimizer, param.grad = SRSGD([param], rate, weight_decay=decay), torch.ones(1)
    optimizer.step()
    rate.fill_(2)
    decay.fill_(3)
    optimizer.step()
    assert param.item() == -1 - 2 * (1 - 3)
    optimizer.param_groups[0]["momentum"] = 1.5
    with pytest.raises(ValueError, match="momentum must lie"):
        optimizer.step()


@pytest.mark.parametrize("by_tanh", [False, True])
def test_an_unknown_rule_runs_as_itself(any_route, by_tanh):
    rule = Squashing("l2", by_tanh)

    class Squashed(ElementwiseOptimizer):
        _kind, _setting_names, _rule = (
            "Squashed",
            ("bound", "weight_decay"),
            staticmethod(lambda _: rule),
        )

    (param,) = parameters([(40,)], "float32")
    start, defaults = param.detach().clone(), SRSGD([param], 0.1, backend=any_route).defaults
    train(Squashed([param], {**defaults, "bound": 0.5}), [0, 0])
    steps = sum(torch.tensor(rule.squash(n * param.grad.cpu().numpy())) for n in (1, 2))
    torch.testing.assert_close(param.detach(), start - 0.1 * steps)


def test_a_smaller_tensor_at_a_freed_ones_address_is_noticed():
    memory = bytearray(256)  # stands in for an allocator that hands the same address out again
    (param,) = params = parameters([(128,)])
    optimizer = SRSGD(params, momentum=0.9)
    moment = optimizer.state[param]["momentum_buffer"]
    moment.data = torch.frombuffer(memory, dtype=torch.bfloat16)
    train(optimizer, [0, 1])
    moment.data = torch.frombuffer(memory, dtype=torch.bfloat16, count=8)
    with pytest.raises(ValueError, match=r"has shape \(8,\)"):
        optimizer.step()


@pytest.mark.parametrize("which", ["weight", "moment", "moment in place"])
def test_another_view_of_the_same_memory_is_noticed(which):
    results = []
    for copy in (lambda x: x, torch.Tensor.contiguous):
        optimizer = train(SRAdamW(params := parameters([(6, 6)]), lr=0.1), [0, 1])
        state = optimizer.state[params[0]]
        if which == "weight":
            params[0].data = copy(params[0].data.T)
        else:
            state["exp_avg"] = copy(
                state["exp_avg"].T if which == "moment" else state["exp_avg"].t_()
            )
        results.append(snapshot(train(optimizer, [2])))
    assert_same_bits(*results)
