"""Faults met in other low-precision optimizers, each as a small input with the right result."""

import os

import numpy as np
import optax
import pytest
import torch

from tests.jax_opt.test_known_faults import assert_uncorrelated
from tests.reference.rounding import assert_rounded_from, wide
from tests.torch_bridge.helpers import MAKERS, parameters, to_numpy, train
from torch_bridge import SRSGD, OptaxOptimizer, PSGDKron, PSGDPro, SRAdam, SRAdamW, stochastic_round


def ones(dtype=torch.bfloat16, size=4096):
    return torch.nn.Parameter(torch.ones(size, dtype=dtype))


def repeat(optimizer, grad, steps):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.full_like(param, grad)
    for _ in range(steps):
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_do_not_vanish(one_route_a_device, dtype):
    repeat(SRAdam([param := ones(dtype)], lr=1e-4, backend=one_route_a_device), 1, 200)
    assert param.float().mean().item() == pytest.approx(0.98, abs=1e-3)


def test_decay_does_not_vanish(one_route_a_device):
    repeat(
        SRAdamW([param := ones()], lr=1e-3, weight_decay=0.1, backend=one_route_a_device), 0, 1000
    )
    assert param.float().mean().item() == pytest.approx(0.905, abs=2e-3)


def test_the_second_moment_does_not_stall(one_route_a_device):
    optimizer = SRAdam([ones()], backend=one_route_a_device)
    for grad, expected in [(1, 0.632), (0, 0.233)]:
        repeat(optimizer, grad, 1000)
        second = optimizer.torch_state_dict()["state"][0]["exp_avg_sq"]
        assert second.mean().item() == pytest.approx(expected, rel=0.015)


def test_eps_does_not_underflow(route):
    repeat(SRAdam([param := ones(torch.float16)], eps=1e-8, backend=route), 0, 2)
    assert (param == 1).all()


def test_tiny_fp16_gradients_take_steps_of_the_fp32_size(route):
    grads = (
        1e-6 * torch.randn(40, 1024) * (torch.rand(40, 1024) < torch.linspace(0.02, 1, 1024))
    ).half()

    def largest_step(cls, dtype, **options):
        param = torch.nn.Parameter(torch.zeros(1024, dtype=dtype))
        optimizer, steps = cls([param], **options), []
        for grad in grads:
            param.detach().zero_()
            param.grad = grad.to(dtype)
            optimizer.step()
            steps.append(param.abs().max().item())
        return max(steps)

    expected = largest_step(torch.optim.Adam, torch.float32)
    assert largest_step(SRAdam, torch.float16, backend=route) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("eps", [1e-20, 0.0])
def test_a_flushed_square_makes_no_huge_step(route, eps):
    param = torch.nn.Parameter(torch.zeros(64, dtype=torch.bfloat16))
    repeat(SRAdam([param], lr=1.0, eps=eps, backend=route), 2e-18, 50)
    assert param.abs().max() <= 50


@pytest.mark.parametrize("count", [2**31 - 2, 2**32 - 2, 2**40])
def test_counts_and_noise_go_on(route, count):
    optimizer, samples = SRAdam([param := ones()], lr=2e-3, backend=route), []
    state = optimizer.state[param]
    state.update(step=count, exp_avg=param.detach().clone(), exp_avg_sq_sqrt=param.detach().clone())
    for _ in range(4):
        param.detach().fill_(1)
        repeat(optimizer, 1, 1)
        samples.append(to_numpy(param))
        assert param.float().mean().item() == pytest.approx(0.998, abs=2e-4)
    assert state["step"] == count + 4
    assert_uncorrelated(samples)


@pytest.mark.skipif(
    not os.environ.get("HALFSTEP_TEST_HUGE"), reason="takes 9 GiB; set HALFSTEP_TEST_HUGE=1"
)
def test_more_than_2_to_the_32_elements_step_with_noise_that_does_not_repeat():
    param = ones(size=2**32 + 2**16)
    param.grad = param.detach()  # which saves as much memory again
    SRSGD([param], lr=2e-3).step()
    ends = [to_numpy(x) for x in (param[: 2**16], param[2**32 :])]
    assert [wide(x).mean() for x in ends] == pytest.approx([0.998] * 2, abs=1e-4)
    assert_uncorrelated(ends)


def test_psgd_steps_past_the_last_int32():
    optimizer = train(PSGDKron(params := parameters()), [0])
    for param in params:
        optimizer.state[param]["step"] = 2**31
    assert train(optimizer, [1]).state[params[0]]["step"] == 2**31 + 1
    assert all(param.isfinite().all() for param in params)


@pytest.mark.filterwarnings("error")
def test_amsgrad_keeps_its_roots_in_float32_unless_told_otherwise():
    optimizer = train(SRAdam([param := ones()], amsgrad=True), [0])
    dtypes = [x.dtype for x in optimizer.state[param].values() if torch.is_tensor(x)]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
    with pytest.warns(UserWarning, match="Leave state_dtype out"):
        narrow = train(SRAdam([ones()], amsgrad=True, state_dtype="bfloat16"), [0])
    saved = narrow.state_dict()
    saved["param_groups"][0]["state_dtype"] = None  # as an earlier release saved its default
    optimizer.load_state_dict(saved)
    assert train(optimizer, [1]).state[param]["max_exp_avg_sq_sqrt"].dtype == torch.float32


