"""Has a causal language model compute its loss inside its head, where the weight is at hand.

The model's own `forward` still runs. Its head gives it a stand-in for the logits, which follows
what is then done to them. The loss is handed over only if that is what was reproduced.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torch_bridge import _tensors, losses
from torch_bridge._distributed import dtensor
from torch_bridge.hf._logits import Logits, LogitShaping, refuse, require

_MOST_ADAPTERS = 4
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
# A scale that starts at 1, or a bias that starts at 0, changes no value and so passes the other
# checks. It would get no gradient, and never move.
_TRAINS_MORE = "its head, or a hook on it, applies a trained parameter to the result of its product"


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
    first has a column to itself, where its factor in the sum can be read. Its other columns are
    large, so that even a small factor shows if it differs between classes.
    """
    row = torch.linspace(-9, 9, classes, device=device).sinh().bfloat16().half().float()
    row[1 : 1 + _MOST_ADAPTERS] = 0
    if not number:
        return row
    return (2048 * row.sign()).index_fill(0, row.new_full((1,), number, dtype=torch.long), 1)


def _reaches_a_leaf(node: Node | None, around: Node | None) -> bool:
    """Whether a gradient that enters `node` gets to a trained tensor without passing `around`."""
    if node is None or node is around:
        return False
    following = [each for each, _ in node.next_functions]
    return not following or any(_reaches_a_leaf(each, around) for each in following)


def _as_one(products: list[_Product], factors: Tensor) -> _Product:
    """A sum of products, as a LoRA makes, is one product of inputs and weights side by side."""
    tensors = [x for product in products for x in product if x is not None]
    is_freed = not torch.compiler.is_compiling() and not all(
        map(_tensors.fits_its_storage, tensors)
    )
    if any(map(dtensor.is_sharded, tensors)) or is_freed:
        refuse("its head has several products, which are sharded apart")
    dtype, pairs = products[0].weight.dtype, list(zip(products, [1, *factors], strict=True))
    biases = [x.bias * factor for x, factor in pairs if x.bias is not None]
    return _Product(
        torch.cat([(x.input * factor).to(dtype) for x, factor in pairs], -1),
        torch.cat([x.weight.to(dtype) for x in products], -1),
        functools.reduce(torch.add, biases) if biases else None,
    )


class Scoring(NamedTuple):
    """Asks for each position's log-probability in place of a loss."""

    temperature: float | Tensor  # or one for each row
    entropy: bool


