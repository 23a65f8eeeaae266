"""Holds a model's hidden matrices in 8 bits, and gives them back."""

import fnmatch
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from kernels_pallas.formats import weights
from torch_bridge._coded.weight import DTYPE, QuantizedWeight
from torch_bridge._distributed import dtensor
from torch_bridge._gradients.hooks import mend_after_swap
from torch_bridge._optimizer import role_guesses, roles
from torch_bridge._routes.packing import is_quantized

_Model = TypeVar("_Model", bound=nn.Module)
_HOOKS = "_halfstep_weight_hooks"


def _own_quantized(module: nn.Module) -> dict[str, nn.Parameter]:
    named = module.named_parameters(recurse=False, remove_duplicate=False)
    return {name: param for name, param in named if is_quantized(param)}


# Pickled models name these two hooks.
def _save_decoded(module: nn.Module, saved: dict[str, Any], prefix: str, _: Any) -> None:
    for name, param in _own_quantized(module).items():
        if saved.get(key := prefix + name, param) is not param:  # as it is with keep_vars=True
            values = param.detach().clone()
            # Collectives must be able to reach a shard.
            saved[key] = values if param.is_meta or dtensor.is_sharded(param) else values.cpu()


def _load_quantized(module: nn.Module, saved: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, param in _own_quantized(module).items():
        values = saved.get(key := prefix + name)
        if torch.is_tensor(values) and values.shape == param.shape and not is_quantized(values):
            saved[key] = _quantized(values)


@torch.no_grad()
def _quantized(values: torch.Tensor) -> torch.Tensor:
    return dtensor.with_local(values, QuantizedWeight.nearest_to(dtensor.local(values)))


def _check_model(model: Any, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError(f"model is wrapped in DDP; call {function} before that")
    if any(map(dtensor.is_sharded, model.parameters())):
        raise ValueError(
            f"model is sharded; call {function} before that. Its state_dict has bfloat16 weights."
        )


def _skipped(model: nn.Module, skip: Iterable[str]) -> set[nn.Parameter]:
    named, skipped = list(model.named_parameters(remove_duplicate=False)), set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (found := {x for name, x in named if fnmatch.fnmatchcase(name, pattern)}):
            raise ValueError(
                f"skip has {pattern!r}, which matches no parameter; a pattern must match a whole "
                f"name, such as {named[0][0]!r}, and may use *"
            )
        skipped |= found
    return skipped


def _hidden_matrices(model: nn.Module, skipped: set[nn.Parameter]) -> dict[str, nn.Parameter]:
    found = roles.roles_in(model)
    found |= role_guesses.guesses(model, found)
    # cuDNN needs the weights of a recurrent layer in one plain block of memory.
    recurrent = (x for x in model.modules() if isinstance(x, nn.RNNBase))
    skipped = skipped.union(*(x.parameters() for x in recurrent))
    return {
        name: param
        for name, param in model.named_parameters()
        if param not in skipped
        and found[param].kind in (roles.MATRICES, roles.EXPERTS)
        and weights.WEIGHTS.takes(param.shape)
        and type(param) in (nn.Parameter, QuantizedWeight)  # and not another library's own kind
        and "lora_" not in name  # Adapters are small, and all that a frozen model learns.
    }


def _swap(param: Any, values: torch.Tensor) -> None:
    """The parameter remains the same object, so ties and optimizers keep it."""
    new = nn.Parameter(values, param.requires_grad)
    new.grad = param.grad
    # Libraries mark parameters with attributes. Ours go, and come back by themselves.
    own = ("_whole", "packed", "_is_param", "_halfstep_watchers")
    vars(new).update({name: x for name, x in vars(param).items() if name not in own})
    torch.utils.swap_tensors(param, new)
    mend_after_swap(param)


@torch.no_grad()
def _convert(params: dict[str, nn.Parameter], function: Any) -> None:
    """Converts all or none: each is first swapped with an alias of itself, as a trial."""
    for name, param in params.items():
        try:
            _swap(param, param.detach())
        except RuntimeError as error:
            raise RuntimeError(
                f"{name} is still in use, and cannot be converted. Delete any outputs of the model "
                "that have a graph, and convert it before it is compiled."
            ) from error
    for param in params.values():
        _swap(param, function(param.detach()))


def quantize_weights(model: _Model, *, skip: Iterable[str] = ()) -> _Model:
    """Holds the model's hidden matrices and experts in 8 bits, in place, and returns it.

    Embeddings, heads, routers, vectors, convolutions and recurrent layers stay as they are, and so
    do matrices with fewer than 4,096 elements or rows that are not whole groups of 64. Products
    still run in bfloat16: a weight is decoded at each use. `SRAdam`, `SRAdamW` and `SRSGD` with
    momentum train such weights, and feed their rounding errors back. `state_dict` gives bfloat16
    copies on the host, and `load_state_dict` takes any floating-point weights.

    Args:
      model: a bfloat16 module on any device, before it is compiled, sharded or wrapped in DDP.
      skip: `fnmatch` patterns for the names of further parameters to leave as they are.

    Example:
      >>> import torch, torch_bridge
      >>> layers = (torch.nn.Linear(n, m, dtype=torch.bfloat16) for n, m in ((64, 64), (64, 10)))
      >>> model = torch_bridge.quantize_weights(torch.nn.Sequential(*layers))
      >>> model[0].weight
      QuantizedWeight(shape=(64, 64), device='cpu')
    """
    _check_model(model, "quantize_weights")
    if not (chosen := _hidden_matrices(model, _skipped(model, skip))):
        raise ValueError(f"model has no hidden matrix that can be quantized: {weights.MISFIT}")
    for name, param in chosen.items():
        if param.dtype != DTYPE:
            raise TypeError(
                f"{name} is {param.dtype}, and quantize_weights takes bfloat16; call "
                "torch_bridge.cast_model(model) first"
            )
    _convert({name: x for name, x in chosen.items() if not is_quantized(x)}, _quantized)
    for module in model.modules():
        if _own_quantized(module) and _HOOKS not in vars(module):
            vars(module)[_HOOKS] = (
                module.register_state_dict_post_hook(_save_decoded),
                module.register_load_state_dict_pre_hook(_load_quantized),
            )
    return model


def dequantize_weights(model: _Model) -> _Model:
    """Gives each quantized weight of the model its own bfloat16 memory again, with exactly the same
    values. It works in place, and returns the model."""
    _check_model(model, "dequantize_weights")
    _convert({name: x for name, x in model.named_parameters() if is_quantized(x)}, torch.clone)
    for module in model.modules():
        for hook in vars(module).pop(_HOOKS, ()):
            hook.remove()
    return model
