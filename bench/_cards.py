"""Compiles the Triton kernels for a card that need not be there, and reads the machine code."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from torch_bridge._routes.triton import layout, source

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);")
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")


def target(card: str) -> GPUTarget:
    """`card` is a name such as "sm_90" or "gfx942"."""
    if card.startswith("gfx"):
        return GPUTarget("hip", card, 64)
    return GPUTarget("cuda", int(card[3:]), 32)


def compiled(kernel: Any, card: str, many_registers: bool = False) -> dict[str, Any]:
    """Each stage's code, for a kernel that takes a table."""
    signature = {name: "*i64" if name == "table" else "*fp64" for name in kernel.arg_names}
    gpu = target(card)
    options = source.compiler_options(gpu.warp_size, gpu.backend == "hip", many_registers)
    return triton.compile(triton.compiler.ASTSource(kernel, signature), gpu, options).asm


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class Resources(NamedTuple):
    """Of one thread."""

    registers: int
    spilled_bytes: int


def resources(cubin: bytes) -> Resources:
    used = dict(re.findall(r"\b(REG|STACK|LOCAL):(\d+)", _dump(cubin, "-res-usage")))
    return Resources(int(used["REG"]), int(used["STACK"]) + int(used["LOCAL"]))


class Instructions(NamedTuple):
    """For one element."""

    in_loop: float  # the longest loop over whole blocks
    outside_loops: float  # what a program runs at most once, spread over its whole chunk


def instructions(cubin: bytes, chunk: int, unrolled: int = 1) -> Instructions:
    """`unrolled` is the number of blocks that one pass of a loop takes."""
    code = {int(at, 16): text for at, text in _INSTRUCTION.findall(_dump(cubin, "-sass"))}
    # Only routines for rare operands come after the last exit, and they branch back.
    end = max(at for at, text in code.items() if "EXIT" in text)
    branches = {at: _BRANCH.search(text) for at, text in code.items() if at <= end}
    loops = [
        {at for at in code if int(branch[1], 16) <= at <= last}
        for last, branch in branches.items()
        if branch
    ]
    longest = max(len(loop) for loop in loops if any("LDG.E.128" in code[at] for at in loop))
    once, threads = len(branches.keys() - set().union(*loops)), layout.BLOCK // layout.THREAD_SHARE
    return Instructions(longest / (unrolled * layout.THREAD_SHARE), once * threads / chunk)
