"""Cuts a group's matrices into pieces, deals those out to the ranks, and collects their directions.

Where ranks share the work, each takes one piece in every wave. A DTensor's factors are kept by its
owner alone. Replicas all keep theirs, so that any can save.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from kernels_pallas.elementwise.noise import count_for_jax
from torch_bridge._distributed import dtensor, owners
from torch_bridge._routes import directions, selection
from torch_bridge._routes.directions import Inputs, MethodCall
from torch_bridge._routes.packing import packed_form
from torch_bridge._state.layout import State
from torch_bridge._step.whole import GroupStep


class Buffers(NamedTuple):
    """A parameter's plan, and the keys of the state that this rank keeps for it."""

    plan: Any
    momentum: list[str]  # or its codes and scales
    own: list[str]


class CheckedParam(NamedTuple):
    """A parameter that has a gradient and has been checked."""

    position: int
    param: torch.Tensor
    grad: torch.Tensor
    state: State
    buffers: Buffers


Piece = tuple[MethodCall, list[CheckedParam]]

PiecesByRank = dict[Any, Piece]
"""The piece of each rank that has one. Under None, that of a rank which works alone."""


def _pieces_by_mesh(
    optimizer: Any, step: GroupStep, entries: list[CheckedParam]
) -> dict[Any, list[Piece]]:
    """Parameters are in one list if a single traced function takes them all."""
    alike = collections.defaultdict(list)
    for entry in entries:
        plan, momentum, _ = entry.buffers
        place = getattr(entry.param, "device_mesh", None), entry.param.device
        dtypes = entry.grad.dtype, entry.state[momentum[0]].dtype
        alike[place, plan, entry.state["step"], dtypes].append(entry)
    method, settings = optimizer._method(step.group), step.settings
    hyper = {name: x for name, x in settings.hyper.items() if name != "weight_decay"}
    lists = collections.defaultdict(list)
    for ((mesh, device), plan, count, _), same in alike.items():
        route = selection.route_for_directions(settings.backend, device)
        due = bool(method.is_due(hyper, count_for_jax(count), np))
        numbers = hyper, step.grad_factor, settings.seed, count, due
        call = MethodCall(route, method, plan, settings.format_for(same[0].param), *numbers)
        lists[mesh].append((call, same))
    return lists


def waves(optimizer: Any, step: GroupStep, stepped: list[CheckedParam]) -> Iterator[PiecesByRank]:
    """Every rank finds the same ones."""
    for mesh, lists in _pieces_by_mesh(optimizer, step, stepped).items():
        entries = [entry for _, same in lists for entry in same]
        dealt: list[Any] = [None] * len(entries)
        if mesh is not None:
            dealt = [optimizer._owner(entry.param) for entry in entries]
        elif optimizer._process_group is not None:
            loads = dict.fromkeys(dist.get_process_group_ranks(optimizer._process_group), 0)
            dealt = owners.deal_out([entry.param.shape for entry in entries], loads)
        queues: dict[Any, list[Piece]] = collections.defaultdict(list)
        ranks = iter(dealt)
        for call, same in lists:
            shares = collections.defaultdict(list)
            for entry in same:
                shares[next(ranks)].append(entry)
            for rank, own in shares.items():
                queues[rank] += ((call, piece) for piece in directions.in_pieces(call, own))
        for turn in itertools.zip_longest(*queues.values()):
            yield {rank: piece for rank, piece in zip(queues, turn, strict=True) if piece}


def inputs_of(call: MethodCall, entry: CheckedParam) -> Inputs:
    _, momentum, own = entry.buffers
    state, grad = entry.state, [entry.grad] * call.method.reads_gradient
    grad = [x.clone() if packed_form(dtensor.local(x)) else x for x in grad]  # which decodes it
    return Inputs(entry.position, [state[x] for x in momentum], grad, [state[x] for x in own])


_Found = tuple[list[torch.Tensor], list[tuple[list[torch.Tensor], torch.Tensor]]]
"""Each parameter's direction, and the method's buffers to overwrite: pairs of a list of buffers and
the stack of their new values."""


def _changes(call: MethodCall, piece: list[Inputs], changed: list[torch.Tensor]) -> list[Any]:
    buffers = ([x.own[i] for x in piece] for i in call.changed_buffers)
    return list(zip(buffers, changed, strict=True))


def find_whole(by_rank: PiecesByRank, inputs: dict[Any, list[Inputs]], replicas: Any) -> _Found:
    rank = None if replicas is None else dist.get_rank()
    ours = directions.compute(by_rank[rank][0], inputs[rank]) if rank in by_rank else []
    found: list[torch.Tensor] = []
    changes = []
    for owner, (call, entries) in by_rank.items():
        results = ours if owner == rank else call.empty_results(len(entries))
        for tensor in results if owner is not None else ():
            dist.broadcast(tensor, owner, replicas)
        found += results[0].unbind()
        changes += _changes(call, inputs[owner], results[1:])
    return found, changes


def find_sharded(by_rank: PiecesByRank, inputs: dict[Any, list[Inputs]]) -> _Found:
    rank, changes = dist.get_rank(), []
    sharded = [(k, x) for k, piece in inputs.items() for y in piece for x in y.momentum + y.grad]
    gathered = iter([x for x in owners.gather(sharded) if x is not None])
    wholes: list[Any] = []
    shards = []
    for owner, (call, entries) in by_rank.items():
        if owner == rank:
            piece = [
                x._replace(
                    momentum=[next(gathered) for _ in x.momentum],
                    grad=[next(gathered) for _ in x.grad],
                )
                for x in inputs[rank]
            ]
            found, *changed = directions.compute(call, piece)
            changes = _changes(call, piece, changed)
        wholes += found.unbind() if owner == rank else [None] * len(entries)
        like: Any = {"dtype": call.dtype, "memory_format": torch.contiguous_format}
        shards += [(owner, torch.empty_like(entry.param, **like)) for entry in entries]
    owners.scatter(wholes, shards)
    return [shard for _, shard in shards], changes
