"""`backend="torch"`: traced functions on torch's own operations."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from torch.utils._python_dispatch import TorchDispatchMode

from bench._memory import torch_peak_bytes
from jax_opt._for_torch import ONLY_XLA
from kernels_pallas.elementwise.block import Kernel
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Stored
from kernels_pallas.formats.int8 import Int8
from kernels_pallas.rules.adam import Adam
from tests.helpers import assert_same_bits, run_python
from tests.jax_opt.test_against_reference import OPTIMIZERS
from tests.torch_bridge.helpers import MAKERS, parameters, set_grads, snapshot, to_torch, train
from tests.torch_bridge.test_cross_framework import torch_twin
from torch_bridge import SRAdamW
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import buckets, directions, grid, selection, traced
from torch_bridge._routes.cpu import Cpu
from torch_bridge._routes.route import LaunchedParam, Tensors
from torch_bridge._routes.torch_ops import program
from torch_bridge._routes.traced import TorchOperations

CPU, META = torch.device("cpu"), torch.device("meta")
WORDS = np.array([0, 1, 7, 2**31 - 1, 2**31, 2**32 - 5, 2**32 - 1], np.uint32)


def in_torch(function, *arrays):
    return program.run(lambda _, *x: function(*x), None, CPU, *arrays)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * y + (x ^ y),
        lambda x, y: (x >> 13) | (y << 7) | (x >> (y & 31)),
        lambda x, y: jnp.where(x < y, lax.div(y, x | 1), jnp.maximum(x, y) - jnp.minimum(x, y)),
        lambda x, y: x.astype(jnp.float32) + y.astype(jnp.uint16).astype(jnp.float32),
        lambda x, y: x.astype(jnp.uint8).astype(jnp.int32) * y.astype(jnp.int8),
    ],
)
def test_unsigned_words_behave_as_in_jax(function):
    expected = np.asarray(function(jnp.asarray(WORDS[:, None]), jnp.asarray(WORDS[None])))
    got = in_torch(function, WORDS[:, None], WORDS[None])
    assert_same_bits(got.numpy().view(expected.dtype), expected)


def test_no_value_is_overwritten_while_it_or_a_view_of_it_is_needed():
    def function(x):
        doubled = 2 * x
        turned = doubled.T
        return (doubled + 1) * turned, (y := x + 3) - y.T, y.reshape(-1)[:5]

    x = np.arange(100.0**2, dtype=np.float32).reshape(100, 100)
    tensor = to_torch(x)
    assert_same_bits([y.numpy() for y in in_torch(function, tensor)], list(function(x)))
    assert_same_bits(tensor.numpy(), x)


def test_a_long_chain_takes_the_memory_of_one_value():
    def function(x):
        return lax.fori_loop(0, 20, lambda _, y: jnp.sqrt(y * 3 + 1), x)

    x = torch.ones(2**16)
    assert torch_peak_bytes(lambda: in_torch(function, x), "cpu") < 1.1 * x.nbytes


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.sort, "no form of sort"),
        (lambda x: lax.cond(x[0] > 0, jnp.negative, jnp.abs, x), "would make the host wait"),
    ],
)
def test_what_it_cannot_run_is_refused(function, message):
    with pytest.raises(NotImplementedError, match=message):
        in_torch(function, torch.ones(3))


@pytest.mark.parametrize(
    ("name", "dtype", "state_dtype"),
    [
        # With AMSGrad's b2 of a half, a float32 root is squared to just below the smallest normal
        # number. That is the one product that torch rounds up and the kernel flushes.
        *((name, "bfloat16", "bfloat16") for name in OPTIMIZERS),
        *((name, "float16", "int8") for name in ("adamw", "lion")),
        ("adamw", "float32", None),
    ],
)
def test_the_bits_of_the_cpu_kernel_also_for_subnormals_and_overflows(name, dtype, state_dtype):
    def run(backend):
        params = parameters([(33, 1088), (7,), (0, 3), ()], dtype)
        optimizer = torch_twin(name, params, backend=backend, state_dtype=state_dtype)
        for t in range(3):
            set_grads(params, t)
            huge = 1e4 if dtype == "float16" else 1e30
            params[0].grad[:4] *= torch.tensor([[3e-19], [1e-38], [0], [huge]])
            optimizer.step()
        return jax.tree.map(lambda x: np.where(x != x, 0, x).astype(x.dtype), snapshot(optimizer))

    assert_same_bits(run("torch"), run("cpu"))


def test_clipping_has_the_bits_of_the_cpu_kernel():
    def run(backend):
        params = parameters([(70_001,), (1500,), (9,)], "float32")
        return snapshot(train(SRAdamW(params, backend=backend, max_grad_norm=1.0), range(4)))

    assert_same_bits(run("torch"), run("cpu"))


def test_its_memory_is_a_few_buckets():
    limit = traced._BUCKET_ELEMENTS["torch on a CPU"]
    optimizer = train(SRAdamW(parameters([(16 * limit,)]), backend="torch", max_grad_norm=1.0), [0])
    assert torch_peak_bytes(optimizer.step, "cpu") < 12 * 4 * limit


def test_auto_ends_here_when_there_is_no_kernel(monkeypatch):
    monkeypatch.setattr(selection, "ROUTES", [x for x in selection.ROUTES if x is not Cpu])
    assert next(selection.routes("auto", CPU)).name == "torch"


class Operations(TorchDispatchMode):
    """Notes each operation on the meta device, whose tensors have no values to read."""

    def __init__(self):
        super().__init__()
        self.names, self.dtypes = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [x for x in jax.tree.leaves((args, kwargs, result)) if torch.is_tensor(x)]
        if on_device := [x for x in tensors if x.is_meta]:
            is_upload = function is torch.ops.aten._to_copy.default
            assert is_upload or all(x.is_meta or not x.ndim for x in tensors), function
            self.names.append(function.overloadpacket.__name__)
            self.dtypes |= {x.dtype for x in on_device}
        return result


@pytest.mark.parametrize("int8", [False, True])
def test_on_another_device_it_reads_nothing_and_keeps_to_the_dtypes_of_mps(int8):
    def empty(size, dtype=torch.bfloat16):
        return torch.empty(size, dtype=dtype, device=META)

    kept = tuple(Stored(empty(2**14, x), empty(2**8)) for x in (torch.int8, torch.uint8))
    flat = Operands(empty(2**14), empty(2**14), kept if int8 else (empty(2**14),) * 2)
    rule, route = Adam("decoupled"), TorchOperations(META, ONLY_XLA)
    body = Step(rule, format=Int8.of(rule.buffers) if int8 else None)
    member = LaunchedParam(0, 0, 0, 2**14, Place(()), flat.like(range(len(flat.flat))))
    (bucket,), tensors = buckets.fill([member], 2**14), Tensors(flat.flat, ())
    numbers = np.ones(body.scalar_count, np.float32), np.ones((1, 2), int)
    with Operations() as seen:
        grid.step(route, Kernel(body, ((4096, 64),), huge=True), *numbers, bucket, tensors, set())
    assert "sqrt" in seen.names
    assert not seen.dtypes & {torch.float64, torch.uint16, torch.uint32, torch.uint64}


@pytest.mark.parametrize("name", ["kron", "muon"])
def test_so_do_the_directions_of_a_method(name):
    optimizer = MAKERS[name](params := parameters([(80, 96)]))
    with mock.patch.object(directions, "compute", wraps=directions.compute) as spy:
        train(optimizer, [0])
    call, piece = jax.tree.map(
        lambda x: x.to(META) if torch.is_tensor(x) else x, spy.call_args.args
    )
    with Operations() as seen:
        found, *_ = directions.compute(call._replace(route=TorchOperations(META, ONLY_XLA)), piece)
    assert (found.shape, found.device) == ((1, *params[0].shape), META)
    assert not seen.dtypes & {torch.float64, torch.uint16, torch.uint32, torch.uint64}


def test_every_optimizer_steps_with_no_jax_client_and_no_compiler(tmp_path):
    script = """
