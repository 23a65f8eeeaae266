"""Each Pallas compiler: interpreted, compiled for an H100 and, where there is one, on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_opt._core.conversion import encoded
from jax_opt._quantize import quantized
from kernels_pallas.elementwise import launch, xla
from kernels_pallas.elementwise.body import COPY, SharedScalars, Step, aliases
from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.launch import Launcher
from kernels_pallas.elementwise.operands import Operands, Stored
from kernels_pallas.formats.int8 import Int8
from kernels_pallas.formats.rounding import NARROW_DTYPES
from kernels_pallas.formats.weights import WEIGHTS
from kernels_pallas.rules.adam import Adam
from kernels_pallas.rules.lion import Lion
from kernels_pallas.rules.sgd import Sgd
from tests import h100
from tests.helpers import assert_same_bits, bits, normal

BF16, F16, F32 = "bfloat16", "float16", "float32"
ADAMW = Adam("decoupled")
KERNELS = {
    "adamw": (Step(ADAMW), [BF16] * 4),
    "adamw-fp16-skip": (Step(ADAMW, skippable=True), [F16, F16, BF16, BF16]),
    "amsgrad-update": (Step(Adam("l2", True), True, True, True), [F32, BF16, F16, F16, F16]),
    "adam-fp32": (Step(ADAMW, decays=False), [F32] * 4),
    "nadamw-root": (Step(Adam("decoupled", nesterov=True, has_eps_root=True)), [BF16] * 4),
    "lion": (Step(Lion("decoupled")), [BF16] * 3),
    "adamw-fed-back": (Step(ADAMW, error_feedback="momentum"), [BF16] * 4),
    "sgd": (Step(Sgd("l2"), decays=False), [BF16] * 2),
    "sgd-decoupled": (Step(Sgd("decoupled")), [F32, BF16]),
    "nesterov-update": (Step(Sgd("l2", True, True), emits_update=True), [F16, F16, BF16]),
    **{f"round-{dtype}": (COPY, [F32, dtype]) for dtype in NARROW_DTYPES},
}
KEYS = np.random.default_rng(0).integers(2**32, size=(19, 4), dtype=np.uint32)
KEYS[:, 2:] = 0


def scalars_for(body):
    values = [*SharedScalars(0.01, 0.001, 0.5), 0.9, 0.1, 0.99, 0.01, 1.5, 1e-8, 1e-4, 0.8]
    values += [3.0, 11.0, 0.9, 0.5, 0.01]  # for a factored rule's bound, and for error feedback
    return np.array(values[: body.scalar_count], np.float32)


def operands(source, weight, *moments):
    return Operands(source, weight, moments)


def run(launcher, body, leaves, scalars=None, keys=KEYS, whole=None):
    wholes = [whole or leaf.source.shape for leaf in leaves]
    scalars = scalars_for(body) if scalars is None else scalars
    return launch.run(launcher, [body] * len(leaves), wholes, scalars, keys, leaves)


def assert_matches_xla(launcher, name, shapes):
    body, dtypes = KERNELS[name]
    leaves = [
        operands(*(normal([row, i], shape, dtype) for i, dtype in enumerate(dtypes)))
        for row, shape in enumerate(shapes)
    ]
    got = jax.tree.leaves(run(launcher, body, leaves))
    expected = jax.tree.leaves(
        [xla.run(body, x.source.shape, scalars_for(body), KEYS[i], x) for i, x in enumerate(leaves)]
    )
    if body == COPY:
        assert_same_bits(got, expected)
    for x, y in zip(got, expected, strict=True):
        if x.dtype == jnp.float32:
            np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6)
        else:  # the approximate square root and division move a few elements
            assert np.mean(bits(x) != bits(y)) < 2e-3
            np.testing.assert_allclose(x.astype(F32), y.astype(F32), rtol=2**-7, atol=2**-5)


@pytest.mark.parametrize("name", KERNELS)
def test_interpreted(compiler, name):
    launcher = Launcher(compiler, interpret=True)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches_xla(launcher, name, [2 * launcher.block + 77])


@pytest.mark.parametrize("name", ["adamw", "nesterov-update"])
def test_leaves_that_share_a_launch_interpreted(compiler, name):
    shapes = [(2, 1030), 7, (1030, 2), 2060, 7, 2060]
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches_xla(Launcher(compiler, interpret=True, leaves=3), name, shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_on_gpu(compiler, name):
    assert_matches_xla(Launcher(compiler), name, [*[2**17] * 2, 3_000_017, 2**17])


def test_a_shard_gets_the_noise_of_its_place(compiler):
    launcher = Launcher(compiler, interpret=jax.default_backend() != "gpu")
    body, whole = COPY, normal(0, (9, 40, 50))
    box = np.s_[2:8, 20:, 7:32]
    keys = np.array([[*KEYS[0, :2], *Index.of(np.ravel_multi_index((2, 20, 7), whole.shape))]])
    (got,) = run(
        launcher,
        body,
        [Operands(whole[box], whole[box].astype(BF16))],
        keys=keys,
        whole=whole.shape,
    )
    expected = xla.run(
        body, whole.shape, scalars_for(body), KEYS[0], Operands(whole, whole.astype(BF16))
    )
    assert_same_bits(got.value, expected.value[box])


def test_a_shard_of_a_huge_leaf_compiles_for_h100(compiler):
    x, body = jax.ShapeDtypeStruct((80, 128, 28672), BF16), Step(ADAMW)
    (ptx,) = h100.compile_for_h100(
        lambda keys, leaf: run(Launcher(compiler), body, [leaf], None, keys, (80, 8192, 28672)),
        KEYS,
        operands(x, x, x, x),
    ).kernels
    assert h100.spilled_bytes(ptx) == 0
    assert h100.load_widths(ptx).count(128) >= 4


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [(name, (4099, 1023), 1) for name in KERNELS]
    + [("adamw", (4096, 1024), 8), ("sgd", (2**22,), 1), ("amsgrad-update", (4099, 1023), 3)],
    ids=str,
)
def test_compiles_for_h100(compiler, name, shape, count):
    body, dtypes = KERNELS[name]
    inputs = tuple(jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes)
    overwritten = list(aliases([body], [operands(*inputs)], first=0))
    launcher, width = Launcher(compiler), len(inputs)

    def step(scalars, keys, *flat):
        leaves = [operands(*flat[n * width : (n + 1) * width]) for n in range(count)]
        results = [x.flat for x in run(launcher, body, leaves, scalars, keys)]
        # JAX pairs donated arguments with results by their order, so fresh results go last.
        fresh = len(results[0]) - len(overwritten)
        return [x[fresh:] for x in results], [x[:fresh] for x in results]

    donate = tuple(2 + n * width + i for n in range(count) for i in overwritten)
    program = h100.compile_for_h100(step, scalars_for(body), KEYS, *inputs * count, donate=donate)
    (ptx,) = program.kernels
    assert h100.spilled_bytes(ptx) == 0
    # 128-bit loads bring in all of a thread's elements, which leaves only scalars to the others.
    read = inputs[:1] if body == COPY else inputs
    bits_per_thread = launcher.block // 128 * sum(8 * x.dtype.itemsize for x in read)
    widths = h100.load_widths(ptx)
    assert widths.count(128) * 128 >= bits_per_thread
    assert min(widths) >= 32
    assert program.largest_copy() < launcher.block
    assert program.temporary_bytes < 0.1 * inputs[0].size
    assert program.aliased_bytes == count * sum(
        inputs[i].size * inputs[i].dtype.itemsize for i in overwritten
    )


def int8_leaf(body, shape, dtype=BF16):
    moments = [
        abs(normal(i, shape)) if x.is_root else normal(i, shape)
        for i, x in enumerate(body.rule.buffers)
    ]
    slots = tuple(Stored(*x) for x in encoded(body.format, moments))
    if body.error_feedback == "int8":
        slots += (jnp.asarray(np.random.default_rng(7).integers(256, size=shape, dtype=np.uint8)),)
    weight = normal(6, shape, dtype)
    weight = Stored(*quantized(weight)) if body.weight_format else weight
    return Operands(normal(5, shape, dtype), weight, slots)


def with_int8(rule, **options):
    return Step(rule, format=Int8.of(rule.buffers), **options)


INT8_BODIES = {
    "adamw": with_int8(ADAMW),
    "lion-skip": with_int8(Lion("decoupled"), skippable=True),
    "adamw-fed-back": with_int8(ADAMW, error_feedback="momentum"),
    "adamw-byte-skip": with_int8(ADAMW, error_feedback="int8", skippable=True),
    "quantized-skip": with_int8(
        ADAMW, error_feedback="momentum", weight_format=WEIGHTS, skippable=True
    ),
    "momentum-update": with_int8(Sgd("l2", True), emits_update=True),
}


@pytest.mark.parametrize("name", INT8_BODIES)
def test_int8_moments(compiler, name):
    launcher, body = Launcher(compiler, jax.default_backend() != "gpu"), INT8_BODIES[name]
    leaves = [int8_leaf(body, (5, 576))] * 2
    for key, got in zip(KEYS, run(launcher, body, leaves), strict=False):
        expected = xla.run(body, (5, 576), scalars_for(body), key, leaves[0])
        for x, y in zip(got.flat, expected.flat, strict=True):
            assert (x.shape, x.dtype) == (y.shape, y.dtype)
            assert np.mean(bits(x) != bits(y)) <= (0 if launcher.interpret else 0.03)


@pytest.mark.parametrize("name", INT8_BODIES)
def test_int8_moments_compile_for_h100(compiler, name):
    body = INT8_BODIES[name]
    leaf = jax.eval_shape(lambda: int8_leaf(body, (4099, 576)))

    def step(kept, source):
        (results,) = run(Launcher(compiler), body, [Operands(source, *kept)])
        return results

    program = h100.compile_for_h100(step, leaf.kept, leaf.source, donate=(0,))
    (ptx,) = program.kernels
    assert h100.spilled_bytes(ptx) == 0
    assert h100.load_widths(ptx).count(128) >= (1 if body.weight_format else 2)
    assert program.temporary_bytes < (2.1 if body.emits_update else 0.1) * leaf.source.size


def test_a_coded_weight_with_a_plain_momentum_and_a_tail_compiles_for_h100(compiler):
    body = Step(Sgd("l2", True), False, weight_format=WEIGHTS, error_feedback="momentum")
    grad = normal(0, (277, 64), BF16)
    leaves = [Operands(grad, Stored(*quantized(grad)), (grad.astype(F32),))] * 2
    program = h100.compile_for_h100(lambda x: run(Launcher(compiler), body, x), leaves)
    assert len(program.kernels) == 1
