"""The compiled Triton kernels give the CPU kernel's results, on a GPU or on the stand-in."""

import numpy as np
import pytest
import torch

import torch_bridge
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.indexing import shard_gaps
from kernels_pallas.elementwise.operands import Operands, Stored, dtypes_of
from kernels_pallas.formats.int8 import Int8
from tests.helpers import assert_same_bits
from tests.jax_opt.test_against_reference import OPTIMIZERS
from tests.jax_opt.test_int8 import NAMES
from tests.kernels_pallas.test_indexing import BOXES
from tests.kernels_pallas.test_launch import ADAMW
from tests.torch_bridge.graphs import Recorder
from tests.torch_bridge.helpers import (
    CPU,
    on_both,
    parameters,
    set_grads,
    shifted,
    snapshot,
    to_numpy,
)
from tests.torch_bridge.test_cross_framework import torch_twin
from tests.torch_bridge.test_raw_memory import check_between_guards
from torch_bridge import SRAdamW
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes import selection
from torch_bridge._routes.route import Gradients, LaunchedParam, StepValues, Tensors, Work
from torch_bridge._routes.triton.layout import BLOCK, NORM_CHUNK, STEP_CHUNK


def two_steps(name, params, **options):
    """The first parameter is unaligned, and so is every gradient of the second step."""
    params[0].data = shifted(params[0].data)
    optimizer = torch_twin(name, params, max_grad_norm=3.0, seed=2**40 + 5, **options)
    for t in range(2):
        set_grads(params, t)
        for p in params if t else ():  # as views of DDP's buckets are
            p.grad = shifted(p.grad, 3)
        optimizer.step()
    return snapshot(optimizer)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_rule_and_format(card, name, dtype):
    shapes = [(BLOCK + 6,), (BLOCK + 76,), (), (0, 3), (33, 32)]
    on_both(card, lambda backend: two_steps(name, parameters(shapes, dtype), backend=backend))


@pytest.mark.parametrize(
    ("name", "dtype", "state_dtype"),
    [
        *((name, "bfloat16", "int8") for name in NAMES),
        ("adamw", "float16", "int8"),
        ("adamw", "float32", "int8"),
        ("adamw", "float16", "float16"),
        ("adamw", "bfloat16", "float32"),
    ],
)
@pytest.mark.slow
def test_each_format_of_state(card, name, dtype, state_dtype):
    def run(backend):
        params = parameters([(65, 64), (9, 576)], dtype)
        return two_steps(name, params, backend=backend, state_dtype=state_dtype)

    on_both(card, run)


def test_tensors_of_several_programs_and_special_values(card):
    def run(backend):
        params = parameters([(STEP_CHUNK,), (5,), (2 * STEP_CHUNK + 1300,)])
        optimizer = SRAdamW(params, backend=backend, weight_decay=0)
        set_grads(params, 0)
        params[1].data[0], params[1].grad[1] = -torch.inf, torch.nan
        optimizer.step()
        assert params[1][0] == -torch.inf
        assert params[1].isnan().tolist() == [False, True, False, False, False]
        return [to_numpy(p.nan_to_num()) for p in params]

    on_both(card, run)


def test_the_norm_has_the_bits_of_the_cpu_kernels(card):
    def run(backend):
        grads = [p.detach() for p in parameters([(NORM_CHUNK + 5 * BLOCK + 52,), (0,), (9,)])]
        grads += [shifted(grads[0][:3000].half()), grads[0].half(), grads[0].float()]
        where, tensors = grads[0].device, Tensors.located(grads)
        rows, dtype = range(len(grads)), np.dtype("float32")
        total = next(selection.routes(backend, where)).prepare_squares(
            Gradients(rows, [x.numel() for x in grads], [x.dtype for x in grads], where), dtype
        )
        return np.float32(float(total(0.3, tensors)))

    with torch.device("cpu"):
        expected = run("cpu")
    assert run("triton") == expected


def shard(box, is_int8):
    if not is_int8:
        grad, weight, *moments = (p.detach().abs() for p in parameters([box] * 4))
        return Operands(grad, weight, tuple(moments))
    grad, weight, *others = (p.detach() for p in parameters([box] * 4))
    scales = tuple(x[..., ::64].abs().contiguous() for x in others)
    codes = (20 * grad).char(), (20 * weight).abs().byte()
    return Operands(grad, weight, tuple(map(Stored, codes, scales)))


@pytest.mark.parametrize(
    ("whole", "corner", "box", "is_int8"),
    [
        *((*place, False) for place in BOXES),
        ((40, 90), (3, 45), (30, 45), False),
        ((9000, 3), (0, 1), (9000, 1), False),  # every element ends a run
        ((4, 5 * STEP_CHUNK), (1, 7), (3, STEP_CHUNK + 1001), False),
        ((3, 9, 40_000), (1, 2, 3), (2, 4, 2999), False),
        ((80, 384), (3, 192), (75, 192), True),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_shard_gets_the_noise_of_its_place(card, whole, corner, box, is_int8):
    def run(backend):
        leaves = shard(box, is_int8), shard((1, 128), is_int8)
        flat = [x for leaf in leaves for x in leaf.flat]
        origin, huge = int(np.ravel_multi_index(corner, whole)), np.prod(whole) > 2**32
        places = Place((), origin, shard_gaps(box, whole), bool(huge)), Place(())
        numbers = iter(range(len(flat)))
        members = [
            LaunchedParam(
                i, i, 0, leaf.source.numel(), places[i], leaf.map(lambda _: next(numbers))
            )
            for i, leaf in enumerate(leaves)
        ]
        body = Step(ADAMW, format=Int8.of(ADAMW.buffers) if is_int8 else None)
        work = Work(body, flat[0].device, dtypes_of(leaves[0]))
        step = StepValues([(1, 2, 0.01, 0.1, 0.9, 0.99, 1e-8, 1)], [3, 2**33], set())
        route = selection.route_for(backend, work, members)
        route.prepare(work, members)(step, Tensors.located(flat))
        return list(map(to_numpy, flat))

    on_both(card, run)
    if card == CPU:
        assert_same_bits(run("xla"), run("cpu"))


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("layout", ["dense", "unaligned", "transposed", "strided"])
def test_between_guard_cells(layout):
    shapes = [(33, 33), (0,), (3,)]
    specs = [(shape, torch.bfloat16, layout, "unaligned", "dense") for shape in shapes]
    check_between_guards("triton", specs, "float", through_checkpoint=False, clips=True)


@pytest.mark.parametrize("given", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_stochastic_round_has_the_bits_of_the_cpu(card, given, dtype, request):
    def rounded(x):
        generator = torch.Generator().manual_seed(1)
        result = torch_bridge.stochastic_round(
            x, dtype, generator=generator, out_dtype=torch.float32
        )
        return to_numpy(result.nan_to_num(-7.0, torch.inf, -torch.inf))

    special = [torch.nan, torch.inf, -torch.inf, -0.0, 1e300, 3e-6]
    x = torch.cat([torch.randn(1100), torch.tensor(special, dtype=torch.float64)]).to(given)
    expected = rounded(x.cpu())
    request.getfixturevalue("auto_takes_triton")
    rounded(x)  # the first use has the trial's launches too
    with Recorder().recording() as recorder:
        got = rounded(x)
    assert len(recorder.launches) == 1
    assert_same_bits(got, expected)
