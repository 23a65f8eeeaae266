"""Reads the checkpoints of bitsandbytes's Adam and AdamW, without that library."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

_NESTED = "__bnb_optimizer_quant_state__"
_MOMENTS = {"exp_avg": "1", "exp_avg_sq": "2"}
_BLOCKS = (256, 2048)  # the elements for each scale, in today's releases and in early ones
_SETTINGS = ("alpha", "t_alpha", "t_beta3")  # of its other optimizers, and unused by Adam


class _Decoded(Mapping[str, Any]):
    """One parameter's state as torch.optim.Adam keeps it. A moment is decoded when it is read, so
    that only one parameter's are ever in float32."""

    def __init__(self, theirs: Mapping[str, Any]) -> None:
        self._theirs = theirs

    def __iter__(self) -> Iterator[str]:
        return iter(("step", *_MOMENTS))

    def __len__(self) -> int:
        return 1 + len(_MOMENTS)

    def __getitem__(self, key: str) -> Any:
        if key == "step":
            return self._theirs[key]
        number = _MOMENTS[key]
        codes, scales = self._theirs[f"state{number}"], self._theirs.get(f"absmax{number}", ())
        fitting = (n for n in _BLOCKS if math.ceil(codes.numel() / n) == len(scales))
        if not (block := next(fitting, None)):
            return codes  # which are float32, or are refused by their dtype
        values = self._theirs[f"qmap{number}"][codes.flatten().int()]
        return (values * scales.repeat_interleave(block)[: len(values)]).view(codes.shape)


def as_torch_optim(saved: dict[str, Any]) -> dict[str, Any]:
    """The same checkpoint, as torch.optim would have saved it. Any other is returned as it is."""
    states = {
        key: {**x, **x.get(_NESTED, {})}
        for key, x in saved["state"].items()
        if isinstance(x, Mapping) and x
    }
    if not states or not all({"state1", "state2"} <= x.keys() for x in states.values()):
        return saved
    # Its weight decay is decoupled, whichever of the two classes saved it.
    groups = [
        {k: x for k, x in group.items() if k not in _SETTINGS}
        | {"amsgrad": False, "decoupled_weight_decay": True}
        for group in saved["param_groups"]
    ]
    return {"state": {key: _Decoded(x) for key, x in states.items()}, "param_groups": groups}
