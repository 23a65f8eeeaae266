"""The step of both PSGD optimizers."""

import collections
import functools
from typing import Any, ClassVar

import jax
import numpy as np
import torch

from jax_opt._for_torch import psgd
from kernels_pallas.elementwise.noise import count_for_jax
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.plain import compute_dtype
from torch_bridge._distributed.turns import step_in_turns
from torch_bridge._routes import buckets, exchange
from torch_bridge._routes.devices import finish_copies, running_on, selection_for
from torch_bridge._state.layout import Entry, Group, Layout, State, layout_of
from torch_bridge._step import overlap
from torch_bridge._step.settings import Algorithm
from torch_bridge._step.whole import WholeTensorOptimizer
from torch_bridge._tensors import jax_dtype

_IN_FLIGHT = 2**24  # elements whose results may wait to be copied back

# Alike entries, the tensors that their step changes (a list for each), and its stacked results.
_Pending = tuple[list[Entry], list[list[torch.Tensor]], list[jax.Array]]


def _copy_back(calls: exchange.Calls, waiting: list[_Pending]) -> None:
    calls.wait()
    for entries, targets, results in waiting:
        stacks = list(map(exchange.borrow, results))
        for row, entry in enumerate(entries):
            for tensor, stacked in zip(targets[row], stacks, strict=False):
                tensor.copy_(stacked[row])
            entry.state["step"] += 1
    for device in {entries[0].param.device for entries, _, _ in waiting}:
        finish_copies(device)
    waiting.clear()


def factor_dtype(param: torch.Tensor) -> np.dtype:
    return compute_dtype(jax_dtype(param.dtype))


class PSGDOptimizer(WholeTensorOptimizer):
    _scale_free: ClassVar[bool]

    def _factoring(
        self, group: Group, param: torch.Tensor, name: str = "a parameter"
    ) -> psgd.Factoring:
        raise NotImplementedError

    @classmethod
    def _parse(cls, group: Group) -> Algorithm:
        hyper = {name: group[name] for name in cls._setting_names if name != "weight_decay_method"}
        psgd.check_psgd_hyper(hyper, group["weight_decay_method"])
        return Algorithm(hyper)

    def _buffers(
        self, group: Group, param: torch.Tensor, name: str = "a parameter"
    ) -> tuple[Buffer, ...]:
        return psgd.MOMENTUM, *self._factoring(group, param, name).buffers()

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        state_dtype = self._settings_reader.read(group).options.state_dtype
        return layout_of(self._buffers(group, param, name), param, state_dtype)

    def _preset(self, group: Group) -> psgd.Preset:
        return psgd.Preset(self._scale_free, group["weight_decay_method"])

    def _new_state(self, group: Group, param: torch.Tensor, name: str) -> State:
        state, plan = super()._new_state(group, param, name), self._factoring(group, param, name)
        scale, bound = self._preset(group).start(self._settings_reader.read(group).hyper)
        *factors, lipschitz = (state[buffer.torch_name] for buffer in plan.buffers())
        for factor, dense in zip(factors, plan.dense, strict=True):
            (factor.diagonal(dim1=-2, dim2=-1) if dense else factor).fill_(scale)
        lipschitz.fill_(bound)
        return state

    def _fits_at(self, hyper: dict[str, Any], count: int) -> bool:
        return not self._scale_free or bool(psgd.fit_is_due(hyper, count_for_jax(count), np))

    def _step_group(
        self, group: Group, hyper: dict[str, Any], entries: list[Entry], grad_factor: float
    ) -> None:
        def changed_buffers(entry: Entry) -> list[str]:
            fits = self._fits_at(hyper, entry.state["step"])
            buffers = self._buffers(group, entry.param) if fits else (psgd.MOMENTUM,)
            return [buffer.torch_name for buffer in buffers]

        by_mesh = collections.defaultdict(list)
        for entry in entries:
            if entry.param.numel():
                by_mesh[getattr(entry.param, "device_mesh", None)].append(entry)
            else:
                entry.state["step"] += 1
        step = functools.partial(self._step_whole, group, hyper, grad_factor=grad_factor)
        for mesh, members in by_mesh.items():
            if mesh is not None:
                step_in_turns(mesh, members, step, changed_buffers)
                continue
            turns = overlap.turns([entry.param for entry in members])
            for turn in range(max(turns) + 1):
                step([entry for entry, its in zip(members, turns, strict=True) if its == turn])

    def _step_whole(
        self, group: Group, hyper: dict[str, Any], entries: list[Entry], grad_factor: float
    ) -> None:
        settings, alike = self._settings_reader.read(group), collections.defaultdict(list)
        for entry in entries:
            _, param, grad, state = entry
            kept = [param, *(state[buffer.torch_name] for buffer in self._buffers(group, param))]
            dtypes = tuple(x.dtype for x in (grad, *kept))
            kind = self._factoring(group, param), param.shape, state["step"], param.device, dtypes
            alike[kind].append((entry, kept))

        # Copying back in bursts keeps torch's spinning threads out of XLA's way.
        waiting: list[_Pending] = []
        in_flight = 0
        with exchange.Calls() as calls:
            for (plan, shape, count, device, dtypes), members in alike.items():
                step_stack = functools.partial(
                    psgd.step_stack,
                    *(self._preset(group), plan, bool(hyper["weight_decay"])),
                    *(self._fits_at(hyper, count), selection_for(group["backend"], device)),
                    *(hyper, np.array(settings.seed, np.uint32), count_for_jax(count), grad_factor),
                )
                # Stacking costs a copy, which is worth it only for small tensors.
                most = buckets.BUCKET_ELEMENTS[device.type] // 8 // shape.numel()
                for batch in exchange.batches(members, most):
                    batched, targets = map(list, zip(*batch, strict=True))
                    positions = np.array([entry.position for entry in batched], np.uint32)
                    columns = [[entry.grad for entry in batched], *zip(*targets, strict=True)]
                    with running_on(device, torch.float64 in dtypes):
                        stacks = [exchange.stack(list(column)) for column in columns]
                        results = calls.start(functools.partial(step_stack, positions), stacks)
                    waiting.append((batched, targets, results))
                    in_flight += len(batch) * shape.numel()
                    if in_flight >= _IN_FLIGHT:
                        _copy_back(calls, waiting)
                        in_flight = 0
            _copy_back(calls, waiting)
