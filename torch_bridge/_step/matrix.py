"""A step of PSGD or Muon, a wave of pieces at a time.

For each wave an in-place kernel updates the momenta, the method works out directions, and another
kernel moves the weights along them.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.profiler import record_function

from jax_opt._for_torch import (
    DECAY_METHODS,
)
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.rules.move import Move
from torch_bridge._distributed import dtensor, owners
from torch_bridge._routes import directions, launch, overlap
from torch_bridge._routes.directions import Inputs, MethodCall
from torch_bridge._routes.route import Number, StepValues, Tensors, count_for_jax
from torch_bridge._state.settings import Settings
from torch_bridge._step.changes import Active
from torch_bridge._step.jobs import Job
from torch_bridge._step.pieces import PiecesByRank
from torch_bridge._tensors import torch_dtype

_Pieces = dict[Any, tuple[MethodCall, list[Inputs]]]  # by rank

_Found = tuple[list[torch.Tensor], list[tuple[list[torch.Tensor], torch.Tensor]]]
"""This rank's part of each direction, and the method's buffers to overwrite: pairs of a list of
buffers and the stack of their new values."""


def _changes(call: MethodCall, piece: list[Inputs], changed: list[torch.Tensor]) -> list[Any]:
    buffers = ([x.own[i] for x in piece] for i in call.changed_buffers)
    return list(zip(buffers, changed, strict=True))


def _find_whole(by_rank: _Pieces, replicas: Any) -> _Found:
    rank = None if replicas is None else dist.get_rank()
    ours = directions.compute(*by_rank[rank]) if rank in by_rank else []
    found, changes = [], []
    for owner, (call, piece) in by_rank.items():
        results = ours if owner == rank else call.empty_results(len(piece))
        for tensor in results if owner is not None else ():
            dist.broadcast(tensor, owner, replicas)
        found += list(results[0].unbind())
        changes += _changes(call, piece, results[1:])
    return found, changes


def _find_local(call: MethodCall, piece: list[Inputs]) -> _Found:
    """For DTensors of which each rank has whole layers, or none."""
    local = [Inputs(x.position, *(list(map(dtensor.local, y)) for y in x[1:])) for x in piece]
    has_layers = call.plan.layering.count > 0
    results = directions.compute(call, local) if has_layers else call.empty_results(len(local))
    return list(results[0].unbind()), _changes(call, local, results[1:])


def _find_sharded(by_rank: _Pieces) -> _Found:
    rank, changes = dist.get_rank(), []
    inputs = [(owner, x) for owner, (_, piece) in by_rank.items() for x in piece]
    sharded = [(owner, tensor) for owner, x in inputs for tensor in x.momentum + x.grad]
    gathered = iter([x for x in owners.gather(sharded) if x is not None])

    def take(shards: list[torch.Tensor]) -> list[torch.Tensor]:
        return [next(gathered) for _ in shards]

    wholes: list[Any] = []
    shards = []
    for owner, (call, piece) in by_rank.items():
        if owner == rank:
            whole = [x._replace(momentum=take(x.momentum), grad=take(x.grad)) for x in piece]
            found, *changed = directions.compute(call, whole)
            found, changes = (
                found.view(-1, *piece[0].momentum[0].shape),
                _changes(call, whole, changed),
            )
        wholes += found.unbind() if owner == rank else [None] * len(piece)
        shards += [(owner, torch.empty_like(x.momentum[0], dtype=call.dtype)) for x in piece]
    owners.scatter(wholes, shards)
    return [dtensor.local(shard) for _, shard in shards], changes


def _move(job: Job, decay_method: str, number: int, count: int) -> launch.Request:
    """Its tensors are the wave's directions, then its weights, and then any bytes of errors."""
    member, work, backend, needs_copy, _ = job.request
    rule, feedback = Move("decoupled", DECAY_METHODS[decay_method]), "int8" if job.error else None
    dtypes = Operands(
        torch_dtype(job.plan.dtype), work.dtypes.weight, (torch.uint8,) * len(job.error)
    )
    work = work._replace(
        body=Step(rule, decay_method != "l2", error_feedback=feedback), dtypes=dtypes
    )
    member = member._replace(
        operands=dtypes.like(range(number, 3 * count, count)[: len(dtypes.flat)])
    )
    return launch.Request(member, work, backend, (False, needs_copy[1]))


