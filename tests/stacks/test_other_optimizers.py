"""Other libraries' optimizers and averages, with stochastic rounding."""

import copy
import functools

import came_pytorch
import diffusers
import prodigyopt
import pytest
import schedulefree
import torch
import transformers

import torch_bridge
from tests.stacks.helpers import llama, run_recipe, weights_of
from tests.stacks.test_trainer import assert_trains_and_resumes, trainer_for
from tests.torch_bridge.helpers import parameters, train
from tests.torch_bridge.test_any_optimizer import assert_moves_as_in_float32, assert_resumes
from torch_bridge import hf

OPTIMIZERS = {
    "Adafactor": functools.partial(
        transformers.Adafactor, lr=4e-4, relative_step=False, scale_parameter=False
    ),
    "CAME": functools.partial(came_pytorch.CAME, lr=2e-5),
    "Prodigy": functools.partial(prodigyopt.Prodigy, d0=1e-4, growth_rate=1.03),
    "schedule-free": functools.partial(schedulefree.AdamWScheduleFree, lr=4e-4),
    "schedule-free, no foreach": functools.partial(
        schedulefree.AdamWScheduleFree, lr=4e-4, foreach=False
    ),
    "schedule-free wrapper": lambda params: schedulefree.ScheduleFreeWrapper(
        torch.optim.SGD(params, lr=1e-3)
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_moves_as_in_float32_where_rounding_to_nearest_stalls(name):
    # Prodigy feeds the noise back into its rate, so one run's movement varies by 4%.
    assert_moves_as_in_float32(OPTIMIZERS[name], seeds=8 if name == "Prodigy" else 1)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_resumes_bit_for_bit(name):
    assert_resumes(OPTIMIZERS[name])


@pytest.mark.parametrize("name", [x for x in OPTIMIZERS if "schedule-free" in x])
def test_evaluating_all_but_never_changes_a_weight(name):
    optimizer = torch_bridge.with_stochastic_rounding(OPTIMIZERS[name](parameters([(256, 256)])))
    optimizer.train()
    start = (weight := optimizer.param_groups[0]["params"][0]).detach().float()
    train(optimizer, [0] * 30)
    before = weight.detach().float()
    optimizer.eval()
    assert (weight != before).any()
    optimizer.train()
    # Only a weight that evaluation takes to a coarser part of the grid cannot come back.
    assert (weight != before).float().mean() < 0.005
    assert (weight - before).norm() < 0.03 * (before - start).norm()


@pytest.mark.parametrize(
    "cls",
    [
        transformers.Adafactor,
        torch.optim.Adafactor,
        came_pytorch.CAME,
        schedulefree.AdamWScheduleFree,
    ],
    ids=lambda cls: cls.__module__,
)
def test_the_trainer_takes_any_class(cls, tmp_path):
    def make():
        return trainer_for(llama(torch.bfloat16), tmp_path, weight_decay=0.1)

    optimizer = assert_trains_and_resumes(make, tmp_path, cls).optimizer.optimizer
    assert type(optimizer) is cls
    assert [(x["weight_decay"], x["halfstep_steps"]) for x in optimizer.param_groups] == [
        (0.1, 4),
        (0, 4),
    ]


def test_the_trainer_refuses_float16_at_once(tmp_path):
    with pytest.raises(ValueError, match="bfloat16"):
        hf.configure(trainer_for(llama(torch.float16), tmp_path), torch.optim.RMSprop)


def test_the_recipe_for_diffusers():
    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "block_out_channels": [8],
    }
    unet = diffusers.UNet2DModel(
        4, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks
    )
    start = weights_of(torch_bridge.cast_model(copy.deepcopy(unet)))
    exact = diffusers.EMAModel([x.float() for x in start], decay=0.999)

    def batches():
        for _ in range(30):
            yield torch.ones(1, 3, 4, 4, dtype=torch.bfloat16)
            exact.step([x.float() for x in unet.parameters()])

    def loss(unet, images):
        return (unet(images, 1).sample - images).float().square().mean()

    names = {"diffusers": diffusers, "unet": unet, "batches": batches(), "loss": loss}
    average = run_recipe("diffusers", **names)["average"]
    got, expected = (
        torch.cat(
            [
                (x.float() - y.float()).flatten()
                for x, y in zip(each.shadow_params, start, strict=True)
            ]
        )
        for each in (average, exact)
    )
    assert got @ expected / (expected @ expected) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("foreach", [False, True])
def test_diffusers_average_does_not_stall(foreach):
    average = diffusers.EMAModel(
        [torch.ones(4096, dtype=torch.bfloat16)], 0.999, 0.999, foreach=foreach
    )
    average.optimization_step = 1
    for _ in range(200):
        with torch_bridge.stochastic_rounding():
            average.step([torch.full((4096,), 2.0, dtype=torch.bfloat16, requires_grad=True)])
    assert average.shadow_params[0].float().mean().item() == pytest.approx(
        2 - 0.999**200, abs=0.003
    )