def test_noise_does_not_replay_when_the_optimizer_is_built_anew():
    param, generator = torch.nn.Parameter(0.75 * ones().detach()), torch.Generator().manual_seed(0)
    for _ in range(200):
        optimizer = SRAdamW([param], 1e-5, weight_decay=0)
        for _ in range(5):
            param.grad = (1 + 0.3 * torch.randn(4096, generator=generator)).bfloat16()
            optimizer.step()
    moved = 0.75 - param.detach().float()
    assert (moved == 0).float().mean() < 0.2  # 0.08 in an unbroken run
    assert moved.max() < 0.08


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_plain_optax_moves_16_bit_weights_and_its_moments_do_not_stall(dtype):
    optimizer = OptaxOptimizer([param := ones(dtype)], optax.adam, 1e-4)
    repeat(optimizer, 2**-13, 1000)
    assert param.float().mean().item() == pytest.approx(0.9, abs=2e-3)
    second = optimizer.state[param]["leaf_2"].float().mean().item()
    assert second == pytest.approx(0.632 * 2**-26, rel=0.015)


def test_optaxs_float16_moments_of_an_old_checkpoint_are_widened():
    optimizer = OptaxOptimizer([param := ones(torch.float16)], optax.adam, 1e-4)
    saved = optimizer.state_dict()
    old = {k: x.half() if k in ("leaf_1", "leaf_2") else x for k, x in saved["state"][0].items()}
    optimizer.load_state_dict({**saved, "state": {0: old}})
    repeat(optimizer, 2**-13, 2)
    assert optimizer.state[param]["leaf_2"].min() > 0


def test_a_groups_weight_decay_does_not_pass_optax_by():
    with pytest.raises(ValueError, match="which make_tx never sees"):
        OptaxOptimizer([{"params": [ones()], "weight_decay": 0.1}], optax.adam)


@pytest.mark.parametrize("name", ["sgd", "adamw", "optax"])
def test_equal_tensors_do_not_share_noise(name):
    params = [ones() for _ in range(3)]
    repeat(MAKERS[name]([{"params": params[:2]}, {"params": params[2:]}]), 1, 1)
    assert_uncorrelated(map(to_numpy, params))


@pytest.mark.parametrize("cls", [PSGDKron, PSGDPro])
def test_psgd_learns_after_a_rest(cls):
    param = torch.nn.Parameter(torch.zeros(5, 7, dtype=torch.bfloat16))
    optimizer, (target,) = cls([param], lr=0.03, weight_decay=0.0), parameters([(5, 7)])
    repeat(optimizer, 0, 100)
    for _ in range(200):
        param.grad = (param - target).detach()
        optimizer.step()
    assert (param - target).float().square().mean().sqrt() < 0.1


@pytest.mark.slow
def test_psgd_shapes():
    shapes = [(), (1,), (0, 4), (1, 50), (256, 128, 4, 4)]
    train(PSGDKron(params := parameters(shapes), lr=0.5), [0])
    for param, start in zip(params, parameters(shapes), strict=True):
        assert param.numel() == 0 or ((param - start) * param.grad).sum() < 0
    embedding = torch.nn.Parameter(torch.empty(128_000, 768, dtype=torch.bfloat16, device="meta"))
    state = PSGDKron([embedding]).state[embedding]
    assert (state["factor_0"].shape, state["factor_1"].shape) == ((128_000,), (768, 768))
    with pytest.raises(
        ValueError, match=r"parameter 'embed'.*65,536,000,000 bytes.*max_dense_size"
    ):
        PSGDPro([("embed", embedding)])


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_stochastic_round(route, dtype):
    x = torch.randn(70, 60, dtype=torch.float64).T
    assert_rounded_from(to_numpy(stochastic_round(x, dtype)), to_numpy(x), 0)
    words = np.array(
        [0x7FFFFFFF, 0x7F800001, 0x7F800000, 0xFF800000, 0, 1 << 31, 0x7F7FFFFF], np.uint32
    )
    got = wide(
        to_numpy(
            stochastic_round(torch.tensor(words.view(np.float32)), dtype, out_dtype=torch.float32)
        )
    )
    inf = np.nan if dtype == torch.float8_e4m3fn else np.inf
    np.testing.assert_array_equal(got, [np.nan, np.nan, inf, -inf, 0, 0, torch.finfo(dtype).max])
    assert np.signbit(got[4:6]).tolist() == [False, True]


def test_stochastic_round_draws_from_torch_and_passes_gradients():
    x = torch.randn(1000, requires_grad=True)
    torch.manual_seed(3)
    first, second = (stochastic_round(x, torch.bfloat16) for _ in range(2))
    assert not torch.equal(first, second)
    state = torch.get_rng_state()
    assert torch.equal(
        stochastic_round(x, torch.bfloat16, generator=torch.Generator().manual_seed(3)), first
    )
    assert torch.equal(torch.get_rng_state(), state)
    (3 * first).sum().backward()
    assert (x.grad == 3).all()
