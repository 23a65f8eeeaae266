"""The reference model of TRL's trainers, which must stay comparable with the trained one."""

import functools
from typing import Any

import torch

from torch_bridge._cast import cast_model
from torch_bridge._coded.weight import QuantizedWeight
from torch_bridge._rounding_mode import NARROW, stochastic_rounding
from torch_bridge._routes.packing import is_quantized


def _dtypes(model: torch.nn.Module) -> set[torch.dtype]:
    return {param.dtype for param in model.parameters() if param.dtype in NARROW}


@torch.no_grad()
def _round_like(model: torch.nn.Module, reference: torch.nn.Module) -> None:
    """Quantizing has moved the model's weights. The reference's take the same values, but stay
    plain so that they can be averaged."""
    theirs = dict(reference.named_parameters())
    for name, param in model.named_parameters():
        other = theirs.get(name)
        if is_quantized(param) and type(other) is torch.nn.Parameter and other.shape == param.shape:
            other.copy_(QuantizedWeight.nearest_to(other))


def cast_like_the_model(trainer: Any) -> None:
    """TRL loads both in float32 from a name. With one cast, they would differ at the start."""
    reference, dtypes = getattr(trainer, "ref_model", None), _dtypes(trainer.model)
    if isinstance(reference, torch.nn.Module) and len(dtypes) == 1 and not _dtypes(reference):
        cast_model(trainer.accelerator.unwrap_model(reference), dtypes.pop())
    if isinstance(reference, torch.nn.Module):
        _round_like(trainer.model, reference)


def _rounding(on_step_end: Any, args: Any, state: Any, *more: Any, **kwargs: Any) -> Any:
    with stochastic_rounding(state.global_step):
        return on_step_end(args, state, *more, **kwargs)


def round_averages(trainer: Any) -> None:
    """`sync_ref_model` keeps the reference as a running average, which stalls in 16 bits."""
    for callback in trainer.callback_handler.callbacks:
        if hasattr(callback, "sync_target_model") and "on_step_end" not in vars(callback):
            callback.on_step_end = functools.partial(_rounding, callback.on_step_end)
