import chex
import jax
import optax
import pytest

import jax_opt
from tests.helpers import assert_same_bits
from tests.torch_bridge.helpers import (
    MAKERS,
    jax_on_torchs_device,
    parameters,
    set_grads,
    snapshot,
    to_numpy,
    to_torch,
    train,
)
from torch_bridge import SRAdamW, load_optax_state, to_optax_state

TWINS = {
    "sgd": jax_opt.sr_sgd(0.01, 0.9),
    "adamw": jax_opt.sr_adamw(0.01, weight_decay=0.01),
    "lion": jax_opt.sr_lion(0.01, weight_decay=0),
    "kron": jax_opt.psgd_kron(0.01),
}
SHAPES = [(5, 7), (3,), (5, 7)]


def as_tree(leaves):
    return dict(zip("abc", leaves, strict=True))


@pytest.mark.parametrize("name", TWINS)
def test_a_run_goes_from_torch_to_jax_and_back(name):
    optimizer = train(MAKERS[name](params := parameters(SHAPES)), range(2))
    with jax_on_torchs_device():
        arrays, state = as_tree(map(to_numpy, params)), to_optax_state(optimizer, as_tree(params))
        chex.assert_trees_all_equal_shapes_and_dtypes(state, TWINS[name].init(arrays))
        for t in (2, 3):
            set_grads(params, t)
            arrays, state = jax_opt.step(
                TWINS[name], as_tree(to_numpy(p.grad) for p in params), state, arrays
            )
    returned = MAKERS[name](params := [to_torch(x).requires_grad_() for x in arrays.values()])
    load_optax_state(returned, as_tree(params), state)
    got, expected = snapshot(train(returned, [4])), snapshot(train(optimizer, range(2, 5)))
    if name == "kron":
        chex.assert_trees_all_close(
            *optax.tree.cast((got, expected), "float32"), rtol=2**-6, atol=1e-3
        )
    else:
        assert_same_bits(got, expected)


def test_the_tree_gives_the_order():
    optimizer = train(SRAdamW(params := parameters(SHAPES)), [0])
    state = to_optax_state(optimizer, as_tree(params[::-1]))
    assert_same_bits(state.mu["a"], to_numpy(optimizer.state[params[2]]["exp_avg"]))


def test_a_groups_own_list_serves_as_the_tree():
    optimizer = train(SRAdamW(parameters()), [0])
    params, before = optimizer.param_groups[0]["params"], snapshot(optimizer)
    state = to_optax_state(optimizer, params)
    assert type(state.mu) is list
    load_optax_state(optimizer, params, state)
    assert_same_bits(snapshot(optimizer), before)


def test_what_does_not_fit_is_refused():
    optimizer = train(SRAdamW(params := parameters()), [0])
    before, arrays = snapshot(optimizer), list(map(to_numpy, params))
    with pytest.raises(ValueError, match="each of the optimizer's trained parameters once"):
        to_optax_state(optimizer, params[:1])
    with pytest.raises(ValueError, match=r"has shape \(7, 5\)"):
        load_optax_state(
            optimizer, params, TWINS["adamw"].init(jax.tree.map(lambda x: x.T, arrays))
        )
    with pytest.raises(ValueError, match=r"state\.max_nu_sqrt does not match"):
        load_optax_state(optimizer, params, jax_opt.sr_adamw(0.1, amsgrad=True).init(arrays))
    assert_same_bits(snapshot(optimizer), before)
    params[0].grad = None
    optimizer.step()
    with pytest.raises(ValueError, match=r"have taken \[1, 2\] steps"):
        to_optax_state(optimizer, params)


@pytest.mark.slow
def test_the_factors_of_experts_keep_their_places():
    shapes, tx = [(2, 3, 4, 5), (3, 4, 5), (4, 5)], jax_opt.psgd_kron(0.01, stacked="leading")
    optimizer = train(
        MAKERS["kron"](params := parameters(shapes, "float32"), stacked="leading"), [0]
    )
    with jax_on_torchs_device():
        arrays, state = as_tree(map(to_numpy, params)), to_optax_state(optimizer, as_tree(params))
        train(optimizer, [1])
        arrays, state = jax_opt.step(tx, as_tree(to_numpy(p.grad) for p in params), state, arrays)
    expected = snapshot(optimizer)
    chex.assert_trees_all_close(list(arrays.values()), expected[0], atol=1e-4)
    load_optax_state(optimizer, as_tree(params), state)
    chex.assert_trees_all_close(snapshot(optimizer), expected, rtol=1e-2, atol=1e-3)
