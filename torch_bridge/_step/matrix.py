"""What PSGD and Muon share in torch.

The in-place kernels update the momenta. Then, in rounds of bounded size, JAX works out directions,
and the kernels move the weights along them. On several ranks each works out those of its own
tensors. It alone keeps a DTensor's factors, while under DDP all keep them, so that any can save.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from jax_opt._for_torch import matrix
from kernels_pallas.formats.plain import compute_dtype
from kernels_pallas.rules.sgd import Sgd
from torch_bridge import _tensors
from torch_bridge._distributed import ddp, dtensor, owners
from torch_bridge._routes import directions, exchange
from torch_bridge._routes.devices import finish_copies
from torch_bridge._routes.directions import Job, Request
from torch_bridge._state import layout, quantised
from torch_bridge._state.layout import Entry, Group, Layout, State
from torch_bridge._step.passes import run_pass, with_rule
from torch_bridge._step.plan import Planner
from torch_bridge._step.readings import Reading, Readings
from torch_bridge._step.settings import Settings, plain
from torch_bridge._step.whole import Taker, WholeTensorOptimizer

_MOVE = Sgd("decoupled")

Round = dict[Any, list[Entry]]
"""The entries of one exchange on each rank that has any."""


def arithmetic_dtype(param: torch.Tensor) -> np.dtype:
    return compute_dtype(_tensors.jax_dtype(param.dtype))


def _split(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([x.numel() for x in like])
    return [p if x.ndim == 1 else p.view(x.shape) for p, x in zip(parts, like, strict=True)]


class MatrixOptimizer(WholeTensorOptimizer):
    """The rule of its settings is that of the momentum."""

    _plan_names: ClassVar[tuple[str, ...]]  # the settings that `_plan` reads

    def _plan(self, group: Group, param: torch.Tensor, name: str = "a parameter") -> Any:
        raise NotImplementedError

    def _method(self, group: Group) -> matrix.Method:
        raise NotImplementedError

    def _is_due(self, hyper: dict[str, Any], count: int) -> bool:
        return True

    # State

    @functools.cached_property
    def _owners(self) -> WeakIdKeyDictionary:
        return WeakIdKeyDictionary()

    def _owner(self, param: torch.Tensor) -> int:
        """Of a DTensor. It follows from the shapes, and adding a group moves no earlier one's."""
        if param not in self._owners:
            loads: dict[Any, dict[int, int]] = {}
            for group in self.param_groups:
                for mesh in dtensor.meshes_of(group["params"]):
                    params = [p for p in group["params"] if getattr(p, "device_mesh", None) == mesh]
                    its_loads = loads.setdefault(mesh, dict.fromkeys(owners.ranks_of(mesh), 0))
                    dealt = owners.deal_out([p.shape for p in params], its_loads)
                    for each, owner in zip(params, dealt, strict=True):
                        self._owners.setdefault(each, owner)
        return self._owners[param]

    def _is_ours(self, param: torch.Tensor) -> bool:
        return not dtensor.is_sharded(param) or self._owner(param) == dist.get_rank()

    def _own_layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        return layout.layout_of(self._plan(group, param, name).buffers(), param, None)

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        settings, own = self._settings_reader.read(group), self._own_layout(group, param, name)
        momentum = layout.rule_layout(
            settings.rule, param, name, settings.options.state_dtype, False
        )
        return momentum | (own if self._is_ours(param) else {})

    def _in_format(self, group: Group, param: torch.Tensor, name: str, state: State) -> State:
        state = dict(state)
        for key, stored in self._own_layout(group, param, name).items():
            if key in state:
                layout.check_buffer(name, key, state[key], stored)
                whole = dtensor.whole(state.pop(key))
                state |= {key: whole} if self._is_ours(param) else {}
        rule = self._settings_reader.read(group).rule
        return quantised.in_layout(name, rule, state, self._layout(group, param, name), param)

    def state_dict(self) -> dict[str, Any]:
        """As in torch.optim. With DTensors every rank must call it: each gets a shard of every
        factor, so that a checkpoint does not depend on which rank kept it."""
        saved = super().state_dict()
        for group, keys in zip(self.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], keys["params"], strict=True):
                if dtensor.is_sharded(param) and (state := saved["state"].get(key)):
                    shards = {
                        name: dtensor.empty_by_rows(param, stored.shape, stored.dtype)
                        for name, stored in self._own_layout(group, param, "a parameter").items()
                    }
                    if shards:
                        wholes = [state[name] if self._is_ours(param) else None for name in shards]
                        owners.scatter(wholes, [(self._owner(param), x) for x in shards.values()])
                        saved["state"][key] = state | shards
        return saved

    # The step

    @functools.cached_property
    def _planners(self) -> tuple[Planner, Planner]:
        """For the momenta, and for the weights."""
        return Planner(), Planner()

    @functools.cached_property
    def _replicas(self) -> Any:
        """A weak reference to the DDP whose ranks all step these same parameters, or None."""
        params = [param for group in self.param_groups for param in group["params"]]
        if (wrapper := ddp.wrapper_of(params)) is None or wrapper.process_group.size() == 1:
            return None
        # Under ZeroRedundancyOptimizer, each rank has other ones.
        numbers = {id(param): number for number, param in enumerate(wrapper.parameters())}
        ours = tuple(numbers.get(id(param), -1) for param in params)
        # Objects would be gathered on the current GPU, which need not be this rank's.
        digest = hash(ours) // 2
        marks = torch.tensor(
            [digest, -digest, -1 in ours], device=next(wrapper.parameters()).device
        )
        dist.all_reduce(marks, dist.ReduceOp.MAX, wrapper.process_group)
        is_shared = marks.tolist() == [digest, -digest, False]
        return weakref.ref(wrapper) if is_shared else None

    def _prepare(self, settings: list[Settings]) -> Any:
        self._replica_group()  # the first call is a collective, which ranks with no gradient join
        return super()._prepare(settings)

    @functools.cached_property
    def _readings(self) -> Readings:
        return Readings()

    def _reading(self, settings: Settings, taker: Taker) -> Reading:
        plan = self._plan(self.param_groups[taker.group], taker.param)
        momentum = layout.kept_names(settings.rule, taker.param, settings.options.state_dtype)
        own = [buffer.torch_name for buffer in plan.buffers()]
        return Reading(plan, momentum, own if self._is_ours(taker.param) else [])

    def _checked_states(self, settings: list[Settings], takers: list[Taker]) -> list[State]:
        outline = (
            [(x.position, x.group) for x in takers],
            [each.structure for each in settings],
            # As text, since stacked=True and stacked=1 are equal, and mean different axes.
            repr([plain(group[name]) for group in self.param_groups for name in self._plan_names]),
        )
        states: list[Any] = [self.state.get(x.param) for x in takers]
        if not self._readings.still_hold(outline, takers, states):
            states = super()._checked_states(settings, takers)
            readings = [self._reading(settings[x.group], x) for x in takers]
            self._readings.remember(outline, takers, states, readings)
        return states

    def _replica_group(self) -> Any:
        wrapper = self._replicas and self._replicas()
        # Inside `join`, ranks that have run out of data take no more steps.
        return None if wrapper is None or wrapper._join_config.enable else wrapper.process_group

    def _step_group(
        self, group: Group, hyper: dict[str, Any], entries: list[Entry], grad_factor: float
    ) -> None:
        settings, rate = self._settings_reader.read(group), hyper["learning_rate"]
        decay_method = group.get("weight_decay_method", "decoupled")
        decay = hyper["weight_decay"] if decay_method == "l2" else 0.0
        run_pass(
            self._planners[0],
            self.param_groups,
            with_rule(
                settings, settings.rule, {"weight_decay": decay, "momentum": hyper["momentum"]}
            ),
            [entry.position for entry in entries],
            [entry.grad for entry in entries],
            {entry.param: dict(entry.state) for entry in entries},  # the step is counted later
            *(rate, grad_factor),
        )

        def move(moved: list[Entry], along: list[torch.Tensor]) -> None:
            number = arithmetic_dtype(moved[0].param).type
            shrink = (
                number(hyper["weight_decay"]) * number(rate) ** matrix.DECAY_METHODS[decay_method]
            )
            own = {"weight_decay": 0.0 if decay else float(shrink), "momentum": 0, "dampening": 0}
            positions, states = [x.position for x in moved], {x.param: x.state for x in moved}
            moving = with_rule(settings, _MOVE, own)
            # With the rate in the directions' factor, the decay need not be a multiple of it.
            run_pass(
                self._planners[1], self.param_groups, moving, positions, along, states, 1.0, rate
            )

        numbers = {k: x for k, x in hyper.items() if k not in ("learning_rate", "weight_decay")}
        alike = collections.defaultdict(list)
        for entry in entries:
            if entry.param.numel():
                place = getattr(entry.param, "device_mesh", None), entry.param.device
                alike[place, arithmetic_dtype(entry.param), entry.state["step"]].append(entry)
            else:
                entry.state["step"] += 1
        trained = {id(p) for p in group["params"] if p.requires_grad}
        is_regular = len({key[-1] for key in alike}) == 1 and len(entries) >= len(trained)
        for ((mesh, _), _, count), members in alike.items():
            request = Request(
                *(self._method(group), group["backend"], numbers, grad_factor),
                *(settings.seed, count, self._is_due(hyper, count)),
            )
            replicas = self._replica_group() if mesh is None else None
            for each in self._rounds(members, replicas, is_regular):
                if mesh is None:
                    self._step_replicated(request, each, replicas, move)
                else:
                    self._step_sharded(request, each, move)

    def _rounds(self, entries: list[Entry], replicas: Any, is_regular: bool) -> Iterator[Round]:
        """Every rank finds the same ones."""
        dealt: list[Any] = [None] * len(entries)
        if dtensor.is_sharded(entries[0].param):
            dealt = [self._owner(entry.param) for entry in entries]
        elif replicas is not None:
            loads = dict.fromkeys(dist.get_process_group_ranks(replicas), 0)
            dealt = owners.deal_out([entry.param.shape for entry in entries], loads)
        queues: dict[Any, list[list[Entry]]] = {}
        for owner in dict.fromkeys(dealt):
            own = [entry for entry, its in zip(entries, dealt, strict=True) if its == owner]
            own.sort(key=lambda entry: entry.param.shape)
            sizes = [entry.param.numel() for entry in own]
            queues[owner] = [own[part] for part in directions.in_rounds(sizes, own[0].param.device)]
            if not is_regular:  # each mixture of shapes would be compiled, as with experts
                queues[owner] = [
                    batch
                    for each in queues[owner]
                    for _, same in itertools.groupby(each, lambda entry: entry.param.shape)
                    for batch in exchange.batches([*same], len(each))
                ]
        for turn in itertools.zip_longest(*queues.values()):
            yield {owner: own for owner, own in zip(queues, turn, strict=True) if own}

    def _job(self, method: matrix.Method, entry: Entry) -> Job:
        plan, momentum, own = self._readings.by_position[entry.position]
        read = [*(entry.state[name] for name in momentum), *[entry.grad] * method.reads_gradient]
        return Job(plan, entry.position, read, [entry.state[name] for name in own])

    def _step_replicated(self, request: Request, each: Round, replicas: Any, move: Any) -> None:
        jobs = {k: [self._job(request.method, x) for x in own] for k, own in each.items()}
        rank = None if replicas is None else dist.get_rank()
        ours = list(directions.compute(request, jobs[rank])) if rank in jobs else []
        for owner, entries in each.items():
            params = [entry.param for entry in entries]
            tensors = params, directions.changed_buffers(request, jobs[owner])
            dtype = _tensors.torch_dtype(arithmetic_dtype(params[0]))
            flats = ours
            if owner != rank:
                flats = [
                    params[0].new_empty(sum(x.numel() for x in xs), dtype=dtype) for xs in tensors
                ]
            for flat in flats if replicas is not None else ():
                if flat.numel():
                    dist.broadcast(flat, owner, replicas)
            self._keep(tensors[1], flats[1])
            move(entries, _split(flats[0], params))
            finish_copies(params[0].device)

    def _step_sharded(self, request: Request, each: Round, move: Any) -> None:
        pairs = [(owner, entry) for owner, entries in each.items() for entry in entries]
        jobs = [(owner, self._job(request.method, entry)) for owner, entry in pairs]
        wholes = iter(owners.gather([(owner, x) for owner, job in jobs for x in job.read]))
        gathered = [
            (owner, job._replace(read=[next(wholes) for _ in job.read])) for owner, job in jobs
        ]
        found: dict[int, torch.Tensor] = {}
        if ours := [job for owner, job in gathered if owner == dist.get_rank()]:
            flat, changed = directions.compute(request, ours)
            self._keep(directions.changed_buffers(request, ours), changed)
            parts = _split(flat, [job.read[0] for job in ours])
            found = {job.position: part for job, part in zip(ours, parts, strict=True)}
        dtype = _tensors.torch_dtype(arithmetic_dtype(pairs[0][1].param))
        like: Any = {"dtype": dtype, "memory_format": torch.contiguous_format}
        shards = [(owner, torch.empty_like(entry.param, **like)) for owner, entry in pairs]
        owners.scatter([found.get(entry.position) for _, entry in pairs], shards)
        move([entry for _, entry in pairs], [shard for _, shard in shards])
        finish_copies(pairs[0][1].param.device)

    @staticmethod
    def _keep(buffers: list[torch.Tensor], flat: torch.Tensor) -> None:
        if buffers:
            torch._foreach_copy_(buffers, _split(flat, buffers))
