"""One gloo rank: RANK COUNT FOLDER PART."""

import contextlib
import gc
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.parallelism_config import ParallelismConfig
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

import torch_bridge
from tests.stacks.helpers import (
    DATASET,
    ROWS,
    arguments,
    assert_equal,
    join_ranks,
    llama,
    logged,
    run_recipe,
    weights_of,
)
from tests.stacks.models import MODELS, dataset_for
from tests.stacks.test_log_probs import WithValueHead
from torch_bridge._distributed import dtensor
from torch_bridge._routes.packing import is_quantized
from torch_bridge._state import layout

BF16 = torch.bfloat16


def check_torch(folder):
    def averaged(shard):
        torch.manual_seed(0)
        average, model = (shard(torch.nn.Linear(64, 7, dtype=BF16)) for _ in range(2))
        update = torch_bridge.get_ema_multi_avg_fn(0.99)
        for count in range(3):
            update(*([p.detach() for p in each.parameters()] for each in (average, model)), count)
        return weights_of(average)

    assert_equal(averaged(fully_shard), averaged(lambda model: model))


def with_fsdp2(accelerator, **options):
    """Accelerate chooses FSDP only where there is a GPU, though it runs on a CPU."""
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **options
    )
    if accelerator.mixed_precision != "no":
        plugin.set_mixed_precision(accelerator.mixed_precision)
    return accelerator