import torch, torch_bridge as tb, warnings
warnings.simplefilter("ignore")
for cls in (tb.SRSGD, tb.SRAdamW, tb.SRLion, tb.SRMuon, tb.PSGDKron, tb.PSGDPro):
    param = torch.nn.Parameter(torch.eye(64, dtype=torch.bfloat16))
    param.grad = param.detach().clone()
    cls([param], 0.1, max_grad_norm=10.0, state_dtype="int8").step()
    assert param.float().trace() < 63.5, cls
"""
    bare = {"JAX_PLATFORMS": "there_is_none", "CXX": "missing", "HALFSTEP_CACHE_DIR": tmp_path}
    run_python("-c", script, **bare)


@pytest.mark.parametrize("name", ["kron", "muon"])
def test_the_models_autocast_and_matmul_precision_do_not_reach_a_step(name, monkeypatch, request):
    def run():
        return snapshot(train(MAKERS[name](parameters([(48, 40)], "float32")), [0]))

    expected, seen, bmm = run(), set(), torch.bmm
    flags = torch.backends.mkldnn.matmul
    request.addfinalizer(functools.partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "bf16"
    monkeypatch.setattr(torch, "bmm", lambda *x: seen.add(flags.fp32_precision) or bmm(*x))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(run(), expected)
    assert (seen, flags.fp32_precision) == ({"ieee"}, "bf16")
