import functools

import jax
import numpy as np
import pytest

from tests import h100
from tests.helpers import normal
from tests.reference.rounding import wide

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("Mosaic GPU needs jax 0.11.2", allow_module_level=True)

from kernels_pallas.gram import gram

pytestmark = pytest.mark.slow  # which is the tier that has such a jax


def assert_is_the_product(interpret, shape):
    x = normal(0, shape)
    kernel = functools.partial(gram, interpret=interpret)
    got = wide((jax.vmap(kernel) if x.ndim == 3 else kernel)(x))
    # TF32 drops 13 bits of each operand.
    np.testing.assert_allclose(got, wide(x) @ wide(x).mT, atol=2e-3 * shape[-1])
    np.testing.assert_array_equal(got, got.mT)


@pytest.mark.parametrize("shape", [(130, 170), (2, 40, 20)], ids=str)
def test_interpreted(shape):
    with jax.default_device(jax.devices("cpu")[0]):
        assert_is_the_product(True, shape)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1024, 2048), (3, 333, 1001), (40, 20)], ids=str)
def test_on_gpu(shape):
    assert_is_the_product(False, shape)


def test_compiles_for_h100():
    x = jax.ShapeDtypeStruct((3, 1000, 4096), "float32")
    (ptx,) = h100.compile_for_h100(jax.vmap(functools.partial(gram, interpret=False)), x).kernels
    assert h100.spilled_bytes(ptx) == 0
    assert ".f32.tf32.tf32" in ptx
