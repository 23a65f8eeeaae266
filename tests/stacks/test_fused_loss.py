"""`hf.fuse_loss` on tiny models of each family, against their own losses."""

import copy
import functools
import inspect
import pickle

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator

import torch_bridge
from bench._memory import torch_peak_bytes
from tests.stacks.helpers import DATASET, ROWS, arguments, llama, logged, run_recipe, weights_of
from tests.stacks.trl_trainers import sft
from torch_bridge import hf
from torch_bridge.hf import fuse_loss

IDS = ROWS[:3]
LABELS = IDS.masked_fill(IDS % 5 == 0, -100)
EXPERTS = {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "mistral": {},
    "mixtral": EXPERTS,
    "gemma": {},
    "gemma2": {"final_logit_softcapping": 1.5},
    "gemma3_text": {"final_logit_softcapping": 2.0},
    "phi": {},
    "phi3": {},
    "gpt2": {},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 3.0},
}


def tiny(family, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 600}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    settings = {**sizes, **heads, **ids, "initializer_range": 0.3, **options}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model


def loss_and_grads(model, **options):
    torch.manual_seed(1)
    output = model(input_ids=IDS, **{"labels": LABELS, **options})
    trained = [p for p in model.parameters() if p.requires_grad]
    return output, [output.loss, *torch.autograd.grad(output.loss, trained, allow_unused=True)]


def assert_fused_like(fused, plain, **options):
    (output, got), (_, wanted) = (loss_and_grads(model, **options) for model in (fused, plain))
    assert output.logits is None
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradients_are_the_models_own(family):
    plain, model = (tiny(family, **FAMILIES[family]) for _ in range(2))
    before = torch.get_rng_state()
    assert fuse_loss(model) is model
    assert torch.equal(torch.get_rng_state(), before)
    assert_fused_like(model, plain)
    assert_fused_like(model.eval(), plain.eval(), num_items_in_batch=torch.tensor(100))
    assert_fused_like(model, plain, shift_labels=IDS.flip(1), ignore_index=3)
    torch.testing.assert_close(model(IDS).logits, plain(IDS).logits, rtol=0, atol=0)
    assert torch.equal(*(x.generate(IDS, max_new_tokens=3) for x in (model, plain)))


def encoder_decoder(family):
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in each.items()}
    if family == "t5gemma":
        half = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
        half |= {"vocab_size": 600, "final_logit_softcapping": 0.5}
        config = transformers.T5GemmaConfig(encoder=half, decoder=half, vocab_size=600)
        return transformers.AutoModelForSeq2SeqLM.from_config(config)
    sizes = {
        "t5": {"d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
        "bart": sizes,
        "whisper": {**sizes, "num_mel_bins": 4, "max_source_positions": 5},
    }[family]
    config = transformers.AutoConfig.for_model(family, vocab_size=600, d_model=16, **ids, **sizes)
    kind = "SpeechSeq2Seq" if family == "whisper" else "Seq2SeqLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    if family == "bart":
        model.final_logits_bias.normal_()
    return model


@pytest.mark.parametrize("family", ["t5", "bart", "whisper", "t5gemma"])
def test_an_encoder_decoder(family, tmp_path):
    sound = {"input_features": torch.randn(3, 4, 10)}
    inputs = {**(sound if family == "whisper" else {"input_ids": IDS[:, :5]}), "labels": LABELS}
    rows = [{name: x[i] for name, x in inputs.items()} for i in range(3)] * 8

    def run(model):
        torch.manual_seed(1)
        output = model(**inputs)
        trained = [p for p in model.parameters() if p.requires_grad]
        found = [output.loss, *torch.autograd.grad(output.loss, trained)]
        args = arguments(tmp_path, gradient_accumulation_steps=2, save_strategy="no", max_steps=2)
        hf.configure(trainer := transformers.Trainer(model, args, train_dataset=rows))
        trainer.train()
        return output.logits, [found, logged(trainer, "loss")]

    with pytest.warns(UserWarning, match="saves no memory"):
        (logits, got), (_, wanted) = map(
            run, (fuse_loss(encoder_decoder(family)), encoder_decoder(family))
        )
    assert logits is None
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


def test_it_takes_a_fraction_of_the_memory():
    ids = torch.randint(32000, (4, 512))
    plain, fused = tiny("llama", vocab_size=32000), fuse_loss(tiny("llama", vocab_size=32000))
    peaks = [
        torch_peak_bytes(lambda x=x: x(ids, labels=ids).loss.backward()) for x in (plain, fused)
    ]
    assert peaks[1] < peaks[0] / 6


def test_tuples_autocast_checkpointing_and_overflow():
    plain, fused = tiny("phi"), fuse_loss(tiny("phi"))
    fused.gradient_checkpointing_enable()
    assert_fused_like(fused, plain)
    options = {"labels": LABELS, "return_dict": False, "use_cache": False}
    with torch.autocast("cpu", torch.bfloat16):
        (loss,) = fused(IDS, **options)
        assert loss.item() == pytest.approx(plain(IDS, **options)[0].item(), rel=2e-3)
    fused.lm_head.weight.data[0] = torch.inf
    assert fused(IDS, labels=LABELS).loss.isnan()


def test_copies_and_saved_models(tmp_path):
    plain, fused = tiny("gemma2"), fuse_loss(fuse_loss(tiny("gemma2")))
    assert inspect.signature(fused.forward) == inspect.signature(plain.forward)
    fused.save_pretrained(tmp_path)
    assert_fused_like(fused, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    twins = copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))
    fused.model.norm.weight.data += 1
    for twin in twins:
        assert_fused_like(twin, plain)


