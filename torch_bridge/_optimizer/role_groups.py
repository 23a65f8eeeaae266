"""The groups that Muon and PSGD make of a model's parameters, and how those follow a checkpoint."""

import contextlib
import contextvars
import fnmatch
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_bridge._optimizer import role_guesses, roles
from torch_bridge._optimizer.roles import Role
from torch_bridge._optimizer.swaps import ParameterList
from torch_bridge._state.checkpoint import STAMP_KEYS
from torch_bridge._state.layout import Group, is_unused
from torch_bridge._tensors import TRAINABLE

_ROLE_KEYS = ("role", "use_muon", "stacked", "split", "transposed", "unflatten")
_NOT_LOADED = ("state_dtype", "grad_dtype", "factored", "backend")
# torch.compile, activation checkpointing and DDP add these to names.
_WRAPPERS = re.compile(r"_orig_mod\.|_checkpoint_wrapped_module\.|^(_orig_mod\.)?module\.")
_MODEL: contextvars.ContextVar[nn.Module | None] = contextvars.ContextVar("model", default=None)
trainers_model = _MODEL.get


class Sorting(NamedTuple):
    """What an optimizer keeps of its model: only names. Pickles name this class."""

    guessed: dict[str, str]  # each with the role that was guessed
    unguessed: list[list[str]]  # the groups of a checkpoint that has no names


@contextlib.contextmanager
def read_from(model: nn.Module | None) -> Iterator[None]:
    """Optimizers that a trainer builds in this block, from groups of its own, know the model."""
    token = _MODEL.set(model)
    try:
        yield
    finally:
        _MODEL.reset(token)


def _overridden(
    overrides: Any, model: nn.Module, names: Collection[str]
) -> dict[torch.Tensor, Group]:
    """Each matched parameter's settings. Later patterns win."""
    if not isinstance(overrides, Mapping):
        raise TypeError(f"overrides must be like {{'*qkv*': {{'split': 3}}}}, got {overrides!r}")
    found: dict[torch.Tensor, Group] = {}
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern, given in overrides.items():
        settings = {"role": given} if isinstance(given, str) else dict(given)
        if settings.get("role", roles.OTHER) not in roles.KINDS:
            raise ValueError(f"overrides has {settings} for {pattern!r}; roles are {roles.KINDS}")
        if unknown := settings.keys() - {*names, *_ROLE_KEYS}:
            raise ValueError(f"overrides has {unknown} for {pattern!r}, which no group can have")
        matched = [x for name, x in named if fnmatch.fnmatchcase(_WRAPPERS.sub("", name), pattern)]
        if not matched:
            raise ValueError(
                f"overrides has {pattern!r}, which matches no parameter; a pattern must match a "
                f"whole name, such as {named[0][0]!r}, and may use *"
            )
        found |= {x: found.get(x, {}) | settings for x in matched}
    return found


def _split(
    groups: list[Group], of_role: Callable[[torch.Tensor], Group], asked: Mapping[Any, Group]
) -> list[Group]:
    """The same groups, with each split where its parameters need different settings."""
    split: list[Group] = []
    for group in groups:
        alike: dict[str, Group] = {}
        for param in group["params"]:
            own: Group = of_role(param) | group | asked.get(param, {}) | {"params": []}
            alike.setdefault(repr(sorted(own.items())), own)["params"].append(param)
        split += alike.values() or [dict(group)]
    return split


def sort(
    params: Any, settings_of_role: Callable[[Role], Group], of_vectors: Group, defaults: Group
) -> tuple[list[Group], Sorting]:
    """Takes a model, or the groups that a trainer has made of the one in `read_from`."""
    is_whole = isinstance(params, nn.Module)
    model: Any = params if is_whole else trainers_model()
    groups = [] if is_whole else list(params)
    groups = groups if groups and isinstance(groups[0], dict) else [{"params": groups}]
    if is_whole and not any(param.requires_grad for param in model.parameters()):
        raise ValueError("the model has no parameter that requires a gradient; unfreeze some")
    typed, overrides = roles.roles_in(model), defaults.get("overrides")
    # AdamW's groups in Muon have "betas".
    asked = {} if overrides is None else _overridden(overrides, model, [*defaults, "betas"])
    guessed = role_guesses.guesses(model, typed)
    guessed = {x: role for x, role in guessed.items() if "role" not in asked.get(x, ())}

    def of_role(role: Role) -> Group:
        if not is_whole:
            return settings_of_role(role)
        more = of_vectors if role.kind == roles.VECTORS else {}
        return {"role": role.kind, **settings_of_role(role), **more}

    def by_type(param: torch.Tensor) -> Group:
        return of_role(typed.get(param, Role(roles.OTHER)))

    def by_all_rules(param: torch.Tensor) -> Group:
        role = guessed.get(param) or typed.get(param, Role(roles.OTHER))
        kind = asked.get(param, {}).get("role", role.kind)
        return of_role(role if kind == role.kind else Role(kind))

    def made(keep: Callable[[Any], bool], *how: Any) -> list[Group]:
        if not is_whole:
            return _split(groups, *how)
        split = _split([{"params": filter(keep, model.parameters())}], *how)
        return sorted(split, key=lambda group: roles.KINDS.index(group["role"]))

    names = {x: _WRAPPERS.sub("", name) for name, x in model.named_parameters()}
    # A frozen parameter has a group too, in case it is unfrozen. A quantised one cannot be.
    new, old = made(_can_train, by_all_rules, asked), made(lambda x: x.requires_grad, by_type, {})
    for number, group in enumerate(new):
        group["param_names"] = _names(group["params"], names, number)
    unguessed = [_names(group["params"], names, number) for number, group in enumerate(old)]
    return new, Sorting({names[x]: role.kind for x, role in guessed.items()}, unguessed)


