"""The check of each Pallas kernel at its first use. Without a GPU it checks the interpreter."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import pytest

from jax_opt._backends import trial
from jax_opt._backends.selection import device_kind, select
from kernels_pallas.elementwise import launch
from kernels_pallas.elementwise.body import COPY, Step
from kernels_pallas.elementwise.operands import Operands, Stored
from kernels_pallas.formats.int8 import Int8
from kernels_pallas.rules.adam import Adam
from kernels_pallas.rules.lion import Lion

BF16, F16, F32, I8, U8 = map(jnp.dtype, ("bfloat16", "float16", "float32", "int8", "uint8"))
ADAMW = Adam("decoupled")
INT8_ADAMW = (
    Step(ADAMW, format=Int8.of(ADAMW.buffers)),
    Operands(BF16, BF16, (Stored(I8, BF16), Stored(U8, BF16))),
)
FP16_LION = Step(Lion("decoupled"), emits_update=True, skippable=True), Operands(F16, F16, (BF16,))


@pytest.fixture
def pallas(monkeypatch):
    backend = select("pallas", device_kind()).backends[0]
    monkeypatch.setattr(trial, "fault_of", functools.cache(trial.fault_of.__wrapped__))
    return dataclasses.replace(backend, card=jax.devices()[0])


def supports(backend, body, dtypes):
    shapes = (
        jax.ShapeDtypeStruct((2**22 // n,), x)
        for x, n in zip(dtypes.flat, dtypes.spans, strict=True)
    )
    return backend.supports(body, dtypes.like(shapes))


@pytest.mark.parametrize("kernel", [INT8_ADAMW, FP16_LION, (COPY, Operands(F32, F16))])
def test_a_right_kernel_passes_even_inside_jit(pallas, kernel):
    assert jax.jit(lambda: supports(pallas, *kernel))()


def with_scales(arrays, scales):
    return arrays.like([*arrays.flat[: -len(scales)], *scales])


def reads_other_scales(run, scalars, keys, leaves):
    rolled = [with_scales(x, [jnp.roll(y, 1) for y in x.scales]) for x in leaves]
    return run(scalars, keys, rolled)


def never_stores_scales(run, scalars, keys, leaves):
    pairs = zip(run(scalars, keys, leaves), leaves, strict=True)
    return [with_scales(new, old.scales) for new, old in pairs]


def ignores_the_clip_factor(run, scalars, keys, leaves):
    return run(scalars.at[2].set(1), keys, leaves)


def stops_at_element_8192(run, scalars, keys, leaves):
    pairs = zip(run(scalars, keys, leaves), leaves, strict=True)
    return [new._replace(value=new.value.at[8192:].set(old.weight[8192:])) for new, old in pairs]


def with_fault(monkeypatch, fault):
    right = launch.run
    monkeypatch.setattr(launch, "run", lambda *x: fault(functools.partial(right, *x[:3]), *x[3:]))


@pytest.mark.parametrize(
    ("fault", "kernel"),
    [
        *itertools.product([reads_other_scales, never_stores_scales], [INT8_ADAMW]),
        *itertools.product([ignores_the_clip_factor, stops_at_element_8192], [FP16_LION]),
    ],
)
def test_a_broken_kernel_is_refused(pallas, monkeypatch, fault, kernel):
    with_fault(monkeypatch, fault)
    with pytest.raises(RuntimeError, match="differ from the expected; use backend='xla'"):
        supports(pallas, *kernel)


def test_auto_warns_of_a_broken_kernel_and_passes_it_over(pallas, monkeypatch):
    with_fault(monkeypatch, never_stores_scales)
    with pytest.warns(RuntimeWarning, match="slower backend='xla'.*scales differ"):
        assert not supports(dataclasses.replace(pallas, automatic=True), *INT8_ADAMW)