def test_accelerate_wraps_and_unwraps_it():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    for model in (accelerator.prepare(fuse_loss(llama())), fuse_loss(accelerator.prepare(llama()))):
        output = model(IDS, labels=LABELS)
        assert output.logits is None
        assert output.loss.item() == pytest.approx(
            llama()(IDS, labels=LABELS).loss.item(), rel=1e-2
        )
    model = accelerator.prepare(fuse_loss(llama()))
    assert_fused_like(accelerator.unwrap_model(model, keep_fp32_wrapper=False), llama())


def with_a_lora_on_the_head(model):
    config = peft.LoraConfig(target_modules=["lm_head"], lora_alpha=3, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    "make",
    [lambda: tiny("llama"), lambda: tiny("gemma2"), lambda: with_a_lora_on_the_head(tiny("llama"))],
    ids=["llama", "capped", "lora"],
)
def test_it_compiles_as_one_graph(make):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model := fuse_loss(make()), backend=backend, fullgraph=True)
    for each in (compiled, compiled, model, compiled):
        assert_fused_like(each, make())
    assert len(graphs) == 1
    assert model(IDS).logits is not None


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.LoraConfig(modules_to_save=["lm_head"], init_lora_weights=False),
        peft.LoraConfig(target_modules=["lm_head"], lora_alpha=3, init_lora_weights=False),
        peft.AdaLoraConfig(target_modules=["lm_head"], total_step=9, init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_peft_before_or_after(config):
    def adapted(model):
        return peft.get_peft_model(model, copy.deepcopy(config))

    plain = adapted(tiny("llama"))
    assert_fused_like(fuse_loss(adapted(tiny("llama"))), plain)
    assert_fused_like(adapted(fuse_loss(tiny("llama"))), plain)


def with_dora_on_the_head(model):
    config = peft.LoraConfig(target_modules=["lm_head"], use_dora=True, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def with_a_hook(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.clamp(max=30))
    return model


def with_ia3_on_the_head(model):
    config = peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[])
    return peft.get_peft_model(model, config)


def with_vera_on_the_head(model):
    return peft.get_peft_model(model, peft.VeraConfig(target_modules=["lm_head"], r=4))


def with_a_hook_that_adds_a_new_bias(model):
    model.requires_grad_(False).steering = torch.nn.Parameter(torch.zeros(600))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.add_(model.steering))
    return model


def with_another_loss(model):
    model.loss_function = lambda logits, **_: logits.mean()
    return model


def with_a_cap_that_it_ignores(model):
    model.config.final_logit_softcapping = 30.0
    return model


def test_the_scale_is_the_one_that_the_model_applies():
    assert_fused_like(with_a_cap_that_it_ignores(fuse_loss(tiny("llama"))), tiny("llama"))
    mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}
    plain, fused = (tiny("falcon_h1", lm_head_multiplier=0.3, **mamba) for _ in range(2))
    assert_fused_like(fuse_loss(fused), plain)
    plain.model.lm_head_multiplier = fused.model.lm_head_multiplier = 2.0
    assert_fused_like(fused, plain)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_dora_on_the_head, "its head"),
        (with_a_hook, "changes the result"),
        (with_ia3_on_the_head, "applies a trained parameter"),
        (with_vera_on_the_head, "applies a trained parameter"),
        (with_a_hook_that_adds_a_new_bias, "applies a trained parameter"),
        (with_another_loss, "its loss_function is not"),
    ],
)
def test_another_head_is_refused_before_or_after(change, reason):
    model = change(tiny("llama"))
    with pytest.raises(ValueError, match=reason):
        fuse_loss(model)
    assert model.training
    assert model(input_ids=IDS, labels=LABELS).logits.shape == (*IDS.shape, 600)
    model = change(fuse_loss(tiny("llama")))
    with pytest.raises(ValueError, match=reason):
        model(input_ids=IDS, labels=LABELS)
    assert model(input_ids=IDS).logits.shape == (*IDS.shape, 600)