class HeadPass(torch.overrides.TorchFunctionMode):
    """One forward pass. As a torch function mode, it takes the place of the head's products."""

    def __init__(
        self, model: Any, given: dict[str, Any], scoring: Scoring | None, smoothing: float
    ) -> None:
        super().__init__()
        self._shaped, self._scoring = LogitShaping.expected(model), scoring
        self._smoothing = smoothing
        # A decoder's inputs have already been shifted.
        is_shifted = model.config.is_encoder_decoder
        self._targets = given["labels"] if is_shifted else _targets(given["labels"], given)
        self._is_masked_lm = getattr(model, "loss_type", None) == "ForMaskedLM"
        self._later_bias = getattr(model, "final_logits_bias", None)  # BART's
        self._ignore_index = given.get("ignore_index", -100)
        self._classes = getattr(model.get_output_embeddings(), "out_features", None)
        self._has_gradients = torch.is_grad_enabled()
        self._products: list[_Product] = []
        self._losses: Any = None
        self._expected: Any = None  # the head's output
        self._tolerance = 0.0
        self._is_compiled = False  # if so, there is no graph of autograd to look at
        self._node: Node | None = None  # of the head's output, before any hook
        self.classes = 0
        self.shaped: LogitShaping | None = None  # as the model has, once it asks for its loss
        self.result: Tensor | None = None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear:
            return self._linear(*args, **kwargs or {})
        is_matmul = function in _MATMULS and not kwargs
        if is_matmul and args[1].ndim == 2 and args[1].shape[1] == self._classes:  # as in AdaLoRA
            return self._linear(args[0], args[1].T)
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
        if row.requires_grad:
            refuse(_TRAINS_MORE)
        input, weight, bias = products[0]
        self._expected = _made_up_row(len(weight), 0, row.device)
        if len(products) > 1:
            factors, self._tolerance = row.flatten()[1 : len(products)], 2**-7
            input, weight, bias = _as_one(products, factors)
            for number, factor in enumerate(factors, start=1):
                self._expected += factor * _made_up_row(len(weight), number, row.device)
        softmax, reduction = self._shaped.softmax()._replace(smoothing=self._smoothing), "sum"
        if self._later_bias is not None:
            later = self._later_bias.flatten().to(input.device)
            bias = later if bias is None else bias + later
        targets = self._targets.to(input.device).reshape(input.shape[:-1])
        self.classes, temperatures = len(weight), None
        if self._scoring:
            given, reduction = self._scoring.temperature, "none"
            softmax = softmax._replace(with_entropy=self._scoring.entropy)
            if isinstance(given, Tensor):
                temperatures = given.to(input.device).reshape(-1, 1).expand(targets.shape)
            else:
                softmax = softmax._replace(temperature=softmax.temperature * given)
        self._losses = losses._linear_losses(
            softmax, input, weight, bias, targets, self._ignore_index, reduction, temperatures
        )
        row = _tied(row, self._losses.sum().to(row.dtype))
        self._is_compiled = torch.compiler.is_compiling()
        self._node = None if self._is_compiled else row.grad_fn
        return dtensor.with_local(output, row)

    def after_head(self, _head: Any, _inputs: Any, output: Any) -> Logits:
        output = dtensor.whole(output)
        is_compiled = self._is_compiled or torch.compiler.is_compiling()
        if not is_compiled and _reaches_a_leaf(output.grad_fn, around=self._node):
            refuse(_TRAINS_MORE)
        found = output.detach().flatten().to(self._expected)
        fits = found.shape == self._expected.shape
        require(
            fits and torch.isclose(found, self._expected, self._tolerance, 0).all(),
            "its head, or a hook on it, changes the result of its product",
        )
        return Logits(output.flatten()[0], LogitShaping(), self, self._later_bias)

    def cross_entropy(self, logits: Logits, labels: Tensor, **options: Any) -> Tensor:
        """Takes the place of torch's, which encoder-decoders call themselves."""
        is_usual = options.get("weight") is None and options.get("reduction", "mean") == "mean"
        if not is_usual or options.get("label_smoothing") or labels.ndim != 1:
            refuse("its cross-entropy is not a plain mean")
        if labels.numel() != self._targets.numel():
            refuse("it changes its labels")
        ignored, targets = options.get("ignore_index", -100), labels.view(self._targets.shape)
        return self.loss(logits, labels, self.classes, shift_labels=targets, ignore_index=ignored)

    def unshifted_loss(
        self, logits: Any, labels: Tensor, vocab_size: int, **options: Any
    ) -> Tensor:
        """Takes the place of an encoder-decoder's `loss_function`, if it calls one."""
        if not self._is_masked_lm:
            refuse("its loss_function is not transformers' own for encoder-decoders")
        return self.loss(logits, labels, vocab_size, **options | {"shift_labels": labels})

    def loss(self, logits: Any, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        if not isinstance(logits, Logits):
            refuse("its logits do not come from its output embeddings")
        if logits.lacks is not None:
            refuse("it does not add its final_logits_bias to them")
        targets = _targets(labels, options).to(self._targets)
        ignored = options.get("ignore_index", -100)
        fits = targets.shape == self._targets.shape and ignored == self._ignore_index
        require(fits and (targets == self._targets).all(), "it changes its labels")
        self.shaped, total = logits.shaped, _tied(self._losses.to(logits.device), logits.anchor)
        if self._scoring:
            self.result = total.reshape(-1, *targets.shape)  # the losses, and any entropies
            return total.sum()
        count = options.get("num_items_in_batch")
        count = (targets != ignored).sum().clamp(min=1) if count is None else count
        self.result = total / (count.to(total.device) if isinstance(count, Tensor) else count)
        return self.result.clone()  # which the model may add to in place
