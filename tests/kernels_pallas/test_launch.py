"""Each Pallas compiler: interpreted, compiled for an H100 and, where there is one, on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas import _launch, _xla
from kernels_pallas._bodies import Round, Step
from kernels_pallas._indexing import shard_gaps
from kernels_pallas._launch import Launch
from kernels_pallas._noise import advance_key
from kernels_pallas._rounding import FORMATS
from kernels_pallas._rules import Adam, Scalars, Sgd
from tests import h100
from tests.helpers import assert_same_bits, bits, normal

BF16, F16, F32 = "bfloat16", "float16", "float32"
KERNELS = {
    "adamw": (Step(Adam(), "decoupled"), [BF16] * 4),
    "adamw-fp16-skip": (Step(Adam(), "decoupled", skippable=True), [F16, F16, BF16, BF16]),
    "amsgrad-update": (Step(Adam(), "l2", True, True), [F32, BF16, F16, F16, F16]),
    "adam-fp32": (Step(Adam()), [F32] * 4),
    "sgd": (Step(Sgd()), [BF16] * 2),
    "sgd-decoupled": (Step(Sgd(), "decoupled"), [F32, BF16]),
    "nesterov-update": (Step(Sgd(nesterov=True), "l2", emits_update=True), [F16, F16, BF16]),
    **{f"round-{dtype}": (Round(dtype), [F32]) for dtype in FORMATS},
}
SCALARS = np.array(Scalars(0.01, 0.001, 0.5, 1, 0.9, 0.1, 0.99, 0.01, 1.5, 1e-8), np.float32)
KEYS = np.random.default_rng(0).integers(2**32, size=(19, 2), dtype=np.uint32)


def run(launch, body, leaves, scalars=SCALARS, keys=KEYS, gaps=()):
    return _launch.run(launch, [body] * len(leaves), [gaps] * len(leaves), scalars, keys, leaves)


def assert_matches_xla(launch, name, shapes):
    body, dtypes = KERNELS[name]
    leaves = [
        tuple(normal([row, i], shape, dtype) for i, dtype in enumerate(dtypes))
        for row, shape in enumerate(shapes)
    ]
    got = jax.tree.leaves(run(launch, body, leaves))
    expected = jax.tree.leaves([_xla.run(body, SCALARS, KEYS[i], x) for i, x in enumerate(leaves)])
    if isinstance(body, Round):
        assert_same_bits(got, expected)
    for x, y in zip(got, expected, strict=True):
        if x.dtype == jnp.float32:
            np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6)
        else:  # the approximate square root and division move a few elements
            assert np.mean(bits(x) != bits(y)) < 2e-3
            np.testing.assert_allclose(x.astype(F32), y.astype(F32), rtol=2**-7, atol=2**-5)


@pytest.mark.parametrize("name", KERNELS)
def test_interpreted(compiler, name):
    launch = Launch(compiler, interpret=True)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches_xla(launch, name, [2 * launch.block + 77])


@pytest.mark.parametrize("name", ["adamw", "nesterov-update"])
def test_leaves_that_share_a_launch_interpreted(compiler, name):
    shapes = [(2, 1030), 7, (1030, 2), 2060, 7, 2060]
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches_xla(Launch(compiler, interpret=True, leaves=3), name, shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_on_gpu(compiler, name):
    assert_matches_xla(Launch(compiler), name, [*[2**17] * 2, 3_000_017, 2**17])


def test_a_shard_gets_the_noise_of_its_place(compiler):
    launch = Launch(compiler, interpret=jax.default_backend() != "gpu")
    body, whole = Round(jnp.dtype(BF16)), normal(0, (9, 40, 50))
    box = np.s_[2:8, 20:, 7:32]
    gaps = shard_gaps(whole[box].shape, whole.shape)
    keys = advance_key(KEYS, np.uint32(np.ravel_multi_index((2, 20, 7), whole.shape)))
    ((got,),) = run(launch, body, [(whole[box],)], keys=keys, gaps=gaps)
    assert_same_bits(got, _xla.run(body, SCALARS, KEYS[0], (whole,))[0][box])


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [(name, (4099, 1023), 1) for name in KERNELS]
    + [("adamw", (4096, 1024), 8), ("sgd", (2**22,), 1), ("amsgrad-update", (4099, 1023), 3)],
    ids=str,
)
def test_compiles_for_h100(compiler, name, shape, count):
    body, dtypes = KERNELS[name]
    inputs = tuple(jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes)
    overwritten = [out.overwrites for out in body.outputs(inputs) if out.overwrites is not None]
    launch, width = Launch(compiler), len(inputs)

    def step(scalars, keys, *flat):
        leaves = [flat[n * width : (n + 1) * width] for n in range(count)]
        results = run(launch, body, leaves, scalars, keys)
        # JAX pairs donated arguments with results by their order, so fresh results go last.
        fresh = len(results[0]) - len(overwritten)
        return [x[fresh:] for x in results], [x[:fresh] for x in results]

    donate = tuple(2 + n * width + i for n in range(count) for i in overwritten)
    program = h100.compile_for_h100(step, SCALARS, KEYS, *inputs * count, donate=donate)
    (ptx,) = program.kernels
    assert h100.spilled_bytes(ptx) == 0
    # 128-bit loads bring in all of a thread's elements, which leaves only scalars to the others.
    bits_per_thread = launch.block // 128 * sum(8 * x.dtype.itemsize for x in inputs)
    widths = h100.load_widths(ptx)
    assert widths.count(128) * 128 >= bits_per_thread
    assert min(widths) >= 32
    assert program.largest_copy() < launch.block
    assert program.temporary_bytes < 0.1 * inputs[0].size
    assert program.aliased_bytes == count * sum(
        inputs[i].size * inputs[i].dtype.itemsize for i in overwritten
    )
