"""Makes a causal language model compute its loss inside its head, where the weight is at hand.

The model's own `forward` still runs. Its head gives it a stand-in for the logits, which follows
what is then done to them. The loss is handed over only if that is what was reproduced.
"""

import contextlib
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from jax_opt._for_torch import Softmax
from torch_bridge import losses
from torch_bridge._distributed import dtensor

_Model = TypeVar("_Model", bound=torch.nn.Module)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"fuse_loss cannot reproduce this model's loss, as {reason}. Leave fuse_loss out, or call "
        "losses.linear_cross_entropy in a forward of your own."
    )


class _Shape(NamedTuple):
    """x -> outer * tanh(inner * x), or outer * x if there is no `inner`."""

    outer: float = 1.0
    inner: float | None = None

    @classmethod
    def announced(cls, model: Any) -> "_Shape":
        """The scale and cap that the model's configuration names. The loss has to be computed
        before the model's code shows what it really does."""
        config = model.config.get_text_config()
        scale = getattr(config, "logit_scale", None) or 1.0
        scale /= getattr(config, "logits_scaling", None) or 1.0
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(scale) if cap is None else cls(cap, scale / cap)

    def softmax(self) -> Softmax:
        if self.inner is None:
            return Softmax(temperature=1 / self.outer)
        return Softmax(softcap=1 / self.inner, temperature=1 / (self.outer * self.inner))

    def matches(self, other: "_Shape") -> bool:
        return all(math.isclose(a or 0, b or 0) for a, b in zip(self, other, strict=True))


