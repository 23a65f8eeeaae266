"""Calls the CPU kernel, from JAX or on raw memory. One call takes many leaves."""

import ctypes
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_opt._backends import sharding
from jax_opt._backends.backend import Backend, Broken, DeviceKind, Unsuited, warn_of_fallback
from jax_opt._backends.cpu import build
from jax_opt._backends.cpu.source import DTYPES, step_source
from kernels_pallas.elementwise.body import Step, aliases
from kernels_pallas.elementwise.indexing import shard_gaps
from kernels_pallas.elementwise.operands import Operands, Results, dtypes_of
from kernels_pallas.elementwise.printer import fits_a_kernel

_MOST_MOMENTS, _MOST_SCALARS = 8, 32  # as in kernel.h
_LEAVES_IN_A_CALL = 32  # XLA's time to compile a call grows faster than its operands


@functools.cache
def runtime() -> ctypes.CDLL:
    """The library of threads and entry points, registered with XLA."""
    library = build.library((build.FOLDER / "entry_points.cc").read_text("utf-8"))
    for name in ("halfstep_run", "halfstep_sum_squares"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    address, number, factor = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
    library.halfstep_register.argtypes = number, address
    library.halfstep_step_at.argtypes = [number, *[address] * 3, *[number] * 3]
    library.halfstep_sum_squares_at.argtypes = number, factor, address, number, number
    library.halfstep_sum_squares_at.restype = ctypes.c_float
    library.halfstep_sum_lines_at.argtypes = number, factor, address, number, address, number
    return library


@functools.cache
def kernel_id(body: Step, dtypes: Operands) -> int:
    """Builds and loads the kernel. A compiled program may outlive the process, so it names a
    kernel by this number and not by an address."""
    source = step_source(body, dtypes)
    number = int.from_bytes(hashlib.sha256(source.encode()).digest()[:7])
    locate = build.library(source).halfstep_kernel
    locate.restype = ctypes.c_void_p
    runtime().halfstep_register(number, locate())
    return number


@functools.cache
def has_kernel(body: Step, dtypes: Operands, automatic: bool) -> bool:
    """Builds it if need be. If that fails, `auto` warns, and a back end that was named raises."""
    fits = len(dtypes.flat[2:]) <= _MOST_MOMENTS and body.scalar_count <= _MOST_SCALARS
    if not (fits and set(dtypes.flat) <= set(DTYPES) and fits_a_kernel(body, dtypes)):
        return False
    try:
        kernel_id(body, dtypes)
    except Broken as error:
        if not automatic:
            raise
        warn_of_fallback(error)
        return False
    return True


def _call(
    bodies: Sequence[Step],
    wholes: Sequence[tuple[int, ...]],
    scalars: jax.Array,
    keys: jax.Array,
    leaves: Sequence[Operands],
) -> list[Results]:
    description: list[int] = []
    for body, whole, leaf in zip(bodies, wholes, leaves, strict=True):
        gaps = shard_gaps(leaf.source.shape, whole)
        description += kernel_id(body, dtypes_of(leaf)), len(leaf.kept.flat) - 1, len(gaps)
        description += itertools.chain(*gaps)
        if leaf.factors:
            height, width = (leaf.source.size // x.size for x in reversed(leaf.factors))
            description += leaf.source.size // (height * width), height, width
    flat, treedef = jax.tree.flatten(jax.eval_shape(lambda: [leaf.kept for leaf in leaves]))
    call = jax.ffi.ffi_call(
        "halfstep_run", flat, input_output_aliases=aliases(bodies, leaves, first=2)
    )
    operands = scalars, keys, *jax.tree.leaves(leaves)
    return jax.tree.unflatten(treedef, call(*operands, description=np.array(description, np.int64)))


@dataclasses.dataclass(frozen=True)
class Cpu(Backend):
    automatic: bool = False

    name = "cpu"
    platform = "cpu"
    purpose = "the device is a CPU and the kernel is built"

    @classmethod
    def open(cls, device: DeviceKind, automatic: bool) -> Self:
        if device.platform != "cpu":
            raise Unsuited(
                f"backend='cpu' cannot run on the {device.model}; use backend='auto', or run under "
                "`jax.default_device(jax.devices('cpu')[0])`"
            )
        runtime()
        return cls(automatic)

    def supports(self, body: Step, leaf: Operands) -> bool:
        # Factors are whole on every device, and so cannot be cut up with the other operands.
        fits = leaf.source.size > 0 and (not leaf.factors or sharding.is_local(leaf))
        return fits and has_kernel(body, dtypes_of(leaf), self.automatic)

    def run(
        self,
        bodies: Sequence[Step],
        wholes: Sequence[tuple[int, ...]],
        scalars: jax.Array,
        keys: jax.Array,
        leaves: Sequence[Operands],
    ) -> list[Results]:
        starts = range(0, len(leaves), _LEAVES_IN_A_CALL)
        calls = (slice(start, start + _LEAVES_IN_A_CALL) for start in starts)
        return [x for i in calls for x in _call(bodies[i], wholes[i], scalars, keys[i], leaves[i])]

    def supports_squares(self, arrays: Sequence[jax.Array]) -> bool:
        narrow = all(x.dtype in DTYPES for x in arrays)
        return narrow and sharding.is_local(arrays) and not sharding.varying_axes(arrays)

    def sum_squares(self, factor: jax.Array, grads: Sequence[jax.Array]) -> jax.Array:
        call = jax.ffi.ffi_call("halfstep_sum_squares", jax.ShapeDtypeStruct((), jnp.float32))
        dtypes = np.array([DTYPES.index(g.dtype) for g in grads], np.int64)
        return call(factor, *grads, dtypes=dtypes)
