"""Steps each parameter as soon as its gradient is ready, and frees that."""

import contextlib
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torch_bridge._distributed import ddp, dtensor
from torch_bridge._gradients import hooks, observers, streams
from torch_bridge._gradients.spent import ANOTHER_GRADIENT, SpentGradient, refuse
from torch_bridge._gradients.sums import ParameterSum
from torch_bridge._routes import overlap
from torch_bridge._routes.packing import memory_of, packed_form
from torch_bridge._state.settings import FOR_ALL_GROUPS, plain
from torch_bridge._step import checks

# Gradients are gathered until they make up this share of the model, within these bounds. That
# holds 0.03 bytes a parameter, and takes about as many launches as a model has layers.
_SHARE, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 / 64, 2**16, 2**24


def _norms(shards: list[torch.Tensor]) -> list[tuple[Any, int]]:
    """Each one's norm to a power, and that power. The packed ones go round torch's dispatcher,
    which would cost more than their kernel."""
    forms = list(map(packed_form, shards))
    others = [shard for shard, form in zip(shards, forms, strict=True) if not form]
    of_plain = iter(torch._foreach_norm(others) if others else ())
    return [(form.squares(), 2) if form else (next(of_plain), 1) for form in forms]


class SteppingInBackward:
    """The handle that `step_in_backward` returns. Its hooks collect gradients and step them in
    batches."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._sums = optimizer, optimizer._sums
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._ready_sums: dict[ParameterSum, Any] = {}  # each with its gradient's stream
        self._ready_elements = self._enough = 0
        self._stepped: dict[ParameterSum, Any] = {}  # each with what stands in for its gradient
        self._used: Any = None  # the rates and settings of this step's first launch
        self._accumulating = self._pass_has_ended = False
        self._overlapping: set[ParameterSum] = set()  # which wait for `optimizer.step()`
        self._unmarked: list[torch.Tensor] = []
        self._refuse_global_options()
        self._sums.follow()
        params = [own.param for own in self._sums.by_id.values()]
        for other in observers.handles():
            if other._steps_any(params):
                other.remove()
        observers.add(self)
        self._attach(self)
        # Until the first step. A model that is sharded is not wrapped as well.
        is_sharded = any(map(dtensor.is_sharded, params))
        self._ddp_watch = None if is_sharded else ddp.watch_for_wrappers(self._refuse_ddp)

    def _attach(self, handle: "SteppingInBackward | None") -> None:
        self._optimizer._in_backward = handle
        for own in self._sums.by_id.values():
            hooks.watch(own)

    def _steps_any(self, params: Iterable[torch.Tensor]) -> bool:
        """FSDP2's whole weights count as their shards do."""
        sums = self._sums.by_id.values()
        ours = {id(x.param) for own in sums for x in (own, own.gathered) if x}
        return any(id(param) in ours for param in params)

    def _refuse_ddp(self, wrapped: torch.nn.Module) -> None:
        if self._steps_any(wrapped.parameters()):
            raise ValueError(
                "step_in_backward would step before DistributedDataParallel has averaged the "
                "gradients; use fully_shard, or an ordinary step"
            )

    def _stop_watching(self) -> None:
        if self._ddp_watch is not None:
            self._ddp_watch.remove()

    def _all_params(self) -> list[torch.Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def _refuse_global_options(self) -> None:
        for name in FOR_ALL_GROUPS:
            if self._optimizer.param_groups[0].get(name):
                raise ValueError(
                    f"{name} needs every gradient before any weight moves, and step_in_backward "
                    "never has them all; to save the gradients' memory here, use grad_dtype='int8'"
                )

    @staticmethod
    def _elements(param: Any) -> int:
        """The elements that an average rank holds. All ranks must form the same batches, since a
        step may sum a gradient over them."""
        if not dtensor.is_sharded(param):
            return param.numel()
        return param.numel() * dtensor.replicas(param) // param.device_mesh.size()

    def _current_settings(self) -> list[Any]:
        """A tensor on a GPU is not read, which would make the host wait."""
        names = getattr(self._optimizer, "defaults", ["lr"])
        return [
            {x: plain(group.get(x)) for x in names if not getattr(group.get(x), "is_cuda", False)}
            for group in self._optimizer.param_groups
        ]

    def _ready(self, own: ParameterSum) -> None:
        if own in self._stepped:
            raise RuntimeError(ANOTHER_GRADIENT)
        if self._accumulating or own in self._ready_sums:
            return
        with self._lock:
            if self._used is None:
                self._begin_step()
            if not self._ready_sums:
                hooks.after_this_pass(self._end_pass)
            self._ready_sums[own] = streams.maker_of(own.param)
            self._ready_elements += self._elements(own.param)
            if self._ready_elements >= self._enough:
                self._step_ready()

    @torch.compiler.disable
    def _end_pass(self) -> None:
        self._step_ready()
        self._pass_has_ended = True

    @torch.no_grad()
    def _step_ready(self) -> None:
        with self._lock:
            makers, self._ready_sums, self._ready_elements = self._ready_sums, {}, 0
            # A later hook may have dropped a gradient.
            ready = [x for x in makers if x not in self._overlapping and x.param.grad is not None]
            if not ready:
                return
            ready.sort(key=lambda own: own.position)
            params: list[Any] = [own.param for own in ready]
            streams.wait_for((own.param.grad, makers[own]) for own in ready)
            for param in params:
                if (grad := checks.settled(param.grad, param)) is not param.grad:
                    param.grad = grad
            self._optimizer._take_step([own.position for own in ready])
            norms = _norms([dtensor.local(param.grad) for param in params])
            for own, norm in zip(ready, norms, strict=True):
                spent = SpentGradient(dtensor.local(own.param), *norm)
                self._stepped[own] = own.param.grad = dtensor.with_local(own.param.grad, spent)

    def _mark_changed(self, params: list[torch.Tensor]) -> None:
        """Parts of one tensor share its version, and backward may still need the other parts."""
        whole: list[torch.Tensor] = []
        for param in params:
            shard = memory_of(param)
            (self._unmarked if shard.untyped_storage().nbytes() > shard.nbytes else whole).append(
                param
            )
        torch.autograd.graph.increment_version(whole)

    def _begin_step(self) -> None:
        self._refuse_global_options()
        self._stop_watching()
        self._sums.follow()
        self._used = self._current_settings()
        trained = [own for own in self._sums.by_id.values() if own.param.requires_grad]
        share = int(_SHARE * sum(self._elements(own.param) for own in trained))
        self._enough = min(max(share, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
        # If one of two weights that overlap moved now, backward would read the other changed.
        clusters = overlap.clusters([memory_of(own.param) for own in trained])
        self._overlapping = {trained[row] for rows in clusters if len(rows) > 1 for row in rows}

    def _start_afresh(self) -> None:
        for own in self._stepped:
            own.param.grad = None
        torch.autograd.graph.increment_version(self._unmarked)
        self._unmarked, self._stepped, self._ready_sums, self._ready_elements = [], {}, {}, 0
        self._used, self._pass_has_ended = None, False

    def _finish_step(self) -> None:
        """The rest of `optimizer.step()`: parameters that had no gradient in the last pass."""
        used, optimizer = self._used, self._optimizer
        changed = used is not None and used != self._current_settings()[: len(used)]
        was_replaced = any(own.param.grad is not spent for own, spent in self._stepped.items())
        self._start_afresh()
        if was_replaced:
            refuse("drop or replace it")
        if changed:
            raise RuntimeError(
                "the rate or another setting changed between backward and optimizer.step(), too "
                "late for step_in_backward; change it before backward, or after the step"
            )
        if rest := [i for i, param in enumerate(self._all_params()) if param.grad is not None]:
            self._refuse_global_options()
            optimizer._take_step(rest)
            self._start_afresh()
            for param in self._all_params():
                param.grad = None

    def _drop_step(self) -> None:
        """`optimizer.zero_grad()` calls this. After a pass that failed, as when memory ran out, the
        loop must be able to go on."""
        has_stepped, has_ended = bool(self._stepped), self._pass_has_ended
        self._start_afresh()
        if has_stepped and has_ended:
            refuse("skip the step by leaving out optimizer.step()")
        if has_stepped:
            warnings.warn(
                "halfstep had already stepped some weights in the backward pass that failed",
                stacklevel=3,
            )

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward passes in this block only add to the gradients, which are then all held."""
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    def remove(self) -> None:
        """Returns to ordinary steps."""
        self._start_afresh()
        self._stop_watching()
        observers.discard(id(self))
        if self._optimizer._in_backward is self:
            self._attach(None)
