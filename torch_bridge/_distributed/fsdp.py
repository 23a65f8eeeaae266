"""Finds the whole weights that FSDP2 computes with.

An optimizer has only the shards, which know neither those nor their modules. torch has no public
way from one to the other, so all that reads FSDP2's private state is here.
"""

import importlib
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

Notice = Callable[[torch.Tensor, torch.Tensor, Any], None]
"""It is given a shard, its whole weight, and the group of parameters in which FSDP2 reduces it."""


def _units() -> list[tuple[Any, list[tuple[Any, Any]]]]:
    """Every module on which `fully_shard` was called, with FSDP2's records of its parameters and of
    their groups."""
    from torch.distributed.fsdp import FSDPModule  # which is slow to import

    def records(state: Any) -> list[tuple[Any, Any]]:
        is_plural = hasattr(state, "_fsdp_param_groups")  # after torch 2.11
        groups = state._fsdp_param_groups if is_plural else filter(None, [state._fsdp_param_group])
        return [(param, group) for group in groups for param in group.fsdp_params]

    try:
        known = importlib.import_module("torch.distributed._composable_state")._module_state_mapping
        return [(x, records(x._get_fsdp_state())) for x in known if isinstance(x, FSDPModule)]
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"halfstep cannot find FSDP2's weights in torch {torch.__version__}, and would let "
            "long sums of their gradients stall; upgrade halfstep, or use torch 2.13"
        ) from error


def _notice_once(unit: Any, records: list[tuple[Any, Any]], notice: Notice) -> RemovableHandle:
    @torch.compiler.disable
    def after_gathering(*_: Any) -> None:
        hook.remove()
        for param, group in records:
            notice(param.sharded_param, param.unsharded_param, group)

    hook = unit.register_forward_pre_hook(after_gathering)
    return hook


def watch_gathering(shard_ids: Container[int], notice: Notice) -> list[RemovableHandle]:
    """Calls `notice` for each of these shards when its module next starts a forward pass."""
    own = (
        (unit, [x for x in each if id(x[0].sharded_param) in shard_ids]) for unit, each in _units()
    )
    return [_notice_once(unit, records, notice) for unit, records in own if records]


def sums_replicas_in_16_bits(group: Any) -> bool:
    """Whether HSDP holds a 16-bit sum that waits for its all-reduce. No hook can reach that."""
    return group._partial_reduce_output is not None and group._partial_reduce_output.itemsize == 2
