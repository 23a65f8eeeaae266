"""Ordinary things that users do to gradients, each of which once lost an update."""

import concurrent.futures
import contextlib
import gc
import io
import threading
import time
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_bridge
from tests.helpers import run_python
from tests.torch_bridge.graphs import captured_and_run
from torch_bridge import SRSGD, step_in_backward
from torch_bridge._gradients import sums

LONG_OR_INT8 = pytest.mark.parametrize(("passes", "grad_dtype"), [(40, None), (4, "int8")])


def weight():
    return nn.Parameter(torch.zeros(64, 64, dtype=torch.bfloat16))


def backward(p, passes=1):
    for _ in range(passes):
        p.sum().backward()


def movement(optimizer, p):
    before = p.detach().float()
    optimizer.step()
    optimizer.zero_grad()
    return (before - p.detach()).mean().item()


def near(value):
    return pytest.approx(value, rel=0.01)


@LONG_OR_INT8
def test_a_write_to_the_gradients_data_is_kept(passes, grad_dtype):
    optimizer = SRSGD([p := weight()], 1.0, grad_dtype=grad_dtype)
    backward(p, passes)
    p.grad.data = p.grad.data / passes
    assert movement(optimizer, p) == near(1)


def test_a_long_sum_on_a_parameter_that_the_last_step_did_not_use():
    optimizer = SRSGD([a := weight(), b := weight()], 1.0)
    backward(a)
    movement(optimizer, a)
    backward(b, 512)
    assert type(b.grad) is torch.Tensor
    assert movement(optimizer, b) == near(512)


@pytest.mark.parametrize("change", ["load", "cast", "unfreeze", "replace", "replace the list"])
@pytest.mark.parametrize("swaps", [False, True])
def test_a_long_sum_after_the_parameter_has_changed(change, swaps, request):
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    model = nn.ParameterList([weight().requires_grad_(change != "unfreeze")])
    optimizer = SRSGD(model.parameters(), 1.0)
    if change == "load":
        model.load_state_dict({"0": torch.zeros(64, 64)})
    elif change == "cast":
        model.float().bfloat16()
    elif change == "unfreeze":
        model.requires_grad_()
    elif change == "replace":
        optimizer.param_groups[0]["params"][0] = model[0] = weight()
    else:
        model[0] = weight()
        optimizer.param_groups[0]["params"] = list(model)
    backward(model[0], 512)
    assert movement(optimizer, model[0]) == near(512)


def _cast_and_back(model, optimizer):
    model.float().bfloat16()


def _replace_the_gradient(model, optimizer):
    model[0].grad = model[0].grad.nan_to_num()


def _drop_a_group(model, optimizer):
    del optimizer.param_groups[:-1]


@pytest.mark.parametrize("event", [_cast_and_back, _replace_the_gradient, _drop_a_group])
def test_a_long_sum_goes_on_through(event):
    model = nn.ParameterList([weight()])
    optimizer = SRSGD([{"params": [weight()]}, {"params": model.parameters()}], 1.0)
    for _ in range(25):
        backward(model[0], 20)
        event(model, optimizer)
    assert movement(optimizer, model[0]) == near(500)


def test_a_long_sum_on_a_parameter_that_was_appended_to_its_group():
    (optimizer := SRSGD([weight()], 1.0)).param_groups[0]["params"].append(p := weight())
    backward(p, 512)
    assert movement(optimizer, p) == near(512)


def test_a_long_sum_from_two_threads(monkeypatch):
    add, inside = sums._Sum.add, threading.Lock()

    def slow_add(*args):
        assert inside.acquire(blocking=False), "two threads add at once"
        time.sleep(1e-4)
        add(*args)
        inside.release()

    monkeypatch.setattr(sums._Sum, "add", slow_add)
    optimizer = SRSGD([p := weight()], 1.0)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(backward, [p, p], [250, 250]))
    assert movement(optimizer, p) == near(500)


def test_a_compiled_step_does_not_compile_the_hook():
    torch.compiler.reset()
    _optimizer = SRSGD(params := [nn.Parameter(torch.zeros(n)) for n in range(2, 5)])
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.compile(lambda: torch.cat(params).sum().backward(), backend="eager")()
    assert all(p.grad.eq(1).all() for p in params)


