"""What each PTX instruction does to a warp, after NVIDIA's "Parallel Thread Execution ISA".

A pattern must match an opcode with all its modifiers, so none of them is ever passed over.
"""

import functools
import re

import jax.numpy as jnp
import numpy as np

WARP_SIZE = 32

error_in_ulp = 0
"""How far, up or down at random, the approximate division and root are from the exact ones."""

_INTEGER, _FLOAT = r"[bus](?:8|16|32|64)", r"(?:bf16|f16|f32|f64)"
_ANY = f"{_INTEGER}|{_FLOAT}|pred"
_U32, _U64, _F32, _PREDICATE = map(np.dtype, ("uint32", "uint64", "float32", "bool"))
_meanings = {}


def _dtype(name):
    special = {"pred": _PREDICATE, "bf16": np.dtype(jnp.bfloat16)}
    kind = {"b": "u", "s": "i"}.get(name[0], name[0])
    return special[name] if name in special else np.dtype(f"{kind}{int(name[1:]) // 8}")


def bits_of(name):
    return _PREDICATE if name == "pred" else np.dtype(f"u{_dtype(name).itemsize}")


def meaning(opcode):
    """A function of the warp and the operands."""
    for pattern, function in _meanings.items():
        if found := re.fullmatch(pattern, opcode):
            parts = found.groupdict().items()
            return functools.partial(
                function, **{k: _dtype(v) if k.endswith("type") else v for k, v in parts}
            )
    raise NotImplementedError(f"the stand-in does not know the instruction {opcode}")


def _instruction(pattern):
    """Named groups become keywords. Those whose names end in "type" are given as dtypes."""
    return lambda function: _meanings.setdefault(pattern, function)


def _elementwise(pattern, function):
    """For an instruction whose operands all have its type."""

    @_instruction(pattern)
    def execute(warp, target, *sources, type):
        warp.write(target, function(*(warp.read(source, type) for source in sources)))


def _flushed(x):
    return np.where(np.abs(x) < np.finfo(_F32).tiny, np.copysign(np.float32(0), x), x)


def _approximate(x):
    signs = np.random.default_rng(x.view(_U32)[0]).choice([-1, 1], len(x)) if error_in_ulp else 0
    moved = (x.view(np.int32) + np.int32(error_in_ulp * signs)).view(_F32)
    return np.where(np.isfinite(x) & (x != 0), moved, x)


def _quick_quotient(x, y):
    """The card multiplies by the reciprocal, which is flushed to zero if `y` is above 2¹²⁶."""
    quotient = np.where(np.abs(y) > 2.0**126, x * _flushed(1 / y), _flushed(x) / _flushed(y))
    return _approximate(_flushed(quotient))


for _pattern, _function in {
    rf"add\.(?P<type>{_INTEGER})": np.add,
    rf"sub\.(?P<type>{_INTEGER})": np.subtract,
    rf"mul\.lo\.(?P<type>{_INTEGER})": np.multiply,
    rf"mad\.lo\.(?P<type>{_INTEGER})": lambda x, y, z: x * y + z,
    r"mul\.hi\.(?P<type>u32)": lambda x, y: x.astype(_U64) * y >> 32,
    rf"div\.(?P<type>{_INTEGER})": lambda x, y: (x - np.fmod(x, y)) // y,
    rf"rem\.(?P<type>{_INTEGER})": np.fmod,
    rf"add\.rn\.(?P<type>{_FLOAT})": np.add,
    rf"sub\.rn\.(?P<type>{_FLOAT})": np.subtract,
    rf"mul\.rn\.(?P<type>{_FLOAT})": np.multiply,
    rf"div\.rn\.(?P<type>{_FLOAT})": np.divide,
    rf"sqrt\.rn\.(?P<type>{_FLOAT})": np.sqrt,
    rf"rcp\.rn\.(?P<type>{_FLOAT})": np.reciprocal,
    # Only NVIDIA's own library, in erfinv, uses these three.
    r"fma\.rn\.ftz\.(?P<type>f32)": lambda x, y, z: _flushed(
        (x.astype(float) * y + z).astype(_F32)
    ),
    r"lg2\.approx\.ftz\.(?P<type>f32)": lambda x: _approximate(np.log2(_flushed(x))),
    r"rsqrt\.approx\.ftz\.(?P<type>f32)": lambda x: _approximate(1 / np.sqrt(_flushed(x))),
    r"ex2\.approx\.(?P<type>f32)": lambda x: _approximate(np.exp2(x)),
    r"div\.full\.(?P<type>f32)": lambda x, y: _approximate(x / y),
    r"div\.approx\.ftz\.(?P<type>f32)": _quick_quotient,
    r"sqrt\.approx\.ftz\.(?P<type>f32)": lambda x: _approximate(np.sqrt(_flushed(x))),
    rf"abs\.(?P<type>{_ANY})": np.abs,
    rf"neg\.(?P<type>{_ANY})": np.negative,
    rf"max\.(?P<type>{_ANY})": np.fmax,
    rf"min\.(?P<type>{_ANY})": np.fmin,
    rf"max\.NaN\.(?P<type>{_FLOAT})": np.maximum,
    rf"min\.NaN\.(?P<type>{_FLOAT})": np.minimum,
    rf"and\.(?P<type>{_ANY})": np.bitwise_and,
    rf"or\.(?P<type>{_ANY})": np.bitwise_or,
    rf"xor\.(?P<type>{_ANY})": np.bitwise_xor,
    rf"not\.(?P<type>{_ANY})": np.invert,
}.items():
    _elementwise(_pattern, _function)


