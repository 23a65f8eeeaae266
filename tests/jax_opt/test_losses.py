import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_opt import _token_losses, losses
from tests import loss_cases


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(_token_losses, "_CHUNK_LOGITS", 1)
    with jax.default_matmul_precision("highest"):
        yield


def loss_and_grads(name, dtype, scale=1.0):
    function, floats, others, options = loss_cases.inputs(name, dtype)

    def evaluate(floats, others):
        loss, pull_back = jax.vjp(
            lambda *x: loss_cases.call(losses, function, x, others, options), *floats
        )
        return loss, pull_back(jnp.full_like(loss, scale))

    return evaluate, (floats, others)


@pytest.mark.parametrize(("name", "dtype"), loss_cases.GRID)
def test_against_the_reference(name, dtype):
    evaluate, args = loss_and_grads(name, dtype)
    with jax.enable_x64(dtype == "float64"):
        loss_cases.assert_matches_reference(name, dtype, *jax.device_get(jax.jit(evaluate)(*args)))


@pytest.mark.parametrize("name", loss_cases.ONE_OF_EACH)
def test_under_vmap_with_a_loss_scale_and_x64(name, x64):
    evaluate, args = loss_and_grads(name, "float16", 1024.0)
    results = jax.jit(jax.vmap(evaluate))(*jax.tree.map(lambda x: np.stack([x[::-1], x]), args))
    loss_cases.assert_matches_reference(
        name, "float16", *jax.tree.map(lambda x: np.asarray(x)[1, ...], results), 1024.0
    )


@pytest.mark.parametrize("label", [-1, 4, 1000])
def test_a_label_out_of_range_gives_nan(label):
    x, labels = jnp.ones((2, 4)), jnp.array([0, label])
    for loss in (
        lambda x: losses.cross_entropy(x, labels),
        lambda x: losses.linear_cross_entropy(x, jnp.eye(4), labels),
    ):
        value, grad = jax.value_and_grad(loss)(x)
        assert jnp.isnan(value)
        assert jnp.isnan(grad[1]).all()


@pytest.mark.parametrize(
    "label",
    [np.int64(2**32 + 1), np.int64(1 - 2**32), np.uint32(2**32 - 100), jnp.uint32(2**32 - 100)],
)
def test_a_label_does_not_wrap_round(label):
    assert jnp.isnan(losses.cross_entropy(jnp.ones(4), label))
    assert jnp.isnan(losses.linear_token_log_probs(jnp.ones((1, 4)), jnp.eye(4), label[None]))
    assert jnp.isnan(losses.causal_lm_loss(jnp.ones((2, 4)), label.repeat(2)))


def test_the_divergent_span():
    chosen, rejected, expected = loss_cases.SPANS
    span = jax.jit(losses.divergent_span)(chosen, rejected, 0)
    np.testing.assert_array_equal(span, expected.astype(bool), strict=True)


def test_the_backward_pass_keeps_no_wide_logits():
    logits, labels = jnp.ones((64, 1000), "bfloat16"), jnp.zeros(64, int)
    _, pull_back = jax.vjp(lambda x: losses.cross_entropy(x, labels), logits)
    assert logits.nbytes <= sum(x.nbytes for x in jax.tree.leaves(pull_back)) < 1.05 * logits.nbytes


def test_linear_cross_entropy_never_holds_all_the_logits():
    shapes = [((4096, 256), "bfloat16"), ((50257, 256), "bfloat16"), ((4096,), "int32")]

    def loss(hidden, weight, labels):
        options = {"bias": weight[:, 0], **loss_cases.EVERY_OPTION}
        return losses.linear_cross_entropy(hidden, weight, labels, **options)

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    memory = step.lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 50257


@pytest.mark.parametrize(("function", "args", "options", "message"), loss_cases.BAD_CALLS)
def test_bad_calls(function, args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(losses, function)(*args, **options)


def test_on_a_gpu_all_its_products_take_16_bit_operands():
    shapes = [((64, 8), "float16"), ((512, 8), "float16"), ((64,), "int32")]
    traced = jax.jit(jax.grad(losses.linear_cross_entropy, (0, 1))).trace(
        *(jax.ShapeDtypeStruct(*s) for s in shapes)
    )
    products = [
        line
        for line in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        if "dot_general" in line
    ]
    assert len(products) >= 3
    assert all(line.count("xf16>") == 2 and line.endswith("xf32>") for line in products)


@pytest.mark.parametrize(("platform", "chunk"), [("cpu", 512), ("cuda", 12_800)])
def test_chunks_are_as_wide_as_suits_the_device(platform, chunk):
    inputs = [jax.ShapeDtypeStruct((rows, 4096), "bfloat16") for rows in (8192, 152_000)]
    traced = jax.jit(jax.grad(losses.linear_cross_entropy, (0, 1))).trace(
        *inputs, np.zeros(8192, np.int32)
    )
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    widths = {int(x) for x in re.findall(r"dot_general.*-> tensor<8192x(\d+)xf32>", text)}
    assert widths == {4096, chunk, 152_000 % chunk}