def test_an_adapter_whose_small_factor_differs_by_class_is_refused_without_gradients():
    model = with_vera_on_the_head(tiny("llama"))
    with torch.no_grad():
        model.lm_head.vera_lambda_b["default"].uniform_(-1e-3, 1e-3)
        with pytest.raises(ValueError, match="changes the result"):
            torch_bridge.hf.token_log_probs(model, IDS)


def test_other_uses_of_the_logits_and_other_models_are_refused():
    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.loss += output.logits.logsumexp(-1).square().mean()
            return output

    with pytest.raises(ValueError, match=r"uses logits\.logsumexp"):
        fuse_loss(Penalised(llama().config))
    for other in (llama().model, torch.nn.Linear(2, 2), "gpt2"):
        with pytest.raises(TypeError, match="must be a language model"):
            fuse_loss(other)


def test_a_trainer_that_accumulates_16_batches_and_computes_metrics(tmp_path):
    data = [
        {**row, "labels": row["labels"].masked_fill(row["labels"] < 6, -100)} for row in DATASET
    ]
    options = {"gradient_accumulation_steps": 16, "max_steps": 2, "optim": "sgd"}
    args = functools.partial(arguments, tmp_path, **options)
    (plain := transformers.Trainer(llama(), args(), train_dataset=data)).train()
    names = {"transformers": transformers, "model": llama(), "args": args(), "dataset": data}
    fused = run_recipe("The loss without the logits", **names)["trainer"]
    for name in ("loss", "grad_norm"):
        assert logged(fused, name) == pytest.approx(logged(plain, name), rel=1e-4)
    torch.testing.assert_close(weights_of(fused.model), weights_of(plain.model))
    fused.compute_metrics = lambda outputs: {"classes": outputs.predictions.shape[-1]}
    assert fused.evaluate(data)["eval_classes"] == 16


@pytest.mark.parametrize("is_fused_first", [True, False])
def test_sft_trainer(tmp_path, monkeypatch, is_fused_first):
    (plain := sft(functools.partial(arguments, tmp_path))).train()
    if is_fused_first:
        monkeypatch.setattr("tests.stacks.trl_trainers.llama", lambda x: fuse_loss(llama(x)))
    fuse_loss((fused := sft(functools.partial(arguments, tmp_path))).model)
    fused.train()
    assert logged(fused, "loss") == pytest.approx(logged(plain, "loss"), rel=1e-3)
    assert fused.model(IDS, labels=LABELS).logits is None


def test_with_the_other_one_line_changes(tmp_path):
    model = fuse_loss(llama(torch.bfloat16))
    trainer = transformers.Trainer(model, arguments(tmp_path, max_steps=20), train_dataset=DATASET)
    torch_bridge.hf.configure(trainer)
    trainer.train()
    assert logged(trainer, "loss")[-1] < logged(trainer, "loss")[0]


@pytest.mark.filterwarnings("ignore:halfstep saves no memory")
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_configure_saves_the_logits_with_smoothing_and_in_an_evaluation(tmp_path, smoothing):
    def run(model):
        args = arguments(tmp_path, label_smoothing_factor=smoothing, gradient_accumulation_steps=2)
        torch_bridge.hf.configure(
            trainer := transformers.Trainer(model, args, train_dataset=DATASET)
        )
        made = []
        model.register_forward_hook(lambda _, __, output: made.append(output.logits is not None))
        trainer.train()
        losses = [*logged(trainer, "loss"), trainer.evaluate(DATASET)["eval_loss"]]
        has_made_any, predicted = any(made), trainer.predict(DATASET)
        assert predicted.predictions.shape[-1] == 16
        return [*losses, predicted.metrics["test_loss"]], has_made_any

    (expected, _), (losses, has_made_logits) = run(llama()), run(fuse_loss(llama()))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert not has_made_logits
