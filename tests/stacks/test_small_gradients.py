"""Packed gradients, factored state and stepping in backward, inside the trainers."""

import datasets
import lightning
import pytest
import torch
import trl
from accelerate import Accelerator

import torch_bridge
from tests.stacks.helpers import DATASET, ROWS, arguments, assert_equal, llama, logged, weights_of
from tests.stacks.test_trainer import trainer_for
from tests.stacks.trl_trainers import tokenizer
from torch_bridge import hf
from torch_bridge._gradients.packed import PackedGradient

BF16 = torch.bfloat16
SMALLEST = {"state_dtype": "int8", "grad_dtype": "int8", "factored": True}


def kinds_at_each_step(optimizer, model):
    kinds, weight = [], model.model.layers[0].mlp.up_proj.weight
    optimizer.register_step_pre_hook(lambda *_: kinds.append(type(weight.grad)))
    return kinds


def trained(folder, dtype=BF16, resume=None, settings=(), **options):
    usual = {"gradient_accumulation_steps": 4, "gradient_checkpointing": True}
    trainer = trainer_for(llama(dtype, width=64), folder, **usual, **dict(settings))
    hf.configure(trainer, **options)
    kinds = kinds_at_each_step(trainer.create_optimizer(), trainer.model)
    trainer.train(resume and str(folder / resume))
    return trainer, set(kinds)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_trainer_clips_accumulates_and_logs_as_with_plain_gradients(tmp_path, dtype):
    (ours, kinds), (plain, _) = (trained(tmp_path, dtype, grad_dtype=x) for x in ("int8", None))
    assert kinds == {PackedGradient}
    for name in ("loss", "grad_norm"):
        assert logged(ours, name) == pytest.approx(logged(plain, name), rel=0.02)


@pytest.mark.parametrize("error_feedback", [None, "momentum", "int8"])
def test_the_smallest_setting_resumes_bit_for_bit(tmp_path, error_feedback):
    options = {"settings": {"warmup_steps": 3}, "error_feedback": error_feedback, **SMALLEST}
    whole, _ = trained(tmp_path, **options)
    resumed, _ = trained(tmp_path, resume="checkpoint-2", **options)
    assert whole.optimizer.param_groups[0].get("error_feedback") == error_feedback
    assert_equal(weights_of(resumed.model), weights_of(whole.model))


@pytest.mark.parametrize("options", [{}, SMALLEST], ids=["plain", "smallest"])
def test_stepping_in_backward_gives_the_ordinary_run(tmp_path, options):
    options = {"settings": {"max_grad_norm": 0}, **options}
    (early, kinds), (late, _) = (
        trained(tmp_path, step_in_backward=x, **options) for x in (True, False)
    )
    assert [kind.__name__ for kind in kinds] == ["SpentGradient"]
    assert_equal(weights_of(early.model), weights_of(late.model))
    assert logged(early, "grad_norm") == pytest.approx(logged(late, "grad_norm"), rel=0.01)


@pytest.mark.parametrize(("dtype", "limit"), [(BF16, 1.0), (torch.float16, 0)])
def test_stepping_in_backward_refuses_at_once_what_needs_all_gradients(tmp_path, dtype, limit):
    trainer = trainer_for(llama(dtype), tmp_path, max_grad_norm=limit)
    with pytest.raises(ValueError, match="grad_dtype='int8'"):
        hf.configure(trainer, step_in_backward=True)
    assert "train" not in vars(trainer)


def test_trl(tmp_path):
    args = arguments(tmp_path, trl.SFTConfig, gradient_accumulation_steps=2, bf16=False)
    rows = datasets.Dataset.from_dict({"input_ids": ROWS[:1].tolist() * 32})
    trainer = trl.SFTTrainer(llama(BF16, width=64), args, None, rows, None, tokenizer())
    hf.configure(trainer, **SMALLEST)
    kinds = kinds_at_each_step(trainer.create_optimizer(), trainer.model)
    trainer.train()
    assert set(kinds) == {PackedGradient}
    assert logged(trainer, "loss")[-1] < 0.8 * logged(trainer, "loss")[0]


def test_accelerate():
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), llama(BF16, width=64)
    kinds = kinds_at_each_step(inner := torch_bridge.SRAdamW(model.parameters(), **SMALLEST), model)
    model, optimizer = accelerator.prepare(model, inner)
    for rows in ROWS.chunk(4):
        with accelerator.accumulate(model):
            accelerator.backward(model(rows, labels=rows).loss)
            if accelerator.sync_gradients:
                assert accelerator.clip_grad_norm_(model.parameters(), 0.01) > 0.1
                assert inner._gradient_norm(1.0).item() == pytest.approx(0.01, rel=0.02)
            optimizer.step()
            optimizer.zero_grad()
    assert kinds == [PackedGradient] * 2


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_lightning(algorithm):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch_bridge.SRAdamW(self.parameters(), 3e-3, **SMALLEST)

        def on_before_zero_grad(self, _):
            kinds.add(type(self.model.model.layers[0].mlp.up_proj.weight.grad))

    module, kinds = Module(), set()
    module.model = llama(BF16, width=64)
    before = module.model(ROWS[:1], labels=ROWS[:1]).loss
    clipping = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm}
    trainer = lightning.Trainer(
        accelerator="cpu", barebones=True, max_epochs=1, accumulate_grad_batches=2, **clipping
    )
    trainer.fit(module, torch.utils.data.DataLoader(DATASET[:1] * 8))
    assert kinds == {type(None), PackedGradient}
    assert module.model(ROWS[:1], labels=ROWS[:1]).loss < 0.8 * before
