"""Compiles the Triton kernels for cards that need not be there.

`test_triton.py` runs this file in a process that does not interpret Triton.
"""

import re
import subprocess

import jax.numpy as jnp
import pytest

from kernels_pallas.elementwise.body import Operands, Round, Step
from kernels_pallas.formats.rounding import NARROW_DTYPES
from kernels_pallas.rules.adam import Adam
from kernels_pallas.rules.lion import Lion
from kernels_pallas.rules.sgd import Sgd
from torch_bridge._routes.triton import source

triton = pytest.importorskip("triton")

BF16, F16, F32 = map(jnp.dtype, ("bfloat16", "float16", "float32"))
CARDS = [*(f"sm_{n}" for n in (75, 80, 89, 90, 100, 120)), "gfx942"]
RULES = {
    "sgd": Sgd("l2"),
    "momentum": Sgd("l2", True),
    "nesterov": Sgd("l2", True, True),
    "adam": Adam("l2"),
    "adamw": Adam("decoupled"),
    "amsgrad": Adam("decoupled", True),
    "lion": Lion("decoupled"),
}
# (gradient, weight, moments, whether the tensor is huge, its gaps)
STORAGE = {
    "bf16": (BF16, BF16, BF16, False, 0),
    "fp16": (F16, F16, BF16, False, 0),
    "fp32": (F32, F32, F32, False, 0),
}
FURTHER = {
    "mixed": (F32, BF16, F32, False, 0),
    "fp16-state": (F16, F16, F16, False, 0),
    "columns": (BF16, BF16, BF16, False, 1),
    "two-axes": (BF16, BF16, BF16, False, 2),
    "huge-rows": (BF16, BF16, BF16, True, 0),
    "huge": (BF16, BF16, BF16, True, 2),
}
VARIANTS = [*((r, s) for r in RULES for s in STORAGE), *(("adamw", s) for s in FURTHER)]
each_card = pytest.mark.parametrize("card", CARDS)


def compiled(kernel, card, tmp_path, long_indices=False):
    """The bits of each of the kernel's loads and stores of global memory. It must not spill."""
    from triton.backends.compiler import GPUTarget

    is_amd = card.startswith("gfx")
    target = GPUTarget("hip", card, 64) if is_amd else GPUTarget("cuda", int(card[3:]), 32)
    signature = {name: "*i64" if name == "table" else "*fp64" for name in kernel.arg_names}
    options = source.compiler_options(target.warp_size, is_amd, long_indices)
    code = triton.compile(triton.compiler.ASTSource(kernel, signature), target, options).asm
    if is_amd:
        spills = re.findall(
            r"(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", code["amdgcn"]
        )
        found = re.findall(r"(?:global|flat|buffer)_(load|store)_dwordx(\d)", code["amdgcn"])
        accesses = [(kind, 32 * int(words)) for kind, words in found]
    else:
        (tmp_path / "kernel.cubin").write_bytes(code["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        spills = re.findall(r"(?:STACK|LOCAL):(\d+)", report)
        found = re.findall(r"\b(ld|st)\.global\S*?\.v(\d)\.b(\d+)", code["ptx"])
        kinds = {"ld": "load", "st": "store"}
        accesses = [(kinds[kind], int(count) * int(bits)) for kind, count, bits in found]
        assert not re.search(r"\bfma\.rn\.f32", code["ptx"])
    assert spills
    assert set(spills) == {"0"}
    return accesses


def wide_bytes(accesses, kind):
    return sum(bits // 8 for its_kind, bits in accesses if its_kind == kind and bits >= 128)


@each_card
@pytest.mark.parametrize(("rule", "storage"), VARIANTS)
def test_a_step(card, rule, storage, tmp_path):
    grad, weight, moment, huge, gaps = (STORAGE | FURTHER)[storage]
    dtypes = Operands(grad, weight, (moment,) * len(RULES[rule].buffers))
    kernel = source.load(source.step_source(Step(RULES[rule]), dtypes, huge, gaps))
    accesses = compiled(kernel, card, tmp_path, huge or gaps > 1)
    # Both loops over whole blocks move a thread's 8 elements in wide accesses, but for the
    # gradient in the loop that is there for unaligned ones.
    kept = 8 * sum(dtype.itemsize for dtype in dtypes.flat[1:])
    assert wide_bytes(accesses, "load") >= 2 * kept + 8 * grad.itemsize
    assert wide_bytes(accesses, "store") >= 2 * kept


@each_card
@pytest.mark.parametrize(
    ("rule", "gaps"), [("adamw", 0), ("adamw", 1), ("lion", 0), ("momentum", 0)]
)
def test_a_step_with_int8_moments(card, rule, gaps, tmp_path):
    codes = tuple(codec.dtype for codec in RULES[rule].int8.codecs)
    dtypes = Operands(BF16, BF16, codes, (BF16,) * len(codes))
    kernel = source.load(source.step_source(Step(RULES[rule]), dtypes, False, gaps))
    accesses = compiled(kernel, card, tmp_path)
    assert wide_bytes(accesses, "load") >= 3 * 16
    assert wide_bytes(accesses, "store") >= 2 * 16
    assert accesses.count(("store", 64)) >= 2 * len(codes)  # a thread's 8 codes at once


@each_card
@pytest.mark.parametrize(
    ("given", "dtype"), [*((F32, x) for x in NARROW_DTYPES), (F16, BF16)], ids=str
)
def test_a_rounding(card, given, dtype, tmp_path):
    accesses = compiled(source.load(source.round_source(Round(dtype), given)), card, tmp_path)
    assert wide_bytes(accesses, "load") >= 8 * given.itemsize


@each_card
def test_the_norm_and_the_counts(card, tmp_path):
    from torch_bridge._routes.triton import kernels

    assert wide_bytes(compiled(kernels.halfstep_squares, card, tmp_path), "load") >= 8 * (2 + 2 + 4)
    compiled(kernels.halfstep_count, card, tmp_path)
