"""Steps each parameter as soon as its gradient is ready, and frees that."""

import contextlib
import itertools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_bridge._distributed import ddp, dtensor
from torch_bridge._gradients import streams
from torch_bridge._optimizer.elementwise import ElementwiseOptimizer
from torch_bridge._state.settings import FOR_ALL_GROUPS

# Gradients are gathered until they make up this share of the model, within these bounds. That
# holds 0.03 bytes a parameter, and takes about as many launches as a model has layers.
_SHARE, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 / 64, 2**16, 2**24

_hooked = WeakIdKeyDictionary()


class SteppingInBackward:
    """The handle that `step_in_backward` returns. Its hooks collect gradients and step them in
    batches."""

    def __init__(self, optimizer: ElementwiseOptimizer) -> None:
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
        self._refuse_global_options()
        self._follow_parameters()
        # Until the first step. A model that is sharded is not wrapped as well.
        is_sharded = any(map(dtensor.is_sharded, self._params))
        self._ddp_watch = None if is_sharded else ddp.watch_for_wrappers(self._refuse_ddp)

    def _refuse_ddp(self, wrapped: torch.nn.Module) -> None:
        if any(id(param) in self._positions for param in wrapped.parameters()):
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
                    "never has them all; use one or the other"
                )

    def _unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for position in self._positions.values():
            del _hooked[self._params[position]]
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
        if any(params[i] in _hooked and key not in self._positions for key, i in positions.items()):
            raise ValueError(
                "a parameter is already stepped in backward; call remove() on that handle first"
            )
        self._unhook()
        self._params, self._positions = params, positions
        trained = [params[position] for position in positions.values()]
        self._hooks = [param.register_post_accumulate_grad_hook(self._ready) for param in trained]
        _hooked.update((param, None) for param in trained)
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
                raise RuntimeError(
                    "a parameter has been stepped, and has another gradient before "
                    "optimizer.step(). Run all backward passes but the last inside "
                    "handle.accumulating(), and checkpoint with use_reentrant=False."
                )
            if self._accumulating or param.grad is None or position in self._gathered:
                return
            self._gathered[position] = streams.maker_of(param.grad)
            self._gathered_elements += self._elements(param)
            if self._gathered_elements >= self._enough:
                self._step_gathered()
            elif len(self._gathered) == 1:
                torch.autograd.Variable._execution_engine.queue_callback(self._step_gathered)

    @torch.compiler.disable
    @torch.no_grad()
    def _step_gathered(self) -> None:
        with self._lock:
            makers, self._gathered, self._gathered_elements = self._gathered, {}, 0
            if not (positions := sorted(makers)):
                return
            if not self._stepped:
                self._check_before_the_first_launch()
            streams.wait_for((self._params[i].grad, maker) for i, maker in makers.items())
            self._optimizer._take_step(positions)
            self._stepped.update(positions)
            for position in positions:
                self._params[position].grad = None

    def _check_before_the_first_launch(self) -> None:
        self._refuse_global_options()
        self._stop_watching()
        now = itertools.islice(self._all_params(), len(self._params))
        if list(map(id, now)) != list(map(id, self._params)):
            raise RuntimeError(
                "the optimizer's parameters were replaced; call step_in_backward again"
            )
        self._used = self._current_settings()

    def _start_afresh(self) -> None:
        self._stepped, self._gathered, self._gathered_elements, self._used = set(), {}, 0, None
        self._follow_parameters()

    def _finish_step(self) -> None:
        """The rest of `optimizer.step()`: parameters that had no gradient in the last pass."""
        used, optimizer = self._used, self._optimizer
        changed = used is not None and used != self._current_settings()[: len(used)]
        self._start_afresh()
        if hasattr(optimizer, "found_inf"):
            raise RuntimeError(
                "a GradScaler checks the gradients after step_in_backward has used them, scaled; "
                "train in bfloat16 with no scaler, or take an ordinary step"
            )
        if changed:
            raise RuntimeError(
                "the rate or another setting changed between backward and optimizer.step(), too "
                "late for step_in_backward; change it before backward, or after the step"
            )
        if rest := [i for i, param in enumerate(self._all_params()) if param.grad is not None]:
            self._refuse_global_options()
            optimizer._take_step(rest)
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
        self._unhook()
        self._stop_watching()
        if self._optimizer._in_backward is self:
            self._optimizer._in_backward = None


def step_in_backward(optimizer: torch.optim.Optimizer) -> SteppingInBackward:
    """Steps each parameter during the backward pass, and frees its gradient.

    That saves the gradients' memory, and gives the bits of an ordinary step. Keep calling
    `optimizer.step()`, `zero_grad()` and the scheduler as before. Whatever needs all gradients at
    once cannot work: `max_grad_norm`, `skip_nonfinite`, a `GradScaler` and DDP are refused, and
    `clip_grad_norm_` finds nothing to clip. FSDP2 works.

    Args:
      optimizer: an `SRAdamW`, `SRAdam`, `SRSGD` or `SRLion`.

    Returns:
      A handle. Run all micro-batches but the last inside `handle.accumulating()`, and call
      `handle.remove()` to return to ordinary steps.

    Example:
      >>> import torch, torch_bridge
      >>> model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
      >>> optimizer = torch_bridge.SRAdamW(model.parameters())
      >>> handle = torch_bridge.step_in_backward(optimizer)
      >>> model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
      >>> model.weight.grad is None
      True
      >>> optimizer.step()
    """
    inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate's and Lightning's wrappers
    if not isinstance(inner, ElementwiseOptimizer):
        raise TypeError(
            f"optimizer must be an SRAdamW, SRAdam, SRSGD or SRLion, got {type(inner).__name__}"
        )
    if getattr(optimizer, "scaler", None) is not None:
        raise ValueError(
            "a GradScaler needs every gradient before any weight moves; train in bfloat16"
        )
    inner._in_backward = handle = SteppingInBackward(inner)
    return handle
