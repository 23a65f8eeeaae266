"""Runs a model's own `forward` with a `HeadPass` in the place of its head and its loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_bridge.hf._head import HeadPass, Scoring
from torch_bridge.hf._logits import Logits, LogitShaping, refuse
from torch_bridge.hf._version import check_transformers


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an instance an attribute of its own inside the block."""
    attributes = owner.__dict__
    had_it, before = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had_it:
            attributes[name] = before
        else:
            del attributes[name]


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(x for x in output if not isinstance(x, Logits))
    return type(output)(**{name: x for name, x in output.items() if not isinstance(x, Logits)})


def _run_once(model: Any, forward: Callable[[], Any], this: HeadPass) -> Any:
    head = model.get_output_embeddings()
    run_head = functools.partial(this.run_head, head.forward)
    # The public `loss_function` reads this attribute, and offers no way to remove it again.
    loss = this.unshifted_loss if model.config.is_encoder_decoder else this.loss
    with replaced(model, "_loss_function", loss):
        if head._forward_hooks:  # as FSDP2's, which must see a tensor
            with replaced(head, "forward", run_head), head.register_forward_hook(this.after_head):
                return forward()
        # torch.compile cannot trace the adding of a hook.
        with replaced(head, "forward", lambda *x, **y: this.after_head(head, x, run_head(*x, **y))):
            return forward()


def run_fused(
    model: Any,
    forward: Callable[[], Any],
    given: dict[str, Any],
    scoring: Scoring | None = None,
    smoothing: float = 0.0,
) -> Any:
    """Calls `forward`, whose arguments are `given`. With `scoring` or `smoothing`, the loss leaves
    out whatever the model adds to it, as a router does."""
    from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

    if not model.config.is_encoder_decoder and model.loss_function is not ForCausalLMLoss:
        refuse("its loss_function is not transformers' own for causal language models")
    if vars(model).get("_loss_function") not in (None, ForCausalLMLoss, ForMaskedLMLoss):
        refuse("its loss_function is not transformers' own")
    for _ in range(2):  # the first pass may only show how the model scales its logits
        output = _run_once(model, forward, this := HeadPass(model, given, scoring, smoothing))
        if this.shaped is None:
            refuse("it does not call its loss_function")
        if this.shaped.matches(LogitShaping.expected(model)):
            break
        model._halfstep_logit_shaping = tuple(this.shaped)
    else:
        refuse("the scale of its logits changes from one pass to the next")
    if scoring or smoothing:
        output["loss"] = this.result
    # A wrapper with a value head may look at the logits' dtype.
    return output if scoring else _without_logits(output)


def is_fusing(model: Any) -> bool:
    return isinstance(getattr(vars(model).get("_loss_function"), "__self__", None), HeadPass)


def language_model_in(model: Any) -> Any:
    """The model of transformers inside any wrappers, such as PEFT's or DDP's."""
    import transformers

    check_transformers()
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    inner: Any = next((x for x in modules if isinstance(x, transformers.PreTrainedModel)), None)
    if inner is None or inner.get_output_embeddings() is None:
        raise TypeError(
            f"model must be a language model of transformers, got {type(model).__name__}; load it "
            "with AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        )
    return inner
