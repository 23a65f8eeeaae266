"""One gloo rank under DeepSpeed: RANK COUNT FOLDER."""

import sys
import warnings
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState

import torch_bridge
from tests.stacks.helpers import (
    DATASET,
    arguments,
    assert_equal,
    join_ranks,
    llama,
    logged,
    run_recipe,
    weights_of,
)

BF16 = torch.bfloat16


def configuration(stage, **entries):
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
    return run_recipe("DeepSpeed", config=config)["config"] | entries


def movement(config, make):
    """How far weights of 1 go in 20 steps that rounding to nearest would lose."""
    model = torch.nn.Linear(64, 256, bias=False, dtype=BF16)
    torch.nn.init.ones_(model.weight)
    engine = deepspeed.initialize(
        model=model, optimizer=make(model.parameters(), 5e-4), config=config
    )[0]
    for _ in range(20):
        engine.backward(engine(torch.ones(4, 64, dtype=BF16)).sum())
        engine.step()
    return 1 - model.weight.float().mean().item()


def check_by_hand():
    for stage in (1, 2):
        assert movement(configuration(stage), torch_bridge.SRAdam) == pytest.approx(0.01, rel=0.03)
    with pytest.raises(ValueError, match="state_dtype='int8' cannot work on DeepSpeed"):
        movement(configuration(2), lambda *x: torch_bridge.SRAdam(*x, state_dtype="int8"))
    with pytest.raises(ValueError, match="SRMuon cannot work on DeepSpeed"):
        movement(configuration(2), torch_bridge.SRMuon)
    with pytest.warns(UserWarning, match="DeepSpeed does that unless you set bf16_master_weights"):
        movement(configuration(2, bf16={"enabled": True}), torch_bridge.SRAdam)


def check_trainer(folder):
    def make(config):
        AcceleratorState._reset_state(reset_partial_state=True)
        config |= {"gradient_clipping": "auto"}
        args = arguments(
            folder, use_cpu=False, bf16=True, deepspeed=config, ddp_backend="gloo", weight_decay=0.1
        )
        return transformers.Trainer(llama(BF16), args, train_dataset=DATASET[:8] * 8)

    for stage in (1, 2):
        torch_bridge.hf.configure(whole := make(configuration(stage)))
        whole.train()
        assert logged(whole, "loss")[-1] < logged(whole, "loss")[0]
        states = whole.optimizer.optimizer.optimizer.state.values()
        assert {state["exp_avg"].dtype for state in states} == {BF16}
        torch_bridge.hf.configure(resumed := make(configuration(stage)))
        resumed.train(str(folder / "checkpoint-2"))
        assert_equal(weights_of(resumed.model), weights_of(whole.model))
    for config, options, message in [
        (configuration(2, bf16={"enabled": True}), {}, "bf16_master_weights_and_grads"),
        (configuration(2, optimizer={"type": "AdamW", "params": {}}), {}, "remove 'optimizer'"),
        (configuration(2), {"state_dtype": "int8"}, "flat partitions"),
    ]:
        with pytest.raises(ValueError, match=message):
            torch_bridge.hf.configure(make(config), **options)


if __name__ == "__main__":
    rank, count, folder = sys.argv[1:]
    warnings.filterwarnings("error", "halfstep")
    join_ranks(rank, count, folder)
    # DeepSpeed would compile its own transport, and the Trainer allows it only on a GPU.
    with (
        mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
    ):
        check_by_hand()
        check_trainer(Path(folder))
    dist.barrier()
    dist.destroy_process_group()
