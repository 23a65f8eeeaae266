"""`hf.token_log_probs`, against the log-softmax of the model's own logits."""

import copy

import peft
import pytest
import torch
from accelerate import Accelerator

from bench._memory import torch_peak_bytes
from tests.stacks.helpers import run_recipe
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


def test_entropy_a_temperature_for_each_row_and_embeddings():
    model, temperatures = tiny("gemma2", **FAMILIES["gemma2"]), torch.tensor([0.5, 1.0, 2.0])

    def with_grads(log_probs, entropies):
        total = (log_probs + 3 * entropies).sum()
        return log_probs, entropies, torch.autograd.grad(total, list(model.parameters()))

    def embedded():
        return {"inputs_embeds": 2 * model.get_input_embeddings()(IDS), "attention_mask": ATTENDED}

    options = {"mask": MASK, "temperature": temperatures, "entropy": True}
    got = with_grads(*token_log_probs(model, IDS, **options, **embedded()))
    logits = model(**embedded()).logits[:, :-1] / temperatures[:, None, None]
    policy = torch.distributions.Categorical(logits=logits)
    wanted = with_grads(policy.log_prob(IDS[:, 1:]) * MASK[:, 1:], policy.entropy() * MASK[:, 1:])
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_row_that_is_padded_on_the_left_scores_as_it_does_unpadded(family):
    model, pads = tiny(family).eval(), [3, 0, 5]
    attended = (torch.arange(8) >= torch.tensor(pads)[:, None]).long()
    padded = token_log_probs(model, IDS * attended, attention_mask=attended, entropy=True)
    for row, count in enumerate(pads):
        alone = token_log_probs(model, IDS[row : row + 1, count:], entropy=True)
        expected = [torch.nn.functional.pad(x[0], (count, 0)) for x in alone]
        torch.testing.assert_close([x[row] for x in padded], expected, rtol=1e-4, atol=1e-4)


def test_every_input_by_token_moves_with_its_row():
    model, types = tiny("gpt2").eval(), IDS.flip(1)
    inputs = {"attention_mask": (torch.arange(8) >= 3).expand(3, 8), "token_type_ids": types}
    alone = token_log_probs(model, IDS[:, 3:], token_type_ids=types[:, 3:])
    torch.testing.assert_close(token_log_probs(model, IDS, **inputs)[:, 3:], alone)


def test_a_masked_row_may_have_a_temperature_of_zero():
    model, temperature = tiny("llama"), torch.tensor([0, 1, 2.0])
    mask = (temperature > 0)[:, None].expand(3, 8)
    token_log_probs(model, IDS, mask=mask, temperature=temperature).sum().backward()
    assert model.lm_head.weight.grad.isfinite().all()


class WithValueHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.value = model, torch.nn.Linear(32, 1)

    def forward(self, input_ids, attention_mask):
        output = self.model(input_ids, attention_mask=attention_mask, output_hidden_states=True)
        return output.logits.float(), output.loss, self.value(output.hidden_states[-1])


def test_a_wrapper_with_a_value_head_that_returns_a_tuple():
    model = tiny("llama")
    scores = without_them(WithValueHead(model)), from_the_logits(model)
    got, wanted = ([x, torch.autograd.grad(x.sum(), list(model.parameters()))] for x in scores)
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=2e-4)


def test_the_recipe_for_distillation():
    student, teacher = tiny("llama"), tiny("qwen2", hidden_size=48).eval()
    names = {"student": student, "teacher": teacher, "ids": IDS, "attention_mask": ATTENDED}
    ours = run_recipe("Distillation", **names)["loss"]
    mine, theirs = (
        (x(IDS, attention_mask=ATTENDED).logits / 2).log_softmax(-1) for x in (student, teacher)
    )
    plain = torch.kl_div(mine, theirs.detach(), 0, log_target=True).sum(-1)[ATTENDED == 1].mean()
    got, wanted = (
        [x, torch.autograd.grad(x, list(student.parameters()))] for x in (ours, 4 * plain)
    )
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5)


def test_it_makes_no_logits():
    model, ids = tiny("llama", vocab_size=32000), torch.randint(32000, (4, 512))
    peak = torch_peak_bytes(lambda: token_log_probs(model, ids).sum().backward())
    assert peak < ids.numel() * 32000 * 4 / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": MASK[:, 1:]}, "the shape of input_ids"),
        ({"temperature": 0}, "temperature must lie in"),
        ({"temperature": torch.ones(8)}, "one for each of the 3 rows"),
        ({"inputs_embeds": torch.ones(3, 9, 32)}, "an id for each of its"),
        ({"labels": IDS}, "leave labels out"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        token_log_probs(tiny("llama"), IDS, **options)


def test_that_recipe_refuses_a_head_with_a_bias():
    student, teacher = tiny("llama"), tiny("llama")
    teacher.lm_head.bias = torch.nn.Parameter(torch.randn(teacher.lm_head.out_features))
    with pytest.raises(AssertionError, match="not close"):
        run_recipe(
            "Distillation", student=student, teacher=teacher, ids=IDS, attention_mask=ATTENDED
        )
