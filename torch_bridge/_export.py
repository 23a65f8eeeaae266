"""Converts a saved checkpoint for torch.optim, with no optimizer at hand."""

from typing import Any

from torch_bridge._adam import SRAdam, SRAdamW
from torch_bridge._lion import SRLion
from torch_bridge._sgd import SRSGD
from torch_bridge._state import checkpoint, counterpart

_CLASSES = {cls._kind: cls for cls in (SRAdam, SRAdamW, SRLion, SRSGD)}


def to_torch_state_dict(state_dict: dict[str, Any]) -> dict[str, Any]:
    """A copy of a checkpoint of our SGD, Adam or Lion that its counterpart in torch.optim can load.

    It is what the optimizer's `torch_state_dict()` would have given.
    """
    saved = checkpoint.checked(state_dict)
    kinds = {group.get(checkpoint.STAMP_KEYS[0]) for group in saved["param_groups"]}
    if len(kinds) != 1 or not (cls := _CLASSES.get(kind := kinds.pop())):
        raise ValueError(f"state_dict must be the checkpoint of one of {', '.join(_CLASSES)}")
    checkpoint.check_stamp(kind, saved["param_groups"][0])
    return counterpart.torch_state_dict(saved, cls._new_reader(), cls._counterpart_counts_steps)
