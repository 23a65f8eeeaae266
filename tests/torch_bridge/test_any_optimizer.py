"""`with_stochastic_rounding`, on the optimizers of torch.optim."""

import copy
import functools
import inspect
import io
import pickle

import pytest
import torch

from bench._memory import torch_peak_bytes
from tests.torch_bridge.helpers import assert_same_tensors, parameters, params_of, train
from torch_bridge import SRAdamW, with_stochastic_rounding

RATES = {"Adadelta": 0.05, "Adagrad": 6e-4, "RMSprop": 1e-4, "Muon": 1e-3, "Rprop": 2e-4}
OPTIONS = {
    "Rprop": {"step_sizes": (1e-6, 4e-4)},
    "SGD": {"momentum": 0.5},
    "LBFGS": {"max_iter": 1},
}
NAMES = [
    x
    for x, cls in vars(torch.optim).items()
    if inspect.isclass(cls) and x not in ("Optimizer", "SparseAdam")
]
FORMS = [
    (name, form)
    for name in NAMES
    for form in (None, "foreach", "fused")
    if form is None or form in inspect.signature(getattr(torch.optim, name)).parameters
]


def make(name, form, params):
    options = OPTIONS.get(name, {}) | ({form: True} if form else {})
    return getattr(torch.optim, name)(params, lr=RATES.get(name, 4e-4), **options)


def movement(make, dtype, wrap=lambda x: x, steps=60):
    """How far weights between 1 and 2 go down a noisy slope."""
    random = functools.partial(
        torch.randn, 64, 256, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    start = (1.5 + random().tanh() / 3).bfloat16().float()
    optimizer = wrap(make([param := torch.nn.Parameter(start.to(dtype, copy=True))]))
    slope, is_lbfgs = random().sign(), isinstance(optimizer, torch.optim.LBFGS)

    def closure():
        param.grad = (slope * (0.5 + (0 if is_lbfgs else 0.1) * random())).to(dtype)
        return (param.detach().float() * slope).sum()

    getattr(optimizer, "train", int)()
    for _ in range(steps):
        optimizer.step(closure)
    getattr(optimizer, "eval", int)()
    return ((start - param.detach().float()) * slope).mean().item()


def assert_moves_as_in_float32(make, stalls=True, seeds=1, **options):
    expected = movement(make, torch.float32, **options)
    wraps = (functools.partial(with_stochastic_rounding, seed=seed) for seed in range(seeds))
    total = sum(movement(make, torch.bfloat16, wrap, **options) for wrap in wraps)
    assert total / seeds == pytest.approx(expected, rel=0.03)
    assert not stalls or movement(make, torch.bfloat16, **options) < 0.2 * expected


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_it_moves_as_in_float32_where_rounding_to_nearest_stalls(name, form):
    assert_moves_as_in_float32(functools.partial(make, name, form))


def assert_resumes(make):
    def new(params):
        getattr(optimizer := with_stochastic_rounding(make(copy.deepcopy(params))), "train", int)()
        return optimizer

    first = train(new(parameters([(8, 7), (3, 9)])), range(3))
    torch.save(first.state_dict(), file := io.BytesIO())
    second, bare = new(params_of(first)), make(copy.deepcopy(params_of(first)))
    for optimizer in (second, bare):
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_tensors(*(params_of(train(x, range(3, 30))) for x in (first, second)))
    getattr(bare, "train", int)()
    assert all(param.isfinite().all() for param in params_of(train(bare, [3])))


@pytest.mark.parametrize(
    ("name", "form"), [x for x in FORMS if x[0] != "LBFGS" and x[1] != "foreach"]
)
def test_it_resumes_bit_for_bit_and_the_bare_optimizer_takes_its_checkpoint(name, form):
    assert_resumes(functools.partial(make, name, form))


def adam(params=None, **options):
    return with_stochastic_rounding(torch.optim.Adam(params or parameters(), **options))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_it_keeps_its_class_and_a_copy_still_rounds(duplicate):
    second = duplicate(first := train(adam(), [0]))
    assert type(first) is type(second) is torch.optim.Adam
    assert_same_tensors(*(params_of(train(x, range(1, 5))) for x in (first, second)))


def test_a_closure_is_not_rounded():
    x = torch.ones(4096, dtype=torch.bfloat16)
    assert torch.equal(adam().step(lambda: x + 0.003), x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_scheduler_may_come_before_or_after(scheduler_first):
    optimizer = torch.optim.SGD([param := torch.nn.Parameter(torch.ones(2**16).bfloat16())], 1e-3)
    if not scheduler_first:
        with_stochastic_rounding(optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert with_stochastic_rounding(optimizer) is optimizer
    for _ in range(2):
        param.grad = torch.ones_like(param)
        optimizer.step()
        scheduler.step()
    assert 1 - param.double().mean().item() == pytest.approx(1.5e-3, rel=0.02)


def test_the_seed_and_the_step_change_the_noise():
    first, second = (
        with_stochastic_rounding(torch.optim.Adam(parameters()), seed=x) for x in (0, 1)
    )
    assert not torch.equal(*(params_of(train(x, [0]))[0] for x in (first, second)))


@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_its_temporaries_are_those_of_one_tensor(form):
    with torch.device("cpu"):
        optimizer = train(adam(params := parameters([(64, 64)] * 64), **{form: True}), [0])
    assert torch_peak_bytes(optimizer.step, "cpu") < 12 * params[0].nbytes
    assert optimizer.param_groups[0][form]


def test_a_long_sum_of_gradients_does_not_stall():
    _optimizer = adam([param := torch.nn.Parameter(torch.ones(4096).bfloat16())])
    for _ in range(512):
        param.sum().backward()
    assert param.grad.float().mean().item() == pytest.approx(512, rel=0.01)


def test_float16_is_right_or_refused():
    with pytest.raises(ValueError, match="cast the model to bfloat16"):
        adam(parameters(dtype="float16"))
    optimizer = with_stochastic_rounding(
        torch.optim.Adam((model := torch.nn.Linear(2, 2)).parameters())
    )
    model.half()
    with pytest.raises(ValueError, match="cast the model to bfloat16"):
        optimizer.step()
    sgd = functools.partial(torch.optim.SGD, lr=1e-4, momentum=0.5)
    expected = movement(sgd, torch.float32)
    assert movement(sgd, torch.float16, with_stochastic_rounding) == pytest.approx(
        expected, rel=0.03
    )


def test_other_arguments():
    ours = SRAdamW(parameters())
    assert with_stochastic_rounding(ours) is ours
    assert "step" not in vars(ours)
    with pytest.raises(TypeError, match="an instance"):
        with_stochastic_rounding(torch.optim.Adam)


@pytest.mark.parametrize("cls", [torch.optim.SGD, torch.optim.SparseAdam])
def test_sparse_gradients(cls):
    table = torch.nn.Embedding.from_pretrained(torch.ones(3, 2**17).bfloat16(), False, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with_stochastic_rounding(cls(table.parameters(), 1e-3)).step()
    assert (1 - table.weight.double().mean(1)).tolist() == pytest.approx([0, 1e-3, 0], rel=0.03)
