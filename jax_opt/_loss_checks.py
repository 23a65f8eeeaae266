"""Checks of the losses' arguments, for both frameworks."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple


class Softmax(NamedTuple):
    """What turns logits into a token's loss. The cap comes first, then the temperature."""

    smoothing: float = 0.0
    softcap: float | None = None
    z_loss: float = 0.0
    temperature: float = 1.0
    with_entropy: bool = False


def _number(name: str, value: Any, may_be_zero: bool, most: float = math.inf) -> float:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (0 <= number <= most and number != math.inf and (may_be_zero or number)):
        span = "above 0" if not may_be_zero else "in [0, 1]" if most == 1 else "of 0 or more"
        raise ValueError(f"{name} must be a plain, finite number {span}, got {value!r}")
    return number


def softmax(
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    temperature: float = 1.0,
    entropy: bool = False,
) -> Softmax:
    return Softmax(
        _number("label_smoothing", label_smoothing, True, most=1),
        None if softcap is None else _number("softcap, unless it is None,", softcap, False),
        _number("z_loss", z_loss, True),
        _number("temperature", temperature, False),
        bool(entropy),
    )


def check_reduction(reduction: str) -> None:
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


def check_sequence(input_ids: Any, name: str = "input_ids") -> None:
    if not input_ids.ndim:
        raise ValueError(f"{name} has no axis of positions; pass shape (..., length)")


def check_head(hidden: Any, weight: Any, bias: Any, prefix: str = "") -> None:
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or not weight.shape[0]:
        raise ValueError(
            f"{prefix}weight has shape {tuple(weight.shape)}, but must be (vocabulary, "
            f"{hidden.shape[-1]}) to match {prefix}hidden; transpose it if it is a Flax kernel"
        )
    if bias is not None and tuple(bias.shape) != (weight.shape[0],):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}, but must be ({weight.shape[0]},): one number "
            "for each row of weight"
        )


def check_teacher(hidden: Any, weight: Any, teacher_hidden: Any, teacher_weight: Any) -> None:
    if not hidden.ndim or tuple(hidden.shape[:-1]) != tuple(teacher_hidden.shape[:-1]):
        raise ValueError(
            f"teacher_hidden has shape {tuple(teacher_hidden.shape)}, but hidden has shape "
            f"{tuple(hidden.shape)}; they must match in all but their last axis"
        )
    check_head(hidden, weight, None)
    check_head(teacher_hidden, teacher_weight, None, "teacher_")
    if len(weight) != len(teacher_weight):
        raise ValueError(
            f"weight has {len(weight)} classes, and teacher_weight has {len(teacher_weight)}. The "
            "models must share a tokenizer; if one head is only padded, slice both to its length."
        )


def check_same_shape(**arrays: Any) -> None:
    (first_name, first), *others = arrays.items()
    for name, array in others:
        if array is not None and tuple(array.shape) != tuple(first.shape):
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but {first_name} has shape "
                f"{tuple(first.shape)}; nothing is broadcast, so give them one shape"
            )


def check_pad_id(pad_id: Any) -> None:
    if pad_id is None:
        raise TypeError("pad_id is None; pass the id that the sequences were padded with")


def check_clip(clip: Any) -> None:
    if isinstance(clip, Sequence):
        raise ValueError(f"clip must be one number here, got {clip!r}")
    if not isinstance(clip, numbers.Real) and not hasattr(clip, "shape"):
        raise ValueError(f"clip must be a number, got {clip!r}; float('inf') does not clip")
    if isinstance(clip, numbers.Real) and not float(clip) >= 0:
        raise ValueError(f"clip must be 0 or more, got {clip}")


def clip_range(clip: Any) -> tuple[Any, Any]:
    """How far a ratio may fall and rise, from one number or a pair."""
    is_pair = isinstance(clip, Sequence) or bool(getattr(clip, "shape", ()))
    pair = tuple(clip) if is_pair else (clip, clip)
    if len(pair) != 2:
        raise ValueError(f"clip must be a number or a pair (low, high), got {clip!r}")
    for each in pair:
        check_clip(each)
    return pair
