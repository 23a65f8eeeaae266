"""The manual's recipes for preferences and rewards, against TRL's own losses."""

import functools

import pytest
import torch

from tests.stacks.helpers import ROWS, arguments, run_recipe
from tests.stacks.trl_trainers import dpo, grpo


def assert_same_loss(model, ours, theirs):
    got, wanted = ([x, *torch.autograd.grad(x, model.parameters())] for x in (ours, theirs))
    assert wanted[-1].any()
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-6)


def test_dpo(tmp_path):
    trainer = dpo(functools.partial(arguments, tmp_path, beta=0.3, bf16=False), None)
    trainer.model.model.norm.weight.data *= 3  # so that it differs from the reference
    inputs = next(iter(trainer.get_train_dataloader()))
    keys = {"ids": "input_ids", "attention_mask": "attention_mask", "mask": "completion_mask"}
    batch = {name: inputs[key] for name, key in keys.items()}
    models = {"model": trainer.model, "reference_model": trainer.ref_model}
    ours = run_recipe("DPO", beta=0.3, **batch, **models)["loss"]
    assert_same_loss(trainer.model, ours, trainer.compute_loss(trainer.model, inputs))


@pytest.mark.parametrize("width", [1, 7], ids=["GRPO", "PPO"])
def test_the_clipped_objective(tmp_path, width):
    options = {"loss_type": "bnpo", "temperature": 0.7, "bf16": False}
    trainer = grpo(functools.partial(arguments, tmp_path, **options), None)
    trainer.current_gradient_accumulation_steps = 1
    ids, attention_mask = ROWS[:4], (torch.arange(8) < torch.tensor([[8], [6], [5], [8]])).long()
    old, advantages = -2.8 + 0.3 * torch.randn(4, 7), torch.randn(4, width)
    names = {"old_log_probs": old, "advantages": advantages, "temperature": 0.7, "ids": ids}
    masks = {"attention_mask": attention_mask, "mask": attention_mask * (torch.arange(8) >= 3)}
    ours = run_recipe("PPO and GRPO", model=trainer.model, **names, **masks)
    inputs = {
        "prompt_ids": ids[:, :3],
        "prompt_mask": attention_mask[:, :3],
        "completion_ids": ids[:, 3:],
        "completion_mask": attention_mask[:, 3:],
        "advantages": advantages[:, -5:],
        "old_per_token_logps": old[:, -5:],
    }
    assert_same_loss(trainer.model, ours["loss"], trainer.compute_loss(trainer.model, inputs))


def test_a_reward_model():
    chosen_ids = torch.tensor([[5, 6, 7, 0, 0], [5, 6, 7, 8, 9]])
    rejected_ids = torch.tensor([[5, 6, 8, 9, 0], [5, 4, 0, 0, 0]])
    chosen, rejected = torch.randn(2, 2, 5)
    ids = {"chosen_ids": chosen_ids, "rejected_ids": rejected_ids, "pad_id": 0}
    loss = run_recipe("A reward model", chosen=chosen, rejected=rejected, **ids)["loss"]
    each = -torch.nn.functional.logsigmoid(chosen - rejected)
    torch.testing.assert_close(loss, (each[0, 2:4].mean() + each[1, 1:].mean()) / 2)
