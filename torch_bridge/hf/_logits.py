"""A stand-in for a model's logits, which follows what the model does to them."""

import math
import numbers
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from jax_opt._for_torch import Softmax


def refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"halfstep cannot do without this model's logits, as {reason}. Leave fuse_loss or "
        "hf.token_log_probs out, and give the logits to a function of torch_bridge.losses."
    )


def require(condition: Tensor | bool, reason: str) -> None:
    """A compiled graph cannot branch on a tensor, so it checks the condition as it runs."""
    if isinstance(condition, Tensor) and torch.compiler.is_compiling():
        torch._assert_async(condition, f"halfstep cannot do without the logits, as {reason}")
    elif not condition:
        refuse(reason)


class LogitShaping(NamedTuple):
    """x -> outer * tanh(inner * x), or outer * x if there is no `inner`."""

    outer: float = 1.0
    inner: float | None = None

    @classmethod
    def expected(cls, model: Any) -> "LogitShaping":
        """The loss has to be computed before the model's code shows what it does to its logits. So
        this is what it did in an earlier pass or, at first, what its configuration names."""
        if (seen := getattr(model, "_halfstep_logit_shaping", None)) is not None:
            return cls(*seen)
        config = model.config.get_text_config()
        scale = getattr(config, "logit_scale", None) or 1.0
        scale /= getattr(config, "logits_scaling", None) or 1.0
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(scale) if cap is None else cls(cap, scale / cap)

    def softmax(self) -> Softmax:
        if self.inner is None:
            return Softmax(temperature=1 / self.outer)
        return Softmax(softcap=1 / self.inner, temperature=1 / (self.outer * self.inner))

    def matches(self, other: "LogitShaping") -> bool:
        return all(math.isclose(a or 0, b or 0) for a, b in zip(self, other, strict=True))


class Logits:
    """Stands for the logits. It refuses all but scaling, one tanh, a change of dtype or of the
    tokens' axes, adding the bias that the pass expects, and a cross-entropy."""

    def __init__(self, anchor: Tensor, shaped: LogitShaping, of: Any, lacks: Any = None) -> None:
        """`of` is the `HeadPass`. `lacks` is a bias that it has used, and the model must add."""
        self.anchor, self.shaped, self._of, self.lacks = anchor, shaped, of, lacks
        self.device, self.dtype = anchor.device, anchor.dtype

    def _reshaped(self, shaped: LogitShaping) -> "Logits":
        if self.lacks is not None:
            refuse("it scales its logits before it adds their bias")
        return Logits(self.anchor, shaped, self._of)

    def __add__(self, bias: Any) -> "Logits":
        if self.lacks is None or not (torch.is_tensor(bias) and bias.numel() == self.lacks.numel()):
            self._other_use()
        require((bias.to(self.lacks) == self.lacks).all(), "it adds something else than its bias")
        return Logits(self.anchor, self.shaped, self._of)

    def size(self, axis: int) -> int:
        return self._of.classes if axis == -1 else refuse("it reads the shape of its logits")

    def view(self, *shape: int) -> "Logits":
        return self if shape == (-1, self._of.classes) else self._other_use()

    reshape = view

    def __mul__(self, factor: Any) -> "Logits":
        if not isinstance(factor, numbers.Real):
            refuse("it multiplies its logits by a tensor")
        return self._reshaped(self.shaped._replace(outer=self.shaped.outer * float(factor)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Logits":
        return self * (1 / divisor)

    def tanh(self) -> "Logits":
        if self.shaped.inner is not None:
            refuse("it caps its logits twice")
        return self._reshaped(LogitShaping(inner=self.shaped.outer))

    def to(self, *args: Any, **kwargs: Any) -> "Logits":
        return self

    float = contiguous = to

    def _other_use(self, *_: Any) -> NoReturn:
        refuse("it indexes its logits or adds to them")

    __getitem__ = __setitem__ = __radd__ = __sub__ = __rsub__ = __pow__ = _other_use

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        refuse(f"it uses logits.{name}")

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.cross_entropy and isinstance(args[0], cls):
            return args[0]._of.cross_entropy(*args, **kwargs or {})
        if function in (torch.add, Tensor.add) and isinstance(args[0], cls):  # when it is compiled
            return args[0] + args[1]
        if function is not torch.tanh:
            refuse(f"it passes its logits to {function.__name__}")
        return args[0].tanh()
