"""Gives a language model a `forward` that computes its loss without the logits."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_bridge._distributed import dtensor
from torch_bridge.hf._takeover import is_fusing, language_model_in, replaced, run_fused

_Model = TypeVar("_Model", bound=torch.nn.Module)


class _Forward:
    """The function that a fused model's `forward` is, taking the model first."""

    def __init__(self, model: Any) -> None:
        self._earlier = vars(model).get("forward")  # as Accelerate and TRL leave one
        self._of_class = type(model).forward
        self.__name__ = "forward"

    @property
    def __signature__(self) -> inspect.Signature:
        """The Trainer reads it, to choose columns and to pass `num_items_in_batch`."""
        return inspect.signature(self._of_class)

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._earlier or functools.partial(type(model).forward, model)
        given = dict(zip(list(self.__signature__.parameters)[1:], args, strict=False)) | kwargs
        smoothing = getattr(model, "_halfstep_smoothing", None)  # see `for_the_loss_alone`
        is_evaluation = smoothing is None and not (model.training or torch.is_grad_enabled())
        is_fused_by_trl = kwargs.get("fused_lm_head")
        if given.get("labels") is None or is_evaluation or is_fused_by_trl or is_fusing(model):
            return forward(*args, **kwargs)
        return run_fused(
            model, functools.partial(forward, *args, **kwargs), given, None, smoothing or 0.0
        )


class _BoundForward:
    """A bound method, as Accelerate expects one. A real one would not survive pickling."""

    def __init__(self, function: _Forward, model: Any) -> None:
        self.__func__, self.__self__ = function, model

    @property
    def __signature__(self) -> inspect.Signature:
        signature = self.__func__.__signature__
        return signature.replace(parameters=list(signature.parameters.values())[1:])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)


def _try_on_two_tokens(model: Any) -> None:
    """Runs the fused loss once, so that a model which it cannot serve is refused now. A model that
    cannot run yet is refused at its first batch."""
    params = list(model.parameters())
    needs_a_gpu = "flash" in str(model.config._attn_implementation) and params[0].is_cpu
    takes_ids = model.main_input_name == "input_ids"
    if needs_a_gpu or not takes_ids or any(x.is_meta or dtensor.is_sharded(x) for x in params):
        return
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.get_input_embeddings().weight.device)
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()  # so that no random number is drawn, and no statistic moves
        with torch.enable_grad(), torch.autocast(ids.device.type, enabled=_is_mixed(params)):
            run_fused(model, lambda: model.forward(input_ids=ids, labels=ids), {"labels": ids})
    finally:
        for module, training in modes.items():
            module.training = training


def _is_mixed(params: list[Tensor]) -> bool:
    """A model with weights of several precisions may run only under autocast."""
    return len({x.dtype for x in params if x.is_floating_point()}) > 1


@contextlib.contextmanager
def for_the_loss_alone(trainer: Any) -> Iterator[None]:
    """In this block the Trainer needs no logits. A fused model then makes none even in an
    evaluation, and does the label smoothing, for which the Trainer would withhold the labels."""
    fused = (x for x in trainer.model.modules() if vars(x).get("_halfstep_fuses_loss"))
    with contextlib.ExitStack() as stack:
        model = next(fused, None)
        # With smoothing the Trainer takes an encoder-decoder's mean over all micro-batches, and the
        # model would take it over one.
        is_smoothed_apart = trainer.label_smoother and model and model.config.is_encoder_decoder
        if model is not None and trainer.compute_loss_func is None and not is_smoothed_apart:
            smoothing = trainer.label_smoother.epsilon if trainer.label_smoother else 0.0
            stack.enter_context(replaced(model, "_halfstep_smoothing", smoothing))
            stack.enter_context(replaced(trainer, "label_smoother", None))
        yield


def fuse_loss(model: _Model) -> _Model:
    """Makes a Hugging Face language model, causal or an encoder-decoder, compute its loss without
    making the logits.

    Given `labels`, its output then has the same `loss` and no `logits`. Without them, or in
    `eval()` with gradients off, it is unchanged. A model whose loss would differ is refused.

    Args:
      model: from transformers, or a wrapper of one such as PEFT's. It is changed in place and
        returned.
    """
    inner = language_model_in(model)
    if not getattr(inner, "_halfstep_fuses_loss", False):
        _try_on_two_tokens(inner)
        inner.forward, inner._halfstep_fuses_loss = _BoundForward(_Forward(inner), inner), True
    return model
