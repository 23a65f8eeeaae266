"""A step of PSGD or Muon, a piece at a time.

For each piece an in-place kernel updates the momenta, the method works out directions, and another
kernel moves the weights along them.
"""

import collections
import dataclasses
from typing import Any, NamedTuple

import torch
from torch.profiler import record_function

from jax_opt._for_torch import matrix
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Stored
from kernels_pallas.rules.move import Move
from torch_bridge._distributed import dtensor
from torch_bridge._routes.launch import Job, Launcher
from torch_bridge._routes.packing import in_slot
from torch_bridge._step.pieces import (
    MatrixJob,
    PiecesByRank,
    find_local,
    find_sharded,
    find_whole,
    inputs_of,
    waves,
)
from torch_bridge._step.whole import GroupStep


class MatrixGroup(NamedTuple):
    """The step of one group's matrices."""

    step: GroupStep
    method: matrix.Method
    jobs: list[MatrixJob]
    replicas: Any  # the process group whose ranks share the work, or None

    @property
    def decay_method(self) -> str:
        return self.step.group.get("weight_decay_method", "decoupled")


def step_matrices(group: MatrixGroup, launcher: Launcher) -> None:
    """If it fails, as when memory runs out, each parameter is wholly stepped or not at all."""
    for job in group.jobs:
        job.state["step"] += not job.param.numel()
    filled = [job for job in group.jobs if job.param.numel()]
    for by_rank in waves(group.step, group.method, filled, group.replicas):
        _step_wave(group, by_rank, launcher)


def _step_wave(group: MatrixGroup, by_rank: PiecesByRank, launcher: Launcher) -> None:
    jobs = [job for _, piece in by_rank.values() for job in piece]
    inputs = {k: [inputs_of(call, x) for x in own] for k, (call, own) in by_rank.items()}
    momenta = [list(map(dtensor.local, x.momentum)) for piece in inputs.values() for x in piece]
    before, moved = _Backup(momenta), set[int]()
    try:
        _update_momenta(group, jobs, momenta, launcher)
        if jobs[0].facts.owner is not None:
            found, changes = find_sharded(by_rank, inputs)
        elif dtensor.is_sharded(jobs[0].param):
            found, changes = find_local(by_rank[None], inputs[None])
        else:
            found, changes = find_whole(by_rank, inputs, group.replicas)
        _move_weights(group, jobs, found, launcher, moved)
    except BaseException:
        before.restore([number not in moved for number in range(len(jobs))])
        raise
    finally:
        for number in moved:
            jobs[number].state["step"] += 1
    for buffers, new in changes:
        torch._foreach_copy_(buffers, new.unbind())
    for call, _ in by_rank.values():
        call.route.finish()


def _launched(job: MatrixJob, body: Step, operands: Operands) -> Job:
    return Job(body, operands, job.position, job.state["step"], job.facts.place)


@record_function("halfstep_momentum")
def _update_momenta(
    group: MatrixGroup, jobs: list[MatrixJob], momenta: list[list[torch.Tensor]], launcher: Launcher
) -> None:
    settings, is_l2, launched = group.step.settings, group.decay_method == "l2", []
    # Only L2 decay makes this pass read the weights.
    rule = dataclasses.replace(settings.rule, decay="l2" if is_l2 else "decoupled")
    for job, arrays in zip(jobs, momenta, strict=True):
        source, source_format = in_slot(dtensor.local(job.grad))
        momentum = Stored(*arrays) if job.facts.format else arrays[0]
        body = Step(rule, format=job.facts.format, source_format=source_format)
        operands = Operands(source, dtensor.local(job.param), (momentum,))
        launched.append(_launched(job, body, operands))
    hyper = settings.hyper["weight_decay"] * is_l2, settings.hyper["momentum"]
    launcher(settings.backend, launched, settings.seed, 0.0, hyper, group.step.grad_factor)


@record_function("halfstep_weights")
def _move_weights(
    group: MatrixGroup,
    jobs: list[MatrixJob],
    directions: list[torch.Tensor],
    launcher: Launcher,
    moved: set[int],
) -> None:
    settings, rate = group.step.settings, group.step.rate
    decay = settings.hyper["weight_decay"] * (group.decay_method != "l2")
    body = Step(Move("decoupled", matrix.DECAY_METHODS[group.decay_method]))
    launched = [
        _launched(job, body, Operands(dtensor.local(direction), dtensor.local(job.param)))
        for job, direction in zip(jobs, directions, strict=True)
    ]
    launcher(settings.backend, launched, settings.seed, rate, [decay], written=moved)


class _Backup:
    """A copy of each parameter's tensors, made with one operation for each shape."""

    def __init__(self, tensors: list[list[torch.Tensor]]) -> None:
        alike = collections.defaultdict(list)
        for row, of_param in enumerate(tensors):
            for x in of_param:
                alike[x.shape, x.dtype, x.device].append((row, x))
        self._copies = [(same, torch.stack([x for _, x in same])) for same in alike.values()]

    def restore(self, wanted: list[bool]) -> None:
        for same, copies in self._copies:
            for (row, tensor), copy in zip(same, copies, strict=True):
                if wanted[row]:
                    tensor.copy_(copy)
