"""A step of PSGD or Muon, a piece at a time.

For each piece an in-place kernel updates the momenta, the method works out directions, and another
kernel moves the weights along them. Where ranks share the work, each takes a piece of its own in
every round. A DTensor's factors are kept by its owner alone. Replicas all keep theirs, so that any
can save.
"""

import collections
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from jax_opt._for_torch import matrix
from kernels_pallas.rules.move import Move
from torch_bridge._distributed import dtensor, owners
from torch_bridge._routes import directions, selection
from torch_bridge._routes.directions import Inputs, MethodCall
from torch_bridge._state.layout import Entry
from torch_bridge._step.passes import run_pass, with_rule
from torch_bridge._step.plan import Planner
from torch_bridge._step.whole import GroupStep

Piece = tuple[MethodCall, list[Entry]]

Round = dict[Any, Piece]
"""The piece of each rank that has one. Under None, that of a rank which works alone."""


def _decay_method(step: GroupStep) -> str:
    return step.group.get("weight_decay_method", "decoupled")


def _pieces_by_mesh(optimizer: Any, step: GroupStep) -> dict[Any, list[Piece]]:
    """Parameters are in one list if a single traced function takes them all."""
    alike, readings = collections.defaultdict(list), optimizer._readings.by_position
    for entry in step.entries:
        plan, momentum, _ = readings[entry.position]
        place = getattr(entry.param, "device_mesh", None), entry.param.device
        dtypes = entry.grad.dtype, entry.state[momentum[0]].dtype
        alike[place, plan, entry.state["step"], dtypes].append(entry)
    method, settings = optimizer._method(step.group), step.settings
    hyper = {name: x for name, x in settings.hyper.items() if name != "weight_decay"}
    lists = collections.defaultdict(list)
    for ((mesh, device), plan, count, _), entries in alike.items():
        route = selection.route_for_directions(settings.backend, device)
        due = optimizer._is_due(hyper, count)
        call = MethodCall(route, method, plan, hyper, step.grad_factor, settings.seed, count, due)
        lists[mesh].append((call, entries))
    return lists


def _rounds(optimizer: Any, step: GroupStep) -> Iterator[Round]:
    """Every rank finds the same ones."""
    for mesh, lists in _pieces_by_mesh(optimizer, step).items():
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
            by_rank = collections.defaultdict(list)
            for entry in same:
                by_rank[next(ranks)].append(entry)
            for rank, own in by_rank.items():
                queues[rank] += ((call, piece) for piece in directions.in_pieces(call, own))
        for turn in itertools.zip_longest(*queues.values()):
            yield {rank: piece for rank, piece in zip(queues, turn, strict=True) if piece}


def _inputs(optimizer: Any, call: MethodCall, entry: Entry) -> Inputs:
    _, momentum, own = optimizer._readings.by_position[entry.position]
    state, grad = entry.state, [entry.grad] * call.method.reads_gradient
    return Inputs(entry.position, [state[x] for x in momentum], grad, [state[x] for x in own])


_Found = tuple[list[torch.Tensor], list[tuple[list[torch.Tensor], torch.Tensor]]]
"""Each entry's direction; and buffers to overwrite, each list with the stack of its new values."""


def _changes(call: MethodCall, piece: list[Inputs], changed: list[torch.Tensor]) -> list[Any]:
    buffers = ([x.own[i] for x in piece] for i in call.changed_buffers)
    return list(zip(buffers, changed, strict=True))


def _find_whole(round: Round, inputs: dict[Any, list[Inputs]], replicas: Any) -> _Found:
    rank = None if replicas is None else dist.get_rank()
    ours = directions.compute(round[rank][0], inputs[rank]) if rank in round else []
    found: list[torch.Tensor] = []
    changes = []
    for owner, (call, entries) in round.items():
        results = ours if owner == rank else call.empty_results(len(entries))
        for tensor in results if owner is not None else ():
            dist.broadcast(tensor, owner, replicas)
        found += results[0].unbind()
        changes += _changes(call, inputs[owner], results[1:])
    return found, changes


def _find_sharded(round: Round, inputs: dict[Any, list[Inputs]]) -> _Found:
    rank, changes = dist.get_rank(), []
    sharded = [(k, x) for k, piece in inputs.items() for y in piece for x in y.momentum + y.grad]
    gathered = iter([x for x in owners.gather(sharded) if x is not None])
    wholes: list[Any] = []
    shards = []
    for owner, (call, entries) in round.items():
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


