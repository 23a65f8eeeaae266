"""The checkpoint format, and reading it.

Each group names the optimizer and the format's version: torch.distributed.checkpoint keeps
nothing but groups and states.
"""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import torch

from jax_opt._for_torch import arguments
from torch_bridge._state import bitsandbytes
from torch_bridge._state.layout import Group, State, param_name
from torch_bridge._state.settings import FOR_ALL_GROUPS, plain

FORMAT = 1
STAMP_KEYS = ("halfstep_optimizer", "halfstep_format")

# How a step is run belongs to this machine, not to the checkpoint.
_LOCAL_KEYS = ("params", "backend", "capturable", "offload", "grad_dtype")

# If one of these was asked for, the request holds against the checkpoint.
_OFF_UNLESS_ASKED_FOR = ("state_dtype", "factored", *FOR_ALL_GROUPS)


class Reader(Protocol):
    """The methods through which an optimizer checks and converts the checkpoint that it loads."""

    _kind: str
    param_groups: list[Group]

    def _check_group(self, group: Group) -> None: ...

    def _is_counterpart(self, group: Group, saved: Group) -> bool:
        """Whether `saved` is a group of this optimizer's counterpart in torch.optim."""

    def _reconcile(self, group: Group, states: list[State]) -> None:
        """Changes a loaded group's settings where its parameters' states say otherwise."""

    def _read_state(
        self, group: Group, param: torch.Tensor, name: str, saved: State, is_foreign: bool
    ) -> State | None:
        """A checked copy of `saved`, which may be empty; None if the parameter needs no state."""


def stamp(kind: str) -> Group:
    return dict(zip(STAMP_KEYS, (kind, FORMAT), strict=True))


def _expect(name: str, value: Any, kind: Any, described: str) -> None:
    if not isinstance(value, kind):
        found = "missing" if value is None else f"a {type(value).__name__}"
        raise ValueError(
            f"in the checkpoint, {name} is {found}, where {described} is needed; pass what an "
            "optimizer's state_dict() returned"
        )


def _check_structure(groups: list[Group], saved: Any) -> None:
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
    ours, theirs = ([len(g["params"]) for g in each] for each in (groups, saved["param_groups"]))
    if ours != theirs:
        raise ValueError(
            f"the checkpoint has groups of {theirs} parameters, and this optimizer of {ours}; "
            "build it with the groups that were saved"
        )


def _check_stamp(kind: str, saved: Group) -> None:
    saved_kind, version = (saved[key] for key in STAMP_KEYS)
    if version > FORMAT:
        raise ValueError(
            f"the checkpoint has format {version}, newer than {FORMAT}; upgrade halfstep"
        )
    if saved_kind != kind:
        raise ValueError(
            f"the checkpoint is from {saved_kind}, not {kind}; load it into a {saved_kind}"
        )


def read(reader: Reader, saved: dict[str, Any]) -> tuple[list[Group], dict[torch.Tensor, State]]:
    """Checks a checkpoint, and returns its groups and copies of its states."""
    _check_structure(reader.param_groups, saved)
    saved, groups, states = bitsandbytes.in_torchs_form(saved), [], {}
    pairs = zip(reader.param_groups, saved["param_groups"], strict=True)
    for group_index, (live, saved_group) in enumerate(pairs):
        is_foreign = STAMP_KEYS[0] not in saved_group
        if not is_foreign:
            _check_stamp(reader._kind, saved_group)
        elif not reader._is_counterpart(live, saved_group):
            raise ValueError(
                f"the checkpoint is not from {reader._kind} or its counterpart in torch.optim; "
                "load it into the optimizer that saved it"
            )
        stored = {key: value for key, value in saved_group.items() if key not in _LOCAL_KEYS}
        requests = {key: live[key] for key in _OFF_UNLESS_ASKED_FOR if live.get(key)}
        group = {**live, **stored, **requests, **stamp(reader._kind)}
        keys = saved_group["params"]
        reader._reconcile(group, [saved["state"].get(key) or {} for key in keys])
        arguments.check_number("lr", rate := plain(group["lr"]), signed=True)
        reader._check_group({**group, "lr": abs(rate)})

        for index, (param, key) in enumerate(zip(live["params"], keys, strict=True)):
            name, state = param_name(live, group_index, index), saved["state"].get(key) or {}
            if (copy := reader._read_state(group, param, name, state, is_foreign)) is not None:
                states[param] = copy
        groups.append({**group, "params": keys})
    return groups, states
