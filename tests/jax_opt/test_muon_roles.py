"""`sr_muon(by_role=True)` on Flax's models. tests/stacks has Equinox's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_opt
from tests.helpers import normal, update_then_apply

TX = jax_opt.sr_muon(1.0, by_role=True)


def stepped_by_muon(params):
    """The update of each leaf that Muon takes, by its path."""
    grads = jax.tree.map(lambda x: normal(0, x.shape), params)
    updates, state = TX.update(grads, TX.init(params), params)

    def by_path(tree):
        entries = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in entries}

    return {name: by_path(updates)[name] for name in by_path(state.momentum)}


def assert_orthogonal(matrices, scale=1.0):
    singular = np.linalg.svd(np.asarray(matrices), compute_uv=False) / scale
    assert 0.6 < np.median(singular, -1).min() < singular.max() < 1.25


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        x += linen.MultiHeadAttention(2, name="attention")(linen.LayerNorm()(x))
        experts = self.param("experts", linen.initializers.ones, (4, 16, 8))
        x += linen.Dense(4, name="router")(x).sum() + (x @ experts).sum()
        return x + linen.Dense(16)(linen.Dense(64)(x)), None


class Linen(linen.Module):
    @linen.compact
    def __call__(self, ids):
        x = linen.Embed(50, 16)(ids) + self.param("positions", linen.initializers.ones, (5, 16))
        x = linen.Conv(16, (3,))(x)
        x = linen.Conv(16, (3,), feature_group_count=16)(x)
        blocks = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": 1}, length=3)
        return linen.Dense(56)(blocks(name="blocks")(x, None)[0])


def test_linen_with_scanned_layers():
    params = jax.eval_shape(Linen().init, jax.random.key(0), jnp.zeros((1, 5), int))
    found = stepped_by_muon(jax.tree.map(lambda x: jnp.zeros(x.shape), params))
    found = {name.removeprefix("params/").removesuffix("/kernel"): x for name, x in found.items()}
    attention = [f"blocks/attention/{x}" for x in ("query", "key", "value", "out")]
    assert found.keys() == {
        "Conv_0",
        "blocks/Dense_0",
        "blocks/Dense_1",
        "blocks/experts",
        *attention,
    }
    assert_orthogonal(found["Conv_0"].reshape(48, 16))
    assert_orthogonal(found["blocks/experts"])
    assert_orthogonal(found["blocks/Dense_0"])
    assert_orthogonal(found["blocks/Dense_1"], scale=2)
    for name in attention:
        assert_orthogonal(found[name].reshape(3, 16, 16))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(16, 16, rngs=rngs)
        self.lm_head = nnx.Linear(16, 16, rngs=rngs)
        self.stem = nnx.Conv(4, 16, (3, 3), use_bias=False, rngs=rngs)

        def layer(key):
            return nnx.Sequential(
                nnx.RMSNorm(16, rngs=nnx.Rngs(key)), nnx.Linear(16, 16, rngs=nnx.Rngs(key))
            )

        self.scanned = nnx.vmap(layer)(jax.random.split(rngs(), 3))


def test_nnx():
    params = nnx.state(Nnx(nnx.Rngs(0)), nnx.Param)
    for tree in (params, nnx.as_pure(params)):
        found = {x.removesuffix("/value"): y for x, y in stepped_by_muon(tree).items()}
        assert found.keys() == {"stem/kernel", "scanned/layers/1/kernel"}
        assert_orthogonal(found["stem/kernel"].reshape(36, 16))
        assert_orthogonal(found["scanned/layers/1/kernel"])


@pytest.mark.parametrize(
    ("kernels", "matrices"),
    [
        ({"q_proj": (32, 2, 8), "o_proj": (2, 8, 32)}, {"q_proj": (32, 16), "o_proj": (16, 32)}),
        ({"experts": (4, 4, 16, 8), "gate": (4, 16, 4)}, {"experts": (16, 16, 8)}),
        ({"Conv_0": (5, 3, 3, 8, 8)}, {"Conv_0": (5, 72, 8)}),
        ({"Dense_0": (16, 8), "Dense_1": (8, 3)}, {"Dense_0": (16, 8)}),
    ],
)
def test_layouts(kernels, matrices):
    found = stepped_by_muon({"net": {k: {"kernel": jnp.zeros(x)} for k, x in kernels.items()}})
    assert found.keys() == {f"net/{name}/kernel" for name in matrices}
    for name, shape in matrices.items():
        scale = max(1, shape[-1] / shape[-2]) ** 0.5
        assert_orthogonal(found[f"net/{name}/kernel"].reshape(shape), scale)


def test_a_leaf_without_a_gradient_changes_no_role():
    params = {"embed": jnp.ones((9, 4)), "a": {"w": jnp.ones((4, 8))}, "b": {"w": jnp.ones((8, 4))}}
    new, _ = jax_opt.step(TX, {**params, "b": {"w": None}}, TX.init(params), params)
    assert (
        new["a"]["w"] == update_then_apply(TX, params, TX.init(params), params)[0]["a"]["w"]
    ).all()


def test_it_is_refused_beside_axes_that_are_given():
    with pytest.raises(ValueError, match="leave out stacked"):
        jax_opt.sr_muon(1.0, by_role=True, stacked=True)