class _Logits:
    """Stands for the logits. It refuses all but scaling, one tanh, and a change of dtype."""

    def __init__(self, anchor: Tensor, shaped: _Shape) -> None:
        self.anchor, self.shaped = anchor, shaped
        self.device, self.dtype = anchor.device, anchor.dtype

    def __mul__(self, factor: Any) -> "_Logits":
        if not isinstance(factor, numbers.Real):
            _refuse("it multiplies its logits by a tensor")
        return _Logits(self.anchor, self.shaped._replace(outer=self.shaped.outer * float(factor)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "_Logits":
        return self * (1 / divisor)

    def tanh(self) -> "_Logits":
        if self.shaped.inner is not None:
            _refuse("it caps its logits twice")
        return _Logits(self.anchor, _Shape(inner=self.shaped.outer))

    def to(self, *args: Any, **kwargs: Any) -> "_Logits":
        return self

    float = contiguous = to

    def _other_use(self, *_: Any) -> NoReturn:
        _refuse("it indexes its logits or adds to them")

    __getitem__ = __setitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __pow__ = _other_use

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(f"it uses logits.{name}")

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.tanh:
            _refuse(f"it passes its logits to {function.__name__}")
        return args[0].tanh()


def _targets(labels: Tensor, options: dict[str, Any]) -> Tensor:
    """The label that each position predicts, as transformers' `ForCausalLMLoss` has it."""
    if (shifted := options.get("shift_labels")) is not None:
        return shifted
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=options.get("ignore_index", -100))


def _tied(value: Tensor, other: Tensor) -> Tensor:
    """`value`, with a zero gradient to `other`. FSDP2 gathers a head's weight for the backward
    pass when the gradient reaches the head's output, so that must lie on the loss's path."""
    return torch.where(torch.ones((), dtype=torch.bool, device=value.device), value, other)


class _Pass(torch.overrides.TorchFunctionMode):
    """One forward pass. As a mode, it takes the place of the head's matrix product."""

    def __init__(self, shaped: _Shape, labels: Tensor, options: dict[str, Any]) -> None:
        super().__init__()
        self._shaped, self._targets = shaped, _targets(labels, options)
        self._ignore_index = options.get("ignore_index", -100)
        self._has_gradients = torch.is_grad_enabled()
        self._total: Any = None
        self._sample: Any = None
        self.has_given_the_loss = False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = self._linear if function is torch.nn.functional.linear else function
        return function(*args, **kwargs or {})

    def _linear(self, input: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._total is not None:
            _refuse("its head has several products, as with a LoRA on it")
        if torch.is_grad_enabled() != self._has_gradients:
            _refuse("its head has a backward pass of its own, as a quantised one does")
        if self._targets.numel() != math.prod(input.shape[:-1]):
            _refuse("its head does not see one position for each label")
        if torch.is_autocast_enabled(kind := input.device.type):
            input, weight = (x.to(torch.get_autocast_dtype(kind)) for x in (input, weight))
        targets = self._targets.to(input.device).reshape(input.shape[:-1])
        self._total = losses._linear_losses(
            self._shaped.softmax(), input, weight, bias, targets, self._ignore_index, "sum"
        )
        # One row of made-up logits, exact in any dtype, shows whether the head changes its output.
        row = torch.linspace(-9, 9, len(weight), device=input.device).sinh().bfloat16().half()
        self._sample = row.float().reshape(*[1] * (input.ndim - 1), -1)
        output = _tied(self._sample, self._total.float())
        return (
            type(input).from_local(output, input.device_mesh)
            if dtensor.is_sharded(input)
            else output
        )

    def run_head(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def after_head(self, _head: Any, _inputs: Any, output: Any) -> _Logits:
        if self._total is None:
            _refuse("its head is not a linear layer")
        output = dtensor.whole(output)
        if not torch.equal(output.to(self._sample), self._sample):
            _refuse("its head, or a hook on it, changes the result of its product")
        return _Logits(output.flatten()[0], _Shape())

    def loss(self, logits: Any, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        if not isinstance(logits, _Logits):
            _refuse("its logits do not come from its output embeddings")
        if not logits.shaped.matches(self._shaped):
            _refuse("it scales or caps its logits in a way that its configuration does not tell")
        targets = _targets(labels, options).to(self._targets)
        ignored = options.get("ignore_index", -100)
        if not torch.equal(targets, self._targets) or ignored != self._ignore_index:
            _refuse("it changes its labels")
        count = options.get("num_items_in_batch")
        count = (targets != ignored).sum().clamp(min=1) if count is None else count
        self.has_given_the_loss = True
        total = _tied(self._total.to(logits.device), logits.anchor)
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Leaves the instance with the attributes that it had, whichever one a property sets."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    changed = [key for key, x in vars(owner).items() if x is value]
    try:
        yield
    finally:
        for key in changed:
            del vars(owner)[key]
        vars(owner).update({key: before[key] for key in changed if key in before})


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(x for x in output if not isinstance(x, _Logits))
    return type(output)(**{name: x for name, x in output.items() if not isinstance(x, _Logits)})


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
        is_evaluation = not (model.training or torch.is_grad_enabled())  # metrics need logits
        is_fused_by_trl = kwargs.get("fused_lm_head")
        if given.get("labels") is None or is_evaluation or is_fused_by_trl:
            return forward(*args, **kwargs)
        return _fused(model, functools.partial(forward, *args, **kwargs), given)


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


def _fused(model: Any, forward: Callable[[], Any], given: dict[str, Any]) -> Any:
    from transformers.loss.loss_utils import ForCausalLMLoss

    if model.loss_function is not ForCausalLMLoss:
        _refuse("its loss_function is not transformers' own for causal language models")
    this, head = (
        _Pass(_Shape.announced(model), given["labels"], given),
        model.get_output_embeddings(),
    )
    with (
        _replaced(model, "loss_function", this.loss),
        _replaced(head, "forward", functools.partial(this.run_head, head.forward)),
        head.register_forward_hook(this.after_head),
    ):
        output = forward()
    if not this.has_given_the_loss:
        _refuse("it does not call its loss_function")
    return _without_logits(output)


def _try_on_two_tokens(model: Any) -> None:
    """Runs the fused loss once, so that a model which it cannot serve is refused now. A model that
    cannot run yet is refused at its first batch."""
    params = list(model.parameters())
    needs_a_gpu = "flash" in str(model.config._attn_implementation) and params[0].is_cpu
    if needs_a_gpu or any(x.is_meta or dtensor.is_sharded(x) for x in params):
        return
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.get_input_embeddings().weight.device)
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()  # so that no random number is drawn, and no statistic moves
        with torch.enable_grad(), torch.autocast(ids.device.type, enabled=_is_mixed(params)):
            _fused(model, lambda: model.forward(input_ids=ids, labels=ids), {"labels": ids})
    finally:
        for module, training in modes.items():
            module.training = training


def _is_mixed(params: list[Tensor]) -> bool:
    """A model with weights of several precisions may run only under autocast."""
    return len({x.dtype for x in params if x.is_floating_point()}) > 1


def fuse_loss(model: _Model) -> _Model:
    """Makes a Hugging Face causal language model compute its loss without making the logits.

    Given `labels`, its output then has the same `loss` and no `logits`. Without them, or in
    `eval()` with gradients off, it is unchanged. A model whose loss would differ is refused.

    Args:
      model: from transformers, or a wrapper of one such as PEFT's. It is changed in place and
        returned.
    """
    import transformers

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    inner: Any = next((x for x in modules if isinstance(x, transformers.PreTrainedModel)), None)
    if inner is None or inner.get_output_embeddings() is None or inner.config.is_encoder_decoder:
        raise TypeError(
            f"model must be a causal language model of transformers, got {type(model).__name__}; "
            "load it with AutoModelForCausalLM"
        )
    if not getattr(inner, "_halfstep_fuses_loss", False):
        _try_on_two_tokens(inner)
        inner.forward, inner._halfstep_fuses_loss = _BoundForward(_Forward(inner), inner), True
    return model
