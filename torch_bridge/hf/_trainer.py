"""Gives a `transformers.Trainer` one of halfstep's optimizers."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from jax_opt._for_torch import arguments
from torch_bridge import _in_backward
from torch_bridge._any_optimizer import is_wrapped, with_stochastic_rounding
from torch_bridge._cast import accept_wide_inputs
from torch_bridge._foreign_steps import check_range
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._optimizer.groups import deferring_state
from torch_bridge._optimizer.wrappers import unwrapped
from torch_bridge.hf import _backward, _deepspeed, _reference, _resume
from torch_bridge.hf._choice import Choice
from torch_bridge.hf._fused_loss import for_the_loss_alone
from torch_bridge.hf._version import check_transformers

# GradScaler's own 2**16 overflows a float16 model's first several steps.
_FIRST_LOSS_SCALE = 2.0**10


def _trained(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


@contextlib.contextmanager
def _frozen(model: torch.nn.Module, names: set[str]) -> Iterator[None]:
    """Freezes some parameters inside the block. They are given by name, since the block may replace
    them."""

    def set_trained(flag: bool) -> None:
        for name, param in model.named_parameters():
            # Activation checkpointing puts a wrapper of this name around layers.
            if name.replace("_checkpoint_wrapped_module.", "") in names or name in names:
                param.requires_grad_(flag)

    set_trained(False)
    try:
        yield
    finally:
        set_trained(True)


def _ours(optimizer: Any) -> HalfstepOptimizer | None:
    return inner if isinstance(inner := unwrapped(optimizer), HalfstepOptimizer) else None


def _training_step(trainer: Any, in_backward: bool, model: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer, context = unwrapped(trainer.optimizer), None
    if _ours(optimizer) or is_wrapped(optimizer):
        context = _backward.micro_batch(trainer, model, optimizer, in_backward)
    with context or contextlib.nullcontext(), for_the_loss_alone(trainer):
        return type(trainer).training_step(trainer, model, *args, **kwargs)


def _prediction_step(
    trainer: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
) -> Any:
    with for_the_loss_alone(trainer) if prediction_loss_only else contextlib.nullcontext():
        return type(trainer).prediction_step(
            trainer, model, inputs, prediction_loss_only, *args, **kwargs
        )


def _create_optimizer(trainer: Any, choice: Choice, *args: Any, **kwargs: Any) -> Any:
    """The Trainer's own method makes the groups."""
    accelerator = trainer.accelerator
    trainer.optimizer_cls_and_kwargs = choice.optimizer_cls, choice.settings(trainer)
    _reference.cast_like_the_model(trainer)  # in case the model was cast after `configure`
    _reference.round_averages(trainer)
    dtypes = {param.dtype for param in _trained(trainer.model).values()}
    if torch.float16 in dtypes and accelerator.scaler is None:
        accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, _FIRST_LOSS_SCALE)
    # Under FSDP2 the Trainer builds the optimizer before it shards the model.
    deferral = deferring_state() if accelerator.is_fsdp2 else contextlib.nullcontext()
    with deferral, choice.sorting(trainer):
        result = type(trainer).create_optimizer(trainer, *args, **kwargs)
    if not issubclass(choice.optimizer_cls, HalfstepOptimizer) and isinstance(
        trainer.optimizer, choice.optimizer_cls
    ):
        with_stochastic_rounding(trainer.optimizer)
    elif _ours(trainer.optimizer) is None:
        raise TypeError(
            f"{type(trainer).__name__}.create_optimizer made an optimizer of its own; have it "
            "build the one in self.optimizer_cls_and_kwargs"
        )
    elif not accelerator.is_fsdp2:
        fit = functools.partial(_resume.fit_the_scheduler, trainer)
        unwrapped(trainer.optimizer).register_load_state_dict_post_hook(fit)
    else:
        # Its checkpoints have names anyway, and one that lacks a key of a group cannot be loaded.
        for group in trainer.optimizer.param_groups:
            group.pop("param_names", None)
    return result


