"""Muon and PSGD on transformers' models, from one line."""

from unittest import mock

import peft
import pytest
import torch
import transformers

import torch_bridge
from tests.stacks.helpers import arguments, llama, weights_of
from tests.stacks.models import MODELS, dataset_for
from tests.stacks.test_trainer import assert_trains_and_resumes
from torch_bridge import SRMuon, hf

# The ends of the names of the parameters that Muon takes.
HIDDEN = {
    "llama": ("_proj.weight",),
    "gpt2": ("c_attn.weight", "c_proj.weight", "c_fc.weight"),
    "qwen3_moe": ("_proj.weight", "gate_up_proj", "down_proj"),
    "vit": ("_proj.weight", "fc1.weight", "fc2.weight"),
}


def trainer_for(name, model, folder, **options):
    return transformers.Trainer(
        model, arguments(folder, **options), train_dataset=dataset_for(name)
    )


def names_of_muon(model, optimizer):
    groups = (x for x in optimizer.param_groups if x.get("use_muon", True))
    taken = {param for group in groups for param in group["params"]}
    return {name for name, param in model.named_parameters() if param in taken}


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_in_the_trainer_and_resumes(name, tmp_path):
    def make():
        return trainer_for(
            name, torch_bridge.cast_model(MODELS[name]()), tmp_path, weight_decay=0.1
        )

    trainer = assert_trains_and_resumes(make, tmp_path, SRMuon)
    model, optimizer = trainer.model, trainer.optimizer
    names = {param: key for key, param in model.named_parameters()}
    assert names_of_muon(model, optimizer) == {
        x for x in names.values() if x.endswith(HIDDEN[name])
    }
    decayed = {names[p] for x in optimizer.param_groups if x["weight_decay"] for p in x["params"]}
    assert decayed == set(trainer.get_decay_parameter_names(model)) & set(names.values())


@pytest.mark.filterwarnings("ignore:halfstep saves no memory")
@pytest.mark.parametrize("name", MODELS)
def test_its_updates_are_those_of_torchs_muon_and_adamw(name, tmp_path):
    trainer = trainer_for(
        name,
        model := MODELS[name](),
        tmp_path,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        adam_beta2=0.9,
    )
    hf.configure(trainer, SRMuon)
    before, twins = weights_of(model), weights_of(model)
    is_hidden = [key.endswith(HIDDEN[name]) for key, _ in model.named_parameters()]

    def parts(tensors, hidden):
        chosen = [x for x, flag in zip(tensors, is_hidden, strict=True) if flag == hidden]
        return [y for x in chosen for y in (x.unbind() if hidden and x.ndim == 3 else [x])]

    theirs = {
        True: torch.optim.Muon(parts(twins, True), 3e-3, 0, adjust_lr_fn="match_rms_adamw"),
        False: torch.optim.AdamW(parts(twins, False), 3e-3, (0.9, 0.9), weight_decay=0),
    }

    def step_the_twins(*_, **__):
        for hidden, optimizer in theirs.items():
            grads = parts([param.grad.clone() for param in model.parameters()], hidden)
            for twin, grad in zip(optimizer.param_groups[0]["params"], grads, strict=True):
                twin.grad = grad
            with mock.patch.object(
                torch.Tensor, "bfloat16", torch.Tensor.clone
            ):  # to iterate in float32
                optimizer.step()

    trainer.add_callback(callback := transformers.TrainerCallback())
    callback.on_pre_optimizer_step = step_the_twins
    trainer.train()
    for old, twin, new, hidden in zip(before, twins, weights_of(model), is_hidden, strict=True):
        assert (new - twin).norm() <= (1e-3 if hidden else 1e-4) * (twin - old).norm()


def test_gpt2s_transposed_layers_get_the_scale_of_ordinary_ones():
    model = MODELS["gpt2"]()
    weight = model.transformer.h[0].mlp.c_fc.weight
    ordinary = torch.nn.Parameter(weight.detach().T.clone())
    weight.grad = torch.randn_like(weight)
    ordinary.grad = weight.grad.T.clone()
    SRMuon(model, 0.1).step()
    SRMuon([ordinary], 0.1).step()
    torch.testing.assert_close(weight, ordinary.T)


