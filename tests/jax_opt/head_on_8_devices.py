"""A sharded head. `test_sharding.py` runs this file in a process that has 8 host devices."""

import functools
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jax_opt import losses
from tests.helpers import normal
from tests.jax_opt.on_8_devices import axis_types, mesh_of
from tests.loss_cases import EVERY_OPTION

P = jax.P
CLASSES, WIDTH = 4800, 16
HIDDEN, WEIGHT, BIAS = (
    normal(i, shape, "float32")
    for i, shape in enumerate([(8, 6, WIDTH), (CLASSES, WIDTH), (CLASSES,)])
)
LABELS = np.where(np.arange(6) == 1, -100, np.random.default_rng(0).integers(CLASSES, size=(8, 6)))


def loss(hidden, weight, bias, labels):
    return losses.linear_cross_entropy(hidden, weight, labels, bias=bias, **EVERY_OPTION)


both = jax.value_and_grad(loss, (0, 1, 2))


@functools.cache
def expected():
    def plain(hidden, weight, bias):
        return losses.cross_entropy(hidden @ weight.T + bias, LABELS, **EVERY_OPTION)

    return jax.device_get(jax.value_and_grad(plain, (0, 1, 2))(HIDDEN, WEIGHT, BIAS))


def assert_close(got, wanted):
    chex.assert_trees_all_close(jax.device_get(got), wanted, rtol=1e-4, atol=1e-6)


def placed(mesh, tokens, head):
    specs = tokens, head, P(*head[:1]), P(*tokens[:2])
    shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
    return jax.device_put([HIDDEN, WEIGHT, BIAS, LABELS], shardings)


def largest_array(hlo):
    return max(math.prod(map(int, x.split(","))) for x in re.findall(r"f32\[([\d,]+)\]", hlo))


@axis_types
@pytest.mark.parametrize(
    ("tokens", "head", "shards"),
    [
        (P("x"), P("y"), 2),
        (P("x"), P("x"), 4),
        (P("x", "y"), P(("x", "y")), 8),
        (P(), P(("y", "x")), 8),
        (P(("x", "y")), P(), 1),
        (P("x", None, "y"), P("y", "x"), 2),
    ],
    ids=str,
)
def test_it_gives_the_unsharded_values_and_gathers_no_classes(axis_type, tokens, head, shards):
    mesh = mesh_of(axis_type)
    args = placed(mesh, tokens, head)
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        compiled = jax.jit(both).lower(*args).compile()
        results = compiled(*args)
    assert_close(results, expected())
    text = compiled.as_text()
    assert shards == 1 or not re.findall(rf"[\[,]{CLASSES}[\],]", text.partition("\n")[2])
    assert largest_array(text) <= CLASSES // shards * max(LABELS.size, WIDTH)
    if len(head) < 2:
        assert results[1][1].sharding.is_equivalent_to(args[1].sharding, 2)


@axis_types
def test_without_jit_and_with_no_bias(axis_type):
    def total(hidden, weight, _, labels):
        return losses.linear_token_log_probs(hidden, weight, labels, temperature=0.7).sum() / 48

    take, mesh = jax.value_and_grad(total, (0, 1)), mesh_of(axis_type)
    wanted = jax.device_get(take(HIDDEN, WEIGHT, None, LABELS))
    with jax.set_mesh(mesh):
        assert_close(take(*placed(mesh, P("x"), P("y"))), wanted)


def test_with_more_tokens_than_classes_on_one_axis_the_head_is_gathered_instead():
    mesh, whole = mesh_of(AxisType.Auto), (HIDDEN, WEIGHT[:8], BIAS[:8], LABELS % 8)
    args = jax.device_put(whole, jax.NamedSharding(mesh, P("x")))
    assert_close(jax.jit(both)(*args), jax.device_get(both(*whole)))
    assert f"[8,6,{WIDTH}]" not in jax.jit(both).lower(*args).compile().as_text().partition("\n")[2]


def test_inside_shard_map_with_a_replicated_head():
    def on_device(hidden, weight, bias, labels):
        return jax.value_and_grad(
            lambda *floats: jax.lax.pmean(loss(*floats, labels), "x"), (0, 1, 2)
        )(hidden, weight, bias)

    specs = {"in_specs": (P("x"), P(), P(), P("x")), "out_specs": (P(), (P("x"), P(), P()))}
    mapped = jax.shard_map(on_device, mesh=mesh_of(AxisType.Auto), **specs)
    assert_close(jax.jit(mapped)(HIDDEN, WEIGHT, BIAS, LABELS), expected())


@axis_types
@pytest.mark.parametrize("head", [P(), P("y")], ids=str)
def test_under_vmap_and_a_second_derivative(axis_type, head):
    def results(hidden, weight, bias, labels):
        each = jax.vmap(both, (0, None, None, 0))(hidden, weight, bias, labels)
        return each, jax.grad(lambda x: jnp.square(both(x, weight, bias, labels)[1][0]).sum())(
            hidden
        )

    mesh, wanted = (
        mesh_of(axis_type),
        jax.device_get(jax.jit(results)(HIDDEN, WEIGHT, BIAS, LABELS)),
    )
    with jax.set_mesh(mesh):
        assert_close(jax.jit(results)(*placed(mesh, P("x"), head)), wanted)


@axis_types
@pytest.mark.parametrize("reverse", [False, True])
def test_entropy_and_divergence(axis_type, reverse):
    def total(hidden, weight, bias, labels, *teacher):
        _, entropy = losses.linear_token_log_probs(hidden, weight, labels, bias=bias, entropy=True)
        return jnp.mean(entropy + losses.linear_token_kl(hidden, weight, *teacher, reverse=reverse))

    mesh, evaluate = mesh_of(axis_type), jax.jit(jax.value_and_grad(total, (0, 1, 2)))
    teacher = normal(3, (8, 6, 24), "float32"), normal(4, (CLASSES, 24), "float32")
    shardings = [jax.NamedSharding(mesh, P(axis)) for axis in "xy"]
    args = *placed(mesh, P("x"), P("y")), *jax.device_put(list(teacher), shardings)
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        compiled = evaluate.lower(*args).compile()
        got = compiled(*args)
    assert largest_array(compiled.as_text()) <= CLASSES // 2 * 24
    assert_close(got, jax.device_get(evaluate(HIDDEN, WEIGHT, BIAS, LABELS, *teacher)))
