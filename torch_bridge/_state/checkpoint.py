"""The checkpoint format, and reading it.

Each group names the optimizer and the format's version: torch.distributed.checkpoint keeps
nothing but groups and states.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

from torch_bridge._state import bitsandbytes
from torch_bridge._state.layout import Group
from torch_bridge._state.settings import FOR_ALL_GROUPS, plain

FORMAT = 1
STAMP_KEYS = ("halfstep_optimizer", "halfstep_format")

# The parameters, and how a step is run, belong to this process and not to the checkpoint.
_LOCAL_KEYS = ("params", "param_names", "backend", "capturable", "offload", "grad_dtype")

# If one of these was passed, on or off, that holds against the checkpoint. So does any
# `state_dtype` but None, which asks for no particular one.
REQUESTS = ("factored", "error_feedback", *FOR_ALL_GROUPS)


def stamp(kind: str) -> Group:
    return dict(zip(STAMP_KEYS, (kind, FORMAT), strict=True))


def _expect(name: str, value: Any, kind: Any, described: str) -> None:
    if not isinstance(value, kind):
        found = "missing" if value is None else f"a {type(value).__name__}"
        raise ValueError(
            f"in the checkpoint, {name} is {found}, where {described} is needed; pass what an "
            "optimizer's state_dict() returned"
        )


def checked(saved: Any) -> dict[str, Any]:
    """The checkpoint in torch's structure."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "state_dict lacks 'state' or 'param_groups'; pass an optimizer's state_dict()"
        )
    _expect("'state'", saved["state"], Mapping, "a dict")
    _expect("'param_groups'", saved["param_groups"], list | tuple, "a list")
    for number, group in enumerate(saved["param_groups"]):
        _expect(f"group {number}", group, Mapping, "a dict")
        _expect(f"'params' of group {number}", group.get("params"), list | tuple, "a list")
        for key in group["params"]:
            _expect(f"an entry in 'params' of group {number}", key, Hashable, "a number or a name")
            _expect(
                f"the state of parameter {key}", saved["state"].get(key) or {}, Mapping, "a dict"
            )
        for key in ("skipped_steps", STAMP_KEYS[1]) if STAMP_KEYS[0] in group else ():
            _expect(f"{key!r} of group {number}", plain(group.get(key)), int | float, "a number")
    return bitsandbytes.as_torch_optim(saved)


def check_counts(groups: list[Group], saved: dict[str, Any]) -> None:
    ours, theirs = ([len(g["params"]) for g in each] for each in (groups, saved["param_groups"]))
    if ours != theirs:
        raise ValueError(
            f"the checkpoint has groups of {theirs} parameters, and this optimizer of {ours}; "
            "build it with the groups that were saved"
        )


def check_stamp(kind: str, saved: Group) -> None:
    saved_kind, version = (saved[key] for key in STAMP_KEYS)
    if version > FORMAT:
        raise ValueError(
            f"the checkpoint has format {version}, newer than {FORMAT}; upgrade halfstep"
        )
    if saved_kind != kind:
        raise ValueError(
            f"the checkpoint is from {saved_kind}, not {kind}; load it into a {saved_kind}"
        )


def merged_group(
    kind: str, live: Group, saved: Group, is_counterpart: bool, passed: Collection[str]
) -> Group:
    """The settings that a group has once the saved one is loaded into it."""
    if STAMP_KEYS[0] in saved:
        check_stamp(kind, saved)
    elif not is_counterpart:
        raise ValueError(
            f"the checkpoint is not from {kind} or its counterpart in torch.optim; "
            "load it into the optimizer that saved it"
        )
    kept = {*_LOCAL_KEYS, *passed, *filter(live.get, (*REQUESTS, "state_dtype"))}
    return live | {key: value for key, value in saved.items() if key not in kept} | stamp(kind)