def _clip_in_the_step(
    trainer: Any, choice: Choice, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    """Returns the norm for the Trainer to log, and leaves the gradients as they are."""
    accelerator, optimizer = trainer.accelerator, _ours(trainer.optimizer)
    is_trainers = max_norm in (trainer.args.max_grad_norm, math.inf) and norm_type == 2
    if optimizer and optimizer._in_backward and is_trainers:
        max_norm = choice.max_grad_norm(trainer.args) or math.inf
    if (
        optimizer is None
        or optimizer._in_backward
        or not is_trainers
        or trainer.is_deepspeed_enabled
    ):
        return type(accelerator).clip_grad_norm_(accelerator, parameters, max_norm, norm_type)
    for group in optimizer.param_groups:  # a checkpoint may have brought another limit
        group["max_grad_norm"] = choice.max_grad_norm(trainer.args)
    scaler = accelerator.scaler
    return optimizer._gradient_norm(1.0 if scaler is None else scaler.get_scale())


def _prepare(accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    """Accelerate's `prepare`, but 16-bit weights stay so. For FSDP2 with mixed precision it would
    widen every weight that is not frozen."""
    with contextlib.ExitStack() as stack:
        for model in objects if accelerator.is_fsdp2 else ():
            if isinstance(model, torch.nn.Module):
                narrow = {name for name, param in _trained(model).items() if param.itemsize == 2}
                stack.enter_context(_frozen(model, narrow))
        if any(each and each.defaults.get("offload") for each in map(_ours, objects)):
            # Accelerate would send the moments to the GPU.
            kwargs.setdefault("device_placement", [False if _ours(x) else None for x in objects])
        prepared = type(accelerator).prepare(accelerator, *objects, **kwargs)
    for optimizer in filter(None, map(_ours, objects)):
        optimizer._follow_swaps()
    return prepared


def _check(trainer: Any, choice: Choice, step_in_backward: bool) -> None:
    if "weight_decay" in choice.given(trainer.args) and not choice.is_trainers_own:
        raise TypeError(
            "the Trainer's groups would override weight_decay; set it in the training arguments"
        )
    if trainer.optimizer is not None:
        raise ValueError(
            "trainer already has an optimizer; leave out its `optimizers` argument, and call "
            "configure before train"
        )
    if trainer.is_deepspeed_enabled:
        _deepspeed.check(trainer, choice.optimizer_cls, choice.settings(trainer), step_in_backward)
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        raise ValueError("FSDP1 hides each weight's shape; set fsdp_config={'version': 2}")
    # Any fault in the options shows now, and not once the data has been loaded.
    group = {"params": [torch.zeros(1, 1)], "weight_decay": trainer.args.weight_decay}
    with choice.sorting(trainer):
        optimizer = choice.optimizer_cls([group], **choice.settings(trainer))
    if not isinstance(optimizer, HalfstepOptimizer):
        check_range(choice.optimizer_cls, trainer.model.parameters())
        with_stochastic_rounding(optimizer)
    arguments.check_flag("step_in_backward", step_in_backward)
    if step_in_backward:
        _backward.check_can_step_in_backward(trainer, choice.max_grad_norm(trainer.args))
        _in_backward.step_in_backward(optimizer).remove()


def configure(
    trainer: Any,
    optimizer_cls: type[torch.optim.Optimizer] | None = None,
    *,
    step_in_backward: bool = False,
    **options: Any,
) -> None:
    """Makes a `transformers.Trainer`, or one of TRL's, train with `optimizer_cls`.

    The rate, betas, eps, decay groups, clipping and `optim_args` come from the training arguments,
    and an `optim` with 8 or 4 bits gives int8 state. The logged `grad_norm` is that of the unscaled
    gradients before clipping. float16 weights get a loss scale, and a step that overflows pauses
    the schedule. Under FSDP2 the weights stay in 16 bits. Under DDP the gradients are held
    only in its buckets, and the ranks share the work of Muon and PSGD. A reference model is cast as
    the model is, and `sync_ref_model` rounds it stochastically.

    `SRMuon` is given the hidden matrices, with updates of AdamW's size so that `learning_rate`
    keeps its meaning, and steps the rest as AdamW. It and `PSGDKron` treat each expert alone.

    Args:
      trainer: one that has not started to train, and has been given no optimizer.
      optimizer_cls: one of halfstep's, or any other of torch, which gets
        `with_stochastic_rounding`. By default the counterpart of `optim`, usually `SRAdamW`, or
        else the Trainer's own optimizer for it.
      step_in_backward: whether to step each parameter during the last micro-batch's backward pass,
        and free its gradient. It cannot clip, so it needs `max_grad_norm=0`.
      **options: the optimizer's further arguments, such as `grad_dtype="int8"`. They override the
      training arguments.
    """
    if not (hasattr(trainer, "create_optimizer") and hasattr(trainer, "accelerator")):
        raise TypeError(f"trainer must be a transformers.Trainer, got {type(trainer).__name__}")
    check_transformers()
    _check(trainer, choice := Choice.of(trainer, optimizer_cls, options), step_in_backward)
    if all(param.itemsize > 2 for param in _trained(trainer.model).values()):
        warnings.warn(
            "halfstep saves no memory here, as no trained parameter has 16 bits (bf16=True does "
            "not cast them). Call torch_bridge.cast_model(trainer.model).",
            stacklevel=2,
        )
    accept_wide_inputs(trainer.model)
    _reference.cast_like_the_model(trainer)
    if issubclass(choice.optimizer_cls, HalfstepOptimizer) and not step_in_backward:
        # With gradients on several meshes the Trainer would clip by itself, before the step does.
        trainer._has_mixed_mesh_grads = lambda model: False
    accelerator = trainer.accelerator
    trainer.optimizer_cls_and_kwargs = choice.optimizer_cls, choice.settings(trainer)
    trainer._load_from_checkpoint = functools.partial(_resume.load_from_checkpoint, trainer)
    trainer.prediction_step = functools.partial(_prediction_step, trainer)
    trainer.training_step = functools.partial(_training_step, trainer, step_in_backward)
    _backward.set_up_ranks(
        trainer, step_in_backward or bool(choice.given(trainer.args).get("grad_dtype"))
    )
    trainer.create_optimizer = functools.partial(_create_optimizer, trainer, choice)
    accelerator.clip_grad_norm_ = functools.partial(_clip_in_the_step, trainer, choice)
    accelerator.prepare = functools.partial(_prepare, accelerator)