def _can_train(param: torch.Tensor) -> bool:
    is_plain = type(param) is nn.Parameter or hasattr(param, "device_mesh")
    return param.requires_grad or (is_plain and param.dtype in TRAINABLE and not param.is_sparse)


def _names(params: list[Any], known: Mapping[Any, str], group: int) -> list[str]:
    return [known.get(x, f"group {group}, parameter {i}") for i, x in enumerate(params)]


def names_of(groups: list[Group]) -> dict[torch.Tensor, str]:
    return {
        param: name
        for group in groups
        for param, name in zip(group["params"], group.get("param_names", ()), strict=False)
    }


def _with_params(optimizer: Any, group: Group, named: Mapping[torch.Tensor, str]) -> Group:
    return group | {"params": ParameterList(named, optimizer), "param_names": [*named.values()]}


def without(optimizer: Any, new: Group) -> list[Group]:
    """The optimizer's groups without the unused parameters of a new one, which this names."""
    given = [new["params"]] if torch.is_tensor(new["params"]) else new["params"]
    if not (names := names_of(optimizer.param_groups)) or isinstance(given, set):
        return list(optimizer.param_groups)
    new["params"] = given = list(given)
    params = [x[1] if isinstance(x, tuple) else x for x in given]
    known = {**optimizer._left_out, **names}
    new.setdefault("param_names", _names(params, known, len(optimizer.param_groups)))
    moved = {x for x in params if x in names and is_unused(optimizer.state.get(x, {}))}
    for param in moved:
        optimizer.state.pop(param, None)
    return [
        group
        if moved.isdisjoint(group["params"])
        else _with_params(
            optimizer, group, {x: names[x] for x in group["params"] if x not in moved}
        )
        for group in optimizer.param_groups
    ]


def as_saved(optimizer: Any, saved: list[Group]) -> list[Group]:
    """The optimizer's parameters in the checkpoint's groups, with no role's settings yet. If the
    checkpoint is of other parameters, the groups are as they were."""
    live = optimizer.param_groups
    homes = {name: (x, group) for group in live for x, name in names_of([group]).items()}
    # torch.distributed.checkpoint has names in the place of the parameters' numbers.
    lists: list[Any] = [
        x["params"] if all(isinstance(key, str) for key in x["params"]) else x.get("param_names")
        for x in saved
    ]
    is_ours = homes and all(STAMP_KEYS[0] in x for x in saved)
    if is_ours and None in lists:
        lists = optimizer._sorting.unguessed
        if list(map(len, lists)) != [len(x["params"]) for x in saved]:
            raise ValueError(
                "the checkpoint is of other trained parameters; freeze those that were frozen in "
                "it before you build the optimizer, and unfreeze them after loading"
            )
    if not is_ours or not (wanted := {name for names in lists for name in names}) <= homes.keys():
        return live
    if lost := [name for name, (x, _) in homes.items() if x.requires_grad and name not in wanted]:
        raise ValueError(
            f"parameter {lost[0]!r} is not in the checkpoint; freeze it until that is loaded"
        )
    groups = []
    for names in lists:
        sources = [homes[name][1] for name in names] or live[:1]
        for key in _NOT_LOADED:
            if len({repr(x.get(key)) for x in sources}) > 1:
                raise ValueError(
                    f"the checkpoint has one group for parameters that differ in {key} here, such "
                    f"as {names[0]!r}; use the overrides that it was saved with"
                )
        plain = {key: x for key, x in sources[0].items() if key not in _ROLE_KEYS}
        groups.append(_with_params(optimizer, plain, {homes[x][0]: x for x in names}))
    return groups


def check_none_is_trained(left_out: Mapping[torch.Tensor, str], groups: list[Group]) -> None:
    trained = [x for x in left_out if x.requires_grad and x.grad is not None]
    if trained and (lost := set(trained) - names_of(groups).keys()):
        raise ValueError(
            f"parameter {left_out[lost.pop()]!r} has a gradient, but it was frozen in the loaded "
            "checkpoint, which has no group for it; give it one with add_param_group"
        )
