"""Reads a kernel's PTX, and runs it on the host's memory.

A `Warp` is the same warp of every program, with a NumPy lane for each thread. A program's warps
run one after another from barrier to barrier, so a missing barrier gives a wrong result.
"""

import ctypes
import re
from typing import NamedTuple

import numpy as np

from tests.card import instructions
from tests.card.instructions import WARP_SIZE

_POISON = 0xDEADBEEFDEADBEEF  # in every register and shared byte that has not been written
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Instruction(NamedTuple):
    opcode: str
    operands: list  # a vector is a list of names, and an address a (base, offset) pair
    guard: str | None  # a predicate that must be true, or false if `negated`
    negated: bool
    execute: object  # None for a branch, a barrier or a return


class Kernel(NamedTuple):
    parameters: list[str]
    code: list[Instruction]
    labels: dict[str, int]
    register_types: dict[str, np.dtype]  # by the name without its number


def _operand(text):
    if text[0] == "{":
        return re.findall(r"[^{},\s]+", text)
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return base.strip(), int(offset or 0)
    return text


def parse(text):
    """Raises at an unknown instruction, whether or not it would be reached."""
    entry = re.sub(r"//.*|\.(loc|pragma)\s.*", "", text[text.index(".entry") :])
    heading, body = entry.split("$L__func_end")[0].split("{", 1)
    kernel = Kernel(re.findall(r"\w+_param_\d+", heading), [], {}, {})
    for statement in re.split(r";|(?<=\w:)\s", body):
        statement = statement.lstrip("{} \t\n")
        if statement.endswith(":"):
            kernel.labels[statement[:-1]] = len(kernel.code)
        elif declared := re.match(r"\.reg\s+\.(\w+)\s+(%?[a-z_]+)", statement):
            kernel.register_types[declared[2]] = instructions.bits_of(declared[1])
        elif statement:
            negated, guard, opcode, operands = _STATEMENT.match(statement).groups()
            is_control = opcode in ("bra", "bra.uni", "bar.sync", "ret")
            execute = None if is_control else instructions.meaning(opcode)
            operands = list(map(_operand, _OPERAND.findall(operands)))
            kernel.code.append(Instruction(opcode, operands, guard, bool(negated), execute))
    return kernel


def _literal(text):
    return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)


class Warp:
    def __init__(self, kernel, arguments, number, shared):
        self.kernel, self.shared = kernel, shared
        self.program, self.lane = np.divmod(np.arange(len(shared) * WARP_SIZE), WARP_SIZE)
        self.active = None  # which lanes run the current instruction; None if all do
        self.registers = {
            "%tid.x": self.lane + number * WARP_SIZE,
            "%ctaid.x": self.program,
            "%laneid": self.lane,
            "global_smem": np.zeros_like(self.lane),
            **{name: np.full(len(self.lane), x, np.uint64) for name, x in arguments.items()},
        }

    def read(self, name, dtype):
        if (bits := self.registers.get(name)) is None:
            number = _POISON if name.rstrip("0123456789") in self.kernel.register_types else None
            number = number or _literal(name) % 2**64
            bits = self.registers[name] = np.full(len(self.lane), number, np.uint64)
        if dtype.kind == "b":
            return bits.astype(bool, copy=False)
        return (
            bits if bits.itemsize == dtype.itemsize else bits.astype(f"u{dtype.itemsize}")
        ).view(dtype)

    def write(self, name, values):
        """A narrow integer is extended by its sign, as PTX has it."""
        if name == "_":
            return
        dtype = self.kernel.register_types[name.rstrip("0123456789")]
        is_integer = values.dtype.kind in "biu"
        bits = values.astype(dtype, copy=False) if is_integer else values.view(dtype)
        if self.active is not None:
            bits = np.where(self.active, bits, self.read(name, dtype))
        self.registers[name] = bits

    def memory(self, space, address, dtype, count):
        """An array, and the index in it of each active lane's `count` values, which are aligned."""
        lanes = slice(None) if self.active is None else self.active
        pointer = np.dtype(np.uint32 if space == "shared" else np.uint64)
        at = self.read(address[0], pointer)[lanes].astype(np.int64) + address[1]
        if (at % (size := count * dtype.itemsize)).any():
            raise RuntimeError("misaligned address")
        if space == "shared":
            if at.min() < 0 or at.max() + size > self.shared.shape[1]:
                raise RuntimeError("address outside shared memory")
            room, at = self.shared.ravel(), at + self.program[lanes] * self.shared.shape[1]
        else:
            first = int(at.min())
            room = (ctypes.c_char * (int(at.max()) + size - first)).from_address(first)
            at -= first
        return np.frombuffer(room, dtype), at // dtype.itemsize + np.arange(count)[:, None], lanes

    def run(self):
        """Yields at each barrier. Of lanes that have parted, the hindmost go first, and so meet
        the others again."""
        waiting = {0: np.ones(len(self.lane), bool)}  # lanes, by their next instruction
        while waiting:
            at = min(waiting)
            here = waiting.pop(at)
            everyone = None if here.all() else here
            while True:
                opcode, operands, guard, negated, execute = self.kernel.code[at]
                at, self.active = at + 1, everyone
                if guard:
                    self.active = here & (self.read(guard, np.dtype(bool)) ^ negated)
                if execute is None or at in waiting:
                    break
                if not guard or self.active.any():
                    execute(self, *operands)
            taken, targets = here if self.active is None else self.active, {at: here}
            if execute is not None and taken.any():
                execute(self, *operands)
            elif opcode == "bar.sync":
                yield True
            elif opcode == "ret":
                targets = {at: here & ~taken}
            elif execute is None and (target := self.kernel.labels[operands[0]]) != at:
                targets = {at: here & ~taken, target: taken}
            for target, lanes in targets.items():
                if lanes.any():
                    waiting[target] = waiting.get(target, False) | lanes


def run(kernel, arguments, programs, threads, shared_bytes):
    shared = np.full((programs, -(-shared_bytes // 16) * 2), _POISON, np.uint64).view(np.uint8)
    warps = [Warp(kernel, arguments, i, shared).run() for i in range(threads // WARP_SIZE)]
    with np.errstate(all="ignore"):
        while warps:  # the order turns round, so that no warp is always the first
            warps = [warp for warp in reversed(warps) if next(warp, False)]
