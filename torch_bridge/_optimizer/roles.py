"""Tells what each of a model's parameters does in it, which its shape alone does not.

A role is first read from the type of the module that holds the parameter, and from the accessors
that transformers and timm give their models. What is not recognised is "other", and should get an
elementwise step, which is right for any tensor. `role_guesses` then corrects these roles.

A checkpoint that has no parameters' names was saved with exactly the roles that this module gives.
So they must not change: a new rule belongs among the guesses.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

MATRICES, KERNELS, EXPERTS = "matrices", "kernels", "experts"
EMBEDDINGS, HEAD, VECTORS, OTHER = "embeddings", "head", "vectors", "other"
KINDS = MATRICES, KERNELS, EXPERTS, EMBEDDINGS, HEAD, VECTORS, OTHER

_DENSE = nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_NORMS = nn.LayerNorm, nn.RMSNorm


class Role(NamedTuple):
    kind: str
    is_transposed: bool = False  # whether the axis of inputs comes before that of outputs
    unflatten: Any = None  # for a matrix that holds experts side by side: an axis, and two sizes

    def packing(self) -> dict[str, Any]:
        """The settings that take such a matrix apart. The size that is given counts the experts."""
        if self.unflatten is None:
            return {}
        axis, sizes = self.unflatten
        return {"unflatten": self.unflatten, "stacked": axis + sizes.index(max(sizes))}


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


def roles_in(model: nn.Module) -> dict[torch.Tensor, Role]:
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
