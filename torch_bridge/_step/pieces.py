"""Cuts a method's matrices into pieces, and shares those out among the ranks.

Where ranks share the work, each takes one piece in every wave. A DTensor's factors are kept by its
owner alone. Replicas all keep theirs, so that any can save. A rank that holds whole experts
works on those alone.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from jax_opt._for_torch import matrix
from torch_bridge._distributed import dtensor, owners
from torch_bridge._routes import directions, selection
from torch_bridge._routes.directions import MethodCall
from torch_bridge._state.settings import Settings
from torch_bridge._step.changes import Active
from torch_bridge._step.jobs import Job

Piece = tuple[MethodCall, list[Job]]

PiecesByRank = dict[Any, Piece]
"""The piece of each rank that has one. Under None, that of a rank which works alone."""


def _call(job: Job, param: Any, settings: Settings) -> MethodCall:
    plan, first_layer = job.plan, 0
    if dtensor.is_sharded(param) and job.owner is None:  # this rank has whole layers, or none
        first_layer = dtensor.locate(param).box[0].start * plan.layering.count // len(param)
        plan = directions.with_shape(plan, tuple(dtensor.local(param).shape))
    route = selection.route_for_directions(settings.backend, param.device)
    origins = matrix.layer_origins(plan, first_layer)
    return MethodCall(route, settings.method, plan, job.request.work.body.format, origins)


def waves(
    jobs: list[Job], active: Active, settings: Sequence[Settings], replicas: Any
) -> Iterator[PiecesByRank]:
    """Every rank finds the same ones."""
    # Ranks take turns over the jobs of one group and mesh. Among those, jobs are in one list if a
    # single traced function takes them all.
    shared: dict[Any, dict[Any, list[Job]]] = collections.defaultdict(dict)
    for job in jobs:
        member, work = job.request[:2]
        param, count = active.params[member.row], active.states[member.row]["step"]
        dtypes = active.grads[member.row].dtype, work.dtypes.moments
        kind = dtensor.distribution(param), param.device, job.plan, count, dtypes
        among = member.group, getattr(param, "device_mesh", None), job.owner is not None
        shared[among].setdefault(kind, []).append(job)
    for (group, mesh, _), lists in shared.items():
        own = [job for same in lists.values() for job in same]
        ranks = [job.owner for job in own]
        if mesh is None and replicas is not None:
            loads = dict.fromkeys(dist.get_process_group_ranks(replicas), 0)
            ranks = [*owners.assign([job.plan.layering.shape for job in own], loads)]
        queues: dict[Any, list[Piece]] = collections.defaultdict(list)
        remaining = iter(ranks)
        for same in lists.values():
            call = _call(same[0], active.params[same[0].request.member.row], settings[group])
            shares = collections.defaultdict(list)
            for job in same:
                shares[next(remaining)].append(job)
            for rank, share in shares.items():
                queues[rank] += ((call, piece) for piece in directions.in_pieces(call, share))
        for turn in itertools.zip_longest(*queues.values()):
            yield {rank: piece for rank, piece in zip(queues, turn, strict=True) if piece}
