"""Makes a causal language model compute its loss inside its head, where the weight is at hand.

The model's own `forward` still runs. Its head gives it a stand-in for the logits, which follows
what is then done to them. The loss is handed over only if that is what was reproduced.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge import _tensors, losses
from torch_bridge._distributed import dtensor
from torch_bridge.hf._logits import Logits, LogitShaping, refuse

_MOST_ADAPTERS = 4


def _targets(labels: Tensor, options: dict[str, Any]) -> Tensor:
    """The label that each position predicts, as transformers' `ForCausalLMLoss` has it."""
    if (shifted := options.get("shift_labels")) is not None:
        return shifted
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=options.get("ignore_index", -100))


def _tied(value: Tensor, other: Tensor) -> Tensor:
    """`value`, with a zero gradient to `other`. FSDP2 gathers a head's weight for the backward
    pass when the gradient reaches the head's output, so that must lie on the loss's path."""
    return torch.where(torch.ones((), dtype=torch.bool, device=value.device), value, other)


class _Product(NamedTuple):
    """The arguments of a linear layer that gives a value for each class."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None


def _made_up_row(classes: int, number: int, device: torch.device) -> Tensor:
    """Stands for the result of the head's product of this number, and is exact in any dtype.

    What the head makes of these rows shows whether it changes or adds them. Each product after the
    first has a column to itself, where its factor in the sum can be read.
    """
    row = torch.linspace(-9, 9, classes, device=device).sinh().bfloat16().half().float()
    row[1 : 1 + _MOST_ADAPTERS] = 0
    return row.index_fill(0, row.new_full((1,), number, dtype=torch.long), 1) if number else row


def _as_one(products: list[_Product], factors: Tensor) -> _Product:
    """A sum of products, as a LoRA makes, is one product of inputs and weights side by side."""
    tensors = [x for product in products for x in product if x is not None]
    if any(map(dtensor.is_sharded, tensors)) or not all(map(_tensors.fits_its_storage, tensors)):
        refuse("its head has several products, which are sharded apart")
    dtype, pairs = products[0].weight.dtype, list(zip(products, [1, *factors], strict=True))
    biases = [x.bias * factor for x, factor in pairs if x.bias is not None]
    return _Product(
        torch.cat([(x.input * factor).to(dtype) for x, factor in pairs], -1),
        torch.cat([x.weight.to(dtype) for x in products], -1),
        functools.reduce(torch.add, biases) if biases else None,
    )


class HeadPass(torch.overrides.TorchFunctionMode):
    """One forward pass. As a torch function mode, it takes the place of the head's products.

    Given a `temperature`, the model's loss becomes the log-probability of each position's label.
    """

    def __init__(self, model: Any, given: dict[str, Any], temperature: float | None) -> None:
        super().__init__()
        self._shaped, self._temperature = LogitShaping.announced(model), temperature
        self._targets = _targets(given["labels"], given)
        self._ignore_index = given.get("ignore_index", -100)
        self._classes = getattr(model.get_output_embeddings(), "out_features", None)
        self._has_gradients = torch.is_grad_enabled()
        self._products: list[_Product] = []
        self._losses: Any = None
        self._expected: Any = None  # the head's output
        self._tolerance = 0.0
        self.has_given_the_loss = False
        self.log_probs: Tensor | None = None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = self._linear if function is torch.nn.functional.linear else function
        return function(*args, **kwargs or {})

    def _linear(self, input: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(weight) != (self._classes or len(weight)):  # as the first half of a LoRA
            return torch.nn.functional.linear(input, weight, bias)
        if len(self._products) > _MOST_ADAPTERS or (self._products and not self._classes):
            refuse("its head has several products")
        if torch.is_grad_enabled() != self._has_gradients:
            refuse("its head has a backward pass of its own, as a quantised one does")
        if self._targets.numel() != math.prod(input.shape[:-1]):
            refuse("its head does not see one position for each label")
        if torch.is_autocast_enabled(kind := input.device.type):
            input, weight = (x.to(torch.get_autocast_dtype(kind)) for x in (input, weight))
        row = _made_up_row(len(weight), len(self._products), input.device)
        self._products.append(_Product(input, weight, bias))
        row = row.reshape(*[1] * (input.ndim - 1), -1)
        return type(input).from_local(row, input.device_mesh) if dtensor.is_sharded(input) else row

    def run_head(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            output = forward(*args, **kwargs)
        if not (products := self._products):
            refuse("its head is not a linear layer")
        row, self._products = dtensor.local(output), []
        input, weight, bias = products[0]
        self._expected = _made_up_row(len(weight), 0, row.device)
        if len(products) > 1:
            factors, self._tolerance = row.flatten()[1 : len(products)], 2**-7
            input, weight, bias = _as_one(products, factors)
            for number, factor in enumerate(factors.detach(), start=1):
                self._expected += factor * _made_up_row(len(weight), number, row.device)
        softmax, reduction = self._shaped.softmax(), "sum"
        if self._temperature is not None:
            temperature, reduction = softmax.temperature * self._temperature, "none"
            softmax = softmax._replace(temperature=temperature)
        targets = self._targets.to(input.device).reshape(input.shape[:-1])
        self._losses = losses._linear_losses(
            softmax, input, weight, bias, targets, self._ignore_index, reduction
        )
        return dtensor.with_local(output, _tied(row, self._losses.sum().to(row.dtype)))

    def after_head(self, _head: Any, _inputs: Any, output: Any) -> Logits:
        output = dtensor.whole(output)
        found = output.detach().flatten().to(self._expected)
        fits = found.shape == self._expected.shape
        if not (fits and torch.allclose(found, self._expected, self._tolerance, 0)):
            refuse("its head, or a hook on it, changes the result of its product")
        return Logits(output.flatten()[0], LogitShaping())

    def loss(self, logits: Any, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        if not isinstance(logits, Logits):
            refuse("its logits do not come from its output embeddings")
        if not logits.shaped.matches(self._shaped):
            refuse("it scales or caps its logits in a way that its configuration does not tell")
        targets = _targets(labels, options).to(self._targets)
        ignored = options.get("ignore_index", -100)
        if not torch.equal(targets, self._targets) or ignored != self._ignore_index:
            refuse("it changes its labels")
        self.has_given_the_loss = True
        total = _tied(self._losses.to(logits.device), logits.anchor)
        if self._temperature is not None:
            self.log_probs = -total.reshape(targets.shape)
            return total.sum()
        count = options.get("num_items_in_batch")
        count = (targets != ignored).sum().clamp(min=1) if count is None else count
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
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
        return tuple(x for x in output if not isinstance(x, Logits))
    return type(output)(**{name: x for name, x in output.items() if not isinstance(x, Logits)})


def run_fused(
    model: Any, forward: Callable[[], Any], given: dict[str, Any], temperature: float | None = None
) -> Any:
    """Calls `forward`, whose arguments are `given`, with the model's head and loss taken over."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    if model.loss_function is not ForCausalLMLoss:
        refuse("its loss_function is not transformers' own for causal language models")
    this, head = HeadPass(model, given, temperature), model.get_output_embeddings()
    with (
        replaced(model, "loss_function", this.loss),
        replaced(head, "forward", functools.partial(this.run_head, head.forward)),
        head.register_forward_hook(this.after_head),
    ):
        output = forward()
    if not this.has_given_the_loss:
        refuse("it does not call its loss_function")
    if this.log_probs is not None:  # the model may have added to its loss, as a router does
        output["loss"] = this.log_probs
    return _without_logits(output)


def is_fusing(model: Any) -> bool:
    return isinstance(getattr(model.loss_function, "__self__", None), HeadPass)


def causal_lm_in(model: Any) -> Any:
    """The model of transformers inside any wrappers, such as PEFT's or DDP's."""
    import transformers

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    inner: Any = next((x for x in modules if isinstance(x, transformers.PreTrainedModel)), None)
    if inner is None or inner.get_output_embeddings() is None or inner.config.is_encoder_decoder:
        raise TypeError(
            f"model must be a causal language model of transformers, got {type(model).__name__}; "
            "load it with AutoModelForCausalLM"
        )
    return inner
