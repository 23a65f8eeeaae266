"""What stands in `.grad` after a parameter has been stepped in backward.

With None there, a trainer would log a norm of zero, and its clipping would do nothing without a
word. This stand-in has the true norm, and refuses whatever would have changed the step.
"""

from typing import Any, NoReturn

import torch

from torch_bridge._gradients.stand_in import GradientStandIn, is_alias

aten = torch.ops.aten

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


def _norm(grad: Any, ord: Any = 2, dim: Any = None, *_: Any, dtype: Any = None) -> torch.Tensor:
    if ord != 2 or (dim and len(dim) < grad.ndim):
        refuse("take any norm of it but the Euclidean one of all its elements")
    return grad.known_norm.to(dtype or grad.dtype, copy=True)


def _check_factors(factors: Any) -> None:
    if any(bool(x != 1) for x in (factors if isinstance(factors, list) else [factors])):
        refuse("clip or scale it")


class SpentGradient(GradientStandIn):
    def __init__(self, like: torch.Tensor, norm: torch.Tensor) -> None:
        self.known_norm = norm

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SpentGradient(shape={tuple(self.shape)}, norm={self.known_norm})"

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the model has no gradient."""

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        (first, *others), name, kwargs = args, function.overloadpacket.__name__, kwargs or {}
        if name.startswith("_foreach_") and name.endswith(("norm", "powsum")):
            single = getattr(aten, "linalg_vector_norm" if "norm" in name else "linalg__powsum")
            dtype = others[1] if len(others) > 1 else kwargs.get("dtype")
            return [single(x, *others[:1], dtype=dtype) for x in first]
        if name in ("_foreach_mul_", "_foreach_div_"):
            _check_factors(others[0])
            return None
        if isinstance(first, cls):
            if is_alias(function, args):
                return cls(first, first.known_norm)
            if name == "linalg_vector_norm":
                return _norm(*args, **kwargs)
            if name == "linalg__powsum":  # DTensor sums these over the ranks
                return _norm(*args, **kwargs).square()
            if name in ("mul_", "div_"):
                _check_factors(others[0])
                return first
            if name == "add_":
                raise RuntimeError(ANOTHER_GRADIENT)
        refuse(f"apply {name} to it")