def fresh_accelerator(mixed_precision="no", **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    return with_fsdp2(Accelerator(cpu=True, mixed_precision=mixed_precision), **options)


def check_accelerate(folder):
    def loss(model, rows):
        return model(rows, labels=rows).loss

    def train(accelerator, model, optimizer):
        for batch in batches:
            accelerator.backward(loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model)

    batches = ROWS.view(2, -1, 4, 8)[dist.get_rank(), :2]
    for form in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        accelerator = fresh_accelerator(state_dict_type=form)
        names = run_recipe(
            "Accelerate", accelerator=accelerator, model=llama(), batches=batches, loss=loss
        )
        accelerator.save_state(folder / form)
        expected = train(accelerator, names["model"], names["optimizer"])

        accelerator, model = fresh_accelerator(state_dict_type=form), llama(BF16)
        optimizer = torch_bridge.SRAdamW(model.parameters())
        whole = [weakref.ref(state["exp_avg"]) for state in optimizer.state.values()]
        model, optimizer = accelerator.prepare(model, optimizer)
        gc.collect()
        assert not any(ref() is not None for ref in whole)
        accelerator.load_state(folder / form)
        assert_equal(train(accelerator, model, optimizer), expected)

    accelerator, model = fresh_accelerator("bf16"), llama(BF16)
    prepared = accelerator.prepare(model, torch_bridge.SRAdamW(model.parameters()))
    with pytest.warns(UserWarning, match="mixed_precision='no'"):
        train(accelerator, *prepared)


def check_trainer(folder):
    def run(shards, resume=None):
        AcceleratorState._reset_state(reset_partial_state=True)
        args = arguments(folder / str(shards), bf16=True, ddp_backend="gloo")
        trainer = transformers.Trainer(llama(BF16), args, train_dataset=DATASET)
        if shards:
            with_fsdp2(trainer.accelerator)
            trainer.is_fsdp_enabled = True
        torch_bridge.hf.configure(trainer)
        spy = mock.patch.object(layout, "zeros", wraps=layout.zeros)
        with spy if shards else contextlib.nullcontext() as zeros:
            trainer.train(resume and str(folder / str(shards) / resume))
        if shards:  # the moments were never whole
            assert {type(call.args[1]).__name__ for call in zeros.mock_calls} == {"DTensor"}
        assert {p.dtype for p in trainer.model.parameters() if p.requires_grad} == {BF16}
        return trainer

    norms = []
    for shards in (False, True):
        whole = run(shards)
        norms.append(logged(whole, "grad_norm"))
        assert_equal(weights_of(run(shards, "checkpoint-2").model), weights_of(whole.model))
    assert norms[1] == pytest.approx(norms[0], rel=0.02)

    AcceleratorState._reset_state(reset_partial_state=True)
    args = arguments(folder / "kron", ddp_backend="gloo", save_strategy="no")
    trainer = transformers.Trainer(llama(BF16), args, train_dataset=DATASET)
    torch_bridge.hf.configure(trainer, torch_bridge.PSGDKron)
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        trainer.train()
    assert {call.args[1] for call in broadcast.mock_calls} == {0, 1}  # each rank sent directions
    replicas = [None, None]
    dist.all_gather_object(replicas, weights_of(trainer.model))
    assert_equal(*replicas)


def check_quantized(folder):
    def run(shards, resume=None):
        AcceleratorState._reset_state(reset_partial_state=True)
        args = arguments(own := folder / f"quantized-{shards}", bf16=True, ddp_backend="gloo")
        model = torch_bridge.quantize_weights(llama(BF16, width=64))
        trainer = transformers.Trainer(model, args, train_dataset=DATASET)
        if shards:
            with_fsdp2(trainer.accelerator, **shards)
            trainer.is_fsdp_enabled = True
        torch_bridge.hf.configure(trainer, state_dtype="int8", factored=True)
        trainer.train(resume and str(own / resume))
        assert sum(map(is_quantized, trainer.model.parameters())) == 12
        return weights_of(trainer.model), logged(trainer, "loss")

    losses = []
    forms = {"state_dict_type": "FULL_STATE_DICT"}, {"cpu_ram_efficient_loading": True}
    for shards in None, *forms:
        weights, loss = run(shards)
        losses.append(loss)
        assert_equal(run(shards, "checkpoint-2")[0], weights)
    assert losses[1] == losses[2] == pytest.approx(losses[0], rel=0.02)


def check_muon(folder):
    def run(name, shards, resume=None):
        AcceleratorState._reset_state(reset_partial_state=True)
        args = arguments(own := folder / f"{name}-{shards}", ddp_backend="gloo")
        model = torch_bridge.cast_model(MODELS[name]())
        trainer = transformers.Trainer(model, args, train_dataset=dataset_for(name))
        if shards:
            # By default Accelerate would shard a ViT's patch embedding twice.
            layers = ["ViTLayer"] if name == "vit" else None
            with_fsdp2(trainer.accelerator, transformer_cls_names_to_wrap=layers)
            trainer.is_fsdp_enabled = True
        torch_bridge.hf.configure(trainer, torch_bridge.SRMuon)
        trainer.train(resume and str(own / resume))
        return weights_of(trainer.model), logged(trainer, "loss")

    for name in MODELS:
        losses = []
        for shards in (False, True):
            weights, loss = run(name, shards)
            losses.append(loss)
            assert_equal(run(name, shards, "checkpoint-2")[0], weights)
            dist.all_gather_object(replicas := [None, None], weights)
            assert_equal(*replicas)
        assert losses[1] == pytest.approx(losses[0], rel=0.02)


def check_long_sums(folder):
    """The Trainer leaves FSDP2 and DDP unsynchronised until the last micro-batch."""

    class Constant(torch.nn.Linear):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(torch.ones(64, dtype=BF16)).sum()}

    count = 512
    for shards in (False, True):
        AcceleratorState._reset_state(reset_partial_state=True)
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": count}
        args = arguments(folder, ddp_backend="gloo", max_steps=1, save_strategy="no", **sizes)
        model = Constant(64, 64, bias=False, dtype=BF16)
        trainer = transformers.Trainer(model, args, train_dataset=DATASET[:1] * 2 * count)
        if shards:
            with_fsdp2(trainer.accelerator).state.fsdp_plugin.auto_wrap_policy = None
            trainer.is_fsdp_enabled = True
        torch_bridge.hf.configure(trainer)
        trainer.train()
        assert logged(trainer, "grad_norm") == pytest.approx([64], rel=0.01)


