"""Less usual meshes and transformations. `test_sharding.py` runs this file on 8 host devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_opt
from tests import h100
from tests.helpers import assert_same_bits, normal
from tests.jax_opt.on_8_devices import collectives, two_steps

P, AUTO, EXPLICIT = jax.P, AxisType.Auto, AxisType.Explicit
WEIGHT = np.asarray(normal(0, (8, 512), "bfloat16"))


@pytest.fixture(params=["auto", "cpu", "xla"])
def name(request):
    return request.param


def mesh_of(*axis_types, shape=(2, 4), devices=None):
    devices = np.reshape((devices or jax.devices())[: np.prod(shape)], shape)
    return jax.sharding.Mesh(devices, ("x", "y"), axis_types=axis_types)


def train(name, weight, grad=None):
    """A step, and a rounding."""
    tx = jax_opt.sr_adamw(0.01, backend=name, skip_nonfinite=True)
    new, state = jax_opt.step(tx, weight if grad is None else grad, tx.init(weight), weight)
    third = jax.tree.map(lambda x: x.astype("float32") * np.float32(1 / 3), weight)
    rounding = functools.partial(jax_opt.stochastic_round, dtype="bfloat16", backend=name)
    return new, state.mu, jax.tree.map(lambda x: rounding(x, key=jax.random.key(0)), third)


@functools.cache
def expected():
    return jax.device_get(jax.jit(functools.partial(train, "xla"))(WEIGHT))


@pytest.mark.parametrize(
    ("types", "shape"), [((EXPLICIT, EXPLICIT), (1, 1)), ((EXPLICIT, AUTO), (2, 4))], ids=str
)
def test_one_device_and_mixed_axes(name, types, shape):
    with jax.set_mesh(mesh_of(*types, shape=shape)):
        weight = jax.device_put(WEIGHT, P("x", "y"))
        got = jax.jit(functools.partial(train, name))(weight)
    assert_same_bits(got, expected())
    assert {x.sharding.spec[0] for x in got} == {"x"}


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
def test_inside_a_shard_map_over_some_axes(name, axis_type):
    mapped = jax.shard_map(
        functools.partial(train, name), in_specs=P(), out_specs=P(), axis_names={"x"}
    )
    with jax.set_mesh(mesh_of(axis_type, axis_type)):
        assert_same_bits(jax.jit(mapped)(jax.device_put(WEIGHT, P("y"))), expected())


def test_inside_a_shard_map_each_shard_is_a_whole_tensor(name):
    mapped = jax.shard_map(functools.partial(train, name), in_specs=P("x"), out_specs=P("x"))
    with jax.set_mesh(mesh_of(AUTO, AUTO)):
        got = jax.jit(mapped)(np.tile(WEIGHT, (2, 1)))
    assert_same_bits(got, tuple(np.tile(x, (2, 1)) for x in expected()))


def test_psgd_refuses_shards_inside_a_shard_map():
    tx = jax_opt.psgd_kron(0.01)
    mapped = jax.shard_map(
        lambda p: jax_opt.step(tx, p, tx.init(p), p)[0], in_specs=P("x"), out_specs=P("x")
    )
    with jax.set_mesh(mesh_of(AUTO, AUTO)), pytest.raises(ValueError, match="needs whole tensors"):
        jax.jit(mapped)(WEIGHT)


@pytest.mark.parametrize("moments", [P(None, None), P("x", None)], ids=str)
def test_replicated_weights_with_sharded_gradients_keep_their_shardings(name, moments):
    tx = jax_opt.sr_adamw(0.01, backend=name)
    with jax.set_mesh(mesh_of(EXPLICIT, EXPLICIT)):
        weight, grad = jax.device_put(WEIGHT, P()), jax.device_put(WEIGHT, P(None, "y"))
        state = jax.tree.map(lambda x: jax.reshard(x, moments) if x.ndim else x, tx.init(weight))
        new, state = jax.jit(functools.partial(jax_opt.step, tx))(grad, state, weight)
    assert_same_bits((new, state.mu), expected()[:2])
    assert new.sharding.is_fully_replicated
    assert state.mu.sharding.spec == moments


@pytest.mark.parametrize("name", ["auto", "xla"])
def test_vmap_over_a_sharded_batch(name):
    with jax.set_mesh(mesh_of(EXPLICIT, EXPLICIT)):
        batch = jax.device_put(np.stack([WEIGHT] * 2), P("x"))
        got = jax.jit(jax.vmap(functools.partial(train, name)))(batch)
    assert_same_bits(tuple(np.asarray(x)[1] for x in got), expected())


def test_leaves_on_two_meshes():
    meshes = mesh_of(AUTO, AUTO), jax.sharding.Mesh(jax.devices(), ("z",))
    weights = [jax.device_put(WEIGHT, jax.NamedSharding(m, P(m.axis_names[0]))) for m in meshes]
    tx = jax_opt.sr_adamw(0.01)
    step = jax.jit(lambda p: jax_opt.step(tx, p, tx.init(p), p)[0])
    assert_same_bits(step(weights), step([WEIGHT] * 2))


@pytest.mark.parametrize("spec", [P(), P("x")], ids=str)
@pytest.mark.parametrize("name", ["auto", "pallas"])
def test_inside_a_shard_map_on_8_h100s(name, spec):
    mesh = mesh_of(AUTO, AUTO, devices=h100.devices(8))
    weight = jax.ShapeDtypeStruct((512, 1025 * 16), jnp.bfloat16)
    mapped = jax.shard_map(functools.partial(train, name), in_specs=spec, out_specs=spec)
    if name == "pallas" and spec != P():
        with pytest.raises(ValueError, match="pass check_vma=False"):
            h100.compile_for_h100(mapped, weight, mesh=mesh)
        mapped = jax.shard_map(
            functools.partial(train, name), in_specs=spec, out_specs=spec, check_vma=False
        )
    hlo = h100.compile_for_h100(mapped, weight, mesh=mesh).hlo
    by_kernel = name == "pallas" or (spec == P() and jax.__version_info__ >= (0, 11, 2))
    assert bool(re.search(r'call_target="[^"]*(mosaic|triton)', hlo)) == by_kernel


@pytest.mark.parametrize(
    ("make", "shape", "axis_type"),
    [
        (jax_opt.sr_muon, (8,), AUTO),
        (jax_opt.sr_muon, (2, 4), EXPLICIT),
        (jax_opt.psgd_kron, (8,), EXPLICIT),
    ],
    ids=["muon", "muon, two axes", "psgd"],
)
def test_whole_experts_stay_on_their_devices(make, shape, axis_type):
    names = ("data", "experts")[-len(shape) :]
    mesh = jax.make_mesh(shape, names, (axis_type,) * len(shape))
    whole = [normal(i, x) for i, x in enumerate([(8, 16, 32), (8, 16, 32), (3, 8, 16, 32)])]
    shardings = [jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 3), "experts")) for x in whole]
    tx, params = make(0.1, stacked="leading"), jax.device_put(whole, shardings)
    with jax.set_mesh(mesh):
        (got, _), hlo = two_steps(tx, params, params)
    assert collectives(hlo) == []
    assert [
        x.sharding.is_equivalent_to(y, x.ndim) for x, y in zip(got, shardings, strict=True)
    ] == [True] * 3
    expected = two_steps(tx, whole, whole)[0][0]
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, expected)


@pytest.mark.parametrize("weight", [jax.P("data"), jax.P("data", "model")], ids=str)
def test_int8_steps_where_automatic_shards_would_cut_a_group(weight):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model"))
    tx, x = jax_opt.sr_adamw(1e-3, state_dtype="int8"), normal(0, (96, 128), "bfloat16")
    step = jax.jit(lambda params, state, grads: jax_opt.step(tx, grads, state, params))
    params, grads = (
        jax.device_put(x, jax.NamedSharding(mesh, spec))
        for spec in (weight, jax.P("data", "model"))
    )
    got = step(*step(params, jax.jit(tx.init)(params), grads), grads)
    assert_same_bits(jax.device_get(got), step(*step(x, tx.init(x), x), x))
