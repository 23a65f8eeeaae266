"""Sharded steps. `test_sharding.py` runs this file in a process that has 8 host devices."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType

import jax_opt
from jax_opt._backends.per_shard import per_shard
from kernels_pallas.elementwise.body import COPY
from kernels_pallas.elementwise.noise import Key
from kernels_pallas.elementwise.operands import Operands, Results
from tests import h100
from tests.helpers import assert_same_bits, normal

P = jax.P
LEAVES = [
    ((64, 200), P("x")),
    ((6, 2048), P(None, ("x", "y"))),
    ((6, 44, 250), P(None, "x", "y")),
    ((64, 200), P(None, "x")),
    ((33,), P()),
    ((), P()),
]
PARAMS = [normal(i, shape, "bfloat16") for i, (shape, _) in enumerate(LEAVES)]
GRADS = [jnp.cos(p) for p in PARAMS]
axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def mesh_of(axis_type, devices=None):
    return jax.sharding.Mesh(
        np.reshape(devices or jax.devices(), (4, 2)), ("x", "y"), axis_types=(axis_type,) * 2
    )


def collectives(hlo):
    return re.findall(r" (all-\w+(?:-all)?|collective-permute|reduce-scatter)(?:-start)?\(", hlo)


def two_steps(tx, params, grads):
    step = jax.jit(lambda p, s, g: jax_opt.step(tx, g, s, p))
    state = tx.init(params)
    compiled = step.lower(params, state, grads).compile()
    return step(*step(params, state, grads), grads), compiled.as_text()


@functools.cache
def unsharded_steps(tx):
    return jax.device_get(two_steps(tx, PARAMS, GRADS)[0])


def sharded_steps(tx, axis_type):
    mesh = mesh_of(axis_type)
    shardings = [jax.NamedSharding(mesh, spec) for _, spec in LEAVES]
    params, grads = jax.device_put(PARAMS, shardings), jax.device_put(GRADS, shardings)
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        (new, state), hlo = two_steps(tx, params, grads)
        moments = [
            getattr(s, name)
            for s in (tx.init(params), state)
            for name in ("mu", "momentum")
            if hasattr(s, name)
        ]
    for tree in (new, *moments):
        for x, sharding in zip(tree, shardings, strict=True):
            # Muon has None for the leaves that it gives to Adam, and Adam for the others.
            assert x is None or x.sharding.is_equivalent_to(sharding, x.ndim)
    return jax.device_get((new, state)), hlo


@axis_types
@pytest.mark.parametrize("name", [pytest.param("auto", id="auto-quick"), "xla", "pallas"])
def test_the_single_device_bits_with_no_collective(name, axis_type):
    if name == "pallas" and jax.__version_info__ >= (0, 11, 2):
        pytest.skip("Mosaic's interpreter cannot be partitioned")
    tx = jax_opt.sr_adamw(0.01, backend=name)
    got, hlo = sharded_steps(tx, axis_type)
    assert_same_bits(got, unsharded_steps(tx))
    assert collectives(hlo) == []
    assert ("halfstep_run" in hlo) == (name == "auto")


@axis_types
def test_clipping_and_skipping_take_only_all_reduces(axis_type):
    tx = jax_opt.sr_sgd(0.01, 0.9, max_grad_norm=1e6, skip_nonfinite=True)
    got, hlo = sharded_steps(tx, axis_type)
    assert_same_bits(got, unsharded_steps(tx))
    assert collectives(hlo) == ["all-reduce"] * 3  # one for each way in which leaves are split
    rows = jax.NamedSharding(mesh_of(axis_type), P("x"))
    alike = jax.device_put([normal(n, (8, n), "bfloat16") for n in (3, 4, 5)], rows)
    assert collectives(two_steps(tx, alike, alike)[1]) == ["all-reduce"]


@pytest.mark.parametrize(
    "tx",
    [
        jax_opt.psgd_kron(0.01, max_dense_size=64),
        jax_opt.sr_muon(0.01),
        jax_opt.with_stochastic_rounding(optax.adam(0.01)),
    ],
    ids=["psgd", "muon-like-psgd", "wrapper"],
)
@axis_types
def test_other_optimizers_match_within_rounding(tx, axis_type):
    got, expected = sharded_steps(tx, axis_type)[0][0], unsharded_steps(tx)[0]
    chex.assert_trees_all_close(*optax.tree.cast((got, expected), "float32"), rtol=2**-6, atol=2e-3)


def test_a_sharded_muon_step_can_be_batched_and_differentiated():
    def moved(rate, params):
        tx = jax_opt.sr_muon(rate)
        return jnp.sum(jax_opt.step(tx, jnp.cos(params), tx.init(params), params)[0] ** 2)

    slopes = jax.jit(jax.vmap(jax.grad(moved), (0, None)))
    rates, whole = jnp.array([0.1, 0.2]), normal(0, (16, 8), "float32")
    sharded = jax.device_put(whole, jax.NamedSharding(mesh_of(AxisType.Auto), P("x")))
    chex.assert_trees_all_close(slopes(rates, sharded), slopes(rates, whole), rtol=1e-3)
    assert jnp.all(slopes(rates, whole) != 0)


@axis_types
@pytest.mark.parametrize(
    "tx",
    [jax_opt.sr_adamw(0.01), jax_opt.with_stochastic_rounding(optax.adam(0.01))],
    ids=["adamw", "wrapper"],
)
def test_state_is_sharded_from_a_jitted_init_and_known_before(tx, axis_type):
    mesh = mesh_of(axis_type)
    params = jax.device_put(PARAMS, [jax.NamedSharding(mesh, spec) for _, spec in LEAVES])
    shapes = [jax.ShapeDtypeStruct(p.shape, p.dtype, sharding=p.sharding) for p in params]
    expected = jax.tree.leaves(jax_opt.state_shardings(tx, shapes))
    assert sum(not sharding.is_fully_replicated for sharding in expected) == 8
    with jax.set_mesh(mesh):
        state = jax.jit(tx.init)(params)
    for x, sharding in zip(jax.tree.leaves(state), expected, strict=True):
        assert x.sharding.is_equivalent_to(sharding, x.ndim)


def test_psgd_spreads_its_fits_even_for_replicated_weights():
    tx, params = jax_opt.psgd_pro(), [normal(i, (24, 24)) for i in range(7)]
    expected, _ = two_steps(tx, params, params)
    replicated = jax.device_put(params, jax.NamedSharding(mesh_of(AxisType.Auto), P()))
    got, hlo = two_steps(tx, replicated, replicated)
    chex.assert_trees_all_close(*jax.device_get((got, expected)), rtol=1e-4, atol=1e-5)
    # Each device iterates on the 32 probes of one layer, not of seven.
    assert re.search(r"f32\[(1,)?32,24\]", hlo)
    assert "f32[7,32,24]" not in hlo


@axis_types
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_muon_like_psgd_deals_out_its_layers(axis_type, backend):
    tx, mesh = jax_opt.sr_muon(0.01, backend=backend), mesh_of(axis_type)
    whole = [normal(i, (24, 40)) for i in range(7)]
    params = jax.device_put(whole, jax.NamedSharding(mesh, P(("x", "y"))))
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        got, hlo = two_steps(tx, params, params)
    expected, _ = two_steps(tx, whole, whole)
    chex.assert_trees_all_close(*jax.device_get((got, expected)), rtol=1e-3, atol=1e-4)
    # Matrices that stayed sharded by rows would be gathered at every Newton-Schulz iteration.
    assert set(collectives(hlo)) == {"all-to-all"}


def test_experts_that_are_sharded_apart_from_their_layers_are_never_whole_on_a_device(capfd):
    mesh = jax.make_mesh((2, 4), ("d", "e"), axis_types=(AxisType.Explicit,) * 2)
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    tx, whole = (
        jax_opt.sr_muon(0.01, muon_weight_dimension_numbers=axes),
        normal(0, (3, 4, 64, 128)),
    )
    with jax.set_mesh(mesh):
        params = jax.device_put(whole, P(None, "e", "d", None))
        got, hlo = two_steps(tx, params, params)
    assert "Involuntary full rematerialization" not in capfd.readouterr().err
    assert not re.search(r",64,128\]\S* all-gather", hlo)
    expected, _ = two_steps(tx, whole, whole)
    chex.assert_trees_all_close(*jax.device_get((got, expected)), rtol=1e-3, atol=1e-4)


@axis_types
@pytest.mark.parametrize("layers", [16, 12])
def test_psgd_shards_its_factors_and_never_gathers_them(axis_type, layers, monkeypatch):
    monkeypatch.setattr("jax_opt._matrix.layers.PIECE_ELEMENTS", 24 * 40)
    tx, mesh = jax_opt.psgd_kron(0.01, stacked=[True, False]), mesh_of(axis_type)
    whole = [normal(0, (layers - 1, 24, 40)), normal(1, (24, 40))]
    specs = P(None, ("x", "y")), P(("x", "y"))
    params = jax.device_put(whole, [jax.NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        got, hlo = two_steps(tx, params, params)
        states = got[1], tx.init(params), jax.jit(tx.init)(params)
    expected, _ = two_steps(tx, whole, whole)
    chex.assert_trees_all_close(*jax.device_get((got, expected)), rtol=1e-3, atol=1e-4)
    assert not re.search(r"f32\[\d+,(24,24|40,40)\]\S* all-gather", hlo)
    for state in states:
        leaves = jax.tree.leaves(state)
        held = sum(x.addressable_shards[0].data.nbytes for x in leaves)
        assert held < 1.15 / 8 * sum(x.nbytes for x in leaves)
        for x, wanted in zip(
            leaves, jax.tree.leaves(jax_opt.state_shardings(tx, params)), strict=True
        ):
            assert x.ndim == 0 or x.sharding.is_equivalent_to(wanted, x.ndim)


def test_replicas_under_shard_map():
    tx = jax_opt.sr_adamw(0.01)

    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=P(), out_specs=P())
    def step(params, state, grads):
        return jax_opt.step(tx, grads, state, params)

    args = PARAMS, tx.init(PARAMS), GRADS
    assert_same_bits(jax.jit(step)(*args), jax_opt.step(tx, *args[::-1]))


@axis_types
def test_pallas_runs_per_shard_on_8_h100s(axis_type):
    mesh, tx = mesh_of(axis_type, h100.devices(8)), jax_opt.sr_adamw(0.01, backend="pallas")
    whole = jax.ShapeDtypeStruct((4096, 4096), "bfloat16")
    specs = P("x", "y"), P(("x", "y")), P("x", "y")
    params = [whole.update(sharding=jax.NamedSharding(mesh, spec)) for spec in specs]
    state = jax.eval_shape(tx.init, [whole] * 3)._replace(mu=params, nu_sqrt=params)
    program = h100.compile_for_h100(
        lambda p, s, g: jax_opt.step(tx, g, s, p), params, state, params, donate=(0, 1), mesh=mesh
    )
    launches = re.findall(r'bf16\[2097152\].*call_target="[^"]*(?:mosaic|triton)', program.hlo)
    assert len(launches) == 2  # shards that lie alike share one
    assert collectives(program.hlo) == []
    assert program.largest_copy() < 4096


SCANNED = jax.ShapeDtypeStruct((80, 8192, 28672), "bfloat16")


@pytest.mark.parametrize("spec", [P(("x", "y")), P(None, "x", "y")], ids=str)
@pytest.mark.parametrize("name", ["auto", "xla", "pallas"])
def test_a_scanned_leaf_of_19_billion_elements_compiles_sharded(name, spec):
    mesh = mesh_of(AxisType.Explicit, h100.devices(8))
    tx = jax_opt.sr_adamw(0.01, backend=name)
    params = SCANNED.update(sharding=jax.NamedSharding(mesh, spec))
    state = jax.eval_shape(tx.init, SCANNED)._replace(mu=params, nu_sqrt=params)
    program = h100.compile_for_h100(
        lambda p, s, g: jax_opt.step(tx, g, s, p), params, state, params, donate=(0, 1), mesh=mesh
    )
    assert collectives(program.hlo) == []
    assert program.temporary_bytes < 0.01 * SCANNED.size


def test_each_shard_of_such_a_leaf_is_told_where_it_starts():
    class ReportsOrigins:
        def run(self, bodies, wholes, scalars, keys, leaves):
            key = Key.from_array(keys[0])
            jax.debug.callback(lambda *x: seen.add(tuple(map(int, x))), *key.origin(huge=True))
            return [Results(jnp.zeros_like(leaves[0].source))]

    def step(keys):
        leaf = Operands(*[jnp.zeros(SCANNED.shape, "bfloat16", out_sharding=P("x", "y"))] * 2)
        per_shard(ReportsOrigins(), [COPY], [SCANNED.shape], jnp.zeros(1), keys, [leaf])

    seen = set()
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        jax.jit(step)(jnp.zeros((1, 4), "uint32"))  # the leaf itself is never used, nor made
        jax.effects_barrier()
    starts = {(20 * x * 8192 + 4096 * y) * 28672 for x in range(4) for y in range(2)}
    assert {low + (high << 32) for low, high in seen} == starts


INT8_LEAVES = [
    ((64, 576), P("x")),
    ((6, 1024), P(None, ("x", "y"))),
    ((128, 64), P(("x", "y"))),
    ((4, 8, 128), P("x", None, "y")),
]


@axis_types
@pytest.mark.parametrize("name", ["auto", "xla"])
def test_int8_state_is_sharded_and_moves_to_other_devices(name, axis_type, tmp_path):
    tx, mesh = jax_opt.sr_adamw(0.01, state_dtype="int8", backend=name), mesh_of(axis_type)
    whole = [normal(i, shape, "bfloat16") for i, (shape, _) in enumerate(INT8_LEAVES)]
    params = jax.device_put(whole, [jax.NamedSharding(mesh, spec) for _, spec in INT8_LEAVES])
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        got, hlo = two_steps(tx, params, params)
        states = got[1], tx.init(params), jax.jit(tx.init)(params)
    assert collectives(hlo) == []
    assert_same_bits(jax.device_get(got), jax.device_get(two_steps(tx, whole, whole)[0]))
    for state in states:
        for x, wanted in zip(
            *map(jax.tree.leaves, (state.mu, jax_opt.state_shardings(tx, params).mu)), strict=True
        ):
            assert x.sharding.is_equivalent_to(wanted, x.ndim)

    pair = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("x",)), P("x"))
    moved = jax.device_put(whole, pair)
    target = jax.jit(tx.init, out_shardings=jax_opt.state_shardings(tx, moved))(moved)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", got[1])
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", target)
    assert_same_bits(jax.device_get(restored), jax.device_get(got[1]))


def test_a_shard_edge_inside_an_int8_group_is_refused_or_gives_the_same_bits():
    tx, whole = jax_opt.sr_adamw(0.01, state_dtype="int8"), normal(0, (8, 576), "bfloat16")
    for axis_type in (AxisType.Explicit, AxisType.Auto):
        params = jax.device_put(whole, jax.NamedSharding(mesh_of(axis_type), P(None, "y")))
        for call in (tx.init, functools.partial(jax_opt.state_shardings, tx)):
            with pytest.raises(ValueError, match="splits state_dtype's groups of 64"):
                call(params)
    step = jax.jit(lambda p: jax_opt.step(tx, p, tx.init(p), p))
    assert_same_bits(jax.device_get(step(params)), jax.device_get(step(whole)))


@axis_types
def test_accumulation_takes_no_collective(axis_type):
    tx = jax_opt.accumulate(jax_opt.sr_adamw(0.01), 2)
    got, hlo = sharded_steps(tx, axis_type)
    assert_same_bits(got, unsharded_steps(tx))
    assert collectives(hlo) == []


SMALL_STATE_LEAVES = [
    ((4, 32, 128), P("x", None, "y")),
    ((16, 128, 3, 3), P("x", "y")),  # each shard of the inputs has whole groups
    ((16, 96, 2, 2), P(None, "x", None, "y")),  # these shards split them
]
SMALL_STATES = {
    "factored": jax_opt.sr_adamw(0.01, state_dtype="int8", factored=True),
    "accumulated": jax_opt.accumulate(jax_opt.sr_adamw(0.01, state_dtype="int8"), 2, dtype="int8"),
    "muon": jax_opt.sr_muon(
        0.01,
        state_dtype="int8",
        muon_weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 0),
    ),
}


@functools.cache
def small_state_steps(name):
    leaves = SMALL_STATE_LEAVES[-1:] if name == "muon" else SMALL_STATE_LEAVES
    whole = [normal(i, shape, "bfloat16") for i, (shape, _) in enumerate(leaves)]
    return whole, leaves, jax.device_get(two_steps(SMALL_STATES[name], whole, whole)[0])


@axis_types
@pytest.mark.parametrize("name", SMALL_STATES)
def test_small_states_take_any_sharding_of_a_kernel(name, axis_type):
    tx, mesh, (whole, leaves, expected) = (
        SMALL_STATES[name],
        mesh_of(axis_type),
        small_state_steps(name),
    )
    shardings = [jax.NamedSharding(mesh, spec) for _, spec in leaves]
    params = jax.device_put(whole, shardings)
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        got, _ = two_steps(tx, params, params)
        states = [got[1], tx.init(params), jax.jit(tx.init)(params)]
        if name == "factored":
            old = jax_opt.sr_adamw(0.01).init(params)
            states += jax_opt.adopt_state(tx, old, params), jax_opt.step(tx, params, old, params)[1]
        wanted = jax.tree.leaves((shardings, jax_opt.state_shardings(tx, params)))
    for number, state in enumerate(states):
        for x, sharding in zip(jax.tree.leaves((got[0], state)), wanted, strict=True):
            assert x.ndim == 0 or x.sharding.is_equivalent_to(sharding, x.ndim), (number, x.shape)
    got = jax.device_get(got)
    if name == "accumulated":
        assert_same_bits(got, expected)
    # Sums over shards are taken in another order, which may tip a few roundings.
    for x, y in zip(got[0], expected[0], strict=True):
        assert np.mean(x != y) < (0.1 if name == "muon" else 0.002)


def test_factored_state_with_uneven_shards():
    tx, whole = jax_opt.sr_adamw(0.01, factored=True), normal(0, (67, 99))
    sharding = jax.NamedSharding(mesh_of(AxisType.Auto), P("x", "y"))

    def train(weight):
        return jax_opt.step(tx, weight**3, tx.init(weight), weight)

    sharded = jax.jit(lambda x: train(jax.lax.with_sharding_constraint(x, sharding)))
    assert "all-reduce" in collectives(sharded.lower(whole).compile().as_text())
    chex.assert_trees_all_close(
        *jax.device_get((sharded(whole), train(whole))), rtol=1e-5, atol=1e-7
    )


@axis_types
@pytest.mark.parametrize("setting", ["momentum", "int8"])
def test_error_feedback_takes_no_collective_and_goes_through_orbax(axis_type, setting, tmp_path):
    tx = jax_opt.sr_adamw(0.01, error_feedback=setting)
    got, hlo = sharded_steps(tx, axis_type)
    assert_same_bits(got, unsharded_steps(tx))
    assert collectives(hlo) == []
    shardings = [jax.NamedSharding(mesh_of(axis_type), spec) for _, spec in LEAVES]
    params = jax.device_put(got[0], shardings)
    target = jax.device_put(tx.init(PARAMS), jax_opt.state_shardings(tx, params))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", got[1])
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", target)
    masters = jax.device_get(jax_opt.master_weights(restored, params))
    assert_same_bits(masters, jax_opt.master_weights(*got[::-1]))


@axis_types
@pytest.mark.parametrize("spec", [P("x"), P(None, "y")], ids=str)
def test_quantized_weights_give_the_single_device_bits(axis_type, spec):
    tx, whole = jax_opt.sr_adamw(0.01, state_dtype="int8"), normal(0, (8, 1024), "bfloat16")
    mesh = mesh_of(axis_type)
    sharded = jax.device_put(whole, jax.NamedSharding(mesh, spec))
    expected, _ = two_steps(tx, jax_opt.quantize_weights(whole, True), whole)
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        got, hlo = two_steps(tx, params := jax_opt.quantize_weights(sharded, True), sharded)
        assert jax.tree.structure(jax_opt.state_shardings(tx, params)) == jax.tree.structure(got[1])
    assert_same_bits(*jax.device_get((got, expected)))
    assert collectives(hlo) == []
    assert got[0].codes.sharding.is_equivalent_to(sharded.sharding, 2)
