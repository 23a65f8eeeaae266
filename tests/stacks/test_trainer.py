"""`hf.configure` with transformers' Trainer, TRL's trainers and PEFT."""

import math
import sys

import optax
import peft
import pytest
import torch
import transformers

import torch_bridge
from tests.stacks.helpers import (
    DATASET,
    ROWS,
    arguments,
    assert_equal,
    llama,
    logged,
    run_recipe,
    weights_of,
)
from tests.stacks.trl_trainers import dpo, grpo, sft
from torch_bridge import hf

BF16 = torch.bfloat16
WHISPER = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
SETTINGS = {"learning_rate": 3e-4, "adam_beta2": 0.95, "adam_epsilon": 1e-6, "weight_decay": 0.1}


def trainer_for(model, folder, **options):
    return transformers.Trainer(model, arguments(folder, **options), train_dataset=DATASET)


def assert_has_the_settings(trainer):
    decayed, others = trainer.optimizer.param_groups
    assert isinstance(trainer.optimizer.optimizer, torch_bridge.SRAdamW)
    assert (decayed["initial_lr"], decayed["betas"], decayed["eps"]) == (3e-4, (0.9, 0.95), 1e-6)
    assert (decayed["weight_decay"], others["weight_decay"]) == (0.1, 0)
    assert decayed["max_grad_norm"] == trainer.args.max_grad_norm


def assert_trains_and_resumes(make, folder, *optimizer_cls):
    """`make` returns a new trainer that saves to `folder` after 2 of its 4 steps."""
    hf.configure(whole := make(), *optimizer_cls)
    before = weights_of(whole.model)
    whole.train()
    after = weights_of(whole.model)
    assert any((x != y).any() for x, y in zip(before, after, strict=True))
    assert {p.dtype for p in after} == {before[0].dtype}
    hf.configure(resumed := make(), *optimizer_cls)
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    assert_equal(weights_of(resumed.model), after)
    return whole


def test_the_recipe(tmp_path):
    args = arguments(tmp_path, **SETTINGS, bf16=True)
    names = {"transformers": transformers, "model": llama(), "args": args, "dataset": DATASET}
    trainer = run_recipe("Trainer and TRL", **names)["trainer"]
    assert_has_the_settings(trainer)
    assert trainer.model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert trainer.model.lm_head.weight is trainer.model.model.embed_tokens.weight


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_it_resumes_bit_for_bit(tmp_path, dtype):
    options = {"gradient_accumulation_steps": 2, "fp16": dtype == torch.float16}
    assert_trains_and_resumes(lambda: trainer_for(llama(dtype), tmp_path, **options), tmp_path)


@pytest.mark.parametrize("max_grad_norm", [0.0, 0.05])
def test_in_float32_it_is_the_trainers_own_run(tmp_path, max_grad_norm):
    options = {**SETTINGS, "adam_epsilon": 1e-3, "max_grad_norm": max_grad_norm, "warmup_steps": 1}
    theirs, ours = (trainer_for(llama(), tmp_path, **options) for _ in range(2))
    with pytest.warns(UserWarning, match="cast_model"):
        hf.configure(ours)
    theirs.train()
    ours.train()
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-5)
    torch.testing.assert_close(weights_of(ours.model), weights_of(theirs.model), rtol=0, atol=3e-7)


