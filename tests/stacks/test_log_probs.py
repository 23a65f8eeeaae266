"""`hf.token_log_probs`, against the log-softmax of the model's own logits."""

import copy

import peft
import pytest
import torch
from accelerate import Accelerator

from bench._memory import torch_peak_bytes
from tests.stacks.test_fused_loss import FAMILIES, IDS, tiny
from torch_bridge import cast_model
from torch_bridge.hf import fuse_loss, token_log_probs

ATTENDED = (torch.arange(8) < torch.tensor([[8], [6], [7]])).long()
MASK = ATTENDED * (torch.arange(8) >= 3)


def from_the_logits(model):
    logits = model(input_ids=IDS, attention_mask=ATTENDED).logits[:, -8:-1].float() / 0.7
    return logits.log_softmax(-1).gather(-1, IDS[:, 1:, None])[..., 0] * MASK[:, 1:]


def without_them(model):
    return token_log_probs(model, IDS, mask=MASK, temperature=0.7, attention_mask=ATTENDED)


def assert_the_models_own(model):
    def values_and_grads(score):
        torch.manual_seed(1)
        trained, values = [p for p in model.parameters() if p.requires_grad], score(model)
        weighted = (values * torch.arange(7)).sum()
        return [values, *torch.autograd.grad(weighted, trained, allow_unused=True)]

    got, wanted = values_and_grads(without_them), values_and_grads(from_the_logits)
    assert wanted[-1].any()
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    assert_the_models_own(tiny(family, **FAMILIES[family]))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.LoraConfig(target_modules=["lm_head"], lora_dropout=0.1, init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_adapters(config):
    assert_the_models_own(peft.get_peft_model(tiny("llama"), copy.deepcopy(config)))


def test_a_fused_model_and_one_without_gradients_stay_as_they_were():
    assert_the_models_own(model := fuse_loss(tiny("gemma2", **FAMILIES["gemma2"])))
    with torch.no_grad():
        torch.testing.assert_close(without_them(model.eval()), from_the_logits(model))
    assert model.train()(IDS, labels=IDS).logits is None


def test_in_16_bits_with_a_float32_adapter_under_accelerate():
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(cast_model(tiny("llama")), config)
    for each in (
        model,
        Accelerator(cpu=True, mixed_precision="bf16").prepare(copy.deepcopy(model)),
    ):
        torch.testing.assert_close(without_them(each), from_the_logits(each), rtol=0.01, atol=0.05)


def test_it_makes_no_logits():
    model, ids = tiny("llama", vocab_size=32000), torch.randint(32000, (4, 512))
    peak = torch_peak_bytes(lambda: token_log_probs(model, ids).sum().backward())
    assert peak < ids.numel() * 32000 * 4 / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": MASK[:, 1:]}, "the shape of input_ids"),
        ({"temperature": 0}, "temperature must lie in"),
        ({"labels": IDS}, "leave labels out"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        token_log_probs(tiny("llama"), IDS, **options)
