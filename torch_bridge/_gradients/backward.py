"""Steps each parameter as soon as its gradient is ready, and frees that."""

import contextlib
import itertools
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torch_bridge._distributed import ddp, dtensor
from torch_bridge._gradients import observers, streams
from torch_bridge._gradients.spent import ANOTHER_GRADIENT, SpentGradient
from torch_bridge._state.settings import FOR_ALL_GROUPS
from torch_bridge._step import checks, overlap

# Gradients are gathered until they make up this share of the model, within these bounds. That
# holds 0.03 bytes a parameter, and takes about as many launches as a model has layers.
_SHARE, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 / 64, 2**16, 2**24


class SteppingInBackward:
    """The handle that `step_in_backward` returns. Its hooks collect gradients and step them in
    batches."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._params: list[torch.Tensor] = []
        self._positions: dict[int, int] = {}  # by id, for those that are hooked
        self._hooks: list[Any] = []
        self._gathered: dict[int, Any] = {}  # by position, the stream that makes the gradient
        self._gathered_elements = self._enough = 0
        self._stepped: set[int] = set()
        self._used: Any = None  # the rates and settings of this step's first launch
        self._accumulating = False
        self._overlapping: set[int] = set()  # positions, which wait for `optimizer.step()`
        self._unmarked: list[torch.Tensor] = []
        self._refuse_global_options()
        for other in list(observers.handles):
            if other._steps_any(self._all_params()):
                other.remove()
        self._follow_parameters()
        observers.install()
        observers.handles.add(self)
        # Until the first step. A model that is sharded is not wrapped as well.
        self._is_sharded = any(map(dtensor.is_sharded, self._params))
        self._ddp_watch = None if self._is_sharded else ddp.watch_for_wrappers(self._refuse_ddp)

    def _steps_any(self, params: Iterable[torch.Tensor]) -> bool:
        return any(id(param) in self._positions for param in params)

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
            if self._optimizer.param_groups[0][name]:
                raise ValueError(
                    f"{name} needs every gradient before any weight moves, and step_in_backward "
                    "never has them all; to save the gradients' memory here, use grad_dtype='int8'"
                )

    def _unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._positions = [], {}

    def _follow_parameters(self) -> None:
        """Takes up those that have been added, replaced or unfrozen."""
        params = self._all_params()
        positions: dict[int, int] = {}
        for position, param in enumerate(params):
            if param.requires_grad:
                positions.setdefault(id(param), position)
        if positions == self._positions:
            return
        self._unhook()
        self._params, self._positions = params, positions
        trained = [params[position] for position in positions.values()]
        self._hooks = [param.register_post_accumulate_grad_hook(self._ready) for param in trained]
        share = int(_SHARE * sum(map(self._elements, trained)))
        self._enough = min(max(share, _FEWEST_ELEMENTS), _MOST_ELEMENTS)

    @staticmethod
    def _elements(param: Any) -> int:
        """The elements that an average rank holds. All ranks must form the same batches, since a
        step may sum a gradient over them."""
        ranks = param.device_mesh.size() if dtensor.is_sharded(param) else 1
        return param.numel() * dtensor.replicas(param) // ranks

    def _current_settings(self) -> list[Any]:
        """A rate on a GPU is not read, which would make the host wait."""
        groups, reader = self._optimizer.param_groups, self._optimizer._settings_reader
        rates = (group["lr"] for group in groups)
        known = [None if getattr(x, "is_cuda", False) else float(x) for x in rates]
        return [
            (rate, x.hyper, x.sign) for rate, x in zip(known, map(reader.read, groups), strict=True)
        ]

    @torch.compiler.disable
    def _ready(self, param: torch.Tensor) -> None:
        with self._lock:
            position = self._positions[id(param)]
            if position in self._stepped:
                raise RuntimeError(ANOTHER_GRADIENT)
            if self._accumulating or param.grad is None or position in self._gathered:
                return
            self._gathered[position] = streams.maker_of(param.grad)
            self._gathered_elements += self._elements(param)
            if self._gathered_elements >= self._enough:
                self._step_gathered()
            elif len(self._gathered) == 1:
                # Only this private call runs code as the pass ends, for the last small gradients.
                torch.autograd.Variable._execution_engine.queue_callback(self._step_gathered)

    @torch.compiler.disable
    @torch.no_grad()
    def _step_gathered(self) -> None:
        with self._lock:
            makers, self._gathered, self._gathered_elements = self._gathered, {}, 0
            if makers and not self._stepped:
                self._check_before_the_first_launch()
            if not (positions := sorted(makers.keys() - self._overlapping)):
                return
            params: list[Any] = [self._params[position] for position in positions]
            streams.wait_for((self._params[i].grad, makers[i]) for i in positions)
            for param in params:
                param.grad = checks.settled(param.grad, param)
            self._optimizer._take_step(positions)
            self._stepped.update(positions)
            shards = [dtensor.local(param.grad) for param in params]
            for param, shard, norm in zip(params, shards, torch._foreach_norm(shards), strict=True):
                param.grad = dtensor.with_local(param.grad, SpentGradient(shard, norm))

    def _mark_changed(self, params: list[torch.Tensor]) -> None:
        """Parts of one tensor share its version, and backward may still need the other parts."""
        whole: list[torch.Tensor] = []
        for param in params:
            shard = dtensor.local(param)
            (self._unmarked if shard.untyped_storage().nbytes() > shard.nbytes else whole).append(
                param
            )
        torch.autograd.graph.increment_version(whole)

    def _check_before_the_first_launch(self) -> None:
        self._refuse_global_options()
        self._stop_watching()
        now = itertools.islice(self._all_params(), len(self._params))
        if list(map(id, now)) != list(map(id, self._params)):
            raise RuntimeError(
                "the optimizer's parameters were replaced; call step_in_backward again"
            )
        self._used = self._current_settings()
        # If one of two weights that overlap moved now, backward would read the other changed.
        positions = list(self._positions.values())
        clusters = overlap.clusters([dtensor.local(self._params[i]) for i in positions])
        self._overlapping = {positions[row] for rows in clusters if len(rows) > 1 for row in rows}

    def _clear_stand_ins(self) -> None:
        for position in self._stepped:
            self._params[position].grad = None
        torch.autograd.graph.increment_version(self._unmarked)
        self._unmarked = []

    def _start_afresh(self) -> None:
        self._clear_stand_ins()
        self._stepped, self._gathered, self._gathered_elements, self._used = set(), {}, 0, None
        self._follow_parameters()

    def _finish_step(self) -> None:
        """The rest of `optimizer.step()`: parameters that had no gradient in the last pass."""
        used, optimizer = self._used, self._optimizer
        changed = used is not None and used != self._current_settings()[: len(used)]
        self._start_afresh()
        if changed:
            raise RuntimeError(
                "the rate or another setting changed between backward and optimizer.step(), too "
                "late for step_in_backward; change it before backward, or after the step"
            )
        if rest := [i for i, param in enumerate(self._all_params()) if param.grad is not None]:
            self._refuse_global_options()
            optimizer._take_step(rest)
            self._clear_stand_ins()
            for param in self._all_params():
                param.grad = None

    def _drop_step(self) -> None:
        """Forgets a step that was begun. `optimizer.zero_grad()` calls this, as after a pass that
        ran out of memory."""
        if self._stepped:
            warnings.warn(
                "halfstep has already taken this step during backward, so leaving out "
                "optimizer.step() does not skip it",
                stacklevel=3,
            )
        self._start_afresh()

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
        self._clear_stand_ins()
        self._stepped = set()
        self._unhook()
        self._stop_watching()
        observers.handles.discard(self)
        if self._optimizer._in_backward is self:
            self._optimizer._in_backward = None
