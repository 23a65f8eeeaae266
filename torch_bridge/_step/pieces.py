"""Cuts a group's matrices into pieces, deals those out to the ranks, and collects their directions.

Where ranks share the work, each takes one piece in every wave. A DTensor's factors are kept by its
owner alone. Replicas all keep theirs, so that any can save. A rank that holds whole experts
works on those alone.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from jax_opt._for_torch import matrix
from kernels_pallas.elementwise.noise import count_for_jax
from kernels_pallas.formats.coded import Format
from torch_bridge._distributed import dtensor, owners
from torch_bridge._routes import directions, selection
from torch_bridge._routes.directions import Inputs, MethodCall
from torch_bridge._routes.packing import packed_form
from torch_bridge._state.layout import State
from torch_bridge._step.whole import GroupStep


class MatrixFacts(NamedTuple):
    """What the check of a parameter has found, which holds until its tensors change."""

    plan: Any
    format: Format | None  # of its momentum
    momentum: list[str]  # the key of that in its state, or those of its codes and scales
    own: list[str]  # the keys of the method's own buffers, if this rank keeps them
    owner: int | None  # the rank that must gather it, if any
    place: dtensor.Place


class MatrixJob(NamedTuple):
    """A parameter that has a gradient and has been checked."""

    position: int
    param: torch.Tensor
    grad: torch.Tensor
    state: State
    facts: MatrixFacts


Piece = tuple[MethodCall, list[MatrixJob]]

PiecesByRank = dict[Any, Piece]
"""The piece of each rank that has one. Under None, that of a rank which works alone."""


def _pieces_by_mesh(
    step: GroupStep, method: matrix.Method, jobs: list[MatrixJob]
) -> dict[tuple[Any, bool], list[Piece]]:
    """Parameters are in one list if a single traced function takes them all. The keys are a mesh
    or None, and whether the parameters have owners."""
    alike, settings = collections.defaultdict(list), step.settings
    for job in jobs:
        plan, _, momentum, _, owner, _ = job.facts
        place = dtensor.distribution(job.param), job.param.device, owner is not None
        dtypes = job.grad.dtype, job.state[momentum[0]].dtype
        alike[place, plan, job.state["step"], dtypes].append(job)
    hyper = {name: x for name, x in settings.hyper.items() if name != "weight_decay"}
    lists = collections.defaultdict(list)
    for ((spread, device, has_owner), plan, count, _), same in alike.items():
        route = selection.route_for_directions(settings.backend, device)
        due = bool(method.is_due(hyper, count_for_jax(count), np))
        numbers = hyper, step.grad_factor, settings.seed, count, due
        call = MethodCall(route, method, plan, same[0].facts.format, *numbers)
        if spread and not has_owner:
            call = _for_local_layers(call, same[0].param)
        lists[spread and spread[0], has_owner].append((call, same))
    return lists


def _for_local_layers(call: MethodCall, param: torch.Tensor) -> MethodCall:
    first = dtensor.locate(param).box[0].start * call.plan.layering.count // len(param)
    plan = directions.with_shape(call.plan, tuple(dtensor.local(param).shape))
    return call._replace(plan=plan, first_layer=first)


def waves(
    step: GroupStep, method: matrix.Method, stepped: list[MatrixJob], replicas: Any
) -> Iterator[PiecesByRank]:
    """Every rank finds the same ones."""
    for (mesh, has_owner), lists in _pieces_by_mesh(step, method, stepped).items():
        jobs = [job for _, same in lists for job in same]
        dealt: list[Any] = [None] * len(jobs)
        if has_owner:
            dealt = [job.facts.owner for job in jobs]
        elif mesh is None and replicas is not None:
            loads = dict.fromkeys(dist.get_process_group_ranks(replicas), 0)
            dealt = owners.deal_out([job.param.shape for job in jobs], loads)
        queues: dict[Any, list[Piece]] = collections.defaultdict(list)
        ranks = iter(dealt)
        for call, same in lists:
            shares = collections.defaultdict(list)
            for job in same:
                shares[next(ranks)].append(job)
            for rank, own in shares.items():
                queues[rank] += ((call, piece) for piece in directions.in_pieces(call, own))
        for turn in itertools.zip_longest(*queues.values()):
            yield {rank: piece for rank, piece in zip(queues, turn, strict=True) if piece}


def inputs_of(call: MethodCall, job: MatrixJob) -> Inputs:
    momentum, own = job.facts.momentum, job.facts.own
    state, grad = job.state, [job.grad] * call.method.reads_gradient
    grad = [x.clone() if packed_form(dtensor.local(x)) else x for x in grad]  # which decodes it
    return Inputs(job.position, [state[x] for x in momentum], grad, [state[x] for x in own])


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
    for owner, (call, jobs) in by_rank.items():
        results = ours if owner == rank else call.empty_results(len(jobs))
        for tensor in results if owner is not None else ():
            dist.broadcast(tensor, owner, replicas)
        found += results[0].unbind()
        changes += _changes(call, inputs[owner], results[1:])
    return found, changes


def find_local(piece: Piece, inputs: list[Inputs]) -> _Found:
    """For DTensors of which each rank has whole layers, or none."""
    call, jobs = piece
    local = [
        Inputs(x.position, *(list(map(dtensor.local, each)) for each in x[1:])) for x in inputs
    ]
    has_layers = call.plan.layering.count > 0
    found, *changed = (
        directions.compute(call, local) if has_layers else call.empty_results(len(local))
    )
    shards = [dtensor.with_local(x.param, y) for x, y in zip(jobs, found.unbind(), strict=True)]
    return shards, _changes(call, local, changed)


def find_sharded(by_rank: PiecesByRank, inputs: dict[Any, list[Inputs]]) -> _Found:
    rank, changes = dist.get_rank(), []
    sharded = [(k, x) for k, piece in inputs.items() for y in piece for x in y.momentum + y.grad]
    gathered = iter([x for x in owners.gather(sharded) if x is not None])
    wholes: list[Any] = []
    shards = []
    for owner, (call, jobs) in by_rank.items():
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
        wholes += found.unbind() if owner == rank else [None] * len(jobs)
        like: Any = {"dtype": call.dtype, "memory_format": torch.contiguous_format}
        shards += [(owner, torch.empty_like(job.param, **like)) for job in jobs]
    owners.scatter(wholes, shards)
    return [shard for _, shard in shards], changes
