"""Checks of the losses' arguments, for both frameworks."""

import numbers
from typing import Any


def check_options(label_smoothing: float, reduction: str) -> None:
    if not (isinstance(label_smoothing, numbers.Real) and 0 <= float(label_smoothing) <= 1):
        raise ValueError(
            f"label_smoothing must be a plain number in [0, 1], got {label_smoothing!r}"
        )
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def check_labels(name: str, labels: Any, is_integer: bool, source_name: str, source: Any) -> None:
    if not is_integer:
        raise TypeError(f"{name} is {labels.dtype}; pass class indices as integers")
    if not source.ndim or tuple(labels.shape) != tuple(source.shape[:-1]):
        raise ValueError(
            f"{name} has shape {tuple(labels.shape)}, but {source_name} has shape "
            f"{tuple(source.shape)}; {name} must match all but its last axis"
        )


def check_sequence(input_ids: Any) -> None:
    if not input_ids.ndim:
        raise ValueError("input_ids has no axis of positions; pass shape (..., length)")


def check_weight(hidden: Any, weight: Any) -> None:
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or not weight.shape[0]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but must be (vocabulary, {hidden.shape[-1]}) "
            "to match hidden; transpose it if it is a Flax kernel"
        )


def check_same_shape(**arrays: Any) -> None:
    (first_name, first), *others = arrays.items()
    for name, array in others:
        if array is not None and tuple(array.shape) != tuple(first.shape):
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but {first_name} has shape "
                f"{tuple(first.shape)}; nothing is broadcast, so give them one shape"
            )


def check_clip(clip: Any) -> None:
    if isinstance(clip, numbers.Real) and not float(clip) >= 0:
        raise ValueError(f"clip must be 0 or more, got {clip}")
