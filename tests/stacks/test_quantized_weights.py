"""`quantize_weights` inside the Trainer."""

import copy

import peft
import pytest
import torch
import transformers

import torch_bridge
from tests.stacks.helpers import (
    DATASET,
    ROWS,
    WORDS,
    arguments,
    assert_equal,
    llama,
    logged,
    run_recipe,
    weights_of,
)
from tests.stacks.test_trainer import assert_trains_and_resumes, trainer_for
from tests.stacks.trl_trainers import dpo
from torch_bridge import dequantize_weights, hf, quantize_weights

BF16 = torch.bfloat16
SMALLEST = {"state_dtype": "int8", "grad_dtype": "int8", "factored": True}
FAMILIES = {
    "llama": {},
    "gpt2": {"bos_token_id": 1, "eos_token_id": 1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


def quantized(family="llama", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {} if family == "gpt2" else {"intermediate_size": 128, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(WORDS), **sizes, **FAMILIES[family]
    )
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    return quantize_weights(torch_bridge.cast_model(model))


def coded_names(model):
    return [name for name, x in model.named_parameters() if hasattr(x, "codes")]


@pytest.mark.parametrize(
    ("family", "options"),
    [(x, {}) for x in FAMILIES] + [("qwen3_moe", {"experts_implementation": "eager"})],
    ids=str,
)
def test_the_gradients_are_the_plain_models_and_no_decoded_copy_is_kept(family, options):
    model, kept = quantized(family, **options).eval(), []
    plain, rows = dequantize_weights(copy.deepcopy(model)), ROWS[:1, :4]
    matrices = [name for name, x in model.named_parameters() if x.ndim > 1 and x.numel() >= 4096]
    assert coded_names(model) == [name for name in matrices if "wpe" not in name]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        model(rows, labels=rows).loss.backward()
    plain(rows, labels=rows).loss.backward()
    assert_equal(*([p.grad for p in x.parameters()] for x in (model, plain)))
    assert max(x.untyped_storage().nbytes() for x in kept if type(x) is torch.Tensor) < 2 * 4096


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_saves_resumes_evaluates_and_generates(tmp_path, family):
    def make():
        settings = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "bf16": True}
        trainer = trainer_for(hf.fuse_loss(quantized(family)), tmp_path, **settings)
        trainer.optimizer_cls_and_kwargs = torch_bridge.SRAdamW, SMALLEST
        return trainer

    model = (trainer := assert_trains_and_resumes(make, tmp_path)).model
    assert coded_names(model) == coded_names(quantized(family))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4", dtype=BF16)
    assert_equal(weights_of(saved), weights_of(model))
    pair = trainer, trainer_for(saved, tmp_path)
    ours, theirs = (x.evaluate(x.train_dataset)["eval_loss"] for x in pair)
    assert ours == pytest.approx(theirs, rel=0.01)
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_equal(*(x.generate(ROWS[:2], max_new_tokens=4) for x in (model, saved)))


def trained(folder, settings=(), **options):
    trainer = trainer_for(quantized(), folder, max_grad_norm=0, **dict(settings))
    hf.configure(trainer, **SMALLEST, **options)
    trainer.train()
    return trainer


def test_stepping_in_backward_gives_the_ordinary_run(tmp_path):
    settings = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    pair = (trained(tmp_path, settings, step_in_backward=x) for x in (True, False))
    assert_equal(*(weights_of(trainer.model) for trainer in pair))


def test_a_compiled_model(tmp_path):
    compiled = trained(tmp_path, {"torch_compile_backend": "inductor"})
    assert coded_names(compiled.model) == coded_names(quantized())
    assert logged(compiled, "loss") == pytest.approx(logged(trained(tmp_path), "loss"), rel=0.01)


def test_the_recipe(tmp_path):
    names = {"transformers": transformers, "model": llama(width=64), "dataset": DATASET[:1] * 16}
    args = arguments(tmp_path, gradient_checkpointing=True)
    title = "A full fine-tuning in three bytes a parameter"
    first, *_, last = logged(run_recipe(title, args=args, **names)["trainer"], "loss")
    assert last < 0.8 * first


def test_dpo_starts_from_its_reference_and_averages_into_it(tmp_path):
    sync = {"sync_ref_model": True, "ref_model_sync_steps": 1}
    trainer = dpo(lambda cls: arguments(tmp_path, cls, max_steps=2, **sync), width=64)
    quantize_weights(trainer.model)
    hf.configure(trainer)
    trainer.train()
    first, second = logged(trainer, "rewards/chosen")
    assert first == 0 != second


def test_the_trainers_own_optimizer_refuses(tmp_path):
    with pytest.raises(ValueError, match="Only halfstep's Adam"):
        trainer_for(quantized(), tmp_path).train()


def test_adapters_train_on_frozen_quantized_weights(tmp_path):
    base = quantize_weights(llama(BF16, width=64))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    torch_bridge.cast_model(model)
    assert_trains_and_resumes(lambda: trainer_for(copy.deepcopy(model), tmp_path), tmp_path)
    assert coded_names(model)
