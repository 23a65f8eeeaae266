"""Swapped parameters, forks, interruptions and pinned memory: nothing is lost or hangs."""

import gc
import os
import signal
import weakref

import jax
import pytest
import torch

import torch_bridge
from jax_opt._for_torch import cpu_kernel
from tests.helpers import assert_same_bits, run_python
from tests.torch_bridge.helpers import MAKERS, parameters, params_of, set_grads, snapshot, train
from torch_bridge import SRAdamW, _tensors
from torch_bridge._routes import devices, directions, exchange, traced
from torch_bridge._routes.torch_ops import program


@pytest.mark.parametrize("name", MAKERS)
def test_parameters_swapped_as_accelerate_does_leave_nothing_behind(name):
    optimizer = MAKERS[name](parameters([(9, 9), (2, 1)]))
    optimizer.load_state_dict(optimizer.state_dict())
    held = [*optimizer.state, *(x for s in optimizer.state.values() for x in s.values())]
    old, (group,) = [weakref.ref(x) for x in held if torch.is_tensor(x)], optimizer.param_groups
    del held
    for i in range(2):
        group["params"][i] = torch.empty(1)
    gc.collect()
    assert not any(ref() is not None for ref in old)
    assert optimizer.state  # or torch.distributed.checkpoint would take a step to make some
    group["params"] = parameters()
    fresh = MAKERS[name](parameters())
    assert_same_bits(snapshot(optimizer), snapshot(fresh))
    assert_same_bits(snapshot(train(optimizer, [0])), snapshot(train(fresh, [0])))
    assert len(optimizer.state) == 2


def test_a_parameter_that_leaves_its_group_for_a_while_keeps_its_state():
    optimizer, expected = (train(SRAdamW(parameters()), [0]) for _ in range(2))
    away = optimizer.param_groups[0]["params"].pop()
    assert len(optimizer.state_dict()["state"]) == 1
    optimizer.param_groups[0]["params"].append(away)
    assert_same_bits(snapshot(train(optimizer, [1])), snapshot(train(expected, [1])))


@pytest.mark.slow
def test_a_forked_child_steps_on_the_cpu_kernel_and_refuses_to_use_jax():
    script = """
import os, signal, torch, torch_bridge
param = torch.nn.Parameter(torch.zeros(2**20))
param.grad = torch.ones(2**20)
optimizers = [torch_bridge.SRSGD([param], 1, max_grad_norm=1e9, backend=b) for b in ("cpu", "xla")]
for optimizer in optimizers:
    optimizer.step()
if not os.fork():
    signal.alarm(30)
    optimizers[0].step()
    try:
        optimizers[1].step()
    except RuntimeError as error:
        print(param[-1].item(), error, flush=True)
    os._exit(0)
os.wait()
"""
    output = run_python("-c", script, OMP_NUM_THREADS=2).stdout
    assert output.startswith("-3.0 this process was forked")


def assert_counts_agree_with_weights(optimizer, start):
    moved = [not torch.equal(p, old) for p, old in zip(params_of(optimizer), start, strict=True)]
    assert [optimizer.state[p]["step"] for p in params_of(optimizer)] == moved
    return sum(moved)


def after_the_call(monkeypatch, owner, name, number, action):
    calls, function = [], getattr(owner, name)

    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        calls.append(name)
        if len(calls) == number:
            action()
        return result

    monkeypatch.setattr(owner, name, wrapper)


def mixed():
    return [*parameters([(40, 30)]), *parameters([(30, 40)] * 2, "float32")]


WRITERS = {
    "cpu": ("adamw", lambda: cpu_kernel.runtime(), "halfstep_step_at"),
    "xla": ("adamw", lambda: exchange, "borrow"),
    "torch": ("adamw", lambda: program, "run"),
    "kron": ("kron", lambda: program, "run"),
    "optax": ("optax", lambda: exchange, "borrow"),
}


def interrupted(writer, monkeypatch, number, action, error):
    name, owner, function = WRITERS[writer]
    optimizer = MAKERS[name](params := mixed(), **({"backend": writer} if name == "adamw" else {}))
    set_grads(params, 0)
    after_the_call(monkeypatch, owner(), function, number, action)
    with pytest.raises(error):
        optimizer.step()
    return assert_counts_agree_with_weights(optimizer, mixed())


