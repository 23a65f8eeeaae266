"""What stands in `.grad` after a parameter has been stepped in backward.

With None there, a trainer would log a norm of zero, and its clipping would do nothing without a
word. This stand-in has the true norm, and refuses whatever would have changed the step.
"""

from typing import Any, NoReturn

import jax
import torch

from torch_bridge._coded.stand_in import NORMS, StandIn, is_alias

ANOTHER_GRADIENT = (
    "a parameter has been stepped, and has another gradient before optimizer.step(). Run all "
    "backward passes but the last inside handle.accumulating(), and checkpoint with "
    "use_reentrant=False."
)


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"step_in_backward has already used this gradient and freed it, so it is too late to "
        f"{what}. Leave that out, or call handle.remove() to take ordinary steps, with "
        "grad_dtype='int8' if the gradients' memory matters."
    )


def _scale(grad: Any, factor: Any, **_: Any) -> Any:
    return refuse("clip or scale it") if factor != 1 else grad


def _add(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(ANOTHER_GRADIENT)


class SpentGradient(StandIn):
    operations = NORMS | {"mul_": _scale, "div_": _scale, "add_": _add}

    def __init__(self, like: torch.Tensor, norm: Any, power: int) -> None:
        """Takes the norm to the `power` in which it was found, as converting costs a launch."""
        self._known = norm, power

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SpentGradient(shape={tuple(self.shape)}, norm={self.norm()})"

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the model has no gradient."""

    def squares(self) -> float | torch.Tensor:
        (norm, power), wide = self._known, torch.promote_types(self.dtype, torch.float32)
        return norm if power == 2 else norm.to(wide).square()

    @classmethod
    def otherwise(cls, function: Any, args: Any, kwargs: Any) -> Any:
        if is_alias(function, args):
            return cls(args[0], *args[0]._known)
        if not any(type(x) is cls for x in jax.tree.leaves((args, kwargs))):  # from a mixed list
            return function(*args, **kwargs)
        name = function.overloadpacket.__name__
        refuse("take any norm but the Euclidean" if "norm" in name else f"apply {name} to it")