def test_float16_logs_the_unscaled_norm_and_pauses_on_an_overflow(tmp_path):
    class Overflow(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 1:
                model.lm_head.weight.grad[0, 0] = math.inf

    wide, narrow = trainer_for(llama(), tmp_path), trainer_for(llama(torch.float16), tmp_path)
    hf.configure(narrow)
    narrow.add_callback(Overflow())
    wide.train()
    narrow.train()
    assert logged(narrow, "grad_norm")[0] == pytest.approx(logged(wide, "grad_norm")[0], rel=0.01)
    assert narrow.lr_scheduler.last_epoch == 3
    assert narrow.optimizer.param_groups[0]["skipped_steps"] == 1
    assert narrow.accelerator.scaler.get_scale() == 512


@pytest.mark.parametrize("before", [None, (torch_bridge.SRAdamW, {})])
def test_it_carries_on_from_a_run_without_it_and_still_clips(tmp_path, before):
    args = arguments(tmp_path)
    transformers.Trainer(
        llama(BF16), args, train_dataset=DATASET, optimizer_cls_and_kwargs=before
    ).train()
    hf.configure(trainer := trainer_for(llama(BF16), tmp_path))
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert {state["step"] for state in trainer.optimizer.state.values()} == {4}
    assert trainer.optimizer.param_groups[0]["max_grad_norm"] == 1.0


@pytest.mark.parametrize(
    ("name", "options"), [("SRLion", {"lr": 0.002}), ("SRSGD", {"momentum": 0.9}), ("PSGDKron", {})]
)
def test_other_optimizers(tmp_path, name, options):
    trainer = trainer_for(llama(BF16), tmp_path, max_steps=2)
    hf.configure(trainer, getattr(torch_bridge, name), **options)
    trainer.train()
    assert type(trainer.optimizer.optimizer).__name__ == name
    assert logged(trainer, "learning_rate")[0] == options.get("lr", 3e-3)
    assert all(0 < norm < math.inf for norm in logged(trainer, "grad_norm"))


def test_bad_calls(tmp_path):
    trainer = trainer_for(llama(BF16), tmp_path)
    for args, options, message in [
        ((trainer.model,), {}, "trainer must be a transformers.Trainer"),
        ((trainer, "AdamW"), {}, "optimizer_cls must be an optimizer's class"),
        ((trainer,), {"weight_decay": 0.1}, "in the training arguments"),
        ((trainer,), {"backend": "gpu"}, "backend must be one of"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            hf.configure(*args, **options)
    assert isinstance(trainer.create_optimizer(), torch.optim.AdamW)
    with pytest.raises(ValueError, match="already has an optimizer"):
        hf.configure(trainer)


@pytest.mark.parametrize(
    ("optim", "name", "state_dtype"),
    [
        ("paged_adamw_8bit", "SRAdamW", "int8"),
        ("adamw_torch_4bit", "SRAdamW", "int8"),
        ("paged_lion_32bit", "SRLion", None),
        ("sgd", "SRSGD", None),
    ],
)
def test_optim_chooses_the_optimizer_and_its_state(tmp_path, optim, name, state_dtype):
    hf.configure(trainer := trainer_for(llama(BF16), tmp_path, optim=optim))
    optimizer = trainer.create_optimizer()
    assert (type(optimizer).__name__, optimizer.defaults["state_dtype"]) == (name, state_dtype)


def test_optim_args_are_used_or_refused(tmp_path):
    text = "amsgrad=True, betas=(0.5, 0.6),backend=torch"
    hf.configure(trainer := trainer_for(llama(BF16), tmp_path, optim_args=text))
    wanted = {"amsgrad": True, "betas": (0.5, 0.6), "backend": "torch"}
    assert trainer.create_optimizer().defaults.items() >= wanted.items()
    with pytest.raises(TypeError, match="use_kahan_summation"):
        hf.configure(trainer_for(llama(BF16), tmp_path, optim_args="use_kahan_summation=True"))


def test_another_choice_is_not_replaced_in_silence(tmp_path):
    with pytest.raises(TypeError, match="grad_dtype is for halfstep's own"):
        hf.configure(trainer_for(llama(BF16), tmp_path), transformers.Adafactor, grad_dtype="int8")
    with pytest.raises(ValueError, match="which make_tx never sees"):
        hf.configure(
            trainer_for(llama(BF16), tmp_path, weight_decay=0.1),
            torch_bridge.OptaxOptimizer,
            make_tx=optax.adamw,
        )

    def choosing(cls):
        choice = {"optimizer_cls_and_kwargs": (cls, {"lr": 0.5})}
        return transformers.Trainer(llama(BF16), arguments(tmp_path), **choice)

    with pytest.raises(ValueError, match="optimizer_cls_and_kwargs names RMSprop"):
        hf.configure(choosing(torch.optim.RMSprop), torch_bridge.SRAdamW)
    for cls in (torch_bridge.SRLion, torch.optim.RMSprop):
        hf.configure(trainer := choosing(cls))
        made = trainer.create_optimizer()
        assert isinstance(made, cls)
        assert made.defaults["lr"] == 0.5


def test_stepping_in_backward_logs_the_true_norm_and_refuses_to_be_clipped(tmp_path):
    def train(early, max_grad_norm):
        optimizer = torch_bridge.SRAdamW((model := llama(BF16)).parameters())
        if early:
            torch_bridge.step_in_backward(optimizer)
        args = arguments(tmp_path, max_grad_norm=max_grad_norm, save_strategy="no")
        trainer = transformers.Trainer(
            model, args, train_dataset=DATASET, optimizers=(optimizer, None)
        )
        trainer.train()
        return logged(trainer, "grad_norm"), weights_of(model)

    assert_equal(train(True, 100.0), train(False, 100.0))
    with pytest.raises(RuntimeError, match=r"too late to clip.*grad_dtype"):
        train(True, 0.1)


@pytest.mark.parametrize("cast", [torch_bridge.cast_model, lambda model: model.to(BF16)])
def test_whisper_takes_float32_sound(tmp_path, cast):
    widths = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in WHISPER.items()}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=16, d_model=8, num_mel_bins=4, max_source_positions=5, **widths, **ids
    )
    model = cast(transformers.WhisperForConditionalGeneration(config))
    data = [{"input_features": torch.randn(4, 10), "labels": ROWS[0]}] * 16
    args = arguments(tmp_path, save_strategy="no")
    hf.configure(trainer := transformers.Trainer(model, args, train_dataset=data))
    trainer.train()
    assert logged(trainer, "loss")[-1] < logged(trainer, "loss")[0]


def test_a_subclass_that_ignores_the_choice_is_refused(tmp_path):
    class Stubborn(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    hf.configure(trainer := Stubborn(llama(BF16), arguments(tmp_path), train_dataset=DATASET))
    with pytest.raises(TypeError, match="optimizer of its own"):
        trainer.train()


def test_peft(tmp_path):
    def make():
        names = {"transformers": transformers, "args": arguments(tmp_path), "dataset": DATASET}
        return run_recipe("PEFT", peft=peft, model=llama(BF16), **names)["trainer"]

    model = assert_trains_and_resumes(make, tmp_path).model
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {BF16}


def test_cast_model_keeps_wide_what_transformers_would(tmp_path):
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    (model := transformers.T5ForConditionalGeneration(config)).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    assert_equal(weights_of(torch_bridge.cast_model(model, torch.float16)), weights_of(loaded))
    assert {p.dtype for p in model.parameters()} == {torch.float16, torch.float32}
    assert model(ROWS[:2], labels=ROWS[:2]).loss.isfinite()


@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_trl(tmp_path, make):
    def args(cls, **options):
        return arguments(tmp_path, cls, **SETTINGS, **options)

    assert_has_the_settings(assert_trains_and_resumes(lambda: make(args), tmp_path))


@pytest.mark.parametrize(
    ("optim", "name"), [("adafactor", "Adafactor"), ("schedule_free_adamw", "AdamWScheduleFree")]
)
def test_any_other_optim_is_the_trainers_own_with_stochastic_rounding(tmp_path, optim, name):
    def make():
        return trainer_for(llama(BF16), tmp_path, optim=optim, optim_args="r=0.5", warmup_steps=1)

    ours, theirs = assert_trains_and_resumes(make, tmp_path).optimizer, make().create_optimizer()
    assert type(ours.optimizer).__name__ == name
    assert ours.defaults.items() >= {k: x for k, x in theirs.defaults.items() if k != "lr"}.items()
    assert ours.param_groups[0]["halfstep_steps"] == 4


def test_another_optimizer_steps_in_the_trainers_backward_pass(tmp_path):
    options = {"optim": "adafactor", "max_grad_norm": 0, "gradient_accumulation_steps": 2}
    early, late = (trainer_for(llama(BF16), tmp_path, **options) for _ in range(2))
    hf.configure(early, step_in_backward=True)
    hf.configure(late)
    early.train()
    late.train()
    assert early.optimizer.optimizer._in_backward
    assert logged(early, "loss") == pytest.approx(logged(late, "loss"), rel=2e-3)


def test_a_checkpoint_goes_back_to_a_trainer_without_halfstep(tmp_path):
    hf.configure(first := trainer_for(llama(BF16), tmp_path, max_steps=2))
    first.train()
    run_recipe("Going back to torch's optimizer", path=tmp_path / "checkpoint-2/optimizer.pt")
    (second := trainer_for(llama(BF16), tmp_path)).train(str(tmp_path / "checkpoint-2"))
    assert type(second.optimizer.optimizer) is torch.optim.AdamW
    assert {int(state["step"]) for state in second.optimizer.state.values()} == {4}


def test_an_older_transformers_is_refused(tmp_path, monkeypatch):
    trainer = trainer_for(llama(BF16), tmp_path)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    for call in (lambda: hf.configure(trainer), lambda: hf.fuse_loss(trainer.model)):
        with pytest.raises(ImportError, match=r"needs transformers 5\.\d+ or later"):
            call()


def flat(model):
    return torch.cat([x.float().flatten() for x in weights_of(model)])


def test_trls_average_of_the_reference_does_not_stall(tmp_path):
    sync = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.01}
    options = {"max_steps": 20, "learning_rate": 0.0, "save_strategy": "no", **sync}
    hf.configure(trainer := dpo(lambda cls: arguments(tmp_path, cls, **options)))
    for param in trainer.model.parameters():
        param.detach().mul_(1.1)
    start, distance = flat(trainer.ref_model), flat(trainer.model) - flat(trainer.ref_model)
    trainer.train()
    share = (flat(trainer.ref_model) - start) @ distance / (distance @ distance)
    assert share == pytest.approx(1 - 0.99**20, rel=0.1)


@pytest.mark.filterwarnings("ignore:halfstep saves no memory")
@pytest.mark.parametrize("casts_first", [False, True])
def test_the_reference_is_cast_as_the_model_is(tmp_path, casts_first):
    trainer = dpo(lambda cls: arguments(tmp_path, cls, max_steps=1), None)
    calls = [lambda: hf.configure(trainer), lambda: torch_bridge.cast_model(trainer.model)]
    for call in calls[:: -1 if casts_first else 1]:
        call()
    trainer.train()
    assert {p.dtype for p in trainer.ref_model.parameters()} == {BF16}
    assert logged(trainer, "rewards/chosen") == [0]


def test_merging_an_adapter_keeps_its_small_update():
    model = torch_bridge.cast_model(peft.get_peft_model(llama(width=256), peft.LoraConfig()))
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-4)
    weight, update = (
        layer.base_layer.weight,
        layer.get_delta_weight("default").detach().float().flatten(),
    )
    before = weight.float()
    run_recipe("Merging an adapter", model=model)
    assert (weight - before).flatten() @ update / (update @ update) == pytest.approx(1, abs=0.05)