@_instruction(rf"(?:mul|mad)\.wide\.(?P<type>{_INTEGER})")
def _widening_product(warp, target, x, y, addend="0", *, type):
    wide = np.dtype(f"{type.kind}{2 * type.itemsize}")
    product = warp.read(x, type).astype(wide) * warp.read(y, type)
    warp.write(target, product + warp.read(addend, wide))


@_instruction(rf"sh(?P<side>[lr])\.(?P<type>{_INTEGER})")
def _shift(warp, target, x, count, *, side, type):
    # NumPy too gives zero, or the sign, for a count beyond the width.
    count = np.minimum(warp.read(count, _U32), 64).astype(type)
    warp.write(
        target, (np.left_shift if side == "l" else np.right_shift)(warp.read(x, type), count)
    )


@_instruction(rf"bfe\.(?P<type>{_INTEGER})")
def _bit_field(warp, target, x, start, length, *, type):
    others = 8 * type.itemsize - int(length)
    warp.write(target, warp.read(x, type) << (others - int(start)) >> others)


@_instruction(r"prmt\.b32")
def _permute_bytes(warp, target, low, high, selectors):
    """Each 4 bits of `selectors` pick one of 8 bytes, or that byte's sign."""
    eight = np.stack([warp.read(x, _U32) for x in (low, high)], axis=1).view(np.int8)
    picks = warp.read(selectors, _U32)[:, None] >> np.arange(0, 16, 4, _U32)
    picked = np.take_along_axis(eight, picks & 7, axis=1)
    warp.write(target, np.where(picks & 8, picked >> 7, picked).view(_U32)[:, 0])


@_instruction(rf"mov\.(?P<type>{_ANY})")
def _move(warp, target, source, *, type):
    """It also packs a vector of registers into one, and unpacks it."""
    if isinstance(source, list):
        part = np.dtype(f"u{type.itemsize // len(source)}")
        warp.write(target, np.stack([warp.read(x, part) for x in source], 1).view(type)[:, 0])
    elif isinstance(target, list):
        parts = warp.read(source, type).view(f"u{type.itemsize // len(target)}")
        for i, name in enumerate(target):
            warp.write(name, parts[i :: len(target)].copy())
    else:
        warp.write(target, warp.read(source, type))


@_instruction(rf"cvt\.(?P<new_type>{_INTEGER})\.(?P<type>{_INTEGER})")
@_instruction(rf"cvt\.rn\.(?P<new_type>{_FLOAT})\.(?P<type>{_ANY})")
@_instruction(r"cvt\.(?P<new_type>f32|f64)\.(?P<type>bf16|f16|f32)")
def _convert(warp, target, source, *, new_type, type):
    warp.write(target, warp.read(source, type).astype(new_type))


