"""Sorts a model's parameters by what they do in it, which their shapes alone do not tell.

A role is read from the type of the module that holds the parameter, and from the accessors that
transformers and timm give their models. Names play no part. What is not recognised counts as a
table, since an elementwise step is right for any tensor.
"""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from torch_bridge._state.layout import Group

MATRICES, KERNELS, EXPERTS = "matrices", "kernels", "experts"
TABLES, VECTORS = "embeddings and head", "vectors"
_KINDS = MATRICES, KERNELS, EXPERTS, TABLES, VECTORS

_DENSE = nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_NORMS = nn.LayerNorm, nn.RMSNorm

_MODEL: contextvars.ContextVar[nn.Module | None] = contextvars.ContextVar("model", default=None)


class Role(NamedTuple):
    kind: str
    is_transposed: bool = False  # whether the axis of inputs comes before that of outputs


def _role_in(module: nn.Module, param: torch.Tensor) -> Role:
    is_vector = param.ndim < 2 or (param.ndim > 2 and param.numel() == max(param.shape))
    if is_vector or isinstance(module, _NORMS):
        return Role(VECTORS)
    # GPT-2's dense layer. No model can have one unless that module has been imported.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    if isinstance(module, (*_DENSE, conv1d)):
        return Role(MATRICES, isinstance(module, conv1d))
    if isinstance(module, _CONVOLUTIONS + _TRANSPOSED_CONVOLUTIONS):
        return Role(KERNELS, isinstance(module, _TRANSPOSED_CONVOLUTIONS))
    if param.ndim == 3 and min(param.shape) > 1:  # a table of positions has a first axis of 1
        return Role(EXPERTS, getattr(module, "is_transposed", False) is True)
    return Role(TABLES)


def _held_by(module: nn.Module) -> Iterator[nn.Parameter]:
    yield from module.parameters(recurse=False)
    if parametrize.is_parametrized(module):  # as by weight_norm
        yield from module.get_submodule("parametrizations").parameters()


def _accessed(module: nn.Module, accessor: str) -> list[nn.Parameter]:
    with contextlib.suppress(NotImplementedError, AttributeError):
        return list(getattr(module, accessor)().parameters())
    return []


def _ends(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters of the embeddings and the head."""
    for module in (modules := list(model.modules())):
        yield from _accessed(module, "get_input_embeddings")
        yield from (head := _accessed(module, "get_output_embeddings"))
        yield from _accessed(module, "get_classifier")
        body = getattr(module, "base_model", None) if hasattr(module, "base_model_prefix") else None
        if isinstance(body, nn.Module) and not head:  # a classifier on one of transformers' models
            yield from set(module.parameters()) - set(body.parameters())
    # A language model without accessors ends in a layer that has an output for each token.
    vocabularies = {x.num_embeddings for x in modules if isinstance(x, nn.Embedding)}
    last = next((x for x in reversed(modules) if isinstance(x, nn.Linear)), None)
    if last and last.out_features in vocabularies and not hasattr(model, "get_output_embeddings"):
        yield from last.parameters()


def _roles_in(model: nn.Module) -> dict[torch.Tensor, Role]:
    """Each parameter's role. One that is shared with an embedding, as a tied head is, is a
    table."""
    roles: dict[torch.Tensor, Role] = {}
    ends = set(_ends(model))
    for module in model.modules():
        for param in _held_by(module):
            role = _role_in(module, param)
            is_end = param in ends or isinstance(module, nn.Embedding | nn.EmbeddingBag)
            if is_end and role.kind != VECTORS:
                roles[param] = Role(TABLES)
            roles.setdefault(param, role)
    return roles


def _split_groups(
    model: nn.Module, groups: Iterable[Group], settings_of: Callable[[Role], Group]
) -> list[Group]:
    """The same groups, with each split where its parameters' roles need different settings."""
    roles, split = _roles_in(model), []
    for group in groups:
        alike: dict[Any, list[torch.Tensor]] = {}
        for param in group["params"]:
            settings = settings_of(roles.get(param, Role(TABLES)))
            alike.setdefault(tuple(settings.items()), []).append(param)
        split += [{**dict(own), **group, "params": x} for own, x in alike.items()] or [group]
    return split


def _groups_by_role(model: nn.Module, settings_of: Callable[[Role], Group]) -> list[Group]:
    """A group for each role that the model's trained parameters have, which its "role" names."""
    trained = {"params": [param for param in model.parameters() if param.requires_grad]}
    if not trained["params"]:
        raise ValueError("the model has no parameter that requires a gradient; unfreeze some")
    groups = _split_groups(model, [trained], lambda role: {"role": role.kind, **settings_of(role)})
    return sorted(groups, key=lambda group: _KINDS.index(group["role"]))


@contextlib.contextmanager
def read_from(model: nn.Module | None) -> Iterator[None]:
    """Optimizers that a trainer builds in this block, from groups of its own, know the model."""
    token = _MODEL.set(model)
    try:
        yield
    finally:
        _MODEL.reset(token)


def sorted_params(params: Any, settings_of: Callable[[Role], Group]) -> Any:
    """An optimizer's first argument, sorted by role if the model is known."""
    if isinstance(params, nn.Module):
        return _groups_by_role(params, settings_of)
    if (model := _MODEL.get()) is None:
        return params
    groups = list(params)
    return _split_groups(
        model, groups if isinstance(groups[0], dict) else [{"params": groups}], settings_of
    )
