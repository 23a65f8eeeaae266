"""The check of each Triton kernel at its first use."""

import functools
import re

import pytest
import torch

import torch_bridge
from kernels_pallas.elementwise.trial import LENGTH
from tests.card import instructions
from tests.helpers import assert_same_bits
from tests.torch_bridge.helpers import MAKERS, parameters, set_grads, snapshot, train
from torch_bridge._routes.triton import layout, route, source

pytestmark = pytest.mark.usefixtures("untried")

# A pattern in the kernel's source, and what replaces it.
FAULTS = {
    "never stores scales": (r"store\(pointer\(address[45],.*", ""),
    "ignores the clip factor": (r"number\d \*= .*FACTOR.*", ""),
    "ignores a rate on the device": (r"number0 = load_or.*", ""),
    "stops at element 8192": (r"tl.minimum\(size - start", "tl.minimum(8192 - start"),
    "repeats its first block's noise": (r"positions = offsets\(at", "positions = offsets(0 * at"),
    "drops the last element": (r"tl.minimum\(size - start", "tl.minimum(size - 1 - start"),
    "does not compile": (r"return v", "return undefined"),
}


@pytest.fixture
def breaking(monkeypatch):
    def edit(fault, printer="step_source", applies=lambda *_: True):
        right = getattr(source, printer)

        def wrong(*args):
            text, edits = re.subn(*FAULTS.get(fault, fault), right(*args))
            assert edits
            return text if applies(*args) else right(*args)

        monkeypatch.setattr(source, printer, wrong)
        monkeypatch.setattr(route, "_step_kernel", functools.cache(route._step_kernel.__wrapped__))

    return edit


def stepped(name="adamw", dtype="bfloat16", **options):
    return snapshot(train(MAKERS[name](parameters([(64, 64)], dtype), **options), [0]))


def test_the_sample_has_several_programs_and_blocks():
    assert LENGTH > layout.STEP_CHUNK + layout.BLOCK
    assert 4 * LENGTH > layout.NORM_CHUNK + layout.NORM_UNROLLED * layout.BLOCK


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_broken_kernel_is_refused_before_any_change(card, breaking, fault):
    breaking(fault)
    optimizer = MAKERS["adamw"](
        params := parameters([(64, 64)]), backend="triton", state_dtype="int8"
    )
    set_grads(params, 0)
    before = snapshot(optimizer)
    reason = "CompilationError" if "compile" in fault else "differ from the expected"
    with pytest.raises(RuntimeError, match=f"backend='triton' cannot run.*{reason}"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.usefixtures("stand_in", "auto_takes_triton")
@pytest.mark.parametrize(
    ("name", "dtype"), [("adamw", "float16"), ("lion", "bfloat16"), ("sgd", "bfloat16")]
)
@pytest.mark.slow
def test_it_is_the_kernel_that_will_run_that_is_checked(breaking, name, dtype):
    def is_not_bf16_adamw(body, dtypes, *_):
        return len(dtypes.moments) == 1 or dtypes.weight != "bfloat16"

    breaking("ignores the clip factor", applies=is_not_bf16_adamw)
    stepped(max_grad_norm=1.0)
    with pytest.warns(
        RuntimeWarning, match="slower back end than 'triton'.*differ from the expected"
    ):
        got = stepped(name, dtype, max_grad_norm=1.0)
    assert_same_bits(got, stepped(name, dtype, max_grad_norm=1.0, backend="cpu"))


@pytest.mark.usefixtures("stand_in", "auto_takes_triton")
def test_a_broken_rounding_is_not_used(breaking):
    breaking((r"origin \+= start", "origin += 0 * start"))
    with pytest.warns(RuntimeWarning, match="slower back end than 'triton'.*differ"):
        rounded = torch_bridge.stochastic_round(torch.full((2**16,), 1.003), torch.bfloat16)
    assert not torch.equal(*rounded.view(-1, layout.STEP_CHUNK)[:2])


def test_a_broken_norm_is_refused(card, monkeypatch):
    ends = route._program_ends

    def loses_each_ragged_end(sizes, chunk):
        whole = [size - size % chunk for size in sizes]
        return ends(whole if chunk == layout.NORM_CHUNK else sizes, chunk)

    monkeypatch.setattr(route, "_program_ends", loses_each_ragged_end)
    with pytest.raises(RuntimeError, match="not close"):
        stepped(backend="triton", max_grad_norm=1.0)


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("name", "dtype", "state_dtype"),
    [
        ("adamw", "bfloat16", None),
        ("adamw", "bfloat16", "int8"),
        ("adamw", "float16", "float16"),
        ("adamw", "float32", None),
        ("lion", "bfloat16", "int8"),
    ],
)
@pytest.mark.slow
def test_a_good_kernel_passes_with_division_and_roots_2_ulp_off(
    monkeypatch, name, dtype, state_dtype
):
    run = functools.partial(stepped, name, dtype, state_dtype=state_dtype)
    monkeypatch.setattr(instructions, "error_in_ulp", 2)
    (got,), (exact,) = run(backend="triton")[0], run(backend="cpu")[0]
    assert got.astype(float) == pytest.approx(exact.astype(float), rel=2**-6, abs=1e-6)
    assert dtype != "float32" or (got != exact).any()  # the error was really there