@_instruction(r"cvt\.rn\.(?P<new_type>bf16|f16)x2\.f32")
def _convert_two(warp, target, high, low, *, new_type):
    halves = np.stack([warp.read(x, _F32).astype(new_type) for x in (low, high)], axis=1)
    warp.write(target, halves.view(_U32)[:, 0])


@_instruction(r"cvt\.rzi\.(?P<new_type>[su]32)\.f32")
def _truncate(warp, target, source, *, new_type):
    values, limits = np.nan_to_num(warp.read(source, _F32).astype(float)), np.iinfo(new_type)
    warp.write(target, values.clip(limits.min, limits.max).astype(new_type))


@_instruction(rf"setp\.(?P<test>eq|ne|lt|le|gt|ge|num|nan)(?P<unordered>u?)\.(?P<type>{_ANY})")
def _compare(warp, target, x, y, *, test, unordered, type):
    x, y = warp.read(x, type), warp.read(y, type)
    has_nan = (x != x) | (y != y)
    if test in ("num", "nan"):
        warp.write(target, has_nan == (test == "nan"))
    else:
        warp.write(target, np.where(has_nan, bool(unordered), getattr(x, f"__{test}__")(y)))


@_instruction(r"setp\.eq\.(?P<type>bf16|f16)x2")
def _compare_pairs(warp, targets, x, y, *, type):
    x, y = (warp.read(z, _U32).view(type).reshape(-1, 2) for z in (x, y))
    for target, equal in zip(targets.split("|"), (x == y).T, strict=True):
        warp.write(target, equal)


@_instruction(rf"selp\.(?P<type>{_ANY})")
def _select(warp, target, x, y, condition, *, type):
    chosen = np.where(warp.read(condition, _PREDICATE), warp.read(x, type), warp.read(y, type))
    warp.write(target, chosen)


@_instruction(r"shfl\.sync\.(?P<mode>bfly|idx)\.b32")
def _shuffle(warp, target, source, lane, clamp, members, *, mode):
    assert (clamp, members) == ("31", "-1"), "only whole warps are shuffled"
    lane = warp.read(lane, _U32) % WARP_SIZE
    lane = warp.lane ^ lane if mode == "bfly" else lane
    warp.write(target, warp.read(source, _U32)[warp.program * WARP_SIZE + lane])


@_instruction(rf"ld\.param\.(?P<type>{_ANY})")
def _load_parameter(warp, target, address, *, type):
    warp.write(target, warp.read(address[0], type))


def _vector(operand):
    return operand if isinstance(operand, list) else [operand]


_ACCESS = rf"\.(?P<space>global|shared)(?:::cta)?(?:\.v[24])?\.(?P<type>{_ANY})"


@_instruction(f"ld{_ACCESS}")
def _load(warp, targets, address, *, space, type):
    memory, indices, lanes = warp.memory(space, address, type, len(_vector(targets)))
    for target, index in zip(_vector(targets), indices, strict=True):
        values = np.zeros(len(warp.lane), type)
        values[lanes] = memory[index]
        warp.write(target, values)


@_instruction(f"st{_ACCESS}")
def _store(warp, address, sources, *, space, type):
    memory, indices, lanes = warp.memory(space, address, type, len(_vector(sources)))
    memory[indices] = [warp.read(source, type)[lanes] for source in _vector(sources)]


@_instruction(r"(?P<way>ld|st)matrix\.sync\.aligned\.m8n8\.x[124](?P<turned>\.trans)?\.shared\.b16")
def _move_matrices(warp, first, second, *, way, turned):
    """Each register is a matrix of 8 by 8 halves, of which a lane holds two neighbours. Lane i has
    the address of row i of them all."""
    registers, address = (first, second) if way == "ld" else (second, first)
    memory, indices, lanes = warp.memory("shared", address, np.dtype(np.uint16), 8)
    matrices = indices.T.reshape(-1, 4, 8, 8)
    for i, name in enumerate(_vector(registers)):
        index = (matrices[:, i].mT if turned else matrices[:, i]).ravel()
        if way == "st":
            memory[index] = warp.read(name, _U32)[lanes].view(np.uint16)
        else:
            values = np.zeros(len(warp.lane), _U32)
            values[lanes] = memory[index].view(_U32)
            warp.write(name, values)
