"""Finds the whole weights that FSDP2 computes with.

An optimizer has only the shards, which do not know their modules. The whole weights stand in those
modules only during a forward pass.
"""

import functools
import importlib
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

Notice = Callable[[torch.Tensor, torch.Tensor, nn.Module], None]
"""It is given a shard, its whole weight, and the unit that gathers it."""


def _units() -> list[Any]:
    """Every module on which `fully_shard` was called. torch has no public list of them."""
    from torch.distributed.fsdp import FSDPModule  # which is slow to import

    try:
        known = importlib.import_module("torch.distributed._composable_state")._module_state_mapping
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"halfstep cannot find FSDP2's modules in torch {torch.__version__}, and would let "
            "long sums of their gradients stall; upgrade halfstep, or use torch 2.13"
        ) from error
    return [module for module in known if isinstance(module, FSDPModule)]


def _places(module: nn.Module, units: Container[nn.Module]) -> Iterator[tuple[nn.Module, str, Any]]:
    """The parameters of a unit, without those of the units inside it."""
    for name, param in module.named_parameters(recurse=False):
        yield module, name, param
    for child in module.children():
        yield from () if child in units else _places(child, units)


@torch.compiler.disable
def _after_gathering(places: list[Any], notice: Notice, unit: nn.Module, _: Any) -> None:
    for module, name, shard in places:
        notice(shard, module.get_parameter(name), unit)


def watch_gathering(shard_ids: Container[int], notice: Notice) -> list[RemovableHandle]:
    """Calls `notice` for each of these shards whenever its unit starts a forward pass."""
    hooks, units = [], set(_units())
    for unit in units:
        if places := [x for x in _places(unit, units) if id(x[2]) in shard_ids]:
            hook = functools.partial(_after_gathering, places, notice)
            hooks.append(unit.register_forward_pre_hook(hook))
    return hooks


def sums_replicas_in_16_bits(unit: Any) -> bool:
    """Whether HSDP holds a 16-bit sum that waits for its all-reduce. No hook can reach that."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    sums = (group._partial_reduce_output for group in groups)
    return any(x is not None and x.itemsize == 2 for x in sums)
