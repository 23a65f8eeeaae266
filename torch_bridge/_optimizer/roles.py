"""Sorts a model's parameters by what they do in it, which their shapes alone do not tell.

A role is read from the type of the module that holds the parameter, and from the accessors that
transformers and timm give their models. Names play no part. What is not recognised is
"other", and should get an elementwise step, which is right for any tensor.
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
EMBEDDINGS, HEAD, VECTORS, OTHER = "embeddings", "head", "vectors", "other"
_KINDS = MATRICES, KERNELS, EXPERTS, EMBEDDINGS, HEAD, VECTORS, OTHER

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
    if param.ndim == 3 and min(param.shape) > 1:
        return Role(EXPERTS, getattr(module, "is_transposed", False) is True)
    is_positions = param.ndim > 2 and len(param) == 1  # which are added to every row of a batch
    is_table = is_positions or isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return Role(EMBEDDINGS if is_table else OTHER)


def _held_by(module: nn.Module) -> Iterator[nn.Parameter]:
    yield from module.parameters(recurse=False)
    if parametrize.is_parametrized(module):  # as by weight_norm
        yield from module.get_submodule("parametrizations").parameters()


def _accessed(module: nn.Module, accessor: str) -> list[nn.Parameter]:
    with contextlib.suppress(NotImplementedError, AttributeError):
        return list(getattr(module, accessor)().parameters())
    return []


def _head_of(model: nn.Module) -> Iterator[nn.Parameter]:
    for module in (modules := list(model.modules())):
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
    """Each parameter's role. An embedding that is tied to the head counts as the head."""
    roles: dict[torch.Tensor, Role] = {}
    ends = {x: EMBEDDINGS for y in model.modules() for x in _accessed(y, "get_input_embeddings")}
    for module in model.modules():
        for param in _held_by(module):
            first = roles.setdefault(param, role := _role_in(module, param))
            if {first.kind, role.kind} == {EMBEDDINGS, MATRICES}:
                roles[param] = Role(HEAD)
    for param, kind in (ends | dict.fromkeys(_head_of(model), HEAD)).items():
        if roles[param].kind != VECTORS:
            roles[param] = Role(kind)
    return roles


def _split_groups(
    model: nn.Module, groups: Iterable[Group], settings_of: Callable[[Role], Group]
) -> list[Group]:
    """The same groups, with each split where its parameters' roles need different settings."""
    roles, split = _roles_in(model), []
    for group in groups:
        alike: dict[Any, list[torch.Tensor]] = {}
        for param in group["params"]:
            settings = settings_of(roles.get(param, Role(OTHER)))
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
