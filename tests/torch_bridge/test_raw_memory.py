"""Nothing reaches a raw pointer unchecked."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_same_bits
from tests.torch_bridge.helpers import MAKERS, assert_same_tensors, parameters, snapshot, train
from torch_bridge import SRSGD, SRAdamW, stochastic_round

GUARD, GUARD_BYTES = 0x5A, 256
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
LAYOUTS = ["dense", "unaligned", "transposed", "strided"]


class Arena:
    """Makes tensors whose surroundings, and the holes between their elements, are guard cells."""

    def __init__(self):
        self.rooms = []

    def place(self, values, layout):
        size, step = values.itemsize, 2 if layout == "strided" else 1
        room = torch.full((2 * GUARD_BYTES + (step * values.numel() + 1) * size,), GUARD).byte()
        cells = torch.ones(len(room) // size, dtype=torch.bool)

        def window(flat):
            inner = flat[GUARD_BYTES // size + (layout == "unaligned") :: step][: values.numel()]
            if layout == "transposed":
                return inner.view(values.shape[::-1]).permute(tuple(range(values.ndim))[::-1])
            return inner.view(values.shape)

        window(cells).fill_(False)
        self.rooms.append((room, cells.repeat_interleave(size)))
        return window(room.view(values.dtype)).copy_(values)

    def assert_intact(self):
        assert all((room[is_guard] == GUARD).all() for room, is_guard in self.rooms)


EDITS = {
    "none": lambda x: x,
    "shorter": lambda x: x.flatten()[1:] if x.numel() else x,
    "longer": lambda x: x.new_zeros(x.numel() + 1),
    "half": lambda x: x.half(),
    "float": lambda x: x.float(),
    "int8": lambda x: x.to(torch.int8),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
}
tensors = st.tuples(
    st.lists(st.sampled_from([0, 1, 2, 3, 17, 33]), max_size=2),
    st.sampled_from(FLOATS[:2]),
    *[st.sampled_from(LAYOUTS)] * 3,
)


def check_between_guards(backend, specs, edit, through_checkpoint, clips):
    arena, twin = Arena(), []
    torch.manual_seed(0)
    params = []
    for shape, dtype, weight_layout, _, _ in specs:
        twin.append(torch.nn.Parameter(torch.randn(shape).to(dtype)))
        params.append(torch.nn.Parameter(arena.place(twin[-1].detach(), weight_layout)))
    optimizers = [
        SRAdamW(each, backend=backend, max_grad_norm=1.0 if clips else None)
        for each in (params, twin)
    ]

    def step():
        for param, plain, spec in zip(params, twin, specs, strict=True):
            plain.grad = torch.randn_like(plain)
            param.grad = arena.place(plain.grad, spec[3])
        for optimizer in optimizers:
            optimizer.step()

    step()
    optimizer, expected = optimizers
    saved = copy.deepcopy(optimizer.state_dict())
    states = saved["state"].values() if through_checkpoint else map(optimizer.state.get, params)
    for state, spec, plain in zip(states, specs, twin, strict=True):
        edited = EDITS[edit](state["exp_avg"])
        state["exp_avg"] = arena.place(edited, spec[4])
        is_sound = edited.shape == plain.shape and edited.dtype in FLOATS
        if not is_sound:
            before = [p.detach().clone() for p in params]
            with pytest.raises(ValueError, match="the state 'exp_avg' of parameter"):
                optimizer.load_state_dict(saved) if through_checkpoint else optimizer.step()
            assert_same_tensors(params, before)
            arena.assert_intact()
            return
        expected.state[plain]["exp_avg"] = edited.clone()
    if through_checkpoint:
        optimizer.load_state_dict(saved)
    step()
    assert_same_bits(snapshot(optimizer), snapshot(expected))
    arena.assert_intact()


@settings(max_examples=150)
@given(
    st.lists(tensors, min_size=1, max_size=3),
    st.sampled_from(list(EDITS)),
    st.booleans(),
    st.booleans(),
)
def test_odd_tensors_and_edited_state_between_guard_cells(specs, edit, through_checkpoint, clips):
    check_between_guards("cpu", specs, edit, through_checkpoint, clips)


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("warm", [False, True])
def test_a_gradient_without_memory_steps_as_zeros(route, name, warm):
    results = []
    for has_memory in (False, True):
        options = {} if name == "optax" else {"backend": route}
        optimizer = MAKERS[name](params := parameters(), max_grad_norm=1.0, **options)
        train(optimizer, range(warm))
        for p in params:
            (p.grad,) = torch.autograd.grad(torch.sgn(p).sum(), p)
            assert p.grad.data_ptr() == 0
            p.grad = torch.zeros_like(p) if has_memory else p.grad
        optimizer.step()
        results.append(snapshot(optimizer))
    assert_same_bits(*results)
    assert (
        stochastic_round(torch.autograd.grad(torch.sgn(p).sum(), p)[0], torch.float16) == 0
    ).all()


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_checkpoint_of_quantised_moments_is_refused(name, dtype):
    optimizer = train(MAKERS[name](parameters()), [0])
    saved, before = copy.deepcopy(optimizer.state_dict()), snapshot(optimizer)
    state = saved["state"][0]
    key = next(key for key, x in state.items() if torch.is_tensor(x) and x.shape == (5, 7))
    state[key] = state[key].to(dtype)
    with pytest.raises(
        ValueError, match=f"{key}.* is {dtype}, which this optimizer does not store"
    ):
        optimizer.load_state_dict(saved)
    assert_same_bits(snapshot(optimizer), before)


def test_torch_optims_checkpoint_of_quantised_moments_is_refused():
    saved = train(torch.optim.AdamW(parameters()), [0]).state_dict()
    saved["state"][0]["exp_avg_sq"] = saved["state"][0]["exp_avg_sq"].to(torch.int8)
    with pytest.raises(ValueError, match=r"is torch\.int8"):
        SRAdamW(parameters()).load_state_dict(saved)


@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("which", ["weight", "gradient", "moment"])
def test_freed_memory_is_refused(which, size):
    (param,) = params = parameters([(64,)])
    optimizer = train(SRSGD(params, momentum=0.9), [0])
    tensors = {
        "weight": param,
        "gradient": param.grad,
        "moment": optimizer.state[param]["momentum_buffer"],
    }
    tensors[which].untyped_storage().resize_(size)
    try:
        with pytest.raises(ValueError, match="has been freed"):
            optimizer.step()
    finally:
        tensors[which].untyped_storage().resize_(128)  # or pytest would crash printing it


@pytest.mark.parametrize("step", [-1, 1.5, None, float("nan"), "3"])
def test_a_count_that_is_none_is_refused(step):
    optimizer = train(SRAdamW(params := parameters()), [0])
    optimizer.state[params[0]]["step"] = step
    with pytest.raises(ValueError, match="the state 'step' of parameter 0"):
        optimizer.step()
