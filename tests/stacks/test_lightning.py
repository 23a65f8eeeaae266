import re
import sys

import lightning
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

import torch_bridge
from tests.helpers import ROOT
from tests.stacks.helpers import assert_equal, run_recipe, weights_of

INPUTS = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
LOADER = torch.utils.data.DataLoader(INPUTS, batch_size=8)
OPTIONS = {
    **{"accelerator": "cpu", "max_epochs": 2, "logger": False, "enable_checkpointing": False},
    **{"enable_progress_bar": False, "enable_model_summary": False},
}


class Autoencoder(lightning.LightningModule):
    def __init__(self, make=torch_bridge.SRAdamW):
        super().__init__()
        torch.manual_seed(0)
        self.make, self.losses = make, []
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))

    def training_step(self, batch):
        self.losses.append((self.net(batch) - batch).float().square().mean())
        return self.losses[-1]

    def configure_optimizers(self):
        return self.make(self.parameters(), lr=0.01)


def fit(module, precision, path=None, **options):
    if precision == "16-mixed":  # on a CPU, Lightning would put bf16-mixed in its place
        scaler = torch.amp.GradScaler("cpu", 128)
        options["plugins"] = lightning.pytorch.plugins.MixedPrecision(precision, "cpu", scaler)
    else:
        options["precision"] = precision
    trainer = lightning.Trainer(**{**OPTIONS, **options})
    trainer.fit(module, LOADER, ckpt_path=path)
    return trainer


@pytest.mark.parametrize(
    "precision", ["32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true"]
)
def test_every_precision_clips_as_with_torchs_own(precision):
    def distance(make):
        fit(module := Autoencoder(lambda params, lr: make(params, 1.0)), precision, **clipping)
        moves = zip(module.parameters(), Autoencoder().parameters(), strict=True)
        return torch.cat([(new - old).flatten() for new, old in moves]).norm().item()

    clipping = {"gradient_clip_val": 0.05, "max_steps": 2}
    assert distance(torch_bridge.SRSGD) == pytest.approx(distance(torch.optim.SGD), rel=0.06)
    assert 0.05 < distance(torch_bridge.SRSGD) < 0.106


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]
)
def test_a_cast_model_resumes(tmp_path, precision, dtype):
    def make(params, lr):
        return torch_bridge.SRAdamW(params, lr, max_grad_norm=1.0)

    whole, first, second = (torch_bridge.cast_model(Autoencoder(make), dtype) for _ in range(3))
    fit(whole, precision)
    fit(first, precision, max_epochs=1).save_checkpoint(tmp_path / "saved.ckpt")
    fit(second, precision, tmp_path / "saved.ckpt")
    assert whole.losses[4] < whole.losses[0]
    assert_equal(weights_of(second), weights_of(whole))


def test_the_recipe():
    names = {"lightning": lightning, "BaseModule": Autoencoder, "loader": LOADER}
    module = run_recipe("Lightning", options=OPTIONS, **names)["trainer"].lightning_module
    assert module.losses[4] < module.losses[0]
    assert module.net[0].weight.dtype == torch.bfloat16
    assert module.net[1].running_mean.dtype == torch.float32


def test_the_recipe_for_an_average():
    model = torch.nn.Linear(64, 64, dtype=torch.bfloat16)

    def train_step(model, batch):
        torch.nn.init.constant_(model.weight, 2.0 if batch else 1.0)

    names = {"model": model, "batches": range(1001), "train_step": train_step}
    average = run_recipe("An average of the weights", **names)["average"]
    assert average.module.weight.float().mean().item() == pytest.approx(1.632, abs=0.003)


class Configured(Autoencoder):
    def __init__(self):
        super().__init__()

    configure_optimizers = lightning.LightningModule.configure_optimizers


def test_the_recipe_for_a_configuration_file(tmp_path, monkeypatch):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/recipes.md").read_text("utf-8"), re.S)
    (tmp_path / "config.yaml").write_text(text)
    monkeypatch.setattr(sys, "argv", ["train"])
    options = {"trainer_defaults": OPTIONS, "save_config_callback": None, "run": False}
    cli = LightningCLI(Configured, args=["--config", str(tmp_path / "config.yaml")], **options)
    cli.trainer.fit(cli.model, LOADER)
    (optimizer,) = cli.trainer.optimizers
    assert type(optimizer) is torch_bridge.SRAdamW
    assert (optimizer.defaults["state_dtype"], *optimizer.defaults["betas"]) == ("int8", 0.9, 0.95)
    assert cli.model.losses[4] < cli.model.losses[0]