@pytest.fixture
def handler():
    """A process that was started in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.default_int_handler
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("writer", WRITERS)
def test_ctrl_c_waits_for_the_step_to_end(writer, monkeypatch, handler):
    def ctrl_c():
        os.kill(os.getpid(), signal.SIGINT)

    assert interrupted(writer, monkeypatch, 1, ctrl_c, KeyboardInterrupt) == 3
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.usefixtures("handler")
def test_a_second_ctrl_c_does_not_wait(monkeypatch):
    def twice():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    assert interrupted("cpu", monkeypatch, 1, twice, KeyboardInterrupt) == 1


def out_of_memory():
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("writer", "number", "moved"), [("xla", 6, 1), ("torch", 3, 1), ("kron", 2, 1), ("optax", 2, 0)]
)
def test_after_a_failed_allocation_counts_agree_with_weights(writer, number, moved, monkeypatch):
    monkeypatch.setitem(directions.PIECE_ELEMENTS, "cpu", 1)
    monkeypatch.setattr(traced, "_BUCKET_ELEMENTS", dict.fromkeys(traced._BUCKET_ELEMENTS, 2**11))
    error = torch.OutOfMemoryError
    assert interrupted(writer, monkeypatch, number, out_of_memory, error) == moved


def test_a_failed_copy_of_an_odd_tensor_leaves_it_uncounted(monkeypatch):
    def build():
        plain, odd = parameters([(40, 30)] * 2)
        return [plain, torch.nn.Parameter(odd.detach().T)]

    optimizer = SRAdamW(params := build(), lr=0.1)
    set_grads(params, 0)
    after_the_call(monkeypatch, _tensors, "fresh_copy", 1, out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert assert_counts_agree_with_weights(optimizer, build()) == 1


@pytest.mark.parametrize("name", MAKERS)
def test_pinned_tensors_step_as_others_do(name, monkeypatch):
    options = {"max_grad_norm": 1.0} | ({} if name == "optax" else {"backend": "xla"})
    expected = snapshot(train(MAKERS[name](parameters(), **options), [0]))
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    assert_same_bits(snapshot(train(MAKERS[name](parameters(), **options), [0])), expected)


@pytest.mark.parametrize(
    "entry",
    [
        lambda p: torch_bridge.to_optax_state(SRAdamW(p), p),
        lambda p: MAKERS["optax"](p),
        lambda p: train(MAKERS["kron"](p, backend="xla"), [0]),
        lambda p: train(SRAdamW(p, backend="xla"), [0]),
    ],
    ids=["to_optax_state", "optax", "kron", "xla"],
)
def test_every_entry_to_jax_turns_its_preallocation_off(entry, monkeypatch):
    params = parameters()
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    entry(params)
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


@pytest.mark.parametrize("name", ["adamw", "kron", "optax"])
def test_inputs_outlive_the_work_that_reads_them(name, monkeypatch):
    """On a GPU, XLA does not hold an input, and torch would give its memory to the next one."""
    unfinished, dropped, to_jax, wait = [], [], exchange.to_jax, jax.block_until_ready

    def importing(tensor):
        dropped.extend(ref for ref in unfinished if ref() is None)
        array = to_jax(tensor)
        unfinished.append(weakref.ref(array))
        return array

    def waiting(results):
        dropped.extend(ref for ref in unfinished if ref() is None)
        waited.extend(unfinished)
        unfinished.clear()
        return wait(results)

    waited, params = [], parameters([(5, 7), (5, 7), (3,), (4, 4)])
    monkeypatch.setattr(exchange, "to_jax", importing)
    monkeypatch.setattr(jax, "block_until_ready", waiting)
    options = {} if name == "optax" else {"backend": "xla"}
    train(MAKERS[name](params, max_grad_norm=1.0, **options), [0])
    assert waited
    assert (unfinished, dropped) == ([], [])


@pytest.mark.parametrize(
    ("device", "reserved", "visible"),
    [("cuda:2", [], "2"), ("cuda:2", [3], "2,3"), ("cpu", [], "1")],
)
def test_jax_opens_only_the_cards_of_its_rank(monkeypatch, device, reserved, visible):
    setting, updates = "jax_cuda_visible_devices", {}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda card: int(card in reserved))
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    devices.before_using_jax(torch.device(device))
    assert not updates  # one process may use them all
    monkeypatch.setenv("LOCAL_RANK", "1")
    devices.before_using_jax(torch.device(device))
    assert updates == {setting: visible}