def check_small_gradients(folder):
    def run(shards, look, **options):
        """`look` is called with the model after each micro-batch."""
        AcceleratorState._reset_state(reset_partial_state=True)
        settings = {"gradient_accumulation_steps": 3, "max_grad_norm": 0, "save_strategy": "no"}
        args = arguments(folder, ddp_backend="gloo", max_steps=2, **settings)
        trainer = transformers.Trainer(llama(BF16, width=64), args, train_dataset=DATASET)
        if shards:
            with_fsdp2(trainer.accelerator)
            trainer.is_fsdp_enabled = True
        torch_bridge.hf.configure(trainer, state_dtype="int8", grad_dtype="int8", **options)
        callback = transformers.TrainerCallback()
        callback.on_substep_end = lambda *_, **__: look(trainer.model)
        trainer.add_callback(callback)
        trainer.train()
        return weights_of(trainer.model)

    def lie_in_buckets(model):
        assert all(p.grad.untyped_storage().nbytes() > p.nbytes for p in model.parameters())

    def are_packed(model):
        assert dtensor.local(model.model.layers[0].mlp.up_proj.weight.grad).packed

    run(False, lie_in_buckets)
    with pytest.raises(ValueError, match="use FSDP2"):
        run(False, None, step_in_backward=True)
    assert_equal(*(run(True, are_packed, factored=True, step_in_backward=x) for x in (False, True)))

    check_a_model_that_came_sharded(folder)
    accelerator, model = fresh_accelerator(), llama(BF16, width=64)
    optimizer = torch_bridge.SRAdamW(model.parameters(), grad_dtype="int8")
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.backward(model(ROWS[:4], labels=ROWS[:4]).loss)
    are_packed(model)


def check_a_model_that_came_sharded(folder):
    def trainer(sizes, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        llama(BF16).save_pretrained(folder / "model")
        dist.barrier()
        how = {"distributed_config": DistributedConfig(**sizes)}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", **how)
        args = arguments(folder, ddp_backend="gloo", max_steps=2, save_strategy="no", **settings)
        return transformers.Trainer(model, args, train_dataset=DATASET)

    ends = []
    for early in (False, True):
        run = trainer({"fsdp_size": 2}, max_grad_norm=0)
        torch_bridge.hf.configure(run, step_in_backward=early)
        run.train()
        ends.append(weights_of(run.model))
    assert_equal(*ends)

    # Accelerate allows tensor parallelism only where there is a GPU, though it runs on a CPU.
    with mock.patch.object(ParallelismConfig, "_validate_accelerator"):
        torch_bridge.hf.configure(run := trainer({"tp_size": 2}, max_grad_norm=0.01))
    with mock.patch.object(torch.nn.utils, "clip_grads_with_norm_") as clip:
        run.train()
    clip.assert_not_called()
    norm = float(run.optimizer.optimizer.grad_norm)
    assert norm == pytest.approx(logged(run, "grad_norm")[-1], rel=1e-3)


def check_a_value_head_under_ddp():
    plain, rows = llama(), ROWS[:8]
    torch_bridge.hf.token_log_probs(plain, rows).mean().backward()
    model = DistributedDataParallel(WithValueHead(llama()), find_unused_parameters=True)
    own = rows.chunk(2)[dist.get_rank()]
    for _ in range(2):
        scored = torch_bridge.hf.token_log_probs(model, own, attention_mask=torch.ones_like(own))
        (scored.mean() / 2).backward()
    torch.testing.assert_close(model.module.model.lm_head.weight.grad, plain.lm_head.weight.grad)


def check_fused_loss(folder):
    """The head with the root, as a unit that frees its weight, with the norm, and by classes."""
    check_a_value_head_under_ddp()
    mesh, rows = init_device_mesh("cpu", (2,)), ROWS[:8]
    own = rows.chunk(2)[dist.get_rank()]

    def sharded(model, *units):
        for unit in (*model.model.layers, *units, model):
            fully_shard(unit, mesh=mesh)
        return model

    def by_classes(model):
        return parallelize_module(
            model, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate())}
        )

    for tied, wrap, batch in [
        (True, DistributedDataParallel, own),
        (True, sharded, own),
        (False, lambda model: sharded(model, model.lm_head), own),
        (False, lambda model: sharded(model, [model.model.norm, model.lm_head]), own),
        (False, by_classes, rows),
    ]:
        (plain := llama(tied=tied))(rows, labels=rows).loss.backward()
        fuse = torch_bridge.hf.fuse_loss
        for model in (fuse(wrap(llama(tied=tied))), wrap(fuse(llama(tied=tied)))):
            for _ in range(2):
                output = model(batch, labels=batch)
                assert output.logits is None
                (output.loss / 2).backward()
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(dtensor.whole(ours.grad), theirs.grad)
        scored = torch_bridge.hf.token_log_probs(model := wrap(llama(tied=tied)), batch)
        (-scored.mean()).backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(dtensor.whole(ours.grad), theirs.grad)


if __name__ == "__main__":
    rank, count, folder, part = sys.argv[1:]
    join_ranks(rank, count, folder)
    globals()[f"check_{part}"](Path(folder))
    dist.barrier()
    dist.destroy_process_group()