def test_lora_gives_muon_the_adapters_and_nothing_frozen():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    optimizer = SRMuon(model := peft.get_peft_model(llama(tied=False), config))
    trained = {name for name, param in model.named_parameters() if param.requires_grad}
    adapters = {name for name in trained if "lora_" in name}
    assert names_of_muon(model, optimizer) & trained == adapters < trained
    assert len(optimizer.state) == len(trained)


def meta_model(family, **sizes):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("family", "ending", "settings"),
    [
        ("phimoe", "router.weight", {"use_muon": False}),
        ("llama4_text", "router.weight", {"use_muon": False}),
        ("llama4_text", "experts.gate_up_proj", {"stacked": True, "transposed": True}),
        ("llama4_text", "experts.down_proj", {"stacked": True, "transposed": True}),
        ("mixtral", "experts.gate_up_proj", {"stacked": True, "transposed": None}),
        ("qwen2_moe", "shared_expert_gate.weight", {"use_muon": False}),
        ("mamba", "conv1d.weight", {"use_muon": False}),
    ],
)
def test_routers_experts_and_depthwise_kernels(family, ending, settings):
    groups = SRMuon(meta_model(family)).param_groups
    (group,) = (x for x in groups if any(name.endswith(ending) for name in x["param_names"]))
    assert {key: group.get(key) for key in settings} == settings


def test_lora_on_experts_steps_each_expert_alone():
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(MODELS["qwen3_moe"](), config)
    (layer,) = (x for x in model.modules() if hasattr(x, "lora_A"))
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight

    def by_expert(a, b):
        return [*a.reshape(4, 2, -1), *b.reshape(len(b), 2, 4).permute(2, 0, 1)]

    a.grad, b.grad = torch.randn_like(a), torch.randn_like(b)
    twins = [torch.nn.Parameter(x.detach().clone()) for x in by_expert(a, b)]
    for twin, grad in zip(twins, by_expert(a.grad, b.grad), strict=True):
        twin.grad = grad.clone()
    SRMuon(model, 0.1).step()
    SRMuon(twins, 0.1).step()
    torch.testing.assert_close(by_expert(a, b), twins)


@pytest.mark.parametrize("saves_more_groups", [False, True])
def test_the_trainer_resumes_a_checkpoint_of_other_roles(tmp_path, saves_more_groups):
    runs = [trainer_for("gpt2", torch_bridge.cast_model(MODELS["gpt2"]()), tmp_path) for _ in "ab"]
    hf.configure(runs[saves_more_groups], SRMuon)
    hf.configure(runs[not saves_more_groups], SRMuon, overrides={"*c_attn.weight": {"split": 3}})
    runs[0].train()
    runs[1].train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(*(weights_of(x.model) for x in runs), rtol=0, atol=0)


def test_overrides_in_the_trainer(tmp_path):
    trainer = trainer_for("gpt2", torch_bridge.cast_model(MODELS["gpt2"]()), tmp_path)
    hf.configure(trainer, SRMuon, overrides={"*c_attn.weight": {"split": 3}})
    trainer.train()
    split = [x["param_names"] for x in trainer.optimizer.param_groups if x.get("split")]
    assert split == [["transformer.h.0.attn.c_attn.weight"]]


@pytest.mark.parametrize(("options", "expected"), [({}, [3, 3]), ({"stacked": False}, [])])
def test_psgd_is_told_of_the_experts(tmp_path, options, expected):
    trainer = trainer_for("qwen3_moe", torch_bridge.cast_model(MODELS["qwen3_moe"]()), tmp_path)
    hf.configure(trainer, torch_bridge.PSGDKron, **options)
    groups = trainer.create_optimizer().param_groups
    assert [p.ndim for x in groups if x["stacked"] for p in x["params"]] == expected