class Wave:
    """The pieces that the ranks work on at one time. It is kept with its plan."""

    def __init__(
        self, by_rank: PiecesByRank, active: Active, settings: Sequence[Settings], replicas: Any
    ) -> None:
        jobs = [job for _, piece in by_rank.values() for job in piece]
        members = [job.request.member for job in jobs]
        self._by_rank, self._replicas, self._group = by_rank, replicas, members[0].group
        self._rows, self._weights = [x.row for x in members], [x.operands.weight for x in members]
        if any(job.error for job in jobs):  # a weight fills the place of a byte that it lacks
            self._weights += [job.error_at or job.request.member.operands.weight for job in jobs]
        self._is_sharded = dtensor.is_sharded(active.params[self._rows[0]])
        self._has_owners, own = jobs[0].owner is not None, settings[self._group]
        self._reads_gradient = own.method.reads_gradient
        turns = overlap.turns([dtensor.local(active.params[row]) for row in self._rows])
        self._momentum = launch.prepare([job.request for job in jobs], turns)
        moves = [_move(job, own.decay_method, i, len(jobs)) for i, job in enumerate(jobs)]
        self._move = launch.prepare(moves, turns)
        self.devices = self._momentum.devices | self._move.devices
        # The momenta are copied, one stack for each shape, in case the step fails.
        alike = collections.defaultdict(list)
        for job, member in zip(jobs, members, strict=True):
            for key, index in zip(job.moments, member.operands.kept.flat[1:], strict=True):
                shard = dtensor.local(active.states[member.row][key])
                alike[shard.shape, shard.dtype, shard.device].append((member.row, index))
        self._momenta = list(alike.values())

    def _inputs(self, job: Job, active: Active) -> Inputs:
        member, work = job.request[:2]
        state, grad = active.states[member.row], [active.grads[member.row]] * self._reads_gradient
        if work.body.source_format or job.request.needs_copy[0]:
            grad = [x.clone() for x in grad]  # which has plain values at its address
        momentum, own = ([state[key] for key in keys] for keys in (job.moments, job.own))
        return Inputs(member.position, momentum, grad, own)

    def _find(self, own: Settings, counts: Sequence[int], factor: Number, active: Active) -> _Found:
        by_rank = {}
        for rank, (call, jobs) in self._by_rank.items():
            count = count_for_jax(counts[jobs[0].request.member.row])
            due = bool(call.method.is_due(own.hyper, count, np))
            values = directions.Values(own.hyper, own.sign * factor, (*own.seed, count), due)
            by_rank[rank] = call._replace(values=values), [self._inputs(x, active) for x in jobs]
        if not self._is_sharded:
            return _find_whole(by_rank, self._replicas)
        return _find_sharded(by_rank) if self._has_owners else _find_local(*by_rank[None])

    def run(
        self,
        settings: Sequence[Settings],
        values: StepValues,
        factor: Number,
        active: Active,
        tensors: Tensors,
    ) -> None:
        """`values` are those of the momentum's rule. If this fails, as when memory runs out, each
        parameter is wholly stepped or not at all."""
        flat, groups, live = tensors.flat, values.groups, values.on_device
        before = [torch.stack([flat[index] for _, index in same]) for same in self._momenta]
        try:
            with record_function("halfstep_momentum"):
                for each in self._momentum.each:
                    each(values._replace(written=set()), tensors)
            found, changes = self._find(settings[self._group], values.counts, factor, active)
            # The move takes the seed, the rate and the decay, and no factor for the directions.
            values = values._replace(groups=[(*x[:4], 1.0) for x in groups])
            values = values._replace(on_device=live._replace(factor=None))
            with record_function("halfstep_weights"):
                for each in self._move.each:
                    each(values, Tensors.located(found + [flat[i] for i in self._weights]))
        except BaseException:
            for same, copies in zip(self._momenta, before, strict=True):
                for (row, index), copy in zip(same, copies, strict=True):
                    if row not in values.written:
                        flat[index].copy_(copy)
            raise
        values.written.update(self._rows)  # also those with no element on this rank
        for buffers, new in changes:
            torch._foreach_copy_(buffers, new.unbind())
        for call, _ in self._by_rank.values():
            call.route.finish()