class PieceStepper:
    """A step that fails, as when memory runs out, leaves each parameter wholly stepped or not at
    all. If it is tried again on the same gradients, it takes up where it stopped."""

    def __init__(self) -> None:
        self._for_momenta, self._for_weights = Planner(), Planner()
        # By position: each gradient that a failed step has used, and its version then.
        self._used: dict[int, tuple[weakref.ref[Any], int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PieceStepper, ()

    def _is_used(self, entry: Entry) -> bool:
        if entry.position not in self._used:
            return False
        used, version = self._used[entry.position]
        grad: Any = entry.param.grad
        return grad._version == version and used() is grad

    def step(self, optimizer: Any, steps: list[GroupStep]) -> None:
        counts = [(entry, entry.state["step"]) for step in steps for entry in step.entries]
        try:
            for step in steps:
                entries = [x for x in step.entries if not self._is_used(x)]
                for entry in entries:
                    entry.state["step"] += not entry.param.numel()
                step = step._replace(entries=[x for x in entries if x.param.numel()])
                for round in _rounds(optimizer, step):
                    self._step_round(optimizer, step, round)
        except BaseException:
            grads: Any = {
                x.position: x.param.grad for x, count in counts if x.state["step"] > count
            }
            self._used |= {k: (weakref.ref(x), x._version) for k, x in grads.items()}
            raise
        self._used = {}

    def _step_round(self, optimizer: Any, step: GroupStep, round: Round) -> None:
        entries = [entry for _, piece in round.values() for entry in piece]
        inputs = {k: [_inputs(optimizer, call, x) for x in own] for k, (call, own) in round.items()}
        momenta = [list(map(dtensor.local, x.momentum)) for piece in inputs.values() for x in piece]
        counts = [entry.state["step"] for entry in entries]
        before = _Backup(momenta)
        try:
            self._average(optimizer, step, entries)
            if dtensor.is_sharded(entries[0].param):
                found, changes = _find_sharded(round, inputs)
            else:
                found, changes = _find_whole(round, inputs, optimizer._process_group)
            self._move(optimizer, step, entries, found)
        except BaseException:
            before.restore([x.state["step"] == n for x, n in zip(entries, counts, strict=True)])
            raise
        for buffers, new in changes:
            torch._foreach_copy_(buffers, new.unbind())
        for call, _ in round.values():
            call.route.finish()

    def _average(self, optimizer: Any, step: GroupStep, entries: list[Entry]) -> None:
        hyper, is_l2 = step.settings.hyper, _decay_method(step) == "l2"
        own = {"weight_decay": hyper["weight_decay"] * is_l2, "momentum": hyper["momentum"]}
        run_pass(
            self._for_momenta,
            optimizer.param_groups,
            with_rule(step.settings, step.settings.rule, own),
            [entry.position for entry in entries],
            [entry.grad for entry in entries],
            {entry.param: dict(entry.state) for entry in entries},  # the move counts the step
            0.0,
            step.grad_factor,
        )

    def _move(
        self, optimizer: Any, step: GroupStep, entries: list[Entry], along: list[torch.Tensor]
    ) -> None:
        method = _decay_method(step)
        decay = step.settings.hyper["weight_decay"] * (method != "l2")
        rule = Move("decoupled", matrix.DECAY_METHODS[method])
        run_pass(
            self._for_weights,
            optimizer.param_groups,
            with_rule(step.settings, rule, {"weight_decay": decay}),
            [entry.position for entry in entries],
            along,
            {entry.param: entry.state for entry in entries},
            step.rate,
            1.0,
        )


class _Backup:
    """A copy of each parameter's tensors, made with one operation for each shape."""

    def __init__(self, tensors: list[list[torch.Tensor]]) -> None:
        alike = collections.defaultdict(list)
        for row, its_own in enumerate(tensors):
            for x in its_own:
                alike[x.shape, x.dtype, x.device].append((row, x))
        self._copies = [(same, torch.stack([x for _, x in same])) for same in alike.values()]

    def restore(self, wanted: list[bool]) -> None:
        for same, copies in self._copies:
            for (row, tensor), copy in zip(same, copies, strict=True):
                if wanted[row]:
                    tensor.copy_(copy)
