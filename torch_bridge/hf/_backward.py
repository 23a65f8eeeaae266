"""Keeps a Trainer's gradients small while it runs its micro-batches."""

import contextlib
from typing import Any

import torch

from torch_bridge._distributed import dtensor
from torch_bridge._in_backward import step_in_backward


def uses_ddp(trainer: Any) -> bool:
    accelerator = trainer.accelerator
    has_ranks = accelerator.multi_device or accelerator.distributed_type == "MULTI_CPU"
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    is_sharded = is_sharded or any(map(dtensor.is_sharded, trainer.model.parameters()))
    return has_ranks and accelerator.parallelism_config is None and not is_sharded


def check_can_step_in_backward(trainer: Any, max_grad_norm: float | None) -> None:
    if max_grad_norm is not None:
        raise ValueError(
            "step_in_backward=True cannot clip, since it never has all the gradients, and "
            f"max_grad_norm is {max_grad_norm}. Set max_grad_norm=0 in the training arguments, or "
            "keep clipping and pass grad_dtype='int8' in place of step_in_backward."
        )
    trained = (param for param in trainer.model.parameters() if param.requires_grad)
    if trainer.accelerator.scaler or any(param.dtype == torch.float16 for param in trained):
        raise ValueError(
            "step_in_backward=True cannot wait to see whether a float16 gradient overflows; train "
            "in bfloat16, or pass grad_dtype='int8' in place of step_in_backward"
        )
    if uses_ddp(trainer):
        raise ValueError(
            "step_in_backward=True would step before DDP has averaged the gradients; use FSDP2, or "
            "leave it out"
        )


def set_up_ranks(trainer: Any, frees_gradients: bool) -> None:
    accelerator = trainer.accelerator
    if accelerator.ddp_handler is not None:
        accelerator.ddp_handler.gradient_as_bucket_view = True
    if accelerator.is_fsdp2 and frees_gradients:
        # Until it synchronises, FSDP2 keeps every whole gradient on every rank.
        accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True


def micro_batch(
    trainer: Any, model: Any, optimizer: Any, steps_in_backward: bool
) -> contextlib.AbstractContextManager[None]:
    """The context for one call of `training_step`."""
    # A gradient becomes a view of DDP's bucket only in a pass that synchronises. Averaging the
    # first micro-batch early leaves the sum as it is.
    is_deferred = not getattr(model, "require_backward_grad_sync", True)
    if is_deferred and all(param.grad is None for param in model.parameters()):
        model.require_backward_grad_sync = True
    if not steps_in_backward:
        return contextlib.nullcontext()
    handle = optimizer._in_backward or step_in_backward(optimizer)
    return contextlib.nullcontext() if trainer.accelerator.sync_gradients else handle.accumulating()
