import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jax_opt
from tests.helpers import assert_same_bits, normal
from tests.stacks.helpers import RECIPES, run_recipe

BATCH = normal(0, (16, 4), "bfloat16")
MATRICES = jax_opt.sr_adamw(0.02, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p))
OPTIMIZERS = {
    "bare": MATRICES,
    "chain": optax.chain(optax.clip_by_global_norm(1.0), MATRICES, optax.scale(0.5)),
    "wrapped": jax_opt.with_stochastic_rounding(optax.adamw(0.02)),
}


def loss(model, batch):
    return jnp.mean((jax.vmap(model)(batch).astype("float32") - batch) ** 2)


def train(train_step, *carry):
    for _ in range(15):
        carry = train_step(*carry, BATCH)
    return carry


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_nnx(tmp_path, tx):
    model = nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    first_loss = loss(model, BATCH)
    names = run_recipe("Flax NNX", jax=jax, jax_opt=jax_opt, nnx=nnx, model=model, tx=tx, loss=loss)
    objects = model, names["optimizer"]

    def trained():
        for _ in range(15):
            names["train_step"](*objects, BATCH)
        return jax.tree.map(jnp.array, nnx.state(objects))

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", halfway := trained())
        checkpointer.wait_until_finished()
        end = trained()
        nnx.update(objects, checkpointer.restore(tmp_path / "saved", halfway))
    assert_same_bits(trained(), end)
    assert loss(model, BATCH) < 0.6 * first_loss


class Net(eqx.Module):
    mlp: eqx.nn.MLP  # which holds functions
    order: jax.Array
    dropout: eqx.nn.Dropout  # which holds a Python float and a boolean

    def __call__(self, x):
        return self.dropout(self.mlp(x[self.order]))


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_equinox(tmp_path, name, filtered):
    tx = OPTIMIZERS[name]
    mlp = eqx.nn.MLP(4, 4, 16, 1, dtype=jnp.bfloat16, key=jax.random.key(0))
    model = Net(mlp, jnp.array([2, 0, 3, 1]), eqx.nn.Dropout(0.25, inference=True))
    train_step = run_recipe("Equinox", eqx=eqx, jax_opt=jax_opt, tx=tx, loss=loss)["train_step"]
    start = model, tx.init(eqx.filter(model, eqx.is_inexact_array) if filtered else model)
    eqx.tree_serialise_leaves(tmp_path / "saved.eqx", halfway := train(train_step, *start))
    restored = eqx.tree_deserialise_leaves(tmp_path / "saved.eqx", start)
    end = train(train_step, *halfway)
    assert eqx.tree_equal(train(train_step, *restored), end)
    assert loss(end[0], BATCH) < 0.6 * loss(model, BATCH)
    assert end[0].dropout == model.dropout


class LanguageModel(eqx.Module):
    tokens: eqx.nn.Embedding
    stem: eqx.nn.Conv1d
    blocks: tuple
    out: eqx.nn.Linear


def test_muon_by_role_on_equinox():
    nn, key = eqx.nn, jax.random.key(0)

    @eqx.filter_vmap
    def blocks(key):
        return nn.LayerNorm(8), nn.MLP(8, 8, 32, 1, key=key), nn.MultiheadAttention(2, 8, key=key)

    layers = nn.Conv1d(8, 8, 3, key=key), blocks(jax.random.split(key, 3))
    model = LanguageModel(nn.Embedding(50, 8, key=key), *layers, nn.Linear(8, 50, key=key))
    tx, grads = jax_opt.sr_muon(1.0, by_role=True), eqx.filter(model, eqx.is_array)
    updates, state = tx.update(grads, tx.init(model), model)
    taken = {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state.momentum)}
    assert taken == {
        ".stem.weight",
        *(f".blocks[1].layers[{i}].weight" for i in range(2)),
        *(f".blocks[2].{x}_proj.weight" for x in ("query", "key", "value", "output")),
    }
    # Outputs come first, so it is the widening layer whose update is scaled by the root of 4.
    sizes = [jnp.linalg.norm(x.weight, 2, (1, 2)) for x in updates.blocks[1].layers]
    assert jnp.stack(sizes).ravel().tolist() == pytest.approx([2.2] * 3 + [1.1] * 3, rel=0.1)


def test_averaging_and_adopting_an_unfiltered_equinox_model():
    model = eqx.nn.MultiheadAttention(2, 4, dtype=jnp.bfloat16, key=jax.random.key(0))
    average = jax_opt.incremental_update(model, model, 0.001, jax.random.key(0))
    assert eqx.tree_equal(average, model)
    old = optax.adamw(0.1).init(grads := eqx.filter(model, eqx.is_array))
    state = jax_opt.adopt_state(MATRICES, old, model)
    assert jax_opt.step(MATRICES, grads, state, model)[1].count == 1


def test_adopting_the_state_of_an_nnx_optimizer():
    model = nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    old = nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)
    old.update(model, nnx.grad(loss)(model, BATCH))
    weights = nnx.as_pure(nnx.state(model, nnx.Param))
    state = jax_opt.adopt_state(MATRICES, nnx.as_pure(old.opt_state), weights)
    assert jax_opt.step(MATRICES, weights, state, weights)[1].count == 2


def test_every_recipe_is_run(request):
    tests = "".join(path.read_text("utf-8") for path in request.path.parent.glob("*.py"))
    assert [title for title, code in RECIPES.items() if code and f'"{title}"' not in tests] == []
