"""The Mosaic kernel on torch's memory. Without a GPU, the interpreter stands in for the launch."""

import functools

import jax
import pytest
import torch

import torch_bridge
from jax_opt._backends.pallas import Pallas
from jax_opt._backends.selection import device_kind, select
from kernels_pallas.elementwise.block import Kernel
from kernels_pallas.elementwise.body import Operands, Step
from kernels_pallas.elementwise.indexing import shard_gaps
from kernels_pallas.elementwise.launch import Launcher
from kernels_pallas.rules.sgd import Sgd
from tests.kernels_pallas.test_launch import KEYS, scalars_for
from tests.torch_bridge.helpers import assert_same_tensors, params_of, to_numpy, to_torch
from torch_bridge._routes import pallas, selection
from torch_bridge._routes.buckets import Piece
from torch_bridge._routes.dlpack import DLPack

SIZE = 2048


def interpreted_kernel(launcher, kernel, device):
    run = jax.jit(functools.partial(launcher.run_blocks, kernel))

    def in_place(scalars, keys, rows, leaves):
        assert len({x.data_ptr() % 256 for x in (scalars, keys, rows)}) == 1
        assert all(x.data_ptr() % 64 == 0 for x in jax.tree.leaves(leaves))  # a CPU's best
        results = run(scalars.numpy(), keys.numpy(), rows.numpy(), jax.tree.map(to_numpy, leaves))
        for leaf, new in zip(leaves, results, strict=True):
            for tensor, array in zip((leaf.weight, *leaf.moments), new.flat, strict=True):
                tensor.copy_(to_torch(array))

    return in_place


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def stepped(request, monkeypatch, untried):
    """Sends tensors of SIZE elements or more in place, and collects the sizes that went so."""
    if request.param == "cpu":
        monkeypatch.setattr(Pallas, "launcher_for", lambda *_: Launcher("triton", interpret=True))
        monkeypatch.setattr(pallas, "_runs_on_torchs_memory", lambda _: True)
        monkeypatch.setattr(pallas, "_compiled", interpreted_kernel)
    elif select("auto", device_kind()).name != "pallas":
        pytest.skip("needs a Hopper GPU and jax 0.11.2")
    sizes, whole_blocks = [], pallas.InPlacePallas._whole_blocks

    def recording(route, flat):
        size = whole_blocks(route, flat)
        sizes.extend([size] if size and route.least == SIZE else [])  # the trial's is another
        return size

    monkeypatch.setattr(pallas.InPlacePallas, "_whole_blocks", recording)
    monkeypatch.setattr(pallas, "MIN_SIZE", SIZE)
    monkeypatch.setattr(selection, "ROUTES", (pallas.InPlacePallas, DLPack))
    monkeypatch.setattr(selection, "_opened", functools.cache(selection._opened.__wrapped__))
    with torch.device(request.param):
        yield sizes


def aligned(size, dtype, past=0):
    """Random values that start `past` elements after a multiple of 256 bytes."""
    buffer = torch.empty(size + 256 + past, dtype=dtype)
    start = -buffer.data_ptr() % 256 // buffer.itemsize + past
    return buffer[start : start + size].copy_(torch.randn(size))


def two_steps(make, backend, dtype=torch.bfloat16):
    torch.manual_seed(0)
    sizes = [SIZE, 7, SIZE, 3 * SIZE + 5, SIZE]
    tensors = [*(aligned(n, dtype) for n in sizes), aligned(SIZE, dtype, past=1)]
    tensors.append(aligned(SIZE // 2, dtype).view(32, -1).T)
    optimizer = make([torch.nn.Parameter(x) for x in tensors], backend=backend)
    for state in optimizer.state.values():
        for key in state.keys() - {"step"}:
            state[key] = aligned(state[key].numel(), state[key].dtype).abs_().view_as(state[key])
    for t in range(2):
        for p in params_of(optimizer):
            p.grad = aligned(p.numel(), dtype, past=t).view_as(p)
        optimizer.step()
    buffers = [x for state in optimizer.state.values() for x in state.values()]
    return [*params_of(optimizer), *filter(torch.is_tensor, buffers)]


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (torch_bridge.SRAdamW, torch.bfloat16),
        (functools.partial(torch_bridge.SRSGD, lr=0.1, momentum=0.9, maximize=True), torch.float16),
    ],
    ids=["adamw", "sgd"],
)
def test_the_bits_of_the_dlpack_route(stepped, make, dtype):
    assert_same_tensors(two_steps(make, "auto", dtype), two_steps(make, "xla", dtype))
    assert stepped == [SIZE, SIZE, 3 * SIZE, SIZE] * 2


def test_a_shard_gets_the_noise_of_its_place(stepped):
    kernel, results = Kernel(Step(Sgd("l2")), shard_gaps((50, 45), (50, 90))), []
    for route in selection.routes("auto", torch.empty(0).device):
        torch.manual_seed(0)
        results.append(leaf := Operands(*(aligned(50 * 45, torch.bfloat16) for _ in range(2))))
        piece = Piece(0, KEYS[0, :2], 45, 0, leaf)
        route.step_pieces(kernel, scalars_for(kernel.body), [piece], set())
    assert_same_tensors(*results)
    assert stepped == [SIZE]


def test_a_kernel_that_fails_its_check_is_not_used(stepped, monkeypatch):
    monkeypatch.setattr(pallas, "_compiled", lambda *_: lambda *_: None)
    with pytest.warns(RuntimeWarning, match="failed its check.*differ from the CPU's"):
        got = two_steps(torch_bridge.SRAdamW, "auto")
    assert_same_tensors(got, two_steps(torch_bridge.SRAdamW, "xla"))
    assert stepped == []


@pytest.mark.gpu
def test_it_keeps_the_order_of_a_side_stream():
    param = torch.nn.Parameter(torch.ones(2**24, dtype=torch.bfloat16, device="cuda"))
    optimizer, param.grad = torch_bridge.SRSGD([param], lr=0.5), torch.zeros_like(param)
    optimizer.step()
    busy = torch.ones(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        param.grad += (busy @ busy @ busy)[0, 0].clamp(max=1)
        optimizer.step()
        param.grad.zero_()
        assert (param == 0.5).all()
