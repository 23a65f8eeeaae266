import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_opt import dot_general, reduced_precision_reduction
from jax_opt.losses import linear_cross_entropy
from tests import h100
from tests.helpers import assert_same_bits, normal
from tests.reference.rounding import wide

MATMUL = (((1,), (0,)), ((), ()))


def product(a, b, **options):
    return dot_general(a, b, MATMUL, **options)


def lowered_products(function, dtype, platform="cuda"):
    """The dtypes of each product's operands and result."""
    x = jax.ShapeDtypeStruct((8, 8), dtype)
    text = function.trace(x, x).lower(lowering_platforms=(platform,)).as_text()
    assert "algorithm" not in text  # a card before Ampere would refuse it
    products = (line for line in text.splitlines() if "stablehlo.dot_general" in line)
    return [tuple(re.findall(r"x([a-z]+\d+)>", line)) for line in products]


@pytest.mark.parametrize("precision", [None, "F16_F16_F16"])
def test_a_long_float16_sum_does_not_overflow(precision):
    terms = jnp.tile(jnp.repeat(jnp.array([100, -100], "float16"), 4096), (2, 1))
    ones = jnp.ones((8192, 2), "float16")
    assert_same_bits(product(terms, ones, precision=precision), jnp.zeros((2, 2), "float16"))
    _, pull_back = jax.vjp(lambda w: product(ones, w, precision=precision), ones[:2])
    assert (pull_back(terms.T)[0] == 0).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_the_only_error_is_the_last_rounding(dtype):
    a, b = normal(0, (4, 20_000), dtype, 0.5), normal(1, (20_000, 4), dtype, 0.5)
    exact = wide(a) @ wide(b)
    assert product(a, b).dtype == dtype
    np.testing.assert_allclose(wide(product(a, b)), exact, float(jnp.finfo(dtype).eps), 1e-3)
    np.testing.assert_allclose(product(a, b, preferred_element_type="float32"), exact, atol=2e-3)


@pytest.mark.parametrize("allow", [True, False])
@pytest.mark.parametrize(
    "dtypes", [("float32", "float32"), ("bfloat16", "float32"), ("int8", "int8")]
)
def test_other_products_are_untouched(allow, dtypes):
    a, b = (normal(i, (9, 9), dtype, 3) for i, dtype in enumerate(dtypes))
    with reduced_precision_reduction(allow):
        assert_same_bits(product(a, b), jax.lax.dot_general(a, b, MATMUL))
        assert lowered_products(jax.jit(product), "float32") == [("f32",) * 3]


def gradients(a, b):
    return jax.grad(lambda a, b: jnp.sin(product(a, b)).sum(), (0, 1))(a, b)


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
@pytest.mark.parametrize(("dtype", "short"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_accelerators_get_16_bit_operands_and_a_float32_result(platform, dtype, short):
    def tangent(a, b):
        return jax.jvp(product, (a, b), (b, a))

    def batched(a, b):
        return jax.vmap(gradients, (0, None))(a[None], b)

    for function in (gradients, tangent, batched):
        assert lowered_products(jax.jit(function), dtype, platform) == [(short, short, "f32")] * 3


def test_the_setting_nests_restores_and_reaches_jitted_code():
    jitted = jax.jit(gradients)

    def results():
        return {result for *_, result in lowered_products(jitted, "bfloat16")}

    assert results() == {"f32"}
    with reduced_precision_reduction(True):
        assert results() == {"bf16"}
        with pytest.raises(KeyError), reduced_precision_reduction(False):
            raise KeyError
        with reduced_precision_reduction(False):
            assert results() == {"f32"}
        assert results() == {"bf16"}
    assert results() == {"f32"}


@pytest.mark.slow
@pytest.mark.parametrize("card", ["sm_75", None])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_compiled_for_a_t4_and_an_h100_every_product_has_a_float32_result(card, dtype):
    def both(a, b, labels):
        return gradients(a, b), jax.grad(linear_cross_entropy, (0, 1))(a, b, labels)

    x, labels = jax.ShapeDtypeStruct((512, 512), dtype), jax.ShapeDtypeStruct((512,), "int32")
    mesh = jax.sharding.Mesh(np.array(h100.devices(card=card)), ("x",))
    hlo = h100.compile_for_h100(both, x, x, labels, mesh=mesh).hlo
    results = re.findall(r"= \(?(\w+)\[.*(?: dot\(|__cublas)", hlo)
    assert len(results) >= 5
    assert set(results) == {"f32"}


def test_flax_layers_take_it():
    x, narrow = normal(0, (2, 8), "bfloat16"), {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    results = []
    for dot in (dot_general, jax.lax.dot_general):
        linen = nn.Dense(4, dot_general=dot, **narrow).init_with_output(jax.random.key(0), x)[0]
        results.append([linen, nnx.Linear(8, 4, dot_general=dot, rngs=nnx.Rngs(0), **narrow)(x)])
    np.testing.assert_allclose(*map(wide, results), rtol=2**-7)


def test_allow_must_be_a_boolean():
    with (
        pytest.raises(TypeError, match="allow must be True or False"),
        reduced_precision_reduction("false"),
    ):
        pass