def test_a_new_optimizer_on_frozen_weights_ends_stepping_in_backward():
    step_in_backward(SRSGD([p := weight()], 100.0))
    optimizer = SRSGD([p.requires_grad_(False)], 1.0)
    backward(p.requires_grad_())
    assert movement(optimizer, p) == 1


@pytest.mark.parametrize("drops_the_second", [False, True])
def test_two_optimizers_on_one_parameter(drops_the_second):
    optimizers = [SRSGD([p := weight()], 1.0), SRSGD([p], 1.0)]
    if drops_the_second:
        optimizers.pop()
    for optimizer in optimizers * 2:
        backward(p, 400)
        assert movement(optimizer, p) == near(400)
        p.detach().zero_()


def test_an_earlier_optimizer_packs_no_gradient_of_a_later_one():
    _earlier, _later = SRSGD([p := weight()], grad_dtype="int8"), SRSGD([p])
    backward(p)
    assert type(p.grad) is torch.Tensor


def test_a_wrapped_optimizer_after_add_param_group():
    optimizer = torch_bridge.with_stochastic_rounding(torch.optim.SGD([weight()], 1.0))
    optimizer.add_param_group({"params": [p := weight()]})
    backward(p, 512)
    assert movement(optimizer, p) == near(512)


def test_a_watched_parameter_is_saved_as_torchs_own():
    _optimizer = SRSGD([p := weight()])
    torch.save(p, file := io.BytesIO())
    _other = SRSGD([loaded := torch.load(io.BytesIO(file.getvalue()), weights_only=True)])
    backward(loaded, 512)
    assert loaded.grad.float().mean().item() == near(512)


@LONG_OR_INT8
@pytest.mark.parametrize("compiled", ["an addition", "backward", "autograd"])
def test_compiled_code_gives_eagers_values(compiled, passes, grad_dtype):
    torch.compiler.reset()
    optimizer = SRSGD([p := weight()], 1.0, grad_dtype=grad_dtype)
    with torch._dynamo.config.patch(compiled_autograd=compiled == "autograd"):
        if compiled == "an addition":
            backward(p, passes - 1)
            torch.compile(lambda x: p.grad.add_(x), backend="aot_eager")(torch.ones_like(p))
        else:
            one_pass = torch.compile(lambda: p.sum().backward(), backend="aot_eager")
            for _ in range(passes):
                one_pass()
    assert movement(optimizer, p) == near(passes)


def test_a_gradient_is_exported_or_clearly_refused():
    _optimizers = SRSGD([p := weight()]), SRSGD([q := weight()], grad_dtype="int8")
    backward(p, 40)
    backward(q, 4)
    assert torch.from_dlpack(p.grad).clone().eq(40).all()
    with pytest.raises(BufferError, match="clone"):
        torch.from_dlpack(q.grad)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_inf_that_is_clipped_away_spares_its_group(any_route, sign):
    optimizer = SRSGD([p := weight()], 1.0, grad_dtype="int8", backend=any_route)
    (first := torch.ones_like(p))[3, 5] = sign * torch.inf
    p.backward(first)
    backward(p, 3)
    assert p.grad.isinf().sum() == 1
    assert p.grad[3].float().nan_to_num(posinf=4, neginf=4).mean().item() == near(4)
    nn.utils.clip_grad_value_(p, 1)
    optimizer.step()
    assert torch.equal(p, -first.sign())


def test_a_nan_in_an_int8_gradient_can_be_zeroed():
    optimizer = SRSGD([p := weight()], 1.0, grad_dtype="int8")
    (first := torch.ones_like(p))[3, 5] = torch.nan
    p.backward(first)
    backward(p)
    assert p.grad.norm().isnan()
    p.grad.nan_to_num_()
    optimizer.step()
    assert (p[3, 5], p.isfinite().all(), p[4].mean()) == (0, True, -2)


