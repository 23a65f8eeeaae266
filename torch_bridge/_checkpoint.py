"""The checkpoint format, and reading it.

Each group names the optimizer and the format's version: torch.distributed.checkpoint keeps
nothing but groups and states. A parameter's state is "step", an int, and named tensors.
"""

from typing import TYPE_CHECKING, Any

import torch

from torch_bridge import _dtensor

if TYPE_CHECKING:
    from torch_bridge._optimizer import BridgeOptimizer

FORMAT = 1
STAMP_KEYS = ("halfstep_optimizer", "halfstep_format")

Group = dict[str, Any]
State = dict[str, Any]
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


def stamp(kind: str) -> Group:
    return dict(zip(STAMP_KEYS, (kind, FORMAT), strict=True))


def param_name(group: Group, group_index: int, index: int) -> str:
    if "param_names" in group:
        return f"parameter {group['param_names'][index]!r}"
    return f"parameter {index} of group {group_index}"


def check_shapes(name: str, state: State, layout: Layout, allow_missing: bool = False) -> None:
    for key, (shape, _) in layout.items():
        found = state.get(key)
        if found is None and allow_missing:
            continue
        if not isinstance(found, torch.Tensor) or found.shape != shape:
            fault = (
                f"has shape {tuple(found.shape)}"
                if isinstance(found, torch.Tensor)
                else "is missing"
            )
            raise ValueError(
                f"the state {key!r} of {name} {fault}, where shape {shape} is needed; use the "
                "model, order of parameters and settings that the state was made with"
            )


def is_moment(key: str) -> bool:
    """Whether this buffer has its parameter's shape, and so its sharding."""
    return key == "momentum_buffer" or "exp_avg" in key


def own_copy(state: State, param: torch.Tensor) -> State:
    """A copy on the parameter's device, sharded as that is."""
    result = {**state, "step": int(state["step"])}
    for key, value in result.items():
        if isinstance(value, torch.Tensor):
            value = _dtensor.placed_like(value, param) if is_moment(key) else _dtensor.whole(value)
            result[key] = value.detach().to(
                param.device, copy=True, memory_format=torch.contiguous_format
            )
    return result


def _check_structure(groups: list[Group], saved: Any) -> None:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "state_dict lacks 'state' or 'param_groups'; pass an optimizer's state_dict()"
        )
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


def read(
    optimizer: "BridgeOptimizer", saved: dict[str, Any], states: dict[torch.Tensor, State]
) -> list[Group]:
    """Checks a checkpoint, puts copies of its states in `states`, and returns its groups."""
    _check_structure(optimizer.param_groups, saved)
    groups = []
    pairs = zip(optimizer.param_groups, saved["param_groups"], strict=True)
    for group_index, (live, saved_group) in enumerate(pairs):
        convert = None
        if STAMP_KEYS[0] in saved_group:
            _check_stamp(optimizer._kind, saved_group)
        elif (convert := optimizer._from_torch(live, saved_group)) is None:
            raise ValueError(
                f"the checkpoint is not from {optimizer._kind} or its counterpart in torch.optim; "
                "load it into the optimizer that saved it"
            )
        # How a step is run belongs to this machine, not to the checkpoint.
        local = {key: live[key] for key in ("params", "backend", "capturable") if key in live}
        group = {**live, **saved_group, **local, **stamp(optimizer._kind)}
        optimizer._check_group({**group, "lr": abs(group["lr"])})

        for index, (param, key) in enumerate(
            zip(live["params"], saved_group["params"], strict=True)
        ):
            name = param_name(live, group_index, index)
            state = saved["state"].get(key)
            if state and convert:
                state = convert(state, param)
            optimizer._check_saved(group, param, name, state)
            if state:
                states[param] = own_copy(state, param)
            elif param in optimizer.state:
                states[param] = optimizer._new_state(group, param, name)
        groups.append({**group, "params": saved_group["params"]})
    return groups
