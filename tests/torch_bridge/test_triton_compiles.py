"""Compiles the Triton kernels for cards that need not be there."""

import itertools
import re

import jax.numpy as jnp
import pytest

from kernels_pallas.elementwise.body import COPY, Step
from kernels_pallas.elementwise.operands import Operands, Stored
from kernels_pallas.formats.int8 import Int8
from kernels_pallas.formats.rounding import NARROW_DTYPES
from kernels_pallas.rules.adam import Adam
from kernels_pallas.rules.lion import Lion
from kernels_pallas.rules.sgd import Sgd
from kernels_pallas.rules.sum import SUM_RULE
from torch_bridge import _logit_chunks
from torch_bridge._routes.triton import source

pytest.importorskip("triton")

import triton

from bench import _cards, instructions
from torch_bridge._routes.triton import factor_kernels, kernels, loss_kernels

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
each_card = pytest.mark.parametrize(
    "card", [pytest.param(card, marks=pytest.mark.slow) for card in CARDS]
)


def compiled(kernel, card, many_registers=False):
    """The bits of each of the kernel's loads and stores of global memory. It must not spill."""
    code = _cards.compiled(kernel, card, many_registers)
    if "amdgcn" in code:
        spills = r"(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)"
        assert set(re.findall(spills, code["amdgcn"])) == {"0"}
        found = re.findall(r"(?:global|flat|buffer)_(load|store)_dwordx(\d)", code["amdgcn"])
        return [(kind, 32 * int(words)) for kind, words in found]
    assert _cards.resources(code["cubin"]).spilled_bytes == 0
    assert not re.search(r"\bfma\.rn\.f32", code["ptx"])
    found = re.findall(r"\b(ld|st)\.global\S*?\.v(\d)\.b(\d+)", code["ptx"])
    kinds = {"ld": "load", "st": "store"}
    return [(kinds[kind], int(count) * int(bits)) for kind, count, bits in found]


def wide_bytes(accesses, kind):
    return sum(bits // 8 for its_kind, bits in accesses if its_kind == kind and bits >= 128)


def pairs_to_compile():
    """Each card meets every rule and every storage. An H100 meets every combination of them."""
    for turn, card in enumerate(CARDS):
        storages = itertools.islice(itertools.cycle(STORAGE), turn, None)
        some = [*zip(RULES, storages, strict=False), *(("adamw", x) for x in FURTHER)]
        yield from ((card, *variant) for variant in (VARIANTS if card == "sm_90" else some))


@pytest.mark.slow
@pytest.mark.parametrize(("card", "rule", "storage"), list(pairs_to_compile()))
def test_a_step(card, rule, storage):
    grad, weight, moment, huge, gaps = (STORAGE | FURTHER)[storage]
    dtypes = Operands(grad, weight, (moment,) * len(RULES[rule].buffers))
    kernel = source.load(source.step_source(Step(RULES[rule]), dtypes, huge, gaps))
    accesses = compiled(kernel, card, huge or gaps > 1)
    # Both loops over whole blocks move a thread's 8 elements in wide accesses, but for the
    # gradient in the loop that is there for unaligned ones.
    kept = 8 * sum(dtype.itemsize for dtype in dtypes.flat[1:])
    assert wide_bytes(accesses, "load") >= 2 * kept + 8 * grad.itemsize
    assert wide_bytes(accesses, "store") >= 2 * kept


@each_card
@pytest.mark.parametrize(
    ("rule", "gaps"), [("adamw", 0), ("adamw", 1), ("lion", 0), ("momentum", 0)]
)
def test_a_step_with_int8_moments(card, rule, gaps):
    body = Step(RULES[rule], format=Int8.of(RULES[rule].buffers))
    codes = tuple(codec.dtype for codec in body.format.codecs)
    dtypes = Operands(BF16, BF16, tuple(Stored(x, BF16) for x in codes))
    kernel = source.load(source.step_source(body, dtypes, False, gaps))
    accesses = compiled(kernel, card)
    assert wide_bytes(accesses, "load") >= 3 * 16
    assert wide_bytes(accesses, "store") >= 2 * 16
    assert accesses.count(("store", 64)) >= 2 * len(codes)  # a thread's 8 codes at once


@each_card
@pytest.mark.parametrize("name", ["errors in momentum", "errors in int8", "factored, int8 weights"])
def test_a_step_with_error_feedback(card, name):
    kernel = instructions._KERNELS[f"AdamW, int8, {name}"]()
    assert compiled(kernel.jitted, card, kernel.many_registers).count(("store", 64)) >= 4


@each_card
@pytest.mark.parametrize(
    ("given", "dtype"), [*((F32, x) for x in NARROW_DTYPES), (F16, BF16)], ids=str
)
def test_a_rounding(card, given, dtype):
    accesses = compiled(
        source.load(source.step_source(COPY, Operands(given, dtype), False, 0)), card
    )
    assert wide_bytes(accesses, "load") >= 8 * given.itemsize


@each_card
def test_the_norm_and_the_counts(card):
    assert wide_bytes(compiled(kernels.halfstep_squares, card), "load") >= 8 * (2 + 2 + 4)
    compiled(kernels.halfstep_count, card)


@each_card
def test_the_first_pass_of_a_factored_step(card):
    format = Int8.of(SUM_RULE.buffers)
    for dtype, coding in (BF16, None), (format.codecs[0].dtype, format):
        accesses = compiled(source.load(source.lines_source(dtype, coding)), card, True)
        assert wide_bytes(accesses, "load") >= 16
    compiled(factor_kernels.halfstep_join_tiles, card, True)
    compiled(source.load(source.factors_source()), card, True)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("AdamW, bf16", 62),
        ("AdamW, int8", 70),
        ("AdamW, bf16, a shard with two gaps", 80),
        ("Adding to an int8 gradient", 70),
        ("AdamW, int8, from an int8 gradient", 80),
        ("The same, factored", 75),
    ],
)
def test_few_enough_instructions_to_keep_up_with_memory(name, most):
    row = instructions.measure(name)
    assert 30 < row["instructions an element"] <= most
    assert row["spilled bytes"] == 0


@each_card
@pytest.mark.parametrize("kernel", [loss_kernels.halfstep_summarise, loss_kernels.halfstep_slopes])
def test_the_losses_with_every_option(card, kernel):
    types = dict.fromkeys(("stride", "width", "first", "tokens"), "i32")
    types |= dict.fromkeys(("softcap", "on_label", "on_each"), "fp32")
    types |= {"bias": "*bf16", "labels": "*i64", "slopes": "*fp16", "ENTROPY": "constexpr"}
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    program = triton.compiler.ASTSource(kernel, signature, {"ENTROPY": True})
    code = triton.compile(program, _cards.target(card), _logit_chunks.KERNEL_OPTIONS).asm
    if "amdgcn" in code:
        assert set(re.findall(r"vgpr_spill_count: +(\d+)", code["amdgcn"])) == {"0"}
    else:
        assert _cards.resources(code["cubin"]).spilled_bytes == 0