def test_each_replay_of_a_graph_packs_with_new_noise(card):
    _optimizer = SRSGD([p := weight()], grad_dtype="int8", backend="triton")
    p.backward(addend := torch.randn_like(p))  # the warm-up
    replay, seen = captured_and_run(lambda: p.grad.packed.assign(addend)), []
    for _ in range(16):
        replay()
        seen.append(p.grad.float())
    errors = [(x - addend).norm() for x in (seen[0], torch.stack(seen).mean(0))]
    assert errors[1] < errors[0] / 2


def torchs_own():
    hooks = {k: len(x) for k, x in vars(nn.modules.module).items() if k.startswith("_global") and x}
    return torch.amp.GradScaler.scale, torch.optim.Optimizer.add_param_group, hooks


def test_the_defaults_change_nothing_of_torchs():
    gc.collect()
    before, optimizer = torchs_own(), SRSGD([weight()])
    optimizer.param_groups[0]["params"][0] = p = weight()
    backward(p, 40)
    assert torchs_own() == before


@pytest.mark.parametrize("ending", ["remove", "drop", "another optimizer"])
def test_stepping_in_backward_leaves_nothing_behind(ending):
    gc.collect()
    before, model = torchs_own(), nn.ParameterList([weight()])
    handle = step_in_backward(optimizer := SRSGD(model.parameters(), 1.0))
    backward(model[0])
    optimizer.step()
    assert torchs_own() != before
    if ending == "remove":
        handle.remove()
    elif ending == "another optimizer":
        torch.optim.SGD(model.parameters())
    else:
        references = [weakref.ref(x) for x in (model[0], optimizer, handle)]
        del model, optimizer, handle
        gc.collect()
        assert [x() for x in references] == [None] * 3
    assert torchs_own() == before
    assert torch.optim.Optimizer.add_param_group.__code__.co_filename.startswith(torch.__path__[0])


def _zero(p):
    p.grad.zero_()


def _drop(p):
    p.grad = None


@pytest.mark.parametrize("cancel", [_zero, _drop])
@pytest.mark.parametrize("where", ["an earlier hook", "a later hook", "the loop"])
@pytest.mark.parametrize("rows", [64, 2048], ids=["gathered", "stepped at once"])
def test_a_cancelled_gradient_does_not_step_in_silence(cancel, where, rows):
    p = nn.Parameter(torch.zeros(rows, 64, dtype=torch.bfloat16))
    if where == "an earlier hook":
        p.register_post_accumulate_grad_hook(cancel)
    step_in_backward(optimizer := SRSGD([p], 1.0))
    if where == "a later hook":
        p.register_post_accumulate_grad_hook(cancel)
    is_too_late = where == "the loop" or (where == "a later hook" and rows > 64)
    with pytest.raises(RuntimeError, match="too late") if is_too_late else contextlib.nullcontext():
        backward(p)
        if where == "the loop":
            cancel(p)
        optimizer.step()
    assert is_too_late or not p.any()


def test_a_loop_goes_on_after_a_pass_that_failed_midway():
    first, last = (nn.Parameter(torch.ones(2048, 64)) for _ in range(2))
    step_in_backward(optimizer := SRSGD([first, last], 1.0))
    (hidden := first * 1).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        checkpoint(lambda x: x * last, hidden, use_reentrant=True).sum().backward()
    with pytest.warns(UserWarning, match="pass that failed"):
        optimizer.zero_grad()
    backward(first)
    optimizer.step()
    assert not first.any()


def test_without_torchs_private_names_it_imports_and_steps():
    script = """
import pytest, torch, torch._dynamo
torch.optim.SGD([torch.zeros(1)])  # torch imports the names for itself first
del torch._C._dynamo.guards.TensorGuards, torch.utils._python_dispatch.TorchDispatchMode
import torch_bridge
with pytest.raises(RuntimeError, match="newer halfstep"), torch_bridge.stochastic_rounding():
    pass
optimizer = torch_bridge.SRSGD([p := torch.nn.Parameter(torch.zeros(4, 4))], 1.0)
for grad in (torch.ones(4, 4), torch.ones(4, 4), torch.eye(4).T, torch.ones(()).expand(4, 4)):
    p.grad = grad
    optimizer.step()
assert torch.equal(p, -3 - torch.eye(4))
"""
    run_python("-c", script)
